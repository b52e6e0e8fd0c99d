//! Resumable downloads. A file gets its final name only after its hash is checked.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::Path;

use sha2::Digest;

use crate::cache::{RepoCache, create_parent};
use crate::client::{Client, RemoteFile, is_hash};
use crate::error::{Error, Result, at};
use crate::{Progress, Report};

/// Attempts in a row that may bring no new bytes.
const ATTEMPTS: u32 = 4;

fn has_size(path: &Path, size: u64) -> bool {
    fs::metadata(path).is_ok_and(|found| found.len() == size)
}

pub(crate) struct Download<'a> {
    pub client: &'a Client<'a>,
    pub cache: &'a RepoCache,
    pub commit: &'a str,
    pub file: &'a RemoteFile,
    pub report: Report<'a>,
}

impl Download<'_> {
    pub fn is_cached(&self) -> bool {
        has_size(&self.cache.snapshot(self.commit).join(&self.file.path), self.file.size)
    }

    /// Makes sure that the file is in its snapshot.
    pub fn run(&self) -> Result<()> {
        if self.is_cached() {
            return Ok(());
        }
        if !is_hash(&self.file.hash) {
            let (repo, path) = (self.client.repo, &self.file.path);
            return Err(Error::Refused(format!(
                "the hub hides the checksum of {path}; if {repo} is gated, set HF_TOKEN"
            )));
        }
        let _lock = self.cache.lock(self.file, self.report)?;
        if self.is_cached() {
            return Ok(());
        }
        let blob = self.cache.blob(self.file);
        if !has_size(&blob, self.file.size) {
            let partial = blob.with_extension("incomplete");
            create_parent(&partial)?;
            let resumed = partial.exists();
            // What an earlier run left may be what is damaged, so that gets one fresh try.
            if !(self.fetch(&partial)? || resumed && self.fetch(&partial)?) {
                let path = &self.file.path;
                return Err(Error::Refused(format!("{path} arrived damaged: its checksum is wrong; try again")));
            }
            fs::rename(&partial, &blob).map_err(at(&blob))?;
        }
        self.cache.link(self.commit, self.file)
    }

    /// Completes the partial file. Returns whether its hash is right, and removes it if not.
    fn fetch(&self, path: &Path) -> Result<bool> {
        let mut partial =
            File::options().create(true).truncate(false).read(true).write(true).open(path).map_err(at(path))?;
        let (mut failures, mut furthest) = (0, 0);
        loop {
            let have = partial.seek(std::io::SeekFrom::End(0)).map_err(at(path))?;
            if have >= self.file.size {
                break;
            }
            if have > furthest {
                (failures, furthest) = (0, have);
            }
            match self.append(&mut partial, path, have) {
                Err(Error::Unreachable(_)) if failures + 1 < ATTEMPTS => {
                    std::thread::sleep(self.client.settings.retry_wait * 2u32.pow(failures));
                    failures += 1;
                }
                Err(Error::Unreachable(cause)) => {
                    return Err(Error::Unreachable(format!("{cause}; run again to resume")));
                }
                other => other?,
            }
        }
        partial.sync_all().and_then(|()| partial.rewind()).map_err(at(path))?;
        let hash = match self.file.hash.len() {
            64 => hash(sha2::Sha256::new(), &mut partial),
            _ => hash(sha1::Sha1::new_with_prefix(format!("blob {}\0", self.file.size)), &mut partial),
        };
        let intact = hash.map_err(at(path))? == self.file.hash;
        drop(partial);
        if !intact {
            fs::remove_file(path).map_err(at(path))?;
        }
        Ok(intact)
    }

    fn append(&self, partial: &mut File, path: &Path, have: u64) -> Result<()> {
        let total = self.file.size;
        let (mut done, body) = self.client.read(self.commit, self.file, have..total)?;
        partial.set_len(done).and_then(|()| partial.seek(std::io::SeekFrom::Start(done))).map_err(at(path))?;
        let (mut body, mut buffer) = (body.take(total - done), vec![0; 1 << 18]);
        while done < total {
            (self.report)(Progress::Download { file: &self.file.path, done, total });
            match body.read(&mut buffer).map_err(|error| self.client.unreachable(error))? {
                0 => {
                    return Err(self
                        .client
                        .unreachable(format_args!("the connection closed at {done} of {total} bytes")));
                }
                len => done += partial.write_all(&buffer[..len]).map(|()| len as u64).map_err(at(path))?,
            }
        }
        (self.report)(Progress::Download { file: &self.file.path, done, total });
        Ok(())
    }
}

pub(crate) fn hash(mut hasher: impl Digest, source: &mut impl Read) -> std::io::Result<String> {
    let mut buffer = vec![0; 1 << 18];
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().concat()),
            len => hasher.update(&buffer[..len]),
        }
    }
}
