//! The points within a forward pass at which a stage needs the host.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::layout::MATVEC_ROWS;

pub struct Pause<'a> {
    pub need: Need,
    /// Of the batch.
    pub rows: Range<usize>,
    pub encoding: Encoding,
    /// A row of values for each, still in the stage's memory. The host leaves its answer in their place.
    pub values: &'a mut [f32],
}

#[derive(Clone, Debug, PartialEq)]
pub enum Need {
    /// From a tensor-parallel rank. The values are its partial sums, if it has a share of the branch. The answer is the
    /// next branch's input.
    AllReduce { has_share: bool },
    /// From a rank that has sent its partial sums to its peers. There are no values: it only waits until all ranks have.
    /// The batch's output is then the residual.
    Peers,
    /// From a card that caches experts. The values are the experts' input. The answer is each row's weighted sum over
    /// its misses.
    Experts { block: usize, misses: Vec<Miss> },
}

/// A row's choice of an expert that the card does not hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Miss {
    pub row: usize,
    pub expert: usize,
    pub weight: f32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum Encoding {
    #[default]
    Floats,
    /// A row is its values as f16, then the float that multiplies them, then a word of padding.
    Halves,
}

impl Encoding {
    /// What a row's largest value becomes in halves, so that none overflows and few are subnormal.
    pub const LARGEST_HALF: f32 = 32768.0;

    /// For a card's all-reduce. Few rows cross the link in less time than the two kernels that halves take.
    pub fn for_link(rows: usize) -> Encoding {
        if rows > MATVEC_ROWS { Encoding::Halves } else { Encoding::Floats }
    }

    /// The words of a row of `width` values.
    pub fn words(self, width: usize) -> usize {
        match self {
            Encoding::Floats => width,
            Encoding::Halves => width / 2 + 2,
        }
    }
}
