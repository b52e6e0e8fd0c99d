//! The prompt cache's tier in host memory. What was used longest ago goes first.

use std::collections::BTreeMap;

use super::{Entry, Key, Saved};

/// What an entry's bookkeeping takes.
const OVERHEAD_BYTES: u64 = 256;

#[derive(Default)]
pub(super) struct Ram {
    limit: u64,
    pub bytes: u64,
    /// With their ranks.
    entries: BTreeMap<Entry, (Saved, i64)>,
    /// The lowest rank goes first.
    order: BTreeMap<i64, Entry>,
    clock: i64,
}

fn cost(saved: &Saved) -> u64 {
    saved.len() as u64 + OVERHEAD_BYTES
}

impl Ram {
    pub fn new(limit: u64) -> Ram {
        Ram { limit, ..Ram::default() }
    }

    pub fn could_hold(&self, bytes: usize) -> bool {
        bytes as u64 + OVERHEAD_BYTES <= self.limit
    }

    pub fn get(&self, entry: Entry) -> Option<Saved> {
        self.entries.get(&entry).map(|(saved, _)| saved.clone())
    }

    pub fn snapshots_after(&self, parent: Key) -> impl Iterator<Item = Entry> {
        self.entries.range(Entry::snapshots_after(parent)).map(|(&entry, _)| entry)
    }

    pub fn insert(&mut self, entry: Entry, saved: Saved) {
        self.remove(entry);
        if self.could_hold(saved.len()) {
            self.bytes += cost(&saved);
            while let Some((_, &oldest)) = self.order.first_key_value().filter(|_| self.bytes > self.limit) {
                self.remove(oldest);
            }
            self.entries.insert(entry, (saved, 0));
            self.rank(entry, true);
        }
    }

    /// Makes it the last to go, or else the first.
    pub fn rank(&mut self, entry: Entry, is_wanted: bool) {
        if let Some((_, rank)) = self.entries.get_mut(&entry) {
            self.clock += 1;
            self.order.remove(&std::mem::replace(rank, if is_wanted { self.clock } else { -self.clock }));
            self.order.insert(*rank, entry);
        }
    }

    pub fn remove(&mut self, entry: Entry) {
        if let Some((saved, rank)) = self.entries.remove(&entry) {
            self.order.remove(&rank);
            self.bytes -= cost(&saved);
        }
    }
}
