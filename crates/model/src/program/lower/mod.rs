//! Turns blocks into operations and buffers.

mod draft_head;
mod matmul;

use std::collections::HashMap;

use vkinfer_gguf::Tensor;

use super::memory::Table;
use super::{
    ApplyRope, Attend, Blueprint, BufferId, Combine, Content, DeltaRule, Epilogue, GatedNorm, Home, KvCache,
    MatmulInput, Normalize, Op, Quantize, Route, Scratch,
};
use crate::error::Result;
use crate::layout::{SLOT_PADDING, float_bytes, parts_bytes, quantized_bytes};
use crate::{
    Activation, Attention, Block, BranchKind, DeltaNet, Experts, FeedForward, LayerInput, LayerState, Linear, Mixer,
    Mlp, Norm, Window,
};

pub(super) struct Lowering<'a> {
    blueprint: Blueprint<'a>,
    pub table: Table,
    pub scratch: Scratch,
    pub states: Vec<(LayerState, [BufferId; 2])>,
    /// The keys and values of each layer so far.
    kv_caches: HashMap<usize, [BufferId; 2]>,
    /// The remaining fields describe the block being lowered.
    ops: Vec<Op>,
    /// The buffer that the block's norms read.
    input: BufferId,
    rows: usize,
    /// Of the residual.
    hidden: usize,
    /// Set from a route to the end of its experts: the slots for each row.
    experts_used: Option<usize>,
}

fn is_exact(linear: &Linear) -> bool {
    linear.format().is_float()
}

impl<'a> Lowering<'a> {
    pub fn new(blueprint: Blueprint<'a>) -> Result<Self> {
        let mut table = Table::new(blueprint.target);
        let scratch = blueprint.scratch(&mut table)?;
        let (states, kv_caches, ops) = Default::default();
        let (input, rows) = (scratch.residual, blueprint.capacity.rows);
        Ok(Lowering {
            blueprint,
            table,
            scratch,
            states,
            kv_caches,
            ops,
            input,
            rows,
            hidden: blueprint.model.hidden,
            experts_used: None,
        })
    }

    /// The block's buffers go to allocations of their own.
    pub fn block(&mut self, index: usize) -> Result<Vec<Op>> {
        let Blueprint { model, capacity, .. } = self.blueprint;
        self.table.seal();
        self.input = self.scratch.layer_input.filter(|_| model.planes(index) > 1).unwrap_or(self.scratch.residual);
        self.rows = capacity.rows;
        match (model.block(index), &model.all_reduces) {
            (Block::Output(_), _) if model.vocabulary == 0 => {}
            (Block::Output(output), _) => {
                self.rows = capacity.output_rows();
                self.project(&output.norm, &[&output.linear])?;
            }
            (_, Some(all_reduces)) => all_reduces[index].iter().try_for_each(|&kind| self.branch(index, kind))?,
            (Block::Mixer(mixer), None) => self.mixer(mixer, index / 2)?,
            (Block::FeedForward(feed_forward), None) => self.feed_forward(feed_forward, index / 2)?,
        }
        Ok(self.end_block())
    }

    fn end_block(&mut self) -> Vec<Op> {
        self.table.place_values(&self.ops);
        std::mem::take(&mut self.ops)
    }

    /// A tensor-parallel rank's share of one branch, and its all-reduce.
    fn branch(&mut self, block: usize, kind: BranchKind) -> Result<()> {
        let (model, layer) = (self.blueprint.model, block / 2);
        let has_share = model.branches(block).iter().any(|branch| branch.kind == kind);
        let whole = &model.layers[layer].feed_forward;
        let mut part = FeedForward::default();
        match kind {
            _ if !has_share => {}
            BranchKind::Mixer => self.mixer(&model.layers[layer].mixer, layer)?,
            BranchKind::Dense => part.dense = whole.dense.clone(),
            BranchKind::Experts => {
                part.dense = whole.dense.clone().filter(|_| whole.is_one_sum());
                part.experts = whole.experts.clone();
            }
            BranchKind::LayerInput => part.layer_input = whole.layer_input.clone(),
        }
        self.feed_forward(&part, layer)?;
        self.ops.push(Op::AllReduce { has_share });
        Ok(())
    }

    fn mixer(&mut self, mixer: &Mixer, layer: usize) -> Result<()> {
        let buffers = match mixer.state() {
            LayerState::SharedWith(source) => self.kv_caches[&source],
            state => {
                let mut add = |bytes| -> Result<BufferId> {
                    let bytes = self.table.bounded(bytes, "a layer's KV cache", "lower -c or --parallel")?;
                    Ok(self.table.add(Home::Local, Content::State, bytes))
                };
                let [first, second] = state.bytes(self.blueprint.capacity);
                let buffers = [add(first)?, add(second)?];
                self.states.push((state, buffers));
                buffers
            }
        };
        self.kv_caches.insert(layer, buffers);
        let (norm, projections) = match mixer {
            Mixer::Attention(attention) => (&attention.norm, attention.projections()),
            Mixer::DeltaNet(delta_net) => (&delta_net.norm, delta_net.projections.iter().collect()),
        };
        let projected = self.project(norm, &projections)?;
        if let Some(output) = self.scratch.layer_input.filter(|_| self.blueprint.model.planes(2 * layer + 1) > 1) {
            self.ops.push(Op::Copy { input: self.scratch.residual, output });
        }
        match mixer {
            Mixer::Attention(attention) => self.attention(attention, projected, buffers),
            Mixer::DeltaNet(delta_net) => self.delta_net(delta_net, projected, buffers),
        }
    }

    fn attention(&mut self, attention: &Attention, input: BufferId, [keys, values]: [BufferId; 2]) -> Result<()> {
        let Attention { heads, gated, normalizes_values, scale, temperature, .. } = *attention;
        let (rope, capacity) = (attention.rope.clone(), self.blueprint.capacity);
        // The token at the offset position takes a place in the window, though it has no entry.
        let position_offset = attention.position_offset;
        let window = |tokens| Window { tokens: tokens - position_offset as usize, ..capacity.window(tokens) };
        let cache = KvCache { keys, values, window: attention.window.map(window) };
        let turns = Content::Turns(rope.clone(), capacity.context);
        let turns = self.table.add(Home::Local, turns, float_bytes(1, rope.dimensions / 2));
        let head_norms = attention.head_norms.as_ref();
        let head_norms = head_norms.map(|[query, key]| (self.constants([&query.weight, &key.weight]), query.epsilon));
        let (sources, queries) = (attention.projections().len() - 1, self.floats(attention.query.outputs())?);
        self.ops.push(Op::Rope(Box::new(ApplyRope {
            input,
            queries,
            heads,
            gated,
            sources,
            rope,
            position_offset,
            turns,
            head_norms,
            normalizes_values,
            scale,
            temperature,
            cache,
        })));
        let sinks = attention.sinks.as_ref().map(|sinks| self.constants([sinks]));
        let parts = self.table.add_value(parts_bytes(self.rows, heads))?;
        let output = self.input_for(&attention.output)?;
        self.ops.push(Op::Attend(Attend { queries, parts, output, heads, gated, cache, sinks }));
        self.add_to_residual(output, &attention.output, attention.post_norm.as_ref(), None)
    }

    fn delta_net(&mut self, net: &DeltaNet, input: BufferId, [state, history]: [BufferId; 2]) -> Result<()> {
        let (heads, epsilon) = (net.heads, net.head_norm.epsilon);
        let constants = self.constants([&net.convolution, &net.decay_bias, &net.decay].into_iter().flatten());
        let (convolved, output) = (self.floats(heads.convolved_width())?, self.floats(heads.value_width())?);
        self.ops.push(Op::DeltaRule(DeltaRule { input, convolved, output, heads, constants, epsilon, state, history }));
        let norm = self.gated_norm([output, input], &net.head_norm, Activation::Silu, &net.output)?;
        let gated = norm.output;
        self.ops.push(Op::GatedNorm(GatedNorm { stride: heads.projected_width(), column: heads.channels(), ..norm }));
        self.add_to_residual(gated, &net.output, None, None)
    }

    fn gated_norm(
        &mut self,
        [input, gates]: [BufferId; 2],
        norm: &Norm,
        activation: Activation,
        reader: &Linear,
    ) -> Result<GatedNorm> {
        Ok(GatedNorm {
            input,
            gates,
            output: self.input_for(reader)?,
            width: reader.inputs(),
            size: norm.weight.values(),
            weight: self.constants([&norm.weight]),
            epsilon: norm.epsilon,
            activation,
            stride: reader.inputs(),
            column: 0,
            extras: None,
        })
    }

    fn feed_forward(&mut self, feed_forward: &FeedForward, layer: usize) -> Result<()> {
        let FeedForward { dense, experts, post_norm, layer_input, scale } = feed_forward;
        let factor = scale.as_ref().filter(|_| layer_input.is_none());
        match (dense, experts) {
            (None, None) => {}
            (Some(dense), None) => {
                let activated = self.activate(dense)?;
                self.add_to_residual(activated, &dense.down, post_norm.as_ref(), factor)?;
            }
            (_, Some(experts)) => {
                let dense_result = dense.as_ref().map(|dense| self.mlp(dense)).transpose()?;
                let slots = self.experts(experts)?;
                let dense_norm = dense.as_ref().and_then(|dense| dense.post_norm.as_ref());
                let norms = [experts.mlp.post_norm.as_ref(), dense_norm, post_norm.as_ref()];
                self.combine(slots, dense_result, norms, factor);
            }
        }
        layer_input.as_ref().map_or(Ok(()), |input| self.layer_input(input, layer, scale.as_ref()))
    }

    /// Returns the result of each slot.
    fn experts(&mut self, experts: &Experts) -> Result<BufferId> {
        let route = Route {
            logits: self.project(&experts.router_norm, &experts.routers())?,
            count: experts.count(),
            used: experts.used,
            sharpness: experts.sharpness,
            scales: experts.scales.as_ref().map(|scales| self.constants([scales])),
            gates_dense: experts.dense_gate.is_some(),
        };
        self.ops.push(Op::Route(route));
        self.experts_used = Some(experts.used);
        let slots = self.mlp(&experts.mlp);
        self.experts_used = None;
        slots
    }

    fn mlp(&mut self, mlp: &Mlp) -> Result<BufferId> {
        let activated = self.activate(mlp)?;
        self.multiply(activated, &mlp.down)
    }

    /// Returns the input of the down projection.
    fn activate(&mut self, Mlp { norm, gate, up, down, activation, .. }: &Mlp) -> Result<MatmulInput> {
        let width = up.outputs();
        let (input, gated) = (self.normalize(norm, is_exact(gate) || is_exact(up))?, self.floats(width)?);
        if self.can_join(gate, up) {
            self.matmul(input, &[gate, up], Epilogue::GatePair(*activation), (gated, width, 0))?;
        } else {
            self.matmul(input, &[gate], Epilogue::Store, (gated, width, 0))?;
            self.matmul(input, &[up], Epilogue::Gate(*activation), (gated, width, 0))?;
        }
        self.quantize(gated, width, down)
    }

    fn layer_input(&mut self, input: &LayerInput, layer: usize, factor: Option<&Tensor>) -> Result<()> {
        let (model, Scratch { residual, extras, .. }) = (self.blueprint.model, self.scratch);
        let embedding = self.quantize(extras.unwrap_or(residual), model.extras_width(), &input.projection)?;
        let projected = self.multiply(embedding, &input.projection)?;
        let residual = self.quantize(residual, model.hidden, &input.gate)?;
        let gates = self.multiply(residual, &input.gate)?;
        let norm = self.gated_norm([projected, gates], &input.norm, Activation::Gelu, &input.output)?;
        let gated = norm.output;
        self.ops.push(Op::GatedNorm(GatedNorm {
            extras: Some((model.hidden + layer * norm.width, model.extras_width())),
            ..norm
        }));
        self.add_to_residual(gated, &input.output, Some(&input.post_norm), factor)
    }

    /// The last matmul of a branch, and its way into the residual. A rank leaves its partial sums there instead.
    fn add_to_residual(
        &mut self,
        input: MatmulInput,
        linear: &Linear,
        post_norm: Option<&Norm>,
        factor: Option<&Tensor>,
    ) -> Result<()> {
        let model = self.blueprint.model;
        let residual = (self.scratch.residual, self.hidden, 0);
        if model.is_shard() {
            return self.matmul(input, &[linear], Epilogue::Store, residual);
        }
        if post_norm.is_none() && factor.is_none() {
            return self.matmul(input, &[linear], Epilogue::Add(model.residual_scale), residual);
        }
        let result = self.multiply(input, linear)?;
        self.combine(result, None, [post_norm, None, None], factor);
        Ok(())
    }

    fn combine(
        &mut self,
        input: BufferId,
        dense: Option<BufferId>,
        norms: [Option<&Norm>; 3],
        factor: Option<&Tensor>,
    ) {
        let (model, residual, width) = (self.blueprint.model, self.scratch.residual, self.hidden);
        // A rank's norms and scale have to wait for the all-reduce.
        let replaces = model.is_shard();
        let norms = norms.map(|norm| norm.filter(|_| !replaces));
        let scale = if replaces { 1.0 } else { model.residual_scale };
        let epsilon = norms.iter().flatten().next().map_or(0.0, |norm| norm.epsilon);
        let mut tensors = Vec::new();
        let mut place = |tensor| {
            tensors.push(tensor);
            (tensors.len() - 1) * width
        };
        let (norms, factor) = (norms.map(|norm| norm.map(|norm| place(&norm.weight))), factor.map(&mut place));
        let constants = (!tensors.is_empty()).then(|| self.constants(tensors));
        self.ops.push(Op::Combine(Combine {
            input,
            dense,
            residual,
            width,
            constants,
            norms,
            epsilon,
            scale,
            factor,
            replaces,
        }));
    }

    fn normalize(&mut self, norm: &Norm, exact: bool) -> Result<MatmulInput> {
        let width = self.hidden;
        let buffer = if self.ops.is_empty() { self.scratch.normalized } else { self.quantized(width)? };
        let (output, weight) =
            (MatmulInput { buffer, exact }, self.constants([&norm.weight].into_iter().chain(&norm.bias)));
        let Norm { kind, epsilon, .. } = *norm;
        let has_bias = norm.bias.is_some();
        self.ops.push(Op::Normalize(Normalize { input: self.input, output, width, kind, weight, has_bias, epsilon }));
        Ok(output)
    }

    fn quantize(&mut self, input: BufferId, stride: usize, reader: &Linear) -> Result<MatmulInput> {
        let output = self.input_for(reader)?;
        self.ops.push(Op::Quantize(Quantize { input, output, width: reader.inputs(), stride }));
        Ok(output)
    }

    fn input_for(&mut self, reader: &Linear) -> Result<MatmulInput> {
        Ok(MatmulInput { buffer: self.quantized(reader.inputs())?, exact: is_exact(reader) })
    }

    fn quantized(&mut self, width: usize) -> Result<BufferId> {
        let rows = self.experts_used.map_or(self.rows, |used| self.rows * used + SLOT_PADDING);
        self.table.add_value(quantized_bytes(rows, width))
    }

    fn floats(&mut self, width: usize) -> Result<BufferId> {
        self.table.add_value(float_bytes(self.rows * self.experts_used.unwrap_or(1), width))
    }

    fn constants<'t>(&mut self, tensors: impl IntoIterator<Item = &'t Tensor>) -> BufferId {
        let tensors: Vec<_> = tensors.into_iter().cloned().collect();
        let bytes = float_bytes(1, tensors.iter().map(Tensor::values).sum());
        self.table.add(Home::Local, Content::Floats(tensors), bytes)
    }
}
