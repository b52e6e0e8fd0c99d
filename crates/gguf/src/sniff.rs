/// Says what a file that lacks GGUF's magic number is, and what to do about it.
pub(crate) fn describe(bytes: &[u8]) -> &'static str {
    let start = bytes[..bytes.len().min(256)].to_ascii_lowercase();
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start).trim_ascii_start();
    if bytes.is_empty() {
        "it is empty; download it again"
    } else if text.starts_with(b"<!doctype") || text.starts_with(b"<html") {
        "it is an HTML page; download the file itself (on Hugging Face, the link with /resolve/ in it)"
    } else if text.starts_with(b"version https://git-lfs") {
        "it is a Git LFS pointer; run `git lfs pull` to fetch the model"
    } else if [b"lmgg", b"fmgg", b"tjgg", b"algg"].iter().any(|magic| bytes.starts_with(*magic)) {
        "it is in the old GGML format; download a GGUF version of the model"
    } else if bytes.get(8..10) == Some(b"{\"") {
        "it looks like a safetensors file; give the folder that holds it and its config.json"
    } else if bytes.starts_with(b"PK\x03\x04") {
        "it is a zip archive or a PyTorch checkpoint; give a GGUF file or a folder of safetensors"
    } else {
        "it does not start with the bytes \"GGUF\"; give a GGUF file or a folder of safetensors"
    }
}
