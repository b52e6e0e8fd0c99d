//! One vector for a whole text, from the last layer's activations.

use std::ops::Range;

use vkinfer_common::{Error, MakeError, Result};
use vkinfer_gguf::Gguf;
use vkinfer_model::Model;

use crate::sampling::check_finite;

/// Sums some positions' hidden states.
pub(crate) struct Pooling {
    /// Those that are still to be added.
    pub positions: Range<usize>,
    sum: Vec<f64>,
}

impl Pooling {
    pub fn new(file: &Gguf, model: &Model, tokens: usize) -> Result<Pooling> {
        let key = format!("{}.pooling_type", model.architecture);
        // The numbers are llama.cpp's: none, mean, first and last.
        let positions = match file.get(&key).and_then(|value| value.as_usize()) {
            None | Some(0 | 1) => 0..tokens,
            Some(2) => 0..1,
            Some(3) => tokens - 1..tokens,
            Some(other) => return Err(Error::invalid(format!("{key} is {other}, which gives no embedding"))),
        };
        Ok(Pooling { positions, sum: vec![0.0; model.hidden] })
    }

    /// `states` is `[positions, hidden]`, from the position `first` on.
    pub fn add(&mut self, first: usize, states: &[f32]) {
        for (position, state) in (first..).zip(states.chunks(self.sum.len())) {
            if self.positions.contains(&position) {
                self.sum.iter_mut().zip(state).for_each(|(sum, &value)| *sum += f64::from(value));
                self.positions.start = position + 1;
            }
        }
    }

    pub fn vector(&self) -> Result<Vec<f32>> {
        let length = self.sum.iter().map(|value| value * value).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        let vector = Vec::from_iter(self.sum.iter().map(|value| (value / length) as f32));
        check_finite(&vector).map(|()| vector)
    }
}
