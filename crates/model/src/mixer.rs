//! The half of a layer that mixes tokens: attention or a delta net.

use vkinfer_gguf::Tensor;

use crate::{Linear, Norm, Rope};

#[derive(Clone, Debug)]
pub enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
}

#[derive(Clone, Debug)]
pub struct Attention {
    pub norm: Norm,
    pub heads: Heads,
    pub query: Linear,
    /// Each query head is followed by as many gates, whose sigmoids multiply the head's result.
    pub gated: bool,
    pub source: Source,
    /// Applied to each query head and each key head before RoPE.
    pub head_norms: Option<[Norm; 2]>,
    /// Whether value heads are normalised too, without weights. Only beside `head_norms`.
    pub normalizes_values: bool,
    pub rope: Rope,
    /// RoPE turns a row as if it were this many positions further on.
    pub position_offset: u32,
    /// Multiplies the scores.
    pub scale: f32,
    pub temperature: Option<Temperature>,
    /// A token sees this many, itself among them. All of a model's windows are equal.
    pub window: Option<usize>,
    /// For each query head, the score of a token that has no value.
    pub sinks: Option<Tensor>,
    pub output: Linear,
    pub post_norm: Option<Norm>,
}

/// Where keys and values come from.
#[derive(Clone, Debug)]
pub enum Source {
    /// The keys' matrix, then the values'. With only the first, it makes both.
    Projections(Vec<Linear>),
    /// The KV cache of this earlier layer, which has the same heads and window.
    Layer(usize),
}

/// Scores grow with position, by a factor of `1 + growth * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug)]
pub struct Temperature {
    pub growth: f32,
    pub period: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    /// Divides `query`.
    pub kv: usize,
    /// Values in one head; a multiple of 8.
    pub size: usize,
}

/// Gated delta net. Each value head keeps a square matrix, which decays, and is corrected so that it maps the token's
/// key to its value. The head's result is what it maps the query to.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    pub norm: Norm,
    pub heads: DeltaHeads,
    /// Side by side they give queries, keys, values, the output's gates, and for each value head the rate of correction
    /// and then the rate of decay.
    pub projections: Vec<Linear>,
    /// `[channels, taps]`, over the latest tokens' queries, keys and values, oldest first. It and the next two are
    /// tensors joined end to end.
    pub convolution: Vec<Tensor>,
    /// A head decays by `exp(decay * softplus(its rate + decay_bias))`.
    pub decay_bias: Vec<Tensor>,
    pub decay: Vec<Tensor>,
    pub head_norm: Norm,
    pub output: Linear,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    /// Divides `value`. Value head `h` uses query and key head `h % key`.
    pub key: usize,
    pub value: usize,
    /// A multiple of 8, up to 128.
    pub size: usize,
    /// Of the convolution; at least 2.
    pub taps: usize,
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
}

impl DeltaHeads {
    pub fn value_width(self) -> usize {
        self.value * self.size
    }

    /// Queries, keys and values side by side.
    pub fn channels(self) -> usize {
        (2 * self.key + self.value) * self.size
    }

    pub fn projected_width(self) -> usize {
        self.channels() + self.value_width() + 2 * self.value
    }

    /// The channels, then each value head's decay and rate, in whole vectors.
    pub fn convolved_width(self) -> usize {
        self.channels() + (2 * self.value).next_multiple_of(4)
    }

    /// Floats in one slot: of the matrices, and of the convolution's earlier inputs.
    pub fn state_floats(self) -> [usize; 2] {
        [self.value_width() * self.size, (self.taps - 1) * self.channels()]
    }
}

impl Temperature {
    pub fn at(self, position: u32) -> f32 {
        1.0 + self.growth * ((position / self.period + 1) as f32).ln()
    }
}

impl Attention {
    /// The projections whose outputs lie side by side before RoPE.
    pub fn projections(&self) -> Vec<&Linear> {
        match &self.source {
            Source::Projections(linears) => [&self.query].into_iter().chain(linears).collect(),
            Source::Layer(_) => vec![&self.query],
        }
    }
}

impl From<Attention> for Mixer {
    fn from(attention: Attention) -> Mixer {
        Mixer::Attention(attention.into())
    }
}

impl From<DeltaNet> for Mixer {
    fn from(delta_net: DeltaNet) -> Mixer {
        Mixer::DeltaNet(delta_net.into())
    }
}

impl Mixer {
    pub fn attention(&self) -> Option<&Attention> {
        if let Mixer::Attention(attention) = self { Some(attention) } else { None }
    }

    /// The layer whose KV cache it reads, unless that is its own.
    pub fn shares(&self) -> Option<usize> {
        self.attention()
            .and_then(|attention| if let Source::Layer(layer) = attention.source { Some(layer) } else { None })
    }

    /// The projections, then the output.
    pub fn linears(&self) -> Vec<&Linear> {
        match self {
            Mixer::Attention(attention) => [attention.projections(), vec![&attention.output]].concat(),
            Mixer::DeltaNet(delta_net) => delta_net.projections.iter().chain([&delta_net.output]).collect(),
        }
    }
}
