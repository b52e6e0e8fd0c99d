//! Makes random layers with the features and the formats of real ones.

use super::pool::Pool;
use super::shape::WINDOW;
use crate::{
    Attention, DeltaHeads, DeltaNet, Experts, FeedForward, Heads, LayerInput, Linear, Mixer, Mlp, Norm, Rope, Source,
};

/// A whole block of any format.
pub(super) const LEAST_WIDTH: usize = 256;

pub(super) struct Copier {
    pub pool: Pool,
    pub hidden: usize,
    /// With a width here the copy is a small one, with fewer heads, fewer experts and a short window. Without, it keeps
    /// the real shapes.
    pub feed_forward: Option<usize>,
    pub most_experts: usize,
}

impl Copier {
    /// For a small copy: the fewest of `groups` groups of heads, and at least two, whose outputs are whole blocks for
    /// `reader`.
    fn fewest(&self, groups: usize, reader: &Linear) -> usize {
        let is_whole = |count: &usize| (count * reader.inputs() / groups).is_multiple_of(reader.format().block_len());
        (2..groups).find(is_whole).filter(|_| self.feed_forward.is_some()).unwrap_or(groups)
    }

    pub fn linear(&mut self, real: &Linear, inputs: usize, outputs: usize, experts: usize) -> Linear {
        self.pool.linear(&real.weight.name, [inputs, outputs, experts], real.format(), real.bias.is_some())
    }

    pub fn input_norm(&mut self, real: &Norm) -> Norm {
        self.pool.norm_of(real.kind, real.bias.is_some(), self.hidden)
    }

    fn post_norm(&mut self, real: &Option<Norm>) -> Option<Norm> {
        real.as_ref().map(|_| self.pool.norm(self.hidden))
    }

    /// With `kept` of every `groups` outputs.
    fn narrowed(&mut self, real: &Linear, (kept, groups): (usize, usize)) -> Linear {
        self.linear(real, self.hidden, real.outputs() / groups * kept, 1)
    }

    pub fn mixer(&mut self, real: &Mixer) -> Mixer {
        match real {
            Mixer::Attention(real) => self.attention(real).into(),
            Mixer::DeltaNet(real) => self.delta_net(real).into(),
        }
    }

    fn attention(&mut self, real: &Attention) -> Attention {
        let share @ (kv, _) = (self.fewest(real.heads.kv, &real.output), real.heads.kv);
        let heads = Heads { query: kv * real.heads.group(), kv, size: real.heads.size };
        Attention {
            norm: self.input_norm(&real.norm),
            heads,
            query: self.narrowed(&real.query, share),
            source: match &real.source {
                Source::Projections(linears) => {
                    Source::Projections(linears.iter().map(|linear| self.narrowed(linear, share)).collect())
                }
                Source::Layer(_) => Source::Layer(0),
            },
            head_norms: real.head_norms.as_ref().map(|_| [(); 2].map(|()| self.pool.norm(heads.size))),
            rope: Rope::plain(real.rope.pairing, real.rope.dimensions, real.rope.base),
            scale: (heads.size as f32).sqrt().recip(),
            window: real.window.map(|tokens| self.feed_forward.map_or(tokens, |_| WINDOW)),
            sinks: real.sinks.as_ref().map(|_| self.pool.floats(heads.query, 1.0)),
            output: self.linear(&real.output, heads.query_width(), self.hidden, 1),
            post_norm: self.post_norm(&real.post_norm),
            ..*real
        }
    }

    fn delta_net(&mut self, real: &DeltaNet) -> DeltaNet {
        let share @ (key, _) = (self.fewest(real.heads.key, &real.output), real.heads.key);
        let heads = DeltaHeads { key, value: real.heads.value / real.heads.key * key, ..real.heads };
        let projections = real.projections.iter().map(|linear| self.narrowed(linear, share)).collect();
        let output = self.linear(&real.output, heads.value_width(), self.hidden, 1);
        let copy = self.pool.delta_net(heads, projections, output);
        if real.norm.is_plain_rms() { copy } else { DeltaNet { norm: self.input_norm(&real.norm), ..copy } }
    }

    fn mlp(&mut self, real: &Mlp, width: usize, experts: usize) -> Mlp {
        Mlp {
            norm: self.input_norm(&real.norm),
            gate: self.linear(&real.gate, self.hidden, width, experts),
            up: self.linear(&real.up, self.hidden, width, experts),
            down: self.linear(&real.down, width, self.hidden, experts),
            activation: real.activation,
            post_norm: self.post_norm(&real.post_norm),
        }
    }

    /// A small copy has fewer, with as many tokens for each, which is what chooses the kernels.
    fn experts(&mut self, real: &Experts) -> Experts {
        let divides = |by: &usize| real.used.is_multiple_of(*by) && real.count().is_multiple_of(*by);
        let by = (1..=real.used / 2).rfind(divides).filter(|_| self.feed_forward.is_some()).unwrap_or(1);
        let count = (real.count() / by).min(self.most_experts.max(2 * real.used));
        let width = self.feed_forward.map_or(real.mlp.up.outputs(), |_| LEAST_WIDTH);
        Experts {
            mlp: self.mlp(&real.mlp, width, count),
            used: real.used / by,
            router_norm: self.input_norm(&real.router_norm),
            router: self.linear(&real.router, self.hidden, count, 1),
            sharpness: 1.0,
            scales: real.scales.as_ref().map(|_| self.pool.floats(count, 1.0)),
            dense_gate: real.dense_gate.as_ref().map(|gate| self.linear(gate, self.hidden, 1, 1)),
        }
    }

    pub fn feed_forward(&mut self, real: &FeedForward) -> FeedForward {
        let hidden = self.hidden;
        FeedForward {
            dense: real.dense.as_ref().map(|dense| self.mlp(dense, self.feed_forward.unwrap_or(dense.up.outputs()), 1)),
            experts: real.experts.as_ref().map(|experts| self.experts(experts)),
            post_norm: self.post_norm(&real.post_norm),
            layer_input: real.layer_input.as_ref().map(|input| LayerInput {
                projection: self.linear(&input.projection, hidden, LEAST_WIDTH, 1),
                norm: self.pool.norm(LEAST_WIDTH),
                gate: self.linear(&input.gate, hidden, LEAST_WIDTH, 1),
                output: self.linear(&input.output, LEAST_WIDTH, hidden, 1),
                post_norm: self.pool.norm(hidden),
            }),
            scale: real.scale.as_ref().map(|_| self.pool.residual_factor()),
        }
    }
}
