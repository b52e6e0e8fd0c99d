//! The prompt cache: state that has left the devices, kept in host memory and on disk. All replicas share it.

mod disk;
mod key;
mod ram;

use std::path::PathBuf;
use std::sync::Arc;

use disk::Disk;
pub(crate) use key::{Entry, Key};
use parking_lot::Mutex;
use ram::Ram;
use vkinfer_common::{Reporter, Result};
use vkinfer_gguf::Gguf;

pub(crate) type Saved = Arc<Vec<u8>>;

#[derive(Clone, Debug, Default)]
pub struct CacheLimits {
    pub ram_bytes: u64,
    /// With the most bytes to keep there.
    pub folder: Option<(PathBuf, u64)>,
}

/// The default keeps nothing.
#[derive(Default)]
pub(crate) struct PromptCache {
    /// Stands for the model's file, where the cache outlives the process.
    pub root: Key,
    ram: Mutex<Ram>,
    disk: Option<Disk>,
}

impl PromptCache {
    pub fn open(limits: &CacheLimits, file: &Gguf, reporter: &Reporter) -> Result<PromptCache> {
        let disk =
            limits.folder.as_ref().map(|(path, bytes)| Disk::open(path, *bytes, reporter.clone())).transpose()?;
        let root = if disk.is_some() { Key::of_file(file) } else { Key::default() };
        Ok(PromptCache { root, ram: Ram::new(limits.ram_bytes).into(), disk })
    }

    pub fn ram_bytes(&self) -> u64 {
        self.ram.lock().bytes
    }

    pub fn could_hold(&self, bytes: usize) -> bool {
        self.ram.lock().could_hold(bytes) || self.disk.iter().any(|disk| disk.could_hold(bytes))
    }

    /// What fetching each of its bytes takes, if it is here.
    pub fn fetch_seconds(&self, entry: Entry) -> Option<f64> {
        let on_disk = || self.disk.as_ref().filter(|disk| disk.contains(entry)).map(Disk::read_seconds);
        self.ram.lock().get(entry).map(|_| 0.0).or_else(on_disk)
    }

    /// Shortest first.
    pub fn snapshots_after(&self, parent: Key) -> Vec<Entry> {
        let mut entries = Vec::from_iter(self.ram.lock().snapshots_after(parent));
        entries.extend(self.disk.iter().flat_map(|disk| disk.snapshots_after(parent)));
        entries.sort_unstable();
        entries.dedup();
        entries
    }

    /// Gives `None` if it has gone. It has about so many bytes: a draft head's may be there or not.
    pub fn fetch(&self, entry: Entry, bytes: usize) -> Option<Saved> {
        let in_ram = self.ram.lock().get(entry);
        in_ram.or_else(|| self.disk.as_ref()?.read(entry, bytes))
    }

    /// Keeps it in both tiers. `save` is called unless it is in one already.
    pub fn keep(&self, entry: Entry, save: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
        let is_here = self.fetch_seconds(entry).is_some();
        if !is_here {
            let saved = Arc::new(save()?);
            self.disk.iter().for_each(|disk| disk.insert(entry, saved.clone()));
            self.ram.lock().insert(entry, saved);
        }
        self.ram.lock().rank(entry, true);
        Ok(())
    }

    pub fn has_disk(&self) -> bool {
        self.disk.is_some()
    }

    pub fn disk_is_busy(&self) -> bool {
        self.disk.iter().any(Disk::is_busy)
    }

    pub fn disk_lacks(&self, entry: Entry) -> bool {
        self.disk.iter().any(|disk| !disk.contains(entry))
    }

    /// For state that is still on the devices, and so needs no copy in host memory.
    pub fn keep_on_disk(&self, entry: Entry, saved: Vec<u8>) {
        self.disk.iter().zip([saved]).for_each(|(disk, saved)| disk.insert(entry, saved.into()));
    }

    /// Marks a text's entries as just used. Those at its start go last, because the others are useless without them.
    pub fn touch(&self, entries: &[Entry]) {
        entries.iter().rev().for_each(|&entry| self.ram.lock().rank(entry, true));
        self.disk.iter().for_each(|disk| disk.touch(entries.iter().rev().copied().collect()));
    }

    /// Makes it the first to leave host memory.
    pub fn demote(&self, entry: Entry) {
        self.ram.lock().rank(entry, false);
    }

    pub fn remove(&self, entry: Entry) {
        self.ram.lock().remove(entry);
        self.disk.iter().for_each(|disk| disk.remove(entry));
    }
}
