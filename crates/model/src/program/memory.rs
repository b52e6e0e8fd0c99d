//! The table of buffers, and how they are packed into allocations.

use std::ops::Range;

use vkinfer_gguf::{Format, Gguf, Tensor};

use super::Target;
use crate::Rope;
use crate::error::{Error, Result};
use crate::layout::{TILE_ROWS, tile_bytes};

/// The largest `minStorageBufferOffsetAlignment` that Vulkan allows.
const BUFFER_ALIGNMENT: u64 = 256;
/// The smallest `maxMemoryAllocationSize` that Vulkan allows. Only a single larger buffer exceeds it.
const MAX_ALLOCATION: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

#[derive(Clone, Debug)]
pub struct Buffer {
    pub allocation: usize,
    pub offset: u64,
    pub bytes: u64,
    pub content: Content,
}

#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub home: Home,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// The memory of whatever runs the program.
    Local,
    /// Host memory that the device can copy to and from.
    Transfer,
    /// The mapped model file.
    File,
}

#[derive(Clone, Debug)]
pub enum Content {
    Matrix(Matrix),
    /// This range of these tensors joined end to end, as `f32`.
    Floats(Vec<Tensor>, Range<usize>),
    Turns(Rope),
    /// Keys or values, in pages.
    Cache,
    Scratch,
}

impl Content {
    /// The words of a small constant buffer.
    pub fn words(&self, file: &Gguf) -> Option<Vec<u32>> {
        match self {
            Content::Floats(tensors, range) => {
                let joined = tensors.iter().flat_map(|tensor| file.decode(tensor));
                Some(joined.skip(range.start).take(range.len()).map(f32::to_bits).collect())
            }
            Content::Turns(rope) => Some(rope.turns(file)),
            Content::Matrix(_) | Content::Cache | Content::Scratch => None,
        }
    }
}

/// Rows of one or more tensors of one format and row length.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub sources: Vec<Tensor>,
    /// Tiles alternate between two sources. Otherwise the sources are stacked.
    pub paired: bool,
    /// Which rows of the stack, or of each of the pair.
    pub rows: Range<usize>,
}

impl Matrix {
    pub fn format(&self) -> Format {
        self.sources[0].format
    }

    pub fn columns(&self) -> usize {
        self.sources[0].columns()
    }

    /// Stored rows for each row of output.
    pub fn depth(&self) -> usize {
        if self.paired { 2 } else { 1 }
    }

    pub fn weights(&self) -> u64 {
        (self.rows.len() * self.depth()) as u64 * self.columns() as u64
    }

    pub fn tiles(&self) -> usize {
        self.rows.len().div_ceil(TILE_ROWS) * self.depth()
    }

    pub fn bytes(&self, target: Target) -> u64 {
        match target {
            Target::Host => self.format().bytes(self.weights() as usize) as u64,
            Target::Device { .. } => self.tiles() as u64 * tile_bytes(self.format(), self.columns()),
        }
    }

    /// The tensor and the row that a lane of a tile holds, or `None` for padding.
    pub fn source(&self, tile: usize, lane: usize) -> Option<(&Tensor, usize)> {
        let mut row = self.rows.start + tile / self.depth() * TILE_ROWS + lane;
        if row >= self.rows.end {
            return None;
        }
        if self.paired {
            return Some((&self.sources[tile % 2], row));
        }
        for tensor in &self.sources {
            if row < tensor.rows() {
                return Some((tensor, row));
            }
            row -= tensor.rows();
        }
        None
    }
}

/// The buffers that all of a program's operations share.
#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    pub residual: BufferId,
    pub prepared: BufferId,
    /// On a device, a small batch's prepared residual: a product writes one of the two while it reads the other.
    pub normalized: Option<BufferId>,
    pub wide: BufferId,
    pub queries: BufferId,
    /// The step's rows and page tables, and its picks, as the shaders read them.
    pub step: BufferId,
    pub picks: BufferId,
    /// On a device with the head, where shortlists are smaller than the logits.
    pub shortlists: Option<BufferId>,
    /// Carries weights while loading, then steps, activations and logits. The host has no need of one.
    pub transfer: Option<BufferId>,
    /// Streamed weights arrive in one of these while the other is multiplied. The transfer buffer ends with room for
    /// two more, which the host fills in turn.
    pub streamed: Option<[BufferId; 2]>,
}

pub(super) struct Table {
    target: Target,
    buffers: Vec<Buffer>,
    allocations: Vec<Allocation>,
    /// Allocations from this one on may still grow.
    open_from: usize,
}

impl Table {
    pub fn new(target: Target) -> Table {
        Table { target, buffers: Vec::new(), allocations: Vec::new(), open_from: 0 }
    }

    /// Later buffers go to new allocations.
    pub fn seal(&mut self) {
        self.open_from = self.allocations.len();
    }

    /// Adds a buffer whose size the user's settings decide, or says which setting to lower.
    pub fn add_bounded(
        &mut self,
        content: Content,
        bytes: u64,
        what: &'static str,
        remedy: &'static str,
    ) -> Result<BufferId> {
        match self.target {
            Target::Device { max_binding: limit } if bytes > limit => {
                Err(Error::BindingTooSmall { what, bytes, limit, remedy })
            }
            _ => Ok(self.add(Home::Local, content, bytes)),
        }
    }

    pub fn add(&mut self, home: Home, content: Content, bytes: u64) -> BufferId {
        let padded = match self.target {
            Target::Host => bytes,
            Target::Device { .. } => bytes.next_multiple_of(BUFFER_ALIGNMENT),
        };
        let has_room = |&index: &usize| {
            self.allocations[index].home == home && self.allocations[index].bytes + padded <= MAX_ALLOCATION
        };
        let allocation = (self.open_from..self.allocations.len()).find(has_room).unwrap_or_else(|| {
            self.allocations.push(Allocation { home, bytes: 0 });
            self.allocations.len() - 1
        });
        self.buffers.push(Buffer { allocation, offset: self.allocations[allocation].bytes, bytes, content });
        self.allocations[allocation].bytes += padded;
        BufferId(self.buffers.len() - 1)
    }

    pub fn finish(mut self) -> (Vec<Buffer>, Vec<Allocation>) {
        if self.target != Target::Host {
            // Drivers round allocations up to pages, and large ones to 2 MiB pages. Asking for that much keeps the
            // count honest.
            for Allocation { bytes, .. } in &mut self.allocations {
                *bytes = bytes.next_multiple_of(if *bytes >= 64 << 20 { 2 << 20 } else { 64 << 10 });
            }
        }
        (self.buffers, self.allocations)
    }
}
