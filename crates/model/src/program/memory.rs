//! The table of buffers, and how they are packed into allocations.

use vkinfer_gguf::{Format, Gguf, Tensor};

use super::{Matrix, Target};
use crate::Rope;
use crate::error::{Error, Result};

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
    /// A member's two [`Trays`](crate::tensor::Trays), where its driver can import them. Otherwise as `Transfer`.
    InputTray,
    OutputTray,
    /// The mapped model file.
    File,
}

#[derive(Clone, Debug)]
pub enum Content {
    Matrix(Matrix),
    Biases(Matrix),
    /// These tensors joined end to end, as `f32`.
    Floats(Vec<Tensor>),
    /// For this context.
    Turns(Rope, usize),
    /// Every format's, in order.
    Codebooks,
    /// Keys or values in pages, or recurrent state in slots.
    Cache,
    Scratch,
}

impl Content {
    /// The words of a small constant buffer.
    pub fn words(&self, file: &Gguf) -> Option<Vec<u32>> {
        match self {
            Content::Biases(matrix) => Some(matrix.biases(file).into_iter().map(f32::to_bits).collect()),
            Content::Floats(tensors) => {
                Some(tensors.iter().flat_map(|tensor| file.decode(tensor)).map(f32::to_bits).collect())
            }
            Content::Turns(rope, context) => Some(rope.turns(file, *context)),
            Content::Codebooks => Some(Format::ALL.map(Format::codebook).concat()),
            Content::Matrix(_) | Content::Cache | Content::Scratch => None,
        }
    }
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
