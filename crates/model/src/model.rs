use vkinfer_gguf::{Gguf, Tensor};

use crate::{Attention, Batch, Capacity, DraftHead, FeedForward, Layer, Linear, Logits, Mixer, Norm, StateKinds};

/// A transformer, described from a file's header alone. Every shape in it has been checked against the others.
#[derive(Clone, Debug)]
pub struct Model {
    pub architecture: String,
    pub hidden: usize,
    pub vocabulary: usize,
    /// The context that the model was trained for.
    pub context: usize,
    /// `[vocabulary, hidden]`. It is read from the mapped file, so it takes no device memory.
    pub embedding: Tensor,
    pub embedding_scale: f32,
    /// `[vocabulary, layers, width]`, for layers with an input of their own. It too stays in the file.
    pub layer_embedding: Option<Tensor>,
    /// Multiplies what each half of a layer adds to the residual.
    pub residual_scale: f32,
    pub layers: Vec<Layer>,
    pub output_layer: OutputLayer,
    /// Only once it has been asked for.
    pub draft_head: Option<Box<DraftHead>>,
    /// Set in one tensor-parallel rank's shard: for each block, the branches of the whole model. Each ends with an
    /// all-reduce, whether or not this rank has a share of it.
    pub all_reduces: Option<Vec<Vec<BranchKind>>>,
}

/// The parts of a layer whose results tensor-parallel ranks must sum before they go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BranchKind {
    Mixer,
    Dense,
    /// With the dense part too, if [`FeedForward::is_one_sum`].
    Experts,
    LayerInput,
}

#[derive(Clone, Debug)]
pub struct OutputLayer {
    pub norm: Norm,
    pub linear: Linear,
    /// These two keep the logits' order, so stages leave them to [`OutputLayer::scale_and_cap`].
    pub scale: f32,
    pub cap: Option<f32>,
}

/// The smallest piece that can be placed on a device. Blocks `2 l` and `2 l + 1` are layer `l`, and the output layer is
/// the last.
#[derive(Clone, Copy, Debug)]
pub enum Block<'a> {
    Mixer(&'a Mixer),
    FeedForward(&'a FeedForward),
    Output(&'a OutputLayer),
}

impl OutputLayer {
    /// A logit that is not finite stays so.
    pub fn scale_and_cap(&self, logits: &mut Logits) {
        match self.cap {
            Some(cap) => logits.change_each(|logit| {
                if logit.is_finite() {
                    *logit = cap * (*logit * self.scale / cap).tanh();
                }
            }),
            None if self.scale != 1.0 => logits.change_each(|logit| *logit *= self.scale),
            None => {}
        }
    }
}

impl Block<'_> {
    pub fn cache_bytes(self, capacity: Capacity) -> u64 {
        if let Block::Mixer(mixer) = self { mixer.state().bytes(capacity).iter().sum() } else { 0 }
    }

    pub fn has_experts(self) -> bool {
        matches!(self, Block::FeedForward(FeedForward { experts: Some(_), .. }))
    }
}

impl Model {
    /// With none of the scales that a few families have.
    pub fn plain(
        architecture: &str,
        context: usize,
        embedding: Tensor,
        layers: Vec<Layer>,
        norm: Norm,
        output: Linear,
    ) -> Model {
        Model {
            architecture: architecture.into(),
            hidden: embedding.columns(),
            vocabulary: embedding.rows(),
            context,
            embedding,
            embedding_scale: 1.0,
            layer_embedding: None,
            residual_scale: 1.0,
            layers,
            output_layer: OutputLayer { norm, linear: output, scale: 1.0, cap: None },
            draft_head: None,
            all_reduces: None,
        }
    }

    pub fn block_count(&self) -> usize {
        2 * self.layers.len() + 1
    }

    /// Those of the layers, then the output layer's and the draft head's.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let of_head = self.draft_head.iter().flat_map(|head| head.linears());
        self.layers.iter().flat_map(Layer::linears).chain([&self.output_layer.linear]).chain(of_head)
    }

    pub fn weight_bytes(&self) -> u64 {
        self.linears().map(Linear::bytes).sum()
    }

    /// Its own, then its draft head's.
    pub fn all_layers(&self) -> impl Iterator<Item = &Layer> {
        self.layers.iter().chain(self.draft_head.iter().flat_map(|head| &head.layers))
    }

    /// Of the KV cache and the recurrent state.
    pub fn cache_bytes(&self, block: usize, capacity: Capacity) -> u64 {
        let of_head = self.all_layers().skip(self.layers.len()).filter(|_| block + 1 == self.block_count());
        self.block(block).cache_bytes(capacity)
            + of_head.flat_map(|layer| layer.mixer.state().bytes(capacity)).sum::<u64>()
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.all_layers().filter_map(|layer| layer.mixer.attention())
    }

    pub fn state_kinds(&self) -> StateKinds {
        self.layers.iter().map(|layer| layer.mixer.state()).collect()
    }

    pub fn is_shard(&self) -> bool {
        self.all_reduces.is_some()
    }

    /// How many `[rows, hidden]` arrays a block is handed. The first is the residual. The feed-forward of a parallel
    /// layer also gets the layer's input, so a split can fall inside such a layer too.
    pub fn planes(&self, block: usize) -> usize {
        1 + usize::from(block % 2 == 1 && self.layers.get(block / 2).is_some_and(|layer| layer.is_parallel))
    }

    pub fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| layer.feed_forward.experts.is_some())
    }

    pub fn block(&self, index: usize) -> Block<'_> {
        match self.layers.get(index / 2) {
            Some(layer) if index.is_multiple_of(2) => Block::Mixer(&layer.mixer),
            Some(layer) => Block::FeedForward(&layer.feed_forward),
            None => Block::Output(&self.output_layer),
        }
    }

    /// The blocks that must be on one device, because later layers read an earlier one's KV cache. Usually none.
    pub fn inseparable(&self) -> std::ops::Range<usize> {
        let sharers =
            || self.all_layers().enumerate().filter_map(|(index, layer)| Some((layer.mixer.shares()?, index)));
        let blocks =
            |((first, _), (_, last)): ((usize, _), (_, usize))| 2 * first..self.block_count().min(2 * last + 1);
        sharers().min().zip(sharers().last()).map_or(0..0, blocks)
    }

    /// Floats in a row of [`Batch::extras`].
    pub fn extras_width(&self) -> usize {
        self.layer_embedding.as_ref().map_or(0, |table| self.hidden + table.columns())
    }

    /// Returns the `[rows, hidden]` input of the first layer, and fills the batch's extras.
    /// Its tokens are below `vocabulary`.
    pub fn embed(&self, file: &Gguf, batch: &mut Batch) -> Vec<f32> {
        let append = |values: &mut Vec<f32>, table: &Tensor, token: u32, scale: f32| {
            let (start, token) = (values.len(), token as usize);
            values.resize(start + table.columns(), 0.0);
            table.format.decode(file.rows(table, token..token + 1), &mut values[start..]);
            values[start..].iter_mut().for_each(|value| *value *= scale);
        };
        let mut values = Vec::with_capacity(batch.tokens.len() * self.hidden);
        batch.extras.clear();
        for &token in &batch.tokens {
            append(&mut values, &self.embedding, token, self.embedding_scale);
            if let Some(table) = &self.layer_embedding {
                batch.extras.extend(&values[values.len() - self.hidden..]);
                append(&mut batch.extras, table, token, ((table.columns() / self.layers.len()) as f32).sqrt());
            }
        }
        values
    }
}
