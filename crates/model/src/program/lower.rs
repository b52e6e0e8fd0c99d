//! Turns units into operations and buffers.

use vkinfer_gguf::Tensor;

use super::memory::Table;
use super::{
    Attend, Blueprint, BufferId, Content, Finish, Home, Matrix, Normalize, Op, Product, Rotate, Scratch, Target,
};
use crate::error::{Error, Result};
use crate::layout::{MATVEC_ROWS, SHORTLIST_WORDS, TILE_ROWS, parts_bytes, prepared_bytes, tile_bytes};
use crate::{Attention, FeedForward, Layer, Linear, Norm, Unit};

/// Loading copies weights through a 64th of their size in host memory, within these bounds.
const STAGING_BYTES: (u64, u64) = (64 << 10, 4 << 20);
/// Under a millisecond of a good link, yet long beside the cost of a submit.
pub const STREAMED_PIECE_BYTES: u64 = 8 << 20;
/// Larger matrices are cut into several buffers, which keeps each allocation modest.
const MAX_MATRIX_BYTES: u64 = 1 << 30;

impl Blueprint<'_> {
    /// Sized for the widest layer of the whole model, so that it does not depend on the range.
    pub(super) fn scratch(self, table: &mut Table, has_head: bool) -> Result<Scratch> {
        let Blueprint { model, capacity, target, streams } = self;
        let floats = |rows: usize, width: usize| (rows * width * 4) as u64;
        let logits = if has_head { floats(capacity.picks(), model.vocabulary) } else { 0 };
        let (mut inputs, mut outputs, mut queries, mut parts) = (model.hidden, model.hidden, 0, 0);
        for layer in &model.layers {
            let (heads, inner) = (layer.mixer.heads, layer.feed_forward.up.weight.rows());
            inputs = inputs.max(inner).max(heads.query_width());
            outputs = outputs.max(inner).max(heads.projected_width());
            queries = queries.max(heads.query_width());
            parts = parts.max(parts_bytes(capacity.rows, heads));
        }
        let (residual, products) = (floats(capacity.rows, model.hidden), floats(capacity.rows, outputs));
        let step = ((1 + 2 * capacity.rows + capacity.pages()) * 4) as u64;
        let picks = ((2 + capacity.picks()) * 4) as u64;
        let piece = streams.then(|| self.streamed_piece_bytes());
        let mail = piece.map_or(residual.max(logits), |piece| products.max(logits) + 2 * piece);
        let staging =
            (model.matrices().map(|matrix| matrix.bytes).sum::<u64>() / 64).clamp(STAGING_BYTES.0, STAGING_BYTES.1);
        let mut add = |bytes| table.add_bounded(Content::Scratch, bytes, "one pass", "lower --ubatch-size");
        let on_device = target != Target::Host;
        let shortlists = on_device && has_head && model.vocabulary > SHORTLIST_WORDS;
        Ok(Scratch {
            residual: add(residual)?,
            prepared: add(prepared_bytes(capacity.rows, inputs))?,
            normalized: on_device.then(|| add(prepared_bytes(MATVEC_ROWS, model.hidden))).transpose()?,
            shortlists: shortlists.then(|| add(floats(capacity.picks(), SHORTLIST_WORDS))).transpose()?,
            wide: add(products.max(parts).max(logits))?,
            queries: add(floats(capacity.rows, queries))?,
            step: add(step)?,
            picks: add(picks)?,
            streamed: piece.map(|piece| Ok::<_, Error>([add(piece)?, add(piece)?])).transpose()?,
            transfer: on_device
                .then(|| table.add(Home::Transfer, Content::Scratch, (step + picks + mail).max(staging))),
        })
    }

    /// Holds at least a tile of any matrix of the layers, and no more than the largest of them.
    fn streamed_piece_bytes(self) -> u64 {
        let piece = |weight: &Tensor| {
            let tile = tile_bytes(weight.format, weight.columns());
            (tile * weight.rows().div_ceil(TILE_ROWS) as u64).min(STREAMED_PIECE_BYTES).max(tile)
        };
        self.model.layers.iter().flat_map(Layer::matrices).map(piece).max().unwrap_or(0)
    }

    pub(super) fn lower(self, unit: usize, table: &mut Table, ops: &mut Vec<Op>) -> Result<()> {
        table.seal();
        let mut lowering = Lowering { blueprint: self, table, ops };
        match self.model.unit(unit) {
            Unit::Mixer(attention) => lowering.attention(attention)?,
            Unit::FeedForward(feed_forward) => lowering.feed_forward(feed_forward),
            Unit::Head(head) => {
                let exact = lowering.normalize(&head.norm, &[&head.output], true);
                lowering.products(&[&head.output], Finish::Store, exact);
            }
        }
        Ok(())
    }
}

struct Lowering<'a> {
    blueprint: Blueprint<'a>,
    table: &'a mut Table,
    ops: &'a mut Vec<Op>,
}

fn is_exact(linear: &Linear) -> bool {
    linear.weight.format.is_float()
}

impl Lowering<'_> {
    fn attention(&mut self, attention: &Attention) -> Result<()> {
        let Attention { heads, rope, scale, output, .. } = attention;
        let projections = [&attention.query, &attention.key, &attention.value];
        let exact = self.normalize(&attention.norm, &projections, false);
        self.products(&projections, Finish::Store, exact);

        let cache_bytes = Unit::Mixer(attention).cache_bytes(self.blueprint.capacity) / 2;
        let mut cache =
            || self.table.add_bounded(Content::Cache, cache_bytes, "a layer's cache", "lower -c or --parallel");
        let (keys, values) = (cache()?, cache()?);
        let turns = self.table.add(Home::Local, Content::Turns(rope.clone()), (rope.dimensions / 2 * 4) as u64);
        let head_norms = attention.head_norms.as_ref().map(|[query, key]| {
            (self.floats(vec![query.weight.clone(), key.weight.clone()], 0..2 * heads.size), query.epsilon)
        });
        let (heads, rope, scale) = (*heads, rope.clone(), *scale);
        self.ops.push(Op::Rotate(Rotate { heads, rope, turns, head_norms, scale, keys, values }));
        self.ops.push(Op::Attend(Attend { heads, keys, values, exact: is_exact(output) }));
        self.products(&[output], Finish::Add, is_exact(output));
        Ok(())
    }

    fn feed_forward(&mut self, FeedForward { norm, gate, up, down }: &FeedForward) {
        let exact = self.normalize(norm, &[gate, up], false);
        let width = up.weight.rows();
        if self.can_join(gate, up) && gate.bias.is_none() {
            self.product(&[gate, up], Finish::GatePair, width, 0, exact);
        } else {
            self.products(&[gate], Finish::Store, exact);
            self.products(&[up], Finish::Gate, exact);
        }
        self.ops.push(Op::Prepare { width, exact: is_exact(down) });
        self.products(&[down], Finish::Add, is_exact(down));
    }

    /// Returns whether `readers` need the result exact.
    fn normalize(&mut self, norm: &Norm, readers: &[&Linear], picked: bool) -> bool {
        let exact = readers.iter().any(|linear| is_exact(linear));
        let weight = self.floats(vec![norm.weight.clone()], 0..norm.weight.values());
        self.ops.push(Op::Normalize(Normalize { weight, epsilon: norm.epsilon, picked, exact }));
        exact
    }

    fn floats(&mut self, tensors: Vec<Tensor>, range: std::ops::Range<usize>) -> BufferId {
        let bytes = (range.len() * 4) as u64;
        self.table.add(Home::Local, Content::Floats(tensors, range), bytes)
    }

    /// Joining matrices saves dispatches, but only repacking makes them adjacent.
    fn can_join(&self, first: &Linear, second: &Linear) -> bool {
        self.blueprint.target != Target::Host
            && first.weight.format == second.weight.format
            && first.bias.is_some() == second.bias.is_some()
    }

    /// Puts the outputs of `linears` side by side.
    fn products(&mut self, linears: &[&Linear], finish: Finish, exact: bool) {
        let rows = |linears: &[&Linear]| linears.iter().map(|linear| linear.weight.rows()).sum::<usize>();
        let mut column = 0;
        for joined in linears.chunk_by(|first, second| self.can_join(first, second)).collect::<Vec<_>>() {
            self.product(joined, finish, rows(linears), column, exact);
            column += rows(joined);
        }
    }

    /// One matrix made of `linears`, cut by rows into as many products as the binding limit requires.
    fn product(&mut self, linears: &[&Linear], finish: Finish, stride: usize, column: usize, exact: bool) {
        let target = self.blueprint.target;
        let sources: Vec<_> = linears.iter().map(|linear| linear.weight.clone()).collect();
        let biases: Option<Vec<_>> = linears.iter().map(|linear| linear.bias.clone()).collect();
        let paired = finish == Finish::GatePair;
        let rows = if paired { sources[0].rows() } else { sources.iter().map(Tensor::rows).sum() };
        let whole = Matrix { sources, paired, rows: 0..rows };
        let (home, part_rows) = match target {
            Target::Host => (Home::File, rows),
            Target::Device { max_binding } => {
                let tile_bytes = tile_bytes(whole.format(), whole.columns()) * whole.depth() as u64;
                let most_tiles = (max_binding.min(MAX_MATRIX_BYTES) / tile_bytes).max(1) as usize;
                let tiles = rows.div_ceil(TILE_ROWS);
                (Home::Local, tiles.div_ceil(tiles.div_ceil(most_tiles)) * TILE_ROWS)
            }
        };
        for start in (0..rows).step_by(part_rows) {
            let matrix = Matrix { rows: start..rows.min(start + part_rows), ..whole.clone() };
            let weights = self.table.add(home, Content::Matrix(matrix.clone()), matrix.bytes(target));
            let bias = biases.clone().map(|biases| self.floats(biases, matrix.rows.clone()));
            self.ops.push(Op::Product(Product {
                matrix,
                weights,
                bias,
                finish,
                stride,
                column: column + start,
                exact,
            }));
        }
    }
}
