//! Helpers that the `vkinfer` command and its server share with the library. Not part of the stable API.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

pub use vkinfer_hub::write_atomically;
pub use vkinfer_plan::size;

pub use crate::ranks::Ranks;
use crate::{Error, ErrorKind, Result};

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

/// Reads text as editors save it: UTF-8 or UTF-16, with or without a byte order mark, and with any line ends.
pub fn read_text(source: impl Read, name: &Path) -> Result<String> {
    let bytes = read_bounded(source, name)?;
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => String::from_utf16(&pairs.iter().map(|&pair| unit(pair)).collect::<Vec<_>>()).ok(),
        _ => None,
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(&bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(&bytes, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text = text.filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Error::bad_file(name, "it is not UTF-8 or UTF-16 text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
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
pub(crate) fn check_model_output(path: &Path) -> Result<()> {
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

pub(crate) fn write_output(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<()> {
    check_output(path)?;
    write_atomically(path, write).map_err(|error| Error::io(path, &error))
}

pub fn write_text_file(path: &Path, text: &str) -> Result<()> {
    write_output(path, |out| out.write_all(text.as_bytes()))
}

/// Calls a builder's method only if there is a value for it.
pub fn set<B, T>(builder: B, value: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_as_editors_save_it() {
        let read = |bytes: &[u8]| read_text(bytes, Path::new("f"));
        for text in ["né\nb", "né\r\nb", "\u{feff}né\rb"] {
            let units = || text.encode_utf16();
            for bytes in [
                text.into(),
                units().flat_map(u16::to_le_bytes).collect(),
                units().flat_map(u16::to_be_bytes).collect::<Vec<_>>(),
            ] {
                assert_eq!(read(&bytes).unwrap(), "né\nb");
            }
        }
        assert!(read(b"n\xe9e").unwrap_err().to_string().contains("save it as UTF-8"));
        assert!(read_text(std::io::repeat(b'a'), Path::new("f")).unwrap_err().to_string().contains("limit"));
    }
}
