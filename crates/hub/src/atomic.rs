use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

const PREFIX: &str = ".vkinfer-";
const SUFFIX: &str = ".partial";
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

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
    let host = gethostname::gethostname().to_string_lossy().replace(|c: char| !c.is_alphanumeric(), "_");
    let host_prefix = format!("{PREFIX}{host}-");
    remove_abandoned(folder, &host_prefix);
    // Made by hand because a temporary file would otherwise be readable by its owner alone.
    let create = |path: &Path| File::options().write(true).create_new(true).open(path);
    let temporary = tempfile::Builder::new().prefix(&host_prefix).suffix(SUFFIX).make_in(folder, create)?;
    // Where locks or permissions do not exist, the file is still written.
    let _ = temporary.as_file().lock();
    let _ = path.metadata().and_then(|old| temporary.as_file().set_permissions(old.permissions()));
    let mut out = BufWriter::with_capacity(1 << 20, temporary.as_file());
    write(&mut out)?;
    out.flush()?;
    drop(out);
    temporary.as_file().sync_all()?;
    temporary.persist(path).map(drop).map_err(|failure| failure.error)
}

/// A writer that was killed may have left gigabytes. One that lives locks its file before it writes the first byte, but
/// in a shared folder another host's lock may not show.
fn remove_abandoned(folder: &Path, host_prefix: &str) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_stale = |found: std::fs::Metadata| {
            let is_old = found.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER));
            found.is_file() && (is_old || name.starts_with(host_prefix) && found.len() > 0)
        };
        if name.starts_with(PREFIX)
            && name.ends_with(SUFFIX)
            && entry.metadata().is_ok_and(is_stale)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock_shared().is_ok())
        {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_writer_leaves_anothers_file_and_the_old_permissions_alone() {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("private");
        File::create(&path).unwrap().set_permissions(PermissionsExt::from_mode(0o600)).unwrap();
        let slow = |out: &mut BufWriter<&File>| {
            out.write_all(b"slow").and_then(|()| out.flush())?;
            write_atomically(&path, |out| out.write_all(b"quick"))
        };
        write_atomically(&path, slow).unwrap();
        assert_eq!(std::fs::read(&path).unwrap(), b"slow");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn another_hosts_file_is_removed_only_when_it_is_old() {
        let folder = tempfile::tempdir().unwrap();
        let foreign = folder.path().join(".vkinfer-another.host-1.partial");
        std::fs::write(&foreign, "half").unwrap();
        for (age, stays) in [(Duration::ZERO, true), (ABANDONED_AFTER * 2, false)] {
            File::open(&foreign).unwrap().set_modified(std::time::SystemTime::now() - age).unwrap();
            write_atomically(&folder.path().join("own"), |_| Ok(())).unwrap();
            assert_eq!(foreign.exists(), stays);
        }
    }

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
