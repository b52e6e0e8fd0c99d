//! The prompt cache's tier on disk: a file for each entry, written by a thread of its own.
//!
//! A file is a checksum of 8 bytes and then the state. Several models and processes may share a folder, so its size
//! limit is kept by looking at the folder, and the files that were used longest ago go first.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use vkinfer_common::{Error, MakeError, Reporter, Result};
use xxhash_rust::xxh3::Xxh3;

use super::{Entry, Key, Saved};

const SUBFOLDER: &str = "vkinfer-prompts";
const PARTIAL: &str = ".partial";
const ABANDONED_AFTER: Duration = Duration::from_secs(600);
const CHECKSUM_BYTES: u64 = 8;
/// Entries that wait to be written. They hold memory beyond the limit of the tier in RAM.
const QUEUE_LENGTH: usize = 4;
/// Seconds for each byte read, until some reads have been timed.
const USUAL_READ_SECONDS: f64 = 1.0 / 500e6;
/// The folder is looked at again whenever this share of its limit has been written.
const SCANS_PER_LIMIT: u64 = 16;

enum Task {
    Write(Entry, Saved),
    Touch(Vec<Entry>),
}

pub(super) struct Disk {
    folder: Arc<Folder>,
    writer: Option<(SyncSender<Task>, JoinHandle<()>)>,
}

struct Folder {
    path: PathBuf,
    limit: u64,
    /// With their state while it waits to be written.
    entries: Mutex<BTreeMap<Entry, Option<Saved>>>,
    read_seconds: Mutex<f64>,
    waiting: Mutex<usize>,
}

/// It covers the name too, so a file that was renamed counts as damaged.
fn checksum(entry: Entry, state: &[u8]) -> [u8; CHECKSUM_BYTES as usize] {
    let mut hash = Xxh3::new();
    hash.update(entry.file_name().as_bytes());
    hash.update(state);
    hash.digest().to_le_bytes()
}

impl Disk {
    pub fn open(parent: &Path, limit: u64, reporter: Reporter) -> Result<Disk> {
        let (path, mut private) = (parent.join(SUBFOLDER), DirBuilder::new());
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut private, 0o700);
        let writable = private.recursive(true).create(&path).and_then(|()| tempfile::tempfile_in(&path));
        writable.map_err(|cause| {
            Error::io(parent, &io::Error::other(format!("the prompt cache cannot be kept there: {cause}")))
        })?;
        let (entries, waiting) = Default::default();
        let folder = Arc::new(Folder { path, limit, entries, read_seconds: USUAL_READ_SECONDS.into(), waiting });
        let (used, (sender, tasks), shared) = (folder.trim(0), sync_channel(QUEUE_LENGTH), folder.clone());
        let thread = std::thread::Builder::new().name("vkinfer-cache".into());
        let thread = thread.spawn(move || shared.serve(&tasks, used, &reporter)).map_err(Error::no_thread)?;
        Ok(Disk { folder, writer: Some((sender, thread)) })
    }

    pub fn could_hold(&self, bytes: usize) -> bool {
        bytes as u64 + CHECKSUM_BYTES <= self.folder.limit
    }

    pub fn contains(&self, entry: Entry) -> bool {
        self.folder.entries.lock().contains_key(&entry)
    }

    pub fn snapshots_after(&self, parent: Key) -> Vec<Entry> {
        self.folder.entries.lock().range(Entry::snapshots_after(parent)).map(|(&entry, _)| entry).collect()
    }

    /// For each byte.
    pub fn read_seconds(&self) -> f64 {
        *self.folder.read_seconds.lock()
    }

    pub fn is_busy(&self) -> bool {
        *self.folder.waiting.lock() >= QUEUE_LENGTH
    }

    fn send(&self, task: Task) {
        *self.folder.waiting.lock() += 1;
        // The writer outlives its sender.
        self.writer.iter().zip([task]).for_each(|((sender, _), task)| drop(sender.send(task)));
    }

    /// Waits if the writer is busy.
    pub fn insert(&self, entry: Entry, saved: Saved) {
        if self.could_hold(saved.len()) && !self.contains(entry) {
            self.folder.entries.lock().insert(entry, Some(saved.clone()));
            self.send(Task::Write(entry, saved));
        }
    }

    /// The last of them will be the last to go.
    pub fn touch(&self, entries: Vec<Entry>) {
        self.send(Task::Touch(entries));
    }

    /// A file that is missing or damaged is dropped.
    pub fn read(&self, entry: Entry, bytes: usize) -> Option<Saved> {
        let waiting = self.folder.entries.lock().get(&entry)?.clone();
        let outcome = waiting.map_or_else(|| self.folder.read(entry, bytes), Ok);
        let dropped = |cause: &io::Error| {
            tracing::debug!(file = entry.file_name(), "dropped from the prompt cache: {cause}");
            self.remove(entry);
        };
        outcome.inspect_err(dropped).ok()
    }

    pub fn remove(&self, entry: Entry) {
        if self.folder.entries.lock().remove(&entry).is_some() {
            drop(std::fs::remove_file(self.folder.path.join(entry.file_name())));
        }
    }
}

impl Drop for Disk {
    /// Waits for what is still to be written.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.writer.take() {
            drop(sender);
            drop(thread.join());
        }
    }
}

impl Folder {
    fn read(&self, entry: Entry, bytes: usize) -> io::Result<Saved> {
        let (start, mut file) = (Instant::now(), File::open(self.path.join(entry.file_name()))?);
        let (mut stated, mut state) = ([0; CHECKSUM_BYTES as usize], Vec::with_capacity(bytes));
        file.read_exact(&mut stated).and_then(|()| file.take(2 * bytes as u64).read_to_end(&mut state))?;
        if stated != checksum(entry, &state) {
            return Err(io::Error::other("its checksum is wrong"));
        }
        if bytes >= 1 << 20 {
            let mut seconds = self.read_seconds.lock();
            *seconds += (start.elapsed().as_secs_f64() / bytes as f64 - *seconds) / 16.0;
        }
        Ok(state.into())
    }

    /// The temporary file is readable by its owner alone, and stays so.
    fn write(&self, entry: Entry, state: &[u8]) -> io::Result<()> {
        let mut file = tempfile::Builder::new().suffix(PARTIAL).tempfile_in(&self.path)?;
        file.write_all(&checksum(entry, state)).and_then(|()| file.write_all(state))?;
        // An entry that was removed meanwhile must not come back.
        let mut entries = self.entries.lock();
        let Some(waiting) = entries.get_mut(&entry) else { return Ok(()) };
        *waiting = None;
        file.persist(self.path.join(entry.file_name())).map(drop).map_err(|failure| failure.error)
    }

    fn serve(&self, tasks: &Receiver<Task>, mut used: u64, reporter: &Reporter) {
        let (mut since_scan, mut has_warned) = (0, false);
        for task in tasks {
            match task {
                Task::Write(entry, state) => {
                    let bytes = state.len() as u64 + CHECKSUM_BYTES;
                    if used + bytes > self.limit || since_scan > self.limit / SCANS_PER_LIMIT {
                        (used, since_scan) = (self.trim(bytes.max(self.limit / SCANS_PER_LIMIT)), 0);
                    }
                    (used, since_scan) = (used + bytes, since_scan + bytes);
                    if let Err(cause) = self.write(entry, &state) {
                        self.entries.lock().remove(&entry);
                        if !std::mem::replace(&mut has_warned, true) {
                            reporter.note(format!("the prompt cache cannot write to {}: {cause}", self.path.display()));
                        }
                    }
                    // A disk that once looked slow is eventually tried again.
                    let mut seconds = self.read_seconds.lock();
                    *seconds = seconds.min(*seconds + (USUAL_READ_SECONDS - *seconds) / 256.0);
                }
                Task::Touch(entries) => {
                    let open = |entry: Entry| File::options().write(true).open(self.path.join(entry.file_name()));
                    entries.into_iter().flat_map(open).for_each(|file| drop(file.set_modified(SystemTime::now())));
                }
            }
            *self.waiting.lock() -= 1;
        }
    }

    /// Deletes files until `spare` bytes are free, lists the rest, and returns their size. Others' files are left alone.
    fn trim(&self, spare: u64) -> u64 {
        let mut files = Vec::new();
        for file in std::fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let Ok((modified, bytes)) = file.metadata().and_then(|found| Ok((found.modified()?, found.len()))) else {
                continue;
            };
            let name = file.file_name().to_string_lossy().into_owned();
            files.extend(Entry::from_file_name(&name).map(|entry| (modified, entry, bytes)));
            if name.ends_with(PARTIAL) && modified.elapsed().is_ok_and(|age| age > ABANDONED_AFTER) {
                drop(std::fs::remove_file(file.path()));
            }
        }
        files.sort_unstable_by(|a, b| b.cmp(a));
        let mut used: u64 = files.iter().map(|(.., bytes)| bytes).sum();
        while let Some((_, entry, bytes)) = files.pop_if(|_| used + spare > self.limit) {
            drop(std::fs::remove_file(self.path.join(entry.file_name())));
            used -= bytes;
        }
        let mut entries = self.entries.lock();
        entries.retain(|_, waiting| waiting.is_some());
        files.into_iter().for_each(|(_, entry, _)| _ = entries.entry(entry).or_default());
        used
    }
}
