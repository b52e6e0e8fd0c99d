//! Small random models that need the same kernels as a real one.

use vkinfer_gguf::{Format, Gguf};

use super::pool::Pool;
use super::shape::WINDOW;
use crate::error::Result;
use crate::layout::SHORTLIST_WORDS;
use crate::{
    Attention, DeltaHeads, DeltaNet, Experts, FeedForward, Heads, Layer, LayerInput, Linear, Mixer, Mlp, Model, Norm,
    Rope, Source,
};

/// A whole block of any format.
const LEAST_WIDTH: usize = 256;

/// Two layers with the features, the formats and the heads of one of a model's.
#[derive(Clone, Copy)]
pub struct Likeness<'a> {
    pub model: &'a Model,
    pub layer: usize,
    /// Both are whole blocks of any format.
    pub hidden: usize,
    pub feed_forward: usize,
}

impl Likeness<'_> {
    pub fn build(self) -> Result<(Gguf, Model)> {
        self.generate(Some(1))
    }

    /// Without weights.
    pub fn outline(self) -> Result<Model> {
        Ok(self.generate(None)?.1)
    }

    fn generate(self, seed: Option<u64>) -> Result<(Gguf, Model)> {
        let Likeness { model, layer, hidden, feed_forward } = self;
        let (mut copier, real) = (Copier { pool: Pool::new(seed), hidden, feed_forward }, &model.layers[layer]);
        let first = copier.mixer(&model.layers[real.mixer.shares().unwrap_or(layer)].mixer);
        let mut layers = [first, copier.mixer(&real.mixer)].map({
            let feed_forward = copier.feed_forward(&real.feed_forward);
            move |mixer| Layer::new(mixer, feed_forward.clone())
        });
        // Rounding can tip a router's choice, unless it has exact weights and is the first to see the input.
        for (index, experts) in layers.iter_mut().filter_map(|layer| layer.feed_forward.experts.as_mut()).enumerate() {
            if index > 0 || experts.router.format() != Format::F32 {
                experts.router = copier.pool.blind(&experts.router);
            }
        }
        let vocabulary = model.vocabulary.min(SHORTLIST_WORDS + 55);
        let (output, mut pool) = (copier.linear(&model.head.output, hidden, vocabulary, 1), copier.pool);
        let mut likeness =
            Model::plain("likeness", model.context, output.weight.clone(), layers.into(), pool.norm(hidden), output);
        let table = [2 * LEAST_WIDTH, vocabulary];
        likeness.layer_embedding =
            model.layer_embedding.as_ref().map(|real| pool.tensor(&real.name, &table, real.format, (0.0, 0.1)));
        likeness.residual_scale = model.residual_scale;
        Ok((pool.finish()?, likeness))
    }
}

struct Copier {
    pool: Pool,
    hidden: usize,
    feed_forward: usize,
}

/// The fewest of `groups` groups of heads, and at least two, whose outputs are whole blocks for `reader`.
fn fewest(groups: usize, reader: &Linear) -> usize {
    (2..groups)
        .find(|count| (count * reader.inputs() / groups).is_multiple_of(reader.format().block_len()))
        .unwrap_or(groups)
}

impl Copier {
    fn linear(&mut self, real: &Linear, inputs: usize, outputs: usize, experts: usize) -> Linear {
        self.pool.linear(&real.weight.name, [inputs, outputs, experts], real.format(), real.bias.is_some())
    }

    fn post_norm(&mut self, real: &Option<Norm>) -> Option<Norm> {
        real.as_ref().map(|_| self.pool.norm(self.hidden))
    }

    /// With `kept` of every `groups` outputs.
    fn narrowed(&mut self, real: &Linear, (kept, groups): (usize, usize)) -> Linear {
        self.linear(real, self.hidden, real.outputs() / groups * kept, 1)
    }

    fn mixer(&mut self, real: &Mixer) -> Mixer {
        match real {
            Mixer::Attention(real) => self.attention(real).into(),
            Mixer::DeltaNet(real) => self.delta_net(real).into(),
        }
    }

    fn attention(&mut self, real: &Attention) -> Attention {
        let share @ (kv, _) = (fewest(real.heads.kv, &real.output), real.heads.kv);
        let heads = Heads { query: kv * real.heads.group(), kv, size: real.heads.size };
        Attention {
            norm: self.pool.norm(self.hidden),
            heads,
            query: self.narrowed(&real.query, share),
            source: match &real.source {
                Source::Own(linears) => {
                    Source::Own(linears.iter().map(|linear| self.narrowed(linear, share)).collect())
                }
                Source::Layer(_) => Source::Layer(0),
            },
            head_norms: real.head_norms.as_ref().map(|_| [(); 2].map(|()| self.pool.norm(heads.size))),
            rope: Rope::plain(real.rope.pairing, real.rope.dimensions, real.rope.base),
            scale: (heads.size as f32).sqrt().recip(),
            window: real.window.map(|_| WINDOW),
            sinks: real.sinks.as_ref().map(|_| self.pool.floats(heads.query, 1.0)),
            output: self.linear(&real.output, heads.query_width(), self.hidden, 1),
            post_norm: self.post_norm(&real.post_norm),
            ..*real
        }
    }

    fn delta_net(&mut self, real: &DeltaNet) -> DeltaNet {
        let share @ (key, _) = (fewest(real.heads.key, &real.output), real.heads.key);
        let heads = DeltaHeads { key, value: real.heads.value / real.heads.key * key, ..real.heads };
        let projections = real.projections.iter().map(|linear| self.narrowed(linear, share)).collect();
        let output = self.linear(&real.output, heads.value_width(), self.hidden, 1);
        self.pool.delta_net(heads, projections, output)
    }

    fn mlp(&mut self, real: &Mlp, width: usize, experts: usize) -> Mlp {
        Mlp {
            norm: self.pool.norm(self.hidden),
            gate: self.linear(&real.gate, self.hidden, width, experts),
            up: self.linear(&real.up, self.hidden, width, experts),
            down: self.linear(&real.down, width, self.hidden, experts),
            activation: real.activation,
            post_norm: self.post_norm(&real.post_norm),
        }
    }

    /// Fewer of them, with as many tokens for each, which is what chooses the kernels.
    fn experts(&mut self, real: &Experts) -> Experts {
        let divides = |by: &usize| real.used.is_multiple_of(*by) && real.count().is_multiple_of(*by);
        let by = (1..=real.used / 2).rfind(divides).unwrap_or(1);
        let count = real.count() / by;
        Experts {
            mlp: self.mlp(&real.mlp, LEAST_WIDTH, count),
            used: real.used / by,
            router_norm: self.pool.norm(self.hidden),
            router: self.linear(&real.router, self.hidden, count, 1),
            sharpness: 1.0,
            scales: real.scales.as_ref().map(|_| self.pool.floats(count, 1.0)),
            dense_gate: real.dense_gate.as_ref().map(|gate| self.linear(gate, self.hidden, 1, 1)),
        }
    }

    fn feed_forward(&mut self, real: &FeedForward) -> FeedForward {
        let hidden = self.hidden;
        FeedForward {
            dense: real.dense.as_ref().map(|dense| self.mlp(dense, self.feed_forward, 1)),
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
