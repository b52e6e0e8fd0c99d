//! What one device runs: flat lists of operations, and a table of every buffer.
//!
//! A program is a pure function of its [`Blueprint`] and its ranges. Backends allocate from the table and from
//! nothing else, so a plan's bytes are the allocator's bytes.

mod arena;
mod blueprint;
mod fusion;
mod lower;
mod matrix;
mod memory;
mod ops;
mod scratch;

use std::ops::Range;

pub use blueprint::{Blueprint, Sizes};
pub use fusion::{dispatch_count, fusions};
pub use matrix::Matrix;
pub use memory::{Allocation, BUFFER_ALIGNMENT, Buffer, BufferId, Content, Home};
pub use ops::{
    ApplyRope, Attend, Combine, Convolve, Epilogue, ExpertCache, GatedNorm, HeadColumns, KvCache, LatentQueries,
    Matmul, MatmulInput, Normalize, Op, Quantize, Route, RowFunction, Rows, Rowwise, Scan, View,
};
pub use scratch::{FRAMES, Frame, PeerBuffers, STREAMED_PIECE_BYTES, Scratch, Streaming, Transfer};

use crate::{Batch, Capacity, Fault, LayerState, StateLocation};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize, serde::Serialize)]
pub enum Target {
    /// Matrices stay in the mapped file.
    Host,
    /// Matrices are repacked into device memory, in buffers of at most `max_binding` bytes.
    /// With `shares_memory`, a rank has the buffers of a peer-to-peer all-reduce.
    Device { max_binding: u64, shares_memory: bool },
}

impl Target {
    /// A card that keeps its memory to itself.
    pub const fn device(max_binding: u64) -> Target {
        Target::Device { max_binding, shares_memory: false }
    }
}

#[derive(Clone, Debug)]
pub struct Program {
    pub capacity: Capacity,
    pub hidden: usize,
    pub vocabulary: usize,
    /// Whether it is a tensor-parallel rank's.
    pub is_shard: bool,
    /// One for each range. Then, as far as it has them, one for the draft head, and one that joins all the ranges
    /// with the expert caches between them.
    pub segments: Vec<Segment>,
    /// For each of its layers, what that keeps of a sequence, and in which buffers.
    pub states: Vec<(LayerState, [BufferId; 2])>,
    pub scratch: Scratch,
    /// On a card.
    pub transfer: Option<Transfer>,
    pub streaming: Option<Streaming>,
    pub buffers: Vec<Buffer>,
    pub allocations: Vec<Allocation>,
}

/// A contiguous range of blocks.
#[derive(Clone, Debug)]
pub struct Segment {
    pub blocks: Range<usize>,
    /// The [planes](crate::Model::planes) of the activations that it takes, and of those that it gives.
    pub inputs: Vec<BufferId>,
    pub results: Vec<BufferId>,
    /// Floats in a row of [`Batch::extras`].
    pub extras_width: usize,
    /// Run over all of a batch's rows.
    pub layers: Vec<Op>,
    /// Set if the range ends with the output layer, unless this is a tensor-parallel rank without a share of it.
    pub output: Option<OutputOps>,
}

/// The output layer, which runs over a batch's output rows.
#[derive(Clone, Debug)]
pub struct OutputOps {
    pub ops: Vec<Op>,
    pub logits: BufferId,
    /// Where a card lists each row's largest logits.
    pub top_k: Option<BufferId>,
}

/// Saved bytes, after their buffer and their offset there.
pub type SavedRun<'a> = (BufferId, u64, &'a [u8]);

impl Segment {
    pub fn is_draft_head(&self) -> bool {
        self.blocks.is_empty()
    }

    /// Each layer that caches experts: its routing, and the operations on its slots.
    pub fn expert_caches(&self) -> impl Iterator<Item = (Route, ExpertCache, &[Op])> {
        self.layers.iter().enumerate().filter_map(|(index, op)| {
            let Op::Route(route) = op else { return None };
            Some((*route, route.cache?, self.layers[index + 1..].split(Op::leaves_slots).next()?))
        })
    }

    pub fn caches_experts(&self) -> bool {
        self.expert_caches().next().is_some()
    }
}

impl Program {
    pub fn bytes(&self) -> u64 {
        self.allocations.iter().map(|allocation| allocation.bytes).sum()
    }

    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }

    /// The floats of the activations that a segment takes for a batch, and of those that it gives.
    pub fn activation_floats(&self, segment: usize, batch: &Batch) -> [usize; 2] {
        let segment = &self.segments[segment];
        let [input, output] =
            [&segment.inputs, &segment.results].map(|planes| planes.len() * batch.rows.len() * self.hidden);
        [input, if segment.output.is_none() || batch.returns_activations { output } else { 0 }]
    }

    /// Refuses a batch that would take a kernel outside its buffers.
    pub fn check(&self, segment: usize, batch: &Batch) -> Result<(), Fault> {
        match batch.fits(self.capacity) && batch.extras.len() == batch.rows.len() * self.segments[segment].extras_width
        {
            true => Ok(()),
            false => Err(Fault::Internal("a batch does not fit the buffers that were planned".into())),
        }
    }

    /// Every run of bytes that holds this state, in the order in which it is saved.
    pub fn state_ranges(&self, location: &StateLocation) -> Result<Vec<(BufferId, Range<u64>)>, Fault> {
        let mut all = Vec::new();
        for (state, buffers) in &self.states {
            let ranges = state.ranges(self.capacity, location);
            let ranges = ranges.ok_or_else(|| Fault::Internal("a state lies outside the KV cache".into()))?;
            for (&buffer, ranges) in buffers.iter().zip(ranges) {
                all.extend(ranges.into_iter().map(|range| (buffer, range)));
            }
        }
        Ok(all)
    }

    /// The layer state that a buffer belongs to, and which of its two buffers it is.
    pub fn state_in(&self, id: BufferId) -> Option<(LayerState, usize)> {
        self.states.iter().find_map(|(state, buffers)| Some((*state, buffers.iter().position(|&buffer| buffer == id)?)))
    }

    /// Cuts saved state into its runs.
    pub fn saved_ranges<'a>(&self, location: &StateLocation, mut saved: &'a [u8]) -> Result<Vec<SavedRun<'a>>, Fault> {
        let run = |(buffer, range): (BufferId, Range<u64>)| {
            Some((buffer, range.start, saved.split_off(..(range.end - range.start) as usize)?))
        };
        let runs = self.state_ranges(location)?.into_iter().map(run).collect::<Option<Vec<_>>>();
        runs.filter(|_| saved.is_empty()).ok_or_else(|| Fault::Internal("saved state has another size".into()))
    }
}
