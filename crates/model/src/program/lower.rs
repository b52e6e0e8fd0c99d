//! Turns units into operations and buffers.

use std::collections::HashMap;

use vkinfer_gguf::Tensor;

use super::memory::Table;
use super::{
    Absorb, Attend, Blueprint, BufferId, Cache, Content, Finish, Home, Matrix, Modulate, Normalize, Op, Origin,
    Product, Recur, Rotate, Route, Segment, Target,
};
use crate::error::Result;
use crate::layout::{TILE_ROWS, tile_bytes};
use crate::tensor::BranchKind;
use crate::{Activation, Attention, DeltaNet, FeedForward, LayerInput, Linear, Mixer, Mlp, Norm, Unit};

/// Larger matrices are cut into several buffers, which keeps each allocation modest.
const MAX_MATRIX_BYTES: u64 = 1 << 30;

pub(super) struct Lowering<'a> {
    blueprint: Blueprint<'a>,
    pub table: Table,
    /// The keys and values of each layer so far.
    caches: HashMap<usize, [BufferId; 2]>,
    ops: Vec<Op>,
}

fn is_exact(linear: &Linear) -> bool {
    linear.format().is_float()
}

fn outputs(linears: &[&Linear]) -> usize {
    linears.iter().map(|linear| linear.outputs()).sum()
}

impl<'a> Lowering<'a> {
    pub fn new(blueprint: Blueprint<'a>) -> Self {
        Lowering { blueprint, table: Table::new(blueprint.target), caches: HashMap::new(), ops: Vec::new() }
    }

    pub fn unit(&mut self, unit: usize) -> Result<Vec<Op>> {
        self.table.seal();
        match self.blueprint.model.unit(unit) {
            Unit::Mixer(mixer @ Mixer::Attention(attention)) => {
                // Alone, as when it is measured, a layer that shares a cache has none to name.
                let cache = match mixer.shares() {
                    Some(layer) => self.caches.get(&layer).copied().unwrap_or([BufferId(usize::MAX); 2]),
                    None => self.cache(mixer)?,
                };
                self.caches.insert(unit / 2, cache);
                self.attention(attention, cache)?;
            }
            Unit::Mixer(mixer @ Mixer::DeltaNet(delta_net)) => {
                let state = self.cache(mixer)?;
                self.delta_net(delta_net, state)?;
            }
            Unit::FeedForward(feed_forward) => self.feed_forward(feed_forward, unit / 2)?,
            Unit::Head(head) => self.project(&head.norm, &[&head.output])?,
        }
        Ok(std::mem::take(&mut self.ops))
    }

    /// What a member of a tensor group has of a unit.
    pub fn shares(&mut self, unit: usize) -> Result<Vec<Segment>> {
        let (model, empty, mut segments) = (self.blueprint.model, Segment::empty(unit..unit + 1), Vec::new());
        if matches!(model.unit(unit), Unit::Head(_)) && model.vocabulary > 0 {
            return Ok(vec![Segment { head: self.unit(unit)?, ..empty }]);
        }
        self.table.seal();
        for kind in model.branches(unit).into_iter().map(|branch| branch.kind) {
            let whole = &model.layers[unit / 2].feed_forward;
            let mut part = FeedForward::default();
            match kind {
                BranchKind::Mixer => self.ops = self.unit(unit)?,
                BranchKind::Dense => part.dense = whole.dense.clone(),
                BranchKind::Experts => {
                    (part.dense, part.experts) =
                        (whole.dense.clone().filter(|_| whole.is_one_sum()), whole.experts.clone());
                }
                BranchKind::LayerInput => part.layer_input = whole.layer_input.clone(),
            }
            self.feed_forward(&part, unit / 2)?;
            segments.push(Segment { branch: Some(kind), layers: std::mem::take(&mut self.ops), ..empty.clone() });
        }
        Ok(segments)
    }

    fn cache(&mut self, mixer: &Mixer) -> Result<[BufferId; 2]> {
        let [first, second] = mixer.cache_bytes(self.blueprint.capacity);
        let mut add =
            |bytes| self.table.add_bounded(Content::Cache, bytes, "a layer's cache", "lower -c or --parallel");
        Ok([add(first)?, add(second)?])
    }

    fn attention(&mut self, attention: &Attention, [keys, values]: [BufferId; 2]) -> Result<()> {
        let Attention { heads, gated, normalizes_values, scale, temperature, .. } = *attention;
        let (projections, rope, capacity) = (attention.projections(), attention.rope.clone(), self.blueprint.capacity);
        self.project(&attention.norm, &projections)?;
        let cache = Cache { keys, values, window: attention.window.map(|tokens| capacity.window(tokens)) };
        let turns = self.table.add(
            Home::Local,
            Content::Turns(rope.clone(), capacity.context),
            (rope.dimensions / 2 * 4) as u64,
        );
        let head_norms = attention
            .head_norms
            .as_ref()
            .map(|[query, key]| (self.floats([&query.weight, &key.weight]), query.epsilon));
        let (sources, sinks) = (projections.len() - 1, attention.sinks.as_ref().map(|sinks| self.floats([sinks])));
        let rotate =
            Rotate { heads, gated, sources, rope, turns, head_norms, normalizes_values, scale, temperature, cache };
        self.ops.push(Op::Rotate(rotate.into()));
        self.ops.push(Op::Attend(Attend { heads, gated, cache, sinks, exact: is_exact(&attention.output) }));
        self.add(&attention.output, attention.post_norm.as_ref(), None)
    }

    fn delta_net(&mut self, delta_net: &DeltaNet, [state, history]: [BufferId; 2]) -> Result<()> {
        let (heads, epsilon) = (delta_net.heads, delta_net.head_norm.epsilon);
        self.project(&delta_net.norm, &Vec::from_iter(&delta_net.projections))?;
        let constants =
            self.floats([&delta_net.convolution, &delta_net.decay_bias, &delta_net.decay].into_iter().flatten());
        self.ops.push(Op::Recur(Recur { heads, constants, epsilon, state, history }));
        let modulate = self.modulation(&delta_net.head_norm, Activation::Silu, &delta_net.output);
        self.ops.push(Op::Modulate(Modulate { stride: heads.projected_width(), column: heads.channels(), ..modulate }));
        self.add(&delta_net.output, None, None)
    }

    fn modulation(&mut self, norm: &Norm, activation: Activation, reader: &Linear) -> Modulate {
        let (width, size, weight, exact) =
            (reader.inputs(), norm.weight.values(), self.floats([&norm.weight]), is_exact(reader));
        Modulate {
            width,
            size,
            weight,
            epsilon: norm.epsilon,
            activation,
            stride: width,
            column: 0,
            extras: None,
            exact,
        }
    }

    fn feed_forward(&mut self, feed_forward: &FeedForward, layer: usize) -> Result<()> {
        let FeedForward { dense, experts, post_norm, layer_input, scale } = feed_forward;
        let factor = scale.as_ref().filter(|_| layer_input.is_none());
        if let Some(dense) = dense {
            self.activate(dense)?;
            match experts {
                Some(_) => self.whole(&dense.down, Finish::Aside)?,
                None => self.add(&dense.down, post_norm.as_ref(), factor)?,
            }
        }
        if let Some(experts) = experts {
            self.project(&experts.router_norm, &experts.routers())?;
            let (scales, gates_side) =
                (experts.scales.as_ref().map(|scales| self.floats([scales])), experts.dense_gate.is_some());
            self.ops.push(Op::Route(Route {
                count: experts.count(),
                used: experts.used,
                sharpness: experts.sharpness,
                scales,
                gates_side,
            }));
            self.activate(&experts.mlp)?;
            self.whole(&experts.mlp.down, Finish::Store)?;
            let side_norm = dense.as_ref().and_then(|dense| dense.post_norm.as_ref());
            self.absorb(dense.is_some(), [experts.mlp.post_norm.as_ref(), side_norm, post_norm.as_ref()], factor);
        }
        layer_input.as_ref().map_or(Ok(()), |input| self.layer_input(input, layer, scale.as_ref()))
    }

    /// Up to the input of the down projection.
    fn activate(&mut self, Mlp { norm, gate, up, down, activation, .. }: &Mlp) -> Result<()> {
        let (width, exact) = (up.outputs(), is_exact(gate) || is_exact(up));
        self.normalize(norm, exact);
        if self.can_join(gate, up) {
            self.product(&[gate, up], Finish::GatePair(*activation), width, 0, exact)?;
        } else {
            self.product(&[gate], Finish::Store, width, 0, exact)?;
            self.product(&[up], Finish::Gate(*activation), width, 0, exact)?;
        }
        self.ops.push(Op::Prepare { from: Origin::Wide, width, exact: is_exact(down) });
        Ok(())
    }

    fn layer_input(&mut self, input: &LayerInput, layer: usize, factor: Option<&Tensor>) -> Result<()> {
        let width = self.blueprint.model.hidden;
        for (from, linear, finish) in
            [(Origin::Embedding, &input.projection, Finish::Aside), (Origin::Residual, &input.gate, Finish::Store)]
        {
            self.ops.push(Op::Prepare { from, width, exact: is_exact(linear) });
            self.whole(linear, finish)?;
        }
        let modulate = self.modulation(&input.norm, Activation::Gelu, &input.output);
        self.ops.push(Op::Modulate(Modulate { extras: Some(width + layer * modulate.width), ..modulate }));
        self.add(&input.output, Some(&input.post_norm), factor)
    }

    /// The last product of a branch, and its way into the residual.
    fn add(&mut self, linear: &Linear, post_norm: Option<&Norm>, factor: Option<&Tensor>) -> Result<()> {
        if self.blueprint.model.is_member {
            return self.whole(linear, Finish::Replace);
        }
        if post_norm.is_none() && factor.is_none() {
            return self.whole(linear, Finish::Add(self.blueprint.model.residual_scale));
        }
        self.whole(linear, Finish::Store)?;
        self.absorb(false, [post_norm, None, None], factor);
        Ok(())
    }

    fn absorb(&mut self, has_side: bool, norms: [Option<&Norm>; 3], factor: Option<&Tensor>) {
        let (model, mut tensors) = (self.blueprint.model, Vec::new());
        let (replaces, norms) = (model.is_member, norms.map(|norm| norm.filter(|_| !model.is_member)));
        let scale = if replaces { 1.0 } else { model.residual_scale };
        let epsilon = norms.iter().flatten().next().map_or(0.0, |norm| norm.epsilon);
        let mut place = |tensor| {
            tensors.push(tensor);
            (tensors.len() - 1) * model.hidden
        };
        let (norms, factor) = (norms.map(|norm| norm.map(|norm| place(&norm.weight))), factor.map(&mut place));
        let constants = (!tensors.is_empty()).then(|| self.floats(tensors));
        self.ops.push(Op::Absorb(Absorb { has_side, constants, norms, epsilon, scale, factor, replaces }));
    }

    fn normalize(&mut self, norm: &Norm, exact: bool) {
        let weight = self.floats([&norm.weight]);
        self.ops.push(Op::Normalize(Normalize { weight, epsilon: norm.epsilon, exact }));
    }

    /// Puts the outputs of `linears` side by side. Float matrices get an input of their own, or a few small ones would
    /// keep the others from their integer kernels.
    fn project(&mut self, norm: &Norm, linears: &[&Linear]) -> Result<()> {
        let mut column = 0;
        for alike in linears.chunk_by(|first, second| is_exact(first) == is_exact(second)) {
            self.normalize(norm, is_exact(alike[0]));
            for joined in alike.chunk_by(|first, second| self.can_join(first, second)).collect::<Vec<_>>() {
                self.product(joined, Finish::Store, outputs(linears), column, is_exact(alike[0]))?;
                column += outputs(joined);
            }
        }
        Ok(())
    }

    fn floats<'t>(&mut self, tensors: impl IntoIterator<Item = &'t Tensor>) -> BufferId {
        let tensors: Vec<_> = tensors.into_iter().cloned().collect();
        let bytes = 4 * tensors.iter().map(Tensor::values).sum::<usize>() as u64;
        self.table.add(Home::Local, Content::Floats(tensors), bytes)
    }

    /// Joining matrices saves dispatches, but only repacking makes them adjacent.
    fn can_join(&self, first: &Linear, second: &Linear) -> bool {
        self.blueprint.target != Target::Host && first.format() == second.format()
    }

    /// One matrix that has its input to itself.
    fn whole(&mut self, linear: &Linear, finish: Finish) -> Result<()> {
        self.product(&[linear], finish, linear.outputs(), 0, is_exact(linear))
    }

    /// One matrix made of `linears`, cut by rows into as many products as the binding limit requires.
    fn product(
        &mut self,
        linears: &[&Linear],
        finish: Finish,
        stride: usize,
        column: usize,
        exact: bool,
    ) -> Result<()> {
        let (target, paired) = (self.blueprint.target, matches!(finish, Finish::GatePair(_)));
        let rows = if paired { linears[0].outputs() } else { outputs(linears) };
        let whole = Matrix { sources: linears.iter().copied().cloned().collect(), paired, rows: 0..rows };
        let part_rows = match target {
            Target::Host => rows,
            Target::Device { max_binding } => {
                let tile_bytes = tile_bytes(whole.format(), whole.columns()) * (whole.depth() * whole.experts()) as u64;
                let most_tiles = (max_binding.min(MAX_MATRIX_BYTES) / tile_bytes).max(1) as usize;
                let tiles = rows.div_ceil(TILE_ROWS);
                tiles.div_ceil(tiles.div_ceil(most_tiles)) * TILE_ROWS
            }
        };
        for start in (0..rows).step_by(part_rows) {
            let matrix = Matrix { rows: start..rows.min(start + part_rows), ..whole.clone() };
            let (content, bytes) = (Content::Matrix(matrix.clone()), matrix.bytes(target));
            let weights = match target {
                Target::Host if linears[0].has_whole_rows() => self.table.add(Home::File, content, bytes),
                // Parts of rows would break the streams in which the processor reads, so they are copied together.
                Target::Host => self.table.add(Home::Local, content, bytes),
                Target::Device { .. } => {
                    self.table.add_bounded(content, bytes, "64 rows of a matrix", "use a smaller quantisation")?
                }
            };
            let bias_bytes = 4 * (matrix.experts() * matrix.depth() * matrix.rows.len()) as u64;
            let has_bias = linears.iter().any(|linear| linear.bias.is_some());
            let bias = has_bias.then(|| self.table.add(Home::Local, Content::Biases(matrix.clone()), bias_bytes));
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
        Ok(())
    }
}
