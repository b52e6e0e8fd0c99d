//! The buffers that all of a program's operations share.

use vkinfer_gguf::Format;

use super::memory::Table;
use super::{Blueprint, BufferId, Content, Home, Target};
use crate::error::{Error, Result};
use crate::layout::{
    ARRIVAL_COUNTERS, MATVEC_ROWS, MAX_SLOTS, SHORTLIST_WORDS, SLOT_PADDING, TILE_ROWS, fused_parts_bytes, parts_bytes,
    prepared_bytes, routes_bytes, split_bytes, tile_bytes,
};
use crate::{Layer, Linear, Mixer, Step};

/// Loading copies weights through a 64th of their size in host memory, within these bounds.
const STAGING_BYTES: (u64, u64) = (64 << 10, 4 << 20);
/// Under a millisecond of a good link, yet long beside the cost of a submit.
pub const STREAMED_PIECE_BYTES: u64 = 8 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Scratch {
    pub residual: BufferId,
    pub prepared: BufferId,
    /// On a device, a small batch's prepared residual: a product writes one of the two while it reads the other.
    pub normalized: Option<BufferId>,
    pub wide: BufferId,
    /// On a device it is also the workspace of kernels whose workgroups join their results, and ends with their counters.
    pub queries: BufferId,
    pub side: BufferId,
    /// The step's rows and page tables, and its picks, as the shaders read them.
    pub step: BufferId,
    pub picks: BufferId,
    /// The rest are on a device alone, and only where the model or the plan has a use for them.
    pub extras: Option<BufferId>,
    pub routes: Option<BufferId>,
    pub codebooks: Option<BufferId>,
    pub shortlists: Option<BufferId>,
    /// Carries weights while loading, then steps, activations and logits.
    pub transfer: Option<BufferId>,
    /// Streamed weights arrive in one of these while the other is multiplied. The transfer buffer ends with room for
    /// two more, which the host fills in turn.
    pub streamed: Option<[BufferId; 2]>,
    /// In a member of a tensor group: its input and its output.
    pub trays: Option<[BufferId; 2]>,
}

/// The most floats in a row of each buffer, over all layers.
#[derive(Default)]
struct Widths {
    inputs: usize,
    outputs: usize,
    queries: usize,
    side: usize,
    /// Of a slot's inputs and outputs, and the most slots for a token.
    slot: usize,
    used: usize,
}

impl Widths {
    fn widen(mut self, Layer { mixer, feed_forward }: &Layer) -> Widths {
        let (queries, side) = match mixer {
            Mixer::Attention(attention) => (attention.query.outputs(), 0),
            Mixer::DeltaNet(delta_net) => (delta_net.heads.convolved_width(), delta_net.heads.value_width()),
        };
        (self.queries, self.side) = (self.queries.max(queries), self.side.max(side));
        let linears = mixer.linears();
        self.outputs = self.outputs.max(linears[..linears.len() - 1].iter().map(|linear| linear.outputs()).sum());
        for linear in linears.into_iter().chain(feed_forward.linears()) {
            (self.inputs, self.outputs) = (self.inputs.max(linear.inputs()), self.outputs.max(linear.outputs()));
        }
        if let Some(experts) = &feed_forward.experts {
            (self.slot, self.used) =
                (self.slot.max(experts.mlp.up.inputs()).max(experts.mlp.up.outputs()), self.used.max(experts.used));
            self.outputs = self.outputs.max(experts.count() + 1);
            self.side = self.side.max(feed_forward.dense.as_ref().map_or(0, |dense| dense.down.outputs()));
        }
        self.side = self.side.max(feed_forward.layer_input.as_ref().map_or(0, |input| input.gate.outputs()));
        self
    }
}

impl Blueprint<'_> {
    /// Sized for the widest layer of the whole model, so that it does not depend on the range.
    pub(super) fn scratch(self, table: &mut Table, has_head: bool) -> Result<Scratch> {
        let Blueprint { model, capacity, target, streams } = self;
        let (widths, on_device) = (model.layers.iter().fold(Widths::default(), Widths::widen), target != Target::Host);
        let (rows, slots) = (capacity.rows, capacity.rows * widths.used);
        if on_device && slots > MAX_SLOTS {
            return Err(Error::Unsupported(format!(
                "a card takes at most {} tokens of this model in one pass; lower --ubatch-size",
                MAX_SLOTS / widths.used
            )));
        }
        let floats = |rows: usize, width: usize| 4 * rows as u64 * width as u64;
        let logits = if has_head { floats(capacity.picks(), model.vocabulary) } else { 0 };
        let parts = model.attentions().map(|attention| parts_bytes(rows, attention.heads)).max().unwrap_or(0);
        let (residual, products, extras) =
            (floats(rows, model.hidden), floats(rows, widths.outputs), floats(rows, model.extras_width()));
        let fused_parts = model.attentions().map(|attention| fused_parts_bytes(rows, attention.heads));
        let queries = match floats(rows, widths.queries) {
            bytes if on_device => {
                fused_parts.fold(bytes.max(split_bytes(widths.outputs)), u64::max) + floats(1, ARRIVAL_COUNTERS)
            }
            bytes => bytes,
        };
        let prepared = prepared_bytes(rows, widths.inputs).max(prepared_bytes(slots + SLOT_PADDING, widths.slot));
        let normalized = prepared_bytes(MATVEC_ROWS * (1 + widths.used), model.hidden);
        let (step, picks) = (floats(1, Step::most_words(capacity)), floats(1, 2 + capacity.picks()));
        let piece = streams.then(|| self.streamed_piece_bytes());
        let mail = piece.map_or(residual.max(logits), |piece| products.max(logits) + 2 * piece);
        let staging = (model.weight_bytes() / 64).clamp(STAGING_BYTES.0, STAGING_BYTES.1);
        let codebooks =
            (on_device && model.linears().any(|linear| !linear.format().codebook().is_empty())).then(|| {
                table.add(
                    Home::Local,
                    Content::Codebooks,
                    floats(1, Format::ALL.map(|format| format.codebook().len()).iter().sum()),
                )
            });
        let mut add = |bytes: u64| table.add_bounded(Content::Scratch, bytes.max(4), "one pass", "lower --ubatch-size");
        let shortlists = on_device && has_head && model.vocabulary > SHORTLIST_WORDS;
        Ok(Scratch {
            residual: add(residual)?,
            prepared: add(prepared)?,
            normalized: on_device.then(|| add(normalized)).transpose()?,
            shortlists: shortlists.then(|| add(floats(capacity.picks(), SHORTLIST_WORDS))).transpose()?,
            wide: add(products.max(floats(slots, widths.slot)).max(parts).max(logits))?,
            queries: add(queries)?,
            side: add(floats(rows, widths.side))?,
            step: add(step)?,
            picks: add(picks)?,
            extras: (on_device && extras > 0).then(|| add(extras)).transpose()?,
            routes: (on_device && slots > 0).then(|| add(routes_bytes(slots))).transpose()?,
            codebooks,
            streamed: piece.map(|piece| Ok::<_, Error>([add(piece)?, add(piece)?])).transpose()?,
            transfer: on_device
                .then(|| table.add(Home::Transfer, Content::Scratch, (step + picks + extras + mail).max(staging))),
            trays: (on_device && model.is_member)
                .then(|| [Home::InputTray, Home::OutputTray].map(|home| table.add(home, Content::Scratch, residual))),
        })
    }

    /// Holds at least a tile of any matrix of the layers, and no more than the largest of them.
    fn streamed_piece_bytes(self) -> u64 {
        let piece = |linear: &Linear| {
            let tile = tile_bytes(linear.format(), linear.inputs());
            (tile * linear.outputs().div_ceil(TILE_ROWS) as u64).min(STREAMED_PIECE_BYTES).max(tile)
        };
        self.model.layers.iter().flat_map(Layer::linears).map(piece).max().unwrap_or(0)
    }
}
