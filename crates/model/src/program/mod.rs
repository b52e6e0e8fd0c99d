//! What one device runs: flat lists of fused operations, and a table of every buffer.
//!
//! A program is a pure function of its [`Blueprint`] and its ranges. Backends allocate from the table and from
//! nothing else, so a plan's bytes are the allocator's bytes.

mod lower;
mod memory;
mod ops;

use std::ops::Range;

pub use lower::STREAMED_PIECE_BYTES;
pub use memory::{Allocation, Buffer, BufferId, Content, Home, Matrix, Scratch};
pub use ops::{Attend, Finish, Normalize, Op, Product, Rotate};

use crate::error::Result;
use crate::{Capacity, Model};
use memory::Table;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Target {
    /// Matrices stay in the mapped file.
    Host,
    /// Matrices are repacked into device memory, in buffers of at most `max_binding` bytes.
    Device { max_binding: u64 },
}

/// Everything that a program depends on apart from its ranges.
#[derive(Clone, Copy, Debug)]
pub struct Blueprint<'a> {
    pub model: &'a Model,
    pub capacity: Capacity,
    pub target: Target,
    /// Whether the device also serves as a [`Multiplier`](crate::Multiplier).
    pub streams: bool,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub capacity: Capacity,
    pub hidden: usize,
    pub vocabulary: usize,
    pub segments: Vec<Segment>,
    pub scratch: Scratch,
    pub buffers: Vec<Buffer>,
    pub allocations: Vec<Allocation>,
}

/// A contiguous range of units.
#[derive(Clone, Debug)]
pub struct Segment {
    pub units: Range<usize>,
    /// Run over all of a step's rows.
    pub layers: Vec<Op>,
    /// Run over the step's picks; empty unless the range ends with the head.
    pub head: Vec<Op>,
}

impl<'a> Blueprint<'a> {
    pub fn new(model: &'a Model, capacity: Capacity, target: Target) -> Self {
        Blueprint { model, capacity, target, streams: false }
    }

    /// Its bytes are [`Blueprint::scratch_bytes`] plus [`Blueprint::unit_bytes`] of each unit.
    pub fn program(self, ranges: &[Range<usize>]) -> Result<Program> {
        let head = self.model.unit_count() - 1;
        let mut table = Table::new(self.target);
        let scratch = self.scratch(&mut table, ranges.iter().any(|range| range.contains(&head)))?;
        let mut segments = Vec::new();
        for units in ranges {
            let mut segment = Segment { units: units.clone(), layers: Vec::new(), head: Vec::new() };
            for unit in units.clone() {
                self.lower(unit, &mut table, if unit == head { &mut segment.head } else { &mut segment.layers })?;
            }
            segments.push(segment);
        }
        let (buffers, allocations) = table.finish();
        let Model { hidden, vocabulary, .. } = *self.model;
        Ok(Program { capacity: self.capacity, hidden, vocabulary, segments, scratch, buffers, allocations })
    }

    /// The weights and the cache of one unit. Each unit has allocations of its own, so these add up exactly.
    pub fn unit_bytes(self, unit: usize) -> Result<u64> {
        let mut table = Table::new(self.target);
        self.lower(unit, &mut table, &mut Vec::new())?;
        Ok(total_bytes(&table.finish().1))
    }

    /// The operations of one unit, for costing. Their buffer ids mean nothing.
    pub fn unit_ops(self, unit: usize) -> Result<Vec<Op>> {
        let mut ops = Vec::new();
        self.lower(unit, &mut Table::new(self.target), &mut ops)?;
        Ok(ops)
    }

    pub fn scratch_bytes(self, has_head: bool) -> Result<u64> {
        let mut table = Table::new(self.target);
        self.scratch(&mut table, has_head)?;
        Ok(total_bytes(&table.finish().1))
    }
}

fn total_bytes(allocations: &[Allocation]) -> u64 {
    allocations.iter().map(|allocation| allocation.bytes).sum()
}

impl Program {
    pub fn bytes(&self) -> u64 {
        total_bytes(&self.allocations)
    }

    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }
}
