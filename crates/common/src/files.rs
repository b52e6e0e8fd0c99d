//! Reading the small files that users give, and writing those that they ask for.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use vkinfer_hub::write_atomically;
use vkinfer_plan::size;

use crate::{Error, ErrorKind, MakeError, Result};

/// Hundreds of times any context, or any rig or plan.
pub const MAX_TEXT_BYTES: u64 = 64 << 20;

/// Reads to the end, and refuses more than [`MAX_TEXT_BYTES`]. `name` is for errors.
pub fn read_bounded(source: impl Read, name: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).map_err(|error| Error::io(name, &error))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(Error::bad_file(
            name,
            format_args!("it is longer than the limit of {}", size::show(MAX_TEXT_BYTES)),
        ));
    }
    Ok(bytes)
}

/// Reads text as editors save it: UTF-8, or UTF-16 with a byte order mark, and with any line ends.
pub fn read_text(source: impl Read, name: &Path) -> Result<String> {
    let bytes = read_bounded(source, name)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err(Error::bad_file(name, "it is not UTF-8 text, or UTF-16 with a byte order mark; save it as UTF-8"));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn read_text_file(path: &Path) -> Result<String> {
    read_text(File::open(path).map_err(|error| Error::io(path, &error))?, path)
}

/// Finds a mistyped folder before a long run rather than after it, and keeps a report from replacing a model.
pub fn check_output(path: &Path) -> Result<()> {
    let mut magic = [0; 4];
    let is_read = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok();
    if is_read && &magic == b"GGUF" { Err(taken(path, "a model")) } else { check_model_output(path) }
}

/// As [`check_output`], but a GGUF file may be replaced.
pub fn check_model_output(path: &Path) -> Result<()> {
    let lacks_folder = path.parent().is_some_and(|folder| !folder.as_os_str().is_empty() && !folder.is_dir());
    match () {
        () if lacks_folder => Err(Error::new(ErrorKind::NotFound, "its folder does not exist").in_file(path)),
        () if path.is_dir() => Err(taken(path, "a folder")),
        () if vkinfer_hub::is_in_checkpoint(path) => Err(taken(path, "part of a model")),
        () => Ok(()),
    }
}

pub fn taken(path: &Path, by: &str) -> Error {
    Error::invalid(format_args!("it is {by}; name another file to write")).in_file(path)
}

pub fn write_output(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<()> {
    check_output(path)?;
    write_atomically(path, write).map_err(|error| Error::io(path, &error))
}

pub fn write_text_file(path: &Path, text: &str) -> Result<()> {
    write_output(path, |out| out.write_all(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_as_editors_save_it() {
        let read = |bytes: &[u8]| read_text(bytes, Path::new("f"));
        for text in ["\u{feff}né\nb", "\u{feff}né\r\nb", "\u{feff}né\rb"] {
            let little = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
            let big = Vec::from_iter(text.encode_utf16().flat_map(u16::to_be_bytes));
            for bytes in [text.as_bytes(), &text.as_bytes()[3..], &little, &big] {
                assert_eq!(read(bytes).unwrap(), "né\nb");
            }
        }
        assert!(read(b"n\0b\0").unwrap_err().to_string().contains("save it as UTF-8"));
        assert!(read(b"n\xe9e").unwrap_err().to_string().contains("save it as UTF-8"));
        assert!(read_text(std::io::repeat(b'a'), Path::new("f")).unwrap_err().to_string().contains("limit"));
    }
}
