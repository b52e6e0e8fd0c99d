//! Runs of a program's memory, and when one command must wait for another because of them. Pure: it needs no device.

use vkinfer_model::program::{BufferId, Program};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Among the program's.
    pub allocation: usize,
    pub offset: u64,
    pub bytes: u64,
}

impl Region {
    pub fn of(program: &Program, id: BufferId) -> Region {
        let buffer = program.buffer(id);
        Region { allocation: buffer.allocation, offset: buffer.offset, bytes: buffer.bytes }
    }

    pub fn part(self, start: u64, bytes: u64) -> Region {
        assert!(start + bytes <= self.bytes);
        Region { offset: self.offset + start, bytes, ..self }
    }

    pub fn overlaps(self, other: Region) -> bool {
        self.allocation == other.allocation
            && self.offset < other.offset + other.bytes
            && other.offset < self.offset + self.bytes
    }
}

/// What the commands since the last barrier touch, each with whether it is written.
#[derive(Default)]
pub struct Unordered(Vec<(Region, bool)>);

impl Unordered {
    /// Whether a command needs a barrier before it: two commands may share bytes only if neither writes them.
    pub fn conflicts_with(&self, accesses: &[(Region, bool)]) -> bool {
        accesses.iter().any(|&(region, writes)| {
            self.0.iter().any(|&(earlier, was_written)| (writes || was_written) && region.overlaps(earlier))
        })
    }

    pub fn add(&mut self, accesses: &[(Region, bool)]) {
        self.0.extend(accesses);
    }

    /// After a barrier.
    pub fn clear(&mut self) {
        self.0.clear();
    }
}
