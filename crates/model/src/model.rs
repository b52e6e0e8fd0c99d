use vkinfer_gguf::{Gguf, Tensor};

use crate::{Capacity, PAGE_TOKENS, Rope};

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
    pub layers: Vec<Layer>,
    pub head: Head,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub mixer: Attention,
    pub feed_forward: FeedForward,
}

#[derive(Clone, Debug)]
pub struct Attention {
    pub norm: Norm,
    pub heads: Heads,
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    /// Applied to each query head and each key head before rotation.
    pub head_norms: Option<[Norm; 2]>,
    pub rope: Rope,
    /// Multiplies the scores.
    pub scale: f32,
    pub output: Linear,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    /// Divides `query`.
    pub kv: usize,
    /// Values in one head; a multiple of 8.
    pub size: usize,
}

impl Heads {
    /// Query heads that share one key and value head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    pub fn query_width(self) -> usize {
        self.query * self.size
    }

    pub fn kv_width(self) -> usize {
        self.kv * self.size
    }

    /// Queries, keys and values side by side.
    pub fn projected_width(self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }
}

/// `down(silu(gate(x)) * up(x))`
#[derive(Clone, Debug)]
pub struct FeedForward {
    pub norm: Norm,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

#[derive(Clone, Debug)]
pub struct Head {
    pub norm: Norm,
    pub output: Linear,
}

#[derive(Clone, Debug)]
pub struct Linear {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

/// Root-mean-square normalisation.
#[derive(Clone, Debug)]
pub struct Norm {
    pub weight: Tensor,
    pub epsilon: f32,
}

/// The smallest piece that can be placed on a device. Units `2 l` and `2 l + 1` are layer `l`; the head is last.
#[derive(Clone, Copy, Debug)]
pub enum Unit<'a> {
    Mixer(&'a Attention),
    FeedForward(&'a FeedForward),
    Head(&'a Head),
}

impl Layer {
    pub fn matrices(&self) -> [&Tensor; 7] {
        let Layer { mixer, feed_forward: FeedForward { gate, up, down, .. } } = self;
        [&mixer.query, &mixer.key, &mixer.value, &mixer.output, gate, up, down].map(|linear| &linear.weight)
    }
}

impl Unit<'_> {
    /// Its keys and values together.
    pub fn cache_bytes(self, capacity: Capacity) -> u64 {
        match self {
            Unit::Mixer(attention) => {
                (capacity.pages() * PAGE_TOKENS) as u64 * capacity.cache.token_bytes(attention.heads) as u64
            }
            Unit::FeedForward(_) | Unit::Head(_) => 0,
        }
    }
}

impl Model {
    pub fn unit_count(&self) -> usize {
        2 * self.layers.len() + 1
    }

    /// Those of the layers, then the head's.
    pub fn matrices(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flat_map(Layer::matrices).chain([&self.head.output.weight])
    }

    pub fn unit(&self, index: usize) -> Unit<'_> {
        match self.layers.get(index / 2) {
            Some(layer) if index.is_multiple_of(2) => Unit::Mixer(&layer.mixer),
            Some(layer) => Unit::FeedForward(&layer.feed_forward),
            None => Unit::Head(&self.head),
        }
    }

    /// Replaces `values` with the `[tokens, hidden]` input of the first layer. Tokens are below `vocabulary`.
    pub fn embed(&self, file: &Gguf, tokens: &[u32], values: &mut Vec<f32>) {
        values.resize(tokens.len() * self.hidden, 0.0);
        for (&token, row) in tokens.iter().zip(values.chunks_exact_mut(self.hidden)) {
            let token = token as usize;
            self.embedding.format.decode(file.rows(&self.embedding, token..token + 1), row);
        }
    }
}
