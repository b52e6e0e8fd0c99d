//! The half of a layer that takes each token by itself.

use vkinfer_gguf::Tensor;

use crate::{Linear, Norm};

/// The sum of a dense part and of experts; it has at least one of the two.
#[derive(Clone, Debug, Default)]
pub struct FeedForward {
    pub dense: Option<Mlp>,
    pub experts: Option<Experts>,
    /// Applied to that sum.
    pub post_norm: Option<Norm>,
    /// Follows once the sum has joined the residual.
    pub layer_input: Option<LayerInput>,
    /// One value, which multiplies the residual last of all. Only beside `post_norm`.
    pub scale: Option<Tensor>,
}

/// `down(activation(gate(x), up(x)))`
#[derive(Clone, Debug)]
pub struct Mlp {
    pub norm: Norm,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
    /// Only where a layer has both parts. For experts it is applied to their weighted sum.
    pub post_norm: Option<Norm>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    #[default]
    Silu = 0,
    /// GELU in its tanh form.
    Gelu = 1,
    /// gpt-oss: both inputs are clamped at 7, the sigmoid is steeper, and 1 is added to `up`.
    Clamped = 2,
}

/// A token goes to the experts with the largest logits, which are weighted by the softmax of those logits alone.
#[derive(Clone, Debug)]
pub struct Experts {
    pub mlp: Mlp,
    pub used: usize,
    pub router_norm: Norm,
    pub router: Linear,
    /// Multiplies the logits.
    pub sharpness: f32,
    /// Multiplies each expert's weight.
    pub scales: Option<Tensor>,
    /// One more row beside the router's, whose sigmoid multiplies the dense part.
    pub dense_gate: Option<Linear>,
}

/// Gemma 4's smaller models give each layer an input of its own, which the residual gates:
/// `post_norm(output(gelu(gate(x)) * (norm(projection(embedding)) + the layer's own embedding) / sqrt 2))`.
#[derive(Clone, Debug)]
pub struct LayerInput {
    pub projection: Linear,
    pub norm: Norm,
    pub gate: Linear,
    pub output: Linear,
    pub post_norm: Norm,
}

impl Activation {
    /// `exp` is the caller's, so that it may vectorise.
    #[inline(always)]
    pub fn apply(self, gate: f32, up: f32, exp: impl Fn(f32) -> f32) -> f32 {
        let (gate, argument, up) = match self {
            Activation::Silu => (gate, gate, up),
            Activation::Gelu => (gate, 1.595_769 * gate * (1.0 + 0.044_715 * gate * gate), up),
            Activation::Clamped => {
                let gate = gate.clamp(f32::MIN, 7.0);
                (gate, 1.702 * gate, up.clamp(-7.0, 7.0) + 1.0)
            }
        };
        gate / (1.0 + exp(-argument)) * up
    }
}

impl From<Mlp> for FeedForward {
    fn from(dense: Mlp) -> FeedForward {
        FeedForward { dense: Some(dense), ..FeedForward::default() }
    }
}

impl From<Experts> for FeedForward {
    fn from(experts: Experts) -> FeedForward {
        FeedForward { experts: Some(experts), ..FeedForward::default() }
    }
}

impl Experts {
    pub fn count(&self) -> usize {
        self.mlp.up.experts
    }

    pub fn routers(&self) -> Vec<&Linear> {
        [&self.router].into_iter().chain(&self.dense_gate).collect()
    }
}

impl FeedForward {
    /// The dense part, then the experts.
    pub fn mlps(&self) -> impl Iterator<Item = &Mlp> {
        self.dense.iter().chain(self.experts.iter().map(|experts| &experts.mlp))
    }

    pub fn linears(&self) -> Vec<&Linear> {
        let mlps = self.mlps().flat_map(|mlp| [&mlp.gate, &mlp.up, &mlp.down]);
        let inputs = self.layer_input.iter().flat_map(|input| [&input.projection, &input.gate, &input.output]);
        mlps.chain(self.experts.iter().flat_map(Experts::routers)).chain(inputs).collect()
    }
}
