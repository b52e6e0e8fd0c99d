//! The operations of a program. Each names the buffers that it reads and writes, and those are `[rows, width]`.
//!
//! From a [`Route`] to the next [`Combine`] the rows are *slots*: one for each token and expert that it chose, grouped
//! by expert.

use super::{BufferId, Matrix};
use crate::{Activation, DeltaHeads, Heads, NormKind, Rope, Temperature, Window};

#[derive(Clone, Debug)]
pub enum Op {
    Normalize(Normalize),
    Quantize(Quantize),
    Matmul(Matmul),
    Rope(Box<ApplyRope>),
    Attend(Attend),
    DeltaRule(DeltaRule),
    GatedNorm(GatedNorm),
    Route(Route),
    Combine(Combine),
    /// Of `[rows, hidden]` floats.
    Copy {
        input: BufferId,
        output: BufferId,
    },
    /// Ends a branch of a tensor-parallel rank. If the rank has a share of the branch, the residual buffer holds its
    /// partial sums. Afterwards that buffer holds the next branch's input.
    AllReduce {
        has_share: bool,
    },
}

/// Activations in the form that matmuls read. Each backend chooses that form: floats, halves, or bytes with scales.
#[derive(Clone, Copy, Debug)]
pub struct MatmulInput {
    pub buffer: BufferId,
    /// A float matrix reads them, so they must not be rounded to 8 bits.
    pub exact: bool,
}

/// Normalises `[rows, width]` floats, and quantises the result.
#[derive(Clone, Debug)]
pub struct Normalize {
    pub input: BufferId,
    pub output: MatmulInput,
    pub width: usize,
    pub kind: NormKind,
    /// The weights, then the biases if it has any.
    pub weight: BufferId,
    pub has_bias: bool,
    pub epsilon: f32,
}

/// Takes the first `width` floats of every `stride`.
#[derive(Clone, Copy, Debug)]
pub struct Quantize {
    pub input: BufferId,
    pub output: MatmulInput,
    pub width: usize,
    pub stride: usize,
}

#[derive(Clone, Debug)]
pub struct Matmul {
    pub input: MatmulInput,
    pub output: BufferId,
    pub matrix: Matrix,
    pub weights: BufferId,
    /// As [`Matrix::biases`] gives them.
    pub bias: Option<BufferId>,
    pub epilogue: Epilogue,
    /// The width of the output, and the column where this matmul's part of it starts.
    pub stride: usize,
    pub column: usize,
}

/// What becomes of a matmul's sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// `output = sum`
    Store,
    /// `output += scale * sum`
    Add(f32),
    /// `output = activation(output, sum)`
    Gate(Activation),
    /// `output = activation(first sum, second sum)`, for a paired matrix.
    GatePair(Activation),
}

/// A layer's keys and values.
#[derive(Clone, Copy, Debug)]
pub struct KvCache {
    pub keys: BufferId,
    pub values: BufferId,
    pub window: Option<Window>,
}

/// Applies RoPE to queries and keys, and adds the keys and values to the KV cache.
#[derive(Clone, Debug)]
pub struct ApplyRope {
    /// Queries, keys and values side by side.
    pub input: BufferId,
    /// All rows' queries, then their gates if it is `gated`.
    pub queries: BufferId,
    pub heads: Heads,
    pub gated: bool,
    /// The matrices of keys and values whose outputs follow the queries: 2, 1 that is both, or 0.
    pub sources: usize,
    pub rope: Rope,
    pub position_offset: u32,
    /// Holds [`Rope::turns`].
    pub turns: BufferId,
    /// The query heads' norm weights followed by the key heads', and their epsilon.
    pub head_norms: Option<(BufferId, f32)>,
    pub normalizes_values: bool,
    /// These multiply the queries.
    pub scale: f32,
    pub temperature: Option<Temperature>,
    pub cache: KvCache,
}

#[derive(Clone, Debug)]
pub struct Attend {
    pub queries: BufferId,
    /// Working space, for the results over parts of the context.
    pub parts: BufferId,
    pub output: MatmulInput,
    pub heads: Heads,
    pub gated: bool,
    pub cache: KvCache,
    pub sinks: Option<BufferId>,
}

/// The convolution and the gated delta rule of a delta net.
#[derive(Clone, Debug)]
pub struct DeltaRule {
    pub input: BufferId,
    /// Working space, for the convolution's results.
    pub convolved: BufferId,
    pub output: BufferId,
    pub heads: DeltaHeads,
    /// The convolution, the decay's bias, then the decay.
    pub constants: BufferId,
    /// Added to the squares of a query or a key, which are scaled to a length of 1.
    pub epsilon: f32,
    pub state: BufferId,
    /// `[slot, taps - 1, channel]`, oldest first.
    pub history: BufferId,
}

/// `activation(gates, norm(input))`, where the norm is over each run of `size`.
#[derive(Clone, Debug)]
pub struct GatedNorm {
    pub input: BufferId,
    pub gates: BufferId,
    pub output: MatmulInput,
    pub width: usize,
    pub size: usize,
    pub weight: BufferId,
    pub epsilon: f32,
    pub activation: Activation,
    /// Where the gates lie in their buffer.
    pub stride: usize,
    pub column: usize,
    /// A column of the batch's extras, and their width. They are added to the normalised values from there on, and the
    /// sum is divided by `sqrt 2`.
    pub extras: Option<(usize, usize)>,
}

/// Chooses each token's experts.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub logits: BufferId,
    pub count: usize,
    pub used: usize,
    pub sharpness: f32,
    pub scales: Option<BufferId>,
    /// Whether a row's logits are followed by one whose sigmoid multiplies the dense part.
    pub gates_dense: bool,
}

/// `residual = factor * (residual + scale * norm(norm(input) + norm(dense)))`. After a [`Route`], `input` stands for the
/// weighted sum of a token's slots.
#[derive(Clone, Debug)]
pub struct Combine {
    pub input: BufferId,
    /// The result of the dense part beside experts.
    pub dense: Option<BufferId>,
    pub residual: BufferId,
    pub width: usize,
    pub constants: Option<BufferId>,
    /// Where the weights start in `constants`, for each norm that there is: of `input`, of `dense` and of their sum.
    pub norms: [Option<usize>; 3],
    pub epsilon: f32,
    pub scale: f32,
    /// Its place in `constants`.
    pub factor: Option<usize>,
    /// Whether the old residual counts as zero.
    pub replaces: bool,
}

impl Normalize {
    pub fn is_plain_rms(&self) -> bool {
        self.kind == NormKind::Rms && !self.has_bias
    }
}

impl ApplyRope {
    /// Of a row of its input.
    pub fn width(&self) -> usize {
        (1 + usize::from(self.gated)) * self.heads.query_width() + self.sources * self.heads.kv_width()
    }
}

impl Route {
    /// Of a row of its logits.
    pub fn width(self) -> usize {
        self.count + usize::from(self.gates_dense)
    }
}

impl Op {
    pub fn name(&self) -> String {
        match self {
            Op::Normalize(_) => "normalize".into(),
            Op::Quantize(_) => "quantize".into(),
            Op::Matmul(op) => format!("matmul {}", op.matrix.sources[0].weight.name),
            Op::Rope(_) => "rope".into(),
            Op::Attend(_) => "attend".into(),
            Op::DeltaRule(_) => "delta_rule".into(),
            Op::GatedNorm(_) => "gated_norm".into(),
            Op::Route(_) => "route".into(),
            Op::Combine(_) => "combine".into(),
            Op::Copy { .. } => "copy".into(),
            Op::AllReduce { .. } => "all_reduce".into(),
        }
    }

    /// The buffers of activations that it reads or writes.
    pub fn activations(&self) -> impl Iterator<Item = BufferId> {
        let (first, second, third) = match self {
            Op::Normalize(Normalize { input, output, .. }) | Op::Quantize(Quantize { input, output, .. }) => {
                (Some(*input), Some(output.buffer), None)
            }
            Op::Matmul(op) => (Some(op.input.buffer), Some(op.output), None),
            Op::Rope(op) => (Some(op.input), Some(op.queries), None),
            Op::Attend(op) => (Some(op.queries), Some(op.parts), Some(op.output.buffer)),
            Op::DeltaRule(op) => (Some(op.input), Some(op.convolved), Some(op.output)),
            Op::GatedNorm(op) => (Some(op.input), Some(op.gates), Some(op.output.buffer)),
            Op::Route(op) => (Some(op.logits), None, None),
            Op::Combine(op) => (Some(op.input), op.dense, Some(op.residual)),
            Op::Copy { input, output } => (Some(*input), Some(*output), None),
            Op::AllReduce { .. } => (None, None, None),
        };
        [first, second, third].into_iter().flatten()
    }

    pub fn as_matmul(&self) -> Option<&Matmul> {
        if let Op::Matmul(matmul) = self { Some(matmul) } else { None }
    }
}
