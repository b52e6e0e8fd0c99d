//! Operations pass values through five scratch buffers, each `[rows, width]`: `residual`, `prepared` (the input of the
//! next product), `wide` (its output), `queries`, and `side` (a result that waits for another).
//!
//! From a [`Route`] to the next [`Absorb`] the rows are *slots*: one for each token and expert that it chose, grouped
//! by expert.

use super::{BufferId, Matrix};
use crate::{Activation, DeltaHeads, Heads, Rope, Temperature, Window};

#[derive(Clone, Debug)]
pub enum Op {
    /// `residual` to `prepared`.
    Normalize(Normalize),
    /// To `prepared`, unchanged.
    Prepare { from: Origin, width: usize, exact: bool },
    /// `prepared` to `wide`, `side` or `residual`.
    Product(Product),
    /// `wide` to `queries` and the cache.
    Rotate(Box<Rotate>),
    /// `queries` and the cache to `prepared`, with `wide` as its working space.
    Attend(Attend),
    /// `wide` and the recurrent state to `side`, with `queries` as its working space.
    Recur(Recur),
    /// `side` and `wide` to `prepared`.
    Modulate(Modulate),
    /// The router's logits in `wide` to each token's experts.
    Route(Route),
    /// `wide` and `side` to `residual`.
    Absorb(Absorb),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Wide,
    Residual,
    /// The start of each row of the step's extras.
    Embedding,
}

#[derive(Clone, Debug)]
pub struct Normalize {
    pub weight: BufferId,
    pub epsilon: f32,
    /// A float matrix reads the result, so it must not be rounded to 8 bits.
    pub exact: bool,
}

#[derive(Clone, Debug)]
pub struct Product {
    pub matrix: Matrix,
    pub weights: BufferId,
    /// As [`Matrix::biases`] gives them.
    pub bias: Option<BufferId>,
    pub finish: Finish,
    /// The width of the output, and the column where this product's part of it starts.
    pub stride: usize,
    pub column: usize,
    /// As in [`Normalize::exact`], for the input.
    pub exact: bool,
}

/// What becomes of a product's sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    /// `wide = sum`
    Store,
    /// `side = sum`
    Aside,
    /// `residual += scale * sum`
    Add(f32),
    /// `residual = sum`
    Replace,
    /// `wide = activation(wide, sum)`
    Gate(Activation),
    /// `wide = activation(first sum, second sum)`, for a paired matrix.
    GatePair(Activation),
}

/// A layer's keys and values.
#[derive(Clone, Copy, Debug)]
pub struct Cache {
    pub keys: BufferId,
    pub values: BufferId,
    pub window: Option<Window>,
}

#[derive(Clone, Debug)]
pub struct Rotate {
    pub heads: Heads,
    /// The gates go to `queries` too.
    pub gated: bool,
    /// The matrices of keys and values whose outputs follow the queries: 2, 1 that is both, or 0.
    pub sources: usize,
    pub rope: Rope,
    /// Holds [`Rope::turns`].
    pub turns: BufferId,
    /// The query heads' norm weights followed by the key heads', and their epsilon.
    pub head_norms: Option<(BufferId, f32)>,
    pub normalizes_values: bool,
    /// These multiply the queries.
    pub scale: f32,
    pub temperature: Option<Temperature>,
    pub cache: Cache,
}

#[derive(Clone, Debug)]
pub struct Attend {
    pub heads: Heads,
    pub gated: bool,
    pub cache: Cache,
    pub sinks: Option<BufferId>,
    /// As in [`Normalize::exact`].
    pub exact: bool,
}

#[derive(Clone, Debug)]
pub struct Recur {
    pub heads: DeltaHeads,
    /// The convolution, the decay's bias, then the decay.
    pub constants: BufferId,
    /// Added to the squares of a query or a key, which are scaled to a length of 1.
    pub epsilon: f32,
    pub state: BufferId,
    /// `[slot, taps - 1, channel]`, oldest first.
    pub history: BufferId,
}

/// `activation(wide, norm(side))`, where the norm is over each run of `size`.
#[derive(Clone, Debug)]
pub struct Modulate {
    pub width: usize,
    pub size: usize,
    pub weight: BufferId,
    pub epsilon: f32,
    pub activation: Activation,
    /// Where the gates lie in `wide`.
    pub stride: usize,
    pub column: usize,
    /// The step's extras from this column on are added to the normalised values, and the sum divided by `sqrt 2`.
    pub extras: Option<usize>,
    /// As in [`Normalize::exact`].
    pub exact: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub count: usize,
    pub used: usize,
    pub sharpness: f32,
    pub scales: Option<BufferId>,
    /// Whether a row's logits are followed by one whose sigmoid multiplies `side`.
    pub gates_side: bool,
}

/// `residual = factor * (residual + scale * norm(norm(wide) + norm(side)))`. After a [`Route`], `wide` stands for the
/// weighted sum of a token's slots.
#[derive(Clone, Debug)]
pub struct Absorb {
    pub has_side: bool,
    pub constants: Option<BufferId>,
    /// Where the weights start in `constants`, for each norm that there is: of `wide`, of `side` and of their sum.
    pub norms: [Option<usize>; 3],
    pub epsilon: f32,
    pub scale: f32,
    /// Its place in `constants`.
    pub factor: Option<usize>,
    /// Whether the old residual counts as zero.
    pub replaces: bool,
}

impl Rotate {
    /// Of a row of `wide`.
    pub fn width(&self) -> usize {
        (1 + usize::from(self.gated)) * self.heads.query_width() + self.sources * self.heads.kv_width()
    }
}

impl Route {
    /// Of a row of `wide`.
    pub fn width(self) -> usize {
        self.count + usize::from(self.gates_side)
    }
}

impl Op {
    pub fn name(&self) -> String {
        match self {
            Op::Normalize(_) => "normalize".into(),
            Op::Prepare { .. } => "prepare".into(),
            Op::Product(op) => format!("product {}", op.matrix.sources[0].weight.name),
            Op::Rotate(_) => "rotate".into(),
            Op::Attend(_) => "attend".into(),
            Op::Recur(_) => "recur".into(),
            Op::Modulate(_) => "modulate".into(),
            Op::Route(_) => "route".into(),
            Op::Absorb(_) => "absorb".into(),
        }
    }

    /// Whether a card that decodes has this operation do the work of `next` too.
    pub fn prepares(&self, next: &Op) -> bool {
        let finish = if let Op::Product(product) = self { Some(product.finish) } else { None };
        match next {
            Op::Normalize(_) => matches!(self, Op::Absorb(_) | Op::Route(_)) || matches!(finish, Some(Finish::Add(_))),
            Op::Prepare { from: Origin::Wide, .. } => matches!(finish, Some(Finish::Gate(_) | Finish::GatePair(_))),
            _ => false,
        }
    }

    /// The dispatches of whole units when a card decodes one token, if the unit before them is on it too.
    pub fn dispatches(ops: &[Op]) -> usize {
        let own = |pair: &[Op]| match pair[1] {
            _ if pair[0].prepares(&pair[1]) => 0,
            Op::Rotate(_) => 0,
            Op::Recur(_) => 2,
            _ => 1,
        };
        ops.windows(2).map(own).sum()
    }
}
