//! Rotary position embeddings, reduced to one frequency per pair and one magnitude.

use std::f64::consts::TAU;

use vkinfer_gguf::{Gguf, Tensor};

#[derive(Clone, Debug)]
pub struct Rope {
    pub pairing: Pairing,
    /// Leading values of each head that rotate; even.
    pub dimensions: usize,
    pub base: f32,
    pub scaling: Scaling,
    /// A divisor for each pair's frequency.
    pub factors: Option<Tensor>,
    /// Long rope: the divisors that replace those where the context is longer than this.
    pub long_factors: Option<(usize, Tensor)>,
    /// Multiplies the rotated values.
    pub magnitude: f32,
}

/// Which two values of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2 i` with `2 i + 1`.
    Adjacent,
    /// `i` with `i + dimensions / 2`.
    Halves,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// Every frequency is divided by the factor.
    Linear(f32),
    /// Pairs that turn more often than the first number in the original context stay; those that turn less often than
    /// the second are divided.
    Yarn { factor: f32, original_context: usize, turns: [f32; 2] },
}

impl Rope {
    pub fn plain(pairing: Pairing, dimensions: usize, base: f32) -> Rope {
        Rope {
            pairing,
            dimensions,
            base,
            scaling: Scaling::Linear(1.0),
            factors: None,
            long_factors: None,
            magnitude: 1.0,
        }
    }

    /// For a layer without positions: no pair turns.
    pub fn disable(&mut self) {
        (self.scaling, self.magnitude) = (Scaling::Linear(f32::INFINITY), 1.0);
    }

    /// How far each pair turns per position, in units of 2^-32 of a turn.
    ///
    /// A wrapping multiplication by the position then reduces the angle exactly, which a GPU's sine needs.
    pub fn turns(&self, file: &Gguf, context: usize) -> Vec<u32> {
        let long = self.long_factors.as_ref().filter(|(original, _)| context > *original).map(|(_, factors)| factors);
        let factors = long.or(self.factors.as_ref()).map(|factors| file.decode(factors));
        let turn = |pair: usize| {
            let natural = f64::from(self.base).powf(-2.0 * pair as f64 / self.dimensions as f64);
            let divisor = factors.as_ref().map_or(1.0, |factors| f64::from(factors[pair]));
            let radians = natural / divisor * self.stretch(pair);
            (radians / TAU * 2f64.powi(32)).round() as i64 as u32
        };
        (0..self.dimensions / 2).map(turn).collect()
    }

    fn stretch(&self, pair: usize) -> f64 {
        match self.scaling {
            Scaling::Linear(factor) => 1.0 / f64::from(factor),
            Scaling::Yarn { factor, original_context, turns: [fast, slow] } => {
                let dimensions = self.dimensions as f64;
                let pair_turning = |turns: f64| {
                    dimensions * (original_context as f64 / (turns * TAU)).ln() / (2.0 * f64::from(self.base).ln())
                };
                let first = pair_turning(fast.into()).floor().max(0.0);
                let last = pair_turning(slow.into()).ceil().min(dimensions - 1.0);
                let scaled = ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0);
                1.0 - scaled + scaled / f64::from(factor)
            }
        }
    }

    /// The two places in a head that `pair` reads.
    pub fn places(&self, pair: usize) -> (usize, usize) {
        match self.pairing {
            Pairing::Halves if pair < self.dimensions / 2 => (pair, pair + self.dimensions / 2),
            _ => (2 * pair, 2 * pair + 1),
        }
    }

    /// The sine and cosine for one entry of [`Rope::turns`], with the magnitude applied.
    pub fn sin_cos(&self, turn: u32, position: u32) -> (f32, f32) {
        let (sin, cos) = (turn.wrapping_mul(position) as i32 as f32 * (TAU / 2f64.powi(32)) as f32).sin_cos();
        (sin * self.magnitude, cos * self.magnitude)
    }
}
