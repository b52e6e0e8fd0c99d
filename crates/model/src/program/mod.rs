//! What one device runs: flat lists of fused operations, and a table of every buffer.
//!
//! A program is a pure function of its [`Blueprint`] and its ranges. Backends allocate from the table and from
//! nothing else, so a plan's bytes are the allocator's bytes.

mod lower;
mod matrix;
mod memory;
mod ops;
mod scratch;

use std::ops::Range;

pub use matrix::Matrix;
pub use memory::{Allocation, Buffer, BufferId, Content, Home};
pub use ops::{Absorb, Attend, Cache, Finish, Modulate, Normalize, Op, Origin, Product, Recur, Rotate, Route};
pub use scratch::{STREAMED_PIECE_BYTES, Scratch};

use crate::error::{Error, Result};
use crate::tensor::BranchKind;
use crate::{Capacity, Model, Unit};
use lower::Lowering;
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
    pub extras_width: usize,
    pub segments: Vec<Segment>,
    pub scratch: Scratch,
    pub buffers: Vec<Buffer>,
    pub allocations: Vec<Allocation>,
}

/// A contiguous range of units. In a member of a tensor group it is one branch of one unit, or the head.
#[derive(Clone, Debug)]
pub struct Segment {
    pub units: Range<usize>,
    pub branch: Option<BranchKind>,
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
        let holds = |unit: usize| ranges.iter().any(|range| range.contains(&unit));
        let mut lowering = Lowering::new(self);
        let scratch = self.scratch(&mut lowering.table, holds(head))?;
        let mut segments = Vec::new();
        for units in ranges {
            let mut segment = Segment::empty(units.clone());
            for unit in units.clone() {
                if let Unit::Mixer(mixer) = self.model.unit(unit)
                    && let Some(source) = mixer.shares().filter(|source| !holds(2 * source))
                {
                    return Err(Error::Unsupported(format!(
                        "layer {} cannot be parted from layer {source}, whose cache it reads",
                        unit / 2
                    )));
                }
                if self.model.is_member {
                    segments.extend(lowering.shares(unit)?);
                    continue;
                }
                let ops = if unit == head { &mut segment.head } else { &mut segment.layers };
                ops.extend(lowering.unit(unit)?);
            }
            segments.extend((!self.model.is_member).then_some(segment));
        }
        let (buffers, allocations) = lowering.table.finish();
        let (Model { hidden, vocabulary, .. }, extras_width) = (self.model, self.model.extras_width());
        Ok(Program {
            capacity: self.capacity,
            hidden: *hidden,
            vocabulary: *vocabulary,
            extras_width,
            segments,
            scratch,
            buffers,
            allocations,
        })
    }

    /// The weights and the cache of one unit. Each unit has allocations of its own, so these add up exactly.
    pub fn unit_bytes(self, unit: usize) -> Result<u64> {
        let mut lowering = Lowering::new(self);
        if self.model.is_member { lowering.shares(unit).map(drop) } else { lowering.unit(unit).map(drop) }?;
        Ok(total_bytes(&lowering.table.finish().1))
    }

    /// The operations of one unit, for costing. Their buffer ids mean nothing.
    pub fn unit_ops(self, unit: usize) -> Result<Vec<Op>> {
        Lowering::new(self).unit(unit)
    }

    pub fn scratch_bytes(self, has_head: bool) -> Result<u64> {
        let mut table = Table::new(self.target);
        self.scratch(&mut table, has_head)?;
        Ok(total_bytes(&table.finish().1))
    }
}

impl Segment {
    fn empty(units: Range<usize>) -> Segment {
        Segment { units, branch: None, layers: Vec::new(), head: Vec::new() }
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
