//! The buffers that all of a program's blocks share.

use vkinfer_gguf::Format;

use super::memory::Table;
use super::{Blueprint, BufferId, Content, Home, Target};
use crate::error::{Error, Result};
use crate::layout::{
    ARRIVAL_COUNTERS, INBOX_ROWS, MAX_SLOTS, TILE_ROWS, TOP_K_WORDS, float_bytes, fused_parts_bytes, quantized_bytes,
    routes_bytes, split_bytes, tile_bytes,
};
use crate::{Batch, Layer, Linear};

/// Batches that a card can hold at once: one that runs, and the next.
pub const FRAMES: usize = 2;
/// Under a millisecond of a good link, yet long beside the cost of a submit.
pub const STREAMED_PIECE_BYTES: u64 = 8 << 20;
/// Loading copies weights through a 64th of their size in host memory, within these bounds.
const STAGING_BYTES: (u64, u64) = (64 << 10, 4 << 20);

#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    pub residual: BufferId,
    /// A block's first matmul input. It is no value of the arena, because the block before may write it.
    pub normalized: BufferId,
    /// The residual as it entered a parallel layer.
    pub layer_input: Option<BufferId>,
    pub extras: Option<BufferId>,
    /// The batch's rows and page tables, and its output rows, as the shaders read them.
    pub batch: BufferId,
    pub output_rows: BufferId,
    /// The rest are on a card alone, and only where the model or the plan has a use for them.
    pub routes: Option<BufferId>,
    pub codebooks: Option<BufferId>,
    /// For kernels whose workgroups join their results. Each ends with their counters. There are two so that two such
    /// kernels can run at once; attention takes the first.
    pub workspaces: Option<[BufferId; 2]>,
    pub peers: Option<PeerBuffers>,
}

/// What a rank needs for a peer-to-peer all-reduce, in which it keeps the residual instead of the host.
#[derive(Clone, Copy, Debug)]
pub struct PeerBuffers {
    /// For the partial sums of two rounds.
    pub inbox: BufferId,
    pub residual: BufferId,
    pub residual_scale: f32,
}

/// The host memory through which everything reaches a card and comes back. Offsets are in bytes.
///
/// Weights use all of it while loading. Streaming, which runs only when no batch does, has a layout of its own.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub buffer: BufferId,
    pub frames: [Frame; FRAMES],
    /// There is room for one turn of the output layer.
    pub logits: u64,
}

/// Where one batch in flight lies in the transfer buffer.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub batch: u64,
    pub output_rows: u64,
    pub extras: u64,
    /// On the way in, at each pause and on the way out.
    pub activations: u64,
}

/// For matmuls with weights that stay in host memory.
#[derive(Clone, Copy, Debug)]
pub struct Streaming {
    /// Weights arrive in one while the other is multiplied. The transfer buffer ends with room for two more, which the
    /// host fills in turn.
    pub pieces: [BufferId; 2],
    /// The input as floats, and later each piece's sums.
    pub floats: BufferId,
    pub quantized: BufferId,
}

/// What a device does beside running its layers.
#[derive(Clone, Copy)]
pub(super) struct Duties {
    pub has_output: bool,
    /// As in [`Blueprint::streaming_bytes`].
    pub streaming: Option<[u64; 3]>,
    /// As in [`Blueprint::staging_bytes`].
    pub staging: u64,
}

impl Blueprint<'_> {
    fn is_on_card(self) -> bool {
        self.target != Target::Host
    }

    /// The most that any segment has.
    fn extras_width(self) -> usize {
        self.model.extras_width().max(self.model.draft_head.as_ref().map_or(0, |_| 2 * self.model.hidden))
    }

    fn has_parallel_layers(self) -> bool {
        self.model.layers.iter().any(|layer| layer.is_parallel) && !self.model.is_shard()
    }

    /// Sized for the whole model, so that it does not depend on the range.
    pub(super) fn scratch(self, table: &mut Table) -> Result<Scratch> {
        let (model, rows, on_card) = (self.model, self.capacity.rows, self.is_on_card());
        let used = model.slots_per_row();
        if on_card && rows * used > MAX_SLOTS {
            return Err(Error::Unsupported(format!(
                "a card takes at most {} tokens of this model in one batch; lower --ubatch-size",
                MAX_SLOTS / used
            )));
        }
        let (mut has_codebooks, mut most_outputs) = (false, 0);
        for linear in model.linears() {
            has_codebooks |= !linear.format().codebook().is_empty();
            most_outputs = most_outputs.max(linear.outputs());
        }
        let codebook_words = Format::ALL.map(|format| format.codebook().len()).iter().sum();
        let codebooks = on_card && has_codebooks;
        let codebooks = codebooks.then(|| table.add(Home::Local, Content::Codebooks, float_bytes(1, codebook_words)));
        let residual = float_bytes(rows, model.hidden);

        let for_splits = split_bytes(most_outputs);
        let for_parts = model.attentions().map(|attention| fused_parts_bytes(rows, attention.heads));
        let workspaces = [for_parts.fold(for_splits, u64::max), for_splits];
        let [first, second] = workspaces.map(|bytes| bytes + float_bytes(1, ARRIVAL_COUNTERS));
        let mut add_if = |is_used: bool, bytes| is_used.then(|| table.add_scratch(bytes)).transpose();
        let (first, second) = (add_if(on_card, first)?, add_if(on_card, second)?);
        let has_peers = model.is_shard() && matches!(self.target, Target::Device { shares_memory: true, .. });
        // A group has at least two ranks.
        let peer_residual = add_if(has_peers, float_bytes(rows.min(INBOX_ROWS / 2), model.hidden))?;
        Ok(Scratch {
            layer_input: add_if(self.has_parallel_layers(), residual)?,
            extras: add_if(self.extras_width() > 0, float_bytes(rows, self.extras_width()))?,
            routes: add_if(on_card && used > 0, routes_bytes(rows * used))?,
            residual: table.add_scratch(residual)?,
            normalized: table.add_scratch(quantized_bytes(rows, model.hidden))?,
            batch: table.add_scratch(float_bytes(1, Batch::most_words(self.capacity)))?,
            output_rows: table.add_scratch(float_bytes(1, 2 + self.capacity.output_rows()))?,
            workspaces: first.zip(second).map(Into::into),
            codebooks,
            peers: peer_residual.map(|residual| PeerBuffers {
                inbox: table.add(Home::Shared, Content::Scratch, float_bytes(2 * INBOX_ROWS, model.hidden)),
                residual,
                residual_scale: model.residual_scale,
            }),
        })
    }

    /// The buffer for top-k lists, if a card gains by making them.
    pub(super) fn top_k_bytes(self) -> Option<u64> {
        let is_shorter = self.is_on_card() && self.model.logit_count() > TOP_K_WORDS;
        is_shorter.then(|| float_bytes(self.capacity.output_rows(), TOP_K_WORDS))
    }

    /// The bytes of a piece, of the floats and of their quantised form. A piece holds at least a tile of any matrix of
    /// the layers, and no more than the largest of them.
    pub(super) fn streaming_bytes(self) -> [u64; 3] {
        let rows = self.capacity.rows;
        let widen = |[piece, floats, quantized]: [u64; 3], linear: &Linear| {
            let tile = tile_bytes(linear.format(), linear.inputs());
            let whole = tile * linear.outputs().div_ceil(TILE_ROWS) as u64;
            [
                piece.max(whole.min(STREAMED_PIECE_BYTES).max(tile)),
                floats.max(float_bytes(rows, linear.inputs().max(linear.outputs()))),
                quantized.max(quantized_bytes(rows, linear.inputs())),
            ]
        };
        self.model.layers.iter().flat_map(Layer::linears).fold([0; 3], widen)
    }

    pub(super) fn staging_bytes(self) -> u64 {
        (self.model.weight_bytes() / 64).clamp(STAGING_BYTES.0, STAGING_BYTES.1)
    }

    pub(super) fn transfer(
        self,
        table: &mut Table,
        Duties { has_output, streaming, staging }: Duties,
    ) -> Option<Transfer> {
        let (model, capacity, mut end) = (self.model, self.capacity, 0);
        let mut take = |bytes: u64| {
            end += bytes;
            end - bytes
        };
        let planes = 1 + usize::from(self.has_parallel_layers());
        // A card that caches experts sends its routes through the second frame.
        let activations =
            float_bytes(planes * capacity.rows, model.hidden).max(routes_bytes(capacity.rows * model.slots_per_row()));
        let frames = [(); FRAMES].map(|()| Frame {
            batch: take(float_bytes(1, Batch::most_words(capacity))),
            output_rows: take(float_bytes(1, 2 + capacity.output_rows())),
            extras: take(float_bytes(capacity.rows, self.extras_width())),
            activations: take(activations),
        });
        let logits = take(if has_output { float_bytes(capacity.output_rows(), model.logit_count()) } else { 0 });
        self.is_on_card().then(|| {
            let for_streaming = streaming.map_or(0, |[piece, floats, _]| frames[0].output_rows + floats + 2 * piece);
            let buffer = table.add(Home::Transfer, Content::Scratch, end.max(for_streaming).max(staging));
            Transfer { buffer, frames, logits }
        })
    }
}
