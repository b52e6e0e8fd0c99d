//! Operations pass values through four scratch buffers, each `[rows, width]`:
//! `residual`, `prepared` (the input of the next product), `wide` (its output) and `queries`.

use super::{BufferId, Matrix};
use crate::{Heads, Rope};

#[derive(Clone, Debug)]
pub enum Op {
    /// `residual` to `prepared`.
    Normalize(Normalize),
    /// `wide` to `prepared`, unchanged.
    Prepare { width: usize, exact: bool },
    /// `prepared` to `wide` or `residual`.
    Product(Product),
    /// `wide` to `queries` and the cache.
    Rotate(Rotate),
    /// `queries` and the cache to `prepared`, with `wide` as its working space.
    Attend(Attend),
}

#[derive(Clone, Debug)]
pub struct Normalize {
    pub weight: BufferId,
    pub epsilon: f32,
    /// Reads the step's picks instead of all its rows.
    pub picked: bool,
    /// A float matrix reads the result, so it must not be rounded to 8 bits.
    pub exact: bool,
}

#[derive(Clone, Debug)]
pub struct Product {
    pub matrix: Matrix,
    pub weights: BufferId,
    /// One value for each of the matrix's rows.
    pub bias: Option<BufferId>,
    pub finish: Finish,
    /// The width of the output, and the column where this product's part of it starts.
    pub stride: usize,
    pub column: usize,
    /// As in [`Normalize::exact`], for the input.
    pub exact: bool,
}

/// What becomes of a product's sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Finish {
    /// `wide = sum`
    Store = 0,
    /// `residual += sum`
    Add = 1,
    /// `wide = silu(wide) * sum`
    Gate = 2,
    /// `wide = silu(first sum) * second sum`, for a paired matrix.
    GatePair = 3,
}

#[derive(Clone, Debug)]
pub struct Rotate {
    pub heads: Heads,
    pub rope: Rope,
    /// Holds [`Rope::turns`].
    pub turns: BufferId,
    /// The query heads' norm weights followed by the key heads', and their epsilon.
    pub head_norms: Option<(BufferId, f32)>,
    /// Multiplies the queries.
    pub scale: f32,
    pub keys: BufferId,
    pub values: BufferId,
}

#[derive(Clone, Debug)]
pub struct Attend {
    pub heads: Heads,
    pub keys: BufferId,
    pub values: BufferId,
    /// As in [`Normalize::exact`].
    pub exact: bool,
}

impl Op {
    pub fn name(&self) -> String {
        match self {
            Op::Normalize(_) => "normalize".into(),
            Op::Prepare { .. } => "prepare".into(),
            Op::Product(op) => format!("product {}", op.matrix.sources[0].name),
            Op::Rotate(_) => "rotate".into(),
            Op::Attend(_) => "attend".into(),
        }
    }

    /// Its dispatches when a card decodes. Products prepare one another's inputs.
    pub fn dispatches(&self) -> usize {
        match self {
            Op::Normalize(_) | Op::Prepare { .. } => 0,
            Op::Product(_) | Op::Rotate(_) => 1,
            Op::Attend(_) => 2,
        }
    }
}
