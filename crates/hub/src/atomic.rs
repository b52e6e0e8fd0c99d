use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

/// Writes a file under a temporary name and renames it, so that `path` never holds half of one.
///
/// A link is followed, and a pipe or a device is written to directly: renaming would replace those.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> io::Result<()> {
    if path.metadata().is_ok_and(|found| !found.is_file()) || path.is_symlink() && !path.exists() {
        let file = File::create(path)?;
        let mut out = BufWriter::new(&file);
        return write(&mut out).and_then(|()| out.flush());
    }
    let path = &path.canonicalize().unwrap_or_else(|_| path.into());
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Made by hand because a temporary file would otherwise be readable by its owner alone.
    let create = |path: &Path| File::options().write(true).create_new(true).open(path);
    let temporary = tempfile::Builder::new().prefix(".vkinfer-").suffix(".partial").make_in(folder, create)?;
    let mut out = BufWriter::with_capacity(1 << 20, temporary.as_file());
    write(&mut out)?;
    out.flush()?;
    drop(out);
    temporary.as_file().sync_all()?;
    temporary.persist(path).map(drop).map_err(|failure| failure.error)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn links_and_pipes_are_written_through_and_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let [link, target, pipe] = ["link", "target", "pipe"].map(|name| folder.path().join(name));
        std::os::unix::fs::symlink(&target, &link).unwrap();
        for text in ["first", "second"] {
            write_atomically(&link, |out| out.write_all(text.as_bytes())).unwrap();
            assert!(link.is_symlink() && std::fs::read_to_string(&target).unwrap() == text);
        }
        assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let reader = std::thread::spawn({
            let pipe = pipe.clone();
            move || std::fs::read(pipe).unwrap()
        });
        write_atomically(&pipe, |out| out.write_all(b"through")).unwrap();
        assert!(!pipe.is_file() && reader.join().unwrap() == b"through");
    }
}
