//! The table of buffers, and how they are packed into allocations.

use vkinfer_gguf::{Format, Gguf};

use super::{Matrix, Op, Target, arena};
use crate::error::{Error, Result};
use crate::layout::NOT_CACHED;
use crate::{Rope, Vector};

/// The largest `minStorageBufferOffsetAlignment` that Vulkan allows.
pub const BUFFER_ALIGNMENT: u64 = 256;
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
    /// A card's memory that other cards may be given to write to.
    Shared,
    /// Host memory that the device can copy to and from.
    Transfer,
    /// The mapped model file.
    File,
}

#[derive(Clone, Debug)]
pub enum Content {
    Matrix(Matrix),
    Biases(Matrix),
    Floats(Vector),
    /// For this context.
    Turns(Box<Rope>, usize),
    /// Every format's, in order.
    Codebooks,
    /// For each of so many experts, its place in a cache of this size, which starts with the first experts.
    ExpertPlaces(usize, usize),
    /// Keys or values in pages, or recurrent state in slots.
    State,
    /// Working space that all blocks use in turn.
    Scratch,
    /// An intermediate value of one block. It lies in the arena, where others take its bytes when it is dead.
    Value,
}

impl Content {
    /// Whether it is filled when the model is loaded.
    pub fn is_constant(&self) -> bool {
        !matches!(self, Content::State | Content::Scratch | Content::Value)
    }

    /// The words of a small constant buffer.
    pub fn words(&self, file: &Gguf) -> Option<Vec<u32>> {
        match self {
            Content::Biases(matrix) => Some(matrix.biases(file).into_iter().map(f32::to_bits).collect()),
            Content::Floats(vector) => Some(vector.decode(file).into_iter().map(f32::to_bits).collect()),
            Content::Turns(rope, context) => Some(rope.words(file, *context)),
            &Content::ExpertPlaces(count, cached) => {
                Some((0..count).map(|expert| if expert < cached { expert as u32 } else { NOT_CACHED }).collect())
            }
            Content::Codebooks => Some(Format::ALL.map(Format::codebook).concat()),
            Content::Matrix(_) | Content::State | Content::Scratch | Content::Value => None,
        }
    }
}

#[derive(Clone)]
pub(super) struct Table {
    target: Target,
    buffers: Vec<Buffer>,
    allocations: Vec<Allocation>,
    /// The allocations that may still grow.
    pub open: Vec<usize>,
    /// The values of the block being lowered, with their bytes.
    unplaced: Vec<(BufferId, u64)>,
    /// The most bytes that any block so far needs.
    pub arena_bytes: u64,
}

impl Table {
    pub fn new(target: Target) -> Table {
        Table {
            target,
            buffers: Vec::new(),
            allocations: Vec::new(),
            open: Vec::new(),
            unplaced: Vec::new(),
            arena_bytes: 0,
        }
    }

    /// Later buffers go to new allocations.
    pub fn seal(&mut self) {
        self.open.clear();
    }

    /// For a size that the user's settings decide. The error says which setting to lower.
    pub fn bounded(&self, bytes: u64, what: &'static str, remedy: &'static str) -> Result<u64> {
        match self.target {
            Target::Device { max_binding: limit, .. } if bytes > limit => {
                Err(Error::BindingTooSmall { what, bytes, limit, remedy })
            }
            _ => Ok(bytes),
        }
    }

    fn batch_bytes(&self, bytes: u64) -> Result<u64> {
        self.bounded(bytes.max(4), "one batch", "lower --ubatch-size")
    }

    pub fn add_scratch(&mut self, bytes: u64) -> Result<BufferId> {
        Ok(self.add(Home::Local, Content::Scratch, self.batch_bytes(bytes)?))
    }

    pub fn add_value(&mut self, bytes: u64) -> Result<BufferId> {
        let (id, bytes) = (BufferId(self.buffers.len()), self.batch_bytes(bytes)?);
        self.buffers.push(Buffer { allocation: usize::MAX, offset: 0, bytes, content: Content::Value });
        self.unplaced.push((id, bytes));
        Ok(id)
    }

    /// Gives their offsets to the values that were added for these operations.
    pub fn place_values(&mut self, ops: &[Op]) {
        let values = std::mem::take(&mut self.unplaced);
        for (offset, &(id, bytes)) in arena::place(&values, ops).into_iter().zip(&values) {
            self.buffers[id.0].offset = offset;
            self.arena_bytes = self.arena_bytes.max(offset + bytes);
        }
    }

    /// Adds two values that are live at once, and at no time with any block's.
    pub fn add_values_together(&mut self, [first, second]: [u64; 2]) -> Result<[BufferId; 2]> {
        let values = [self.add_value(first)?, self.add_value(second)?];
        self.unplaced.clear();
        self.buffers[values[1].0].offset = first.next_multiple_of(BUFFER_ALIGNMENT);
        self.arena_bytes = self.arena_bytes.max(self.buffers[values[1].0].offset + second);
        Ok(values)
    }

    /// Adds the arena, of at least [`Table::arena_bytes`], and moves every value into it.
    pub fn add_arena(&mut self, bytes: u64) -> Result<()> {
        if bytes > MAX_ALLOCATION {
            self.batch_bytes(bytes)?;
        }
        self.add(Home::Local, Content::Scratch, bytes.next_multiple_of(BUFFER_ALIGNMENT));
        if let Some(arena) = self.buffers.pop() {
            for value in self.buffers.iter_mut().filter(|buffer| matches!(buffer.content, Content::Value)) {
                (value.allocation, value.offset) = (arena.allocation, arena.offset + value.offset);
            }
        }
        Ok(())
    }

    pub fn add(&mut self, home: Home, content: Content, bytes: u64) -> BufferId {
        let is_packed = self.target == Target::Host && !matches!(content, Content::Scratch);
        let padded = if is_packed { bytes } else { bytes.next_multiple_of(BUFFER_ALIGNMENT) };
        let has_room = |&index: &usize| {
            self.allocations[index].home == home && self.allocations[index].bytes + padded <= MAX_ALLOCATION
        };
        let allocation = self.open.iter().copied().find(has_room).unwrap_or_else(|| {
            self.open.push(self.allocations.len());
            self.allocations.push(Allocation { home, bytes: 0 });
            self.allocations.len() - 1
        });
        self.buffers.push(Buffer { allocation, offset: self.allocations[allocation].bytes, bytes, content });
        self.allocations[allocation].bytes += padded;
        BufferId(self.buffers.len() - 1)
    }

    /// Drivers round allocations up to pages, and large ones to 2 MiB pages. Asking for that much keeps the count honest.
    fn rounded(&self, bytes: u64) -> u64 {
        match self.target {
            Target::Host => bytes,
            Target::Device { .. } => bytes.next_multiple_of(if bytes >= 64 << 20 { 2 << 20 } else { 64 << 10 }),
        }
    }

    /// Of the allocations since the last [`Table::seal`].
    pub fn open_bytes(&self) -> u64 {
        self.open.iter().map(|&index| self.rounded(self.allocations[index].bytes)).sum()
    }

    pub fn finish(self) -> (Vec<Buffer>, Vec<Allocation>) {
        let rounded = |&Allocation { home, bytes }| Allocation { home, bytes: self.rounded(bytes) };
        let allocations = self.allocations.iter().map(rounded).collect();
        (self.buffers, allocations)
    }
}
