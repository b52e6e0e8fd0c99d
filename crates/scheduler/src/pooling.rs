//! One vector for a whole text, from the last layer's activations.

use std::ops::Range;

use vkinfer_common::{Error, MakeError, Result};
use vkinfer_gguf::Gguf;
use vkinfer_model::{LoadedNorm, Model};

use crate::sampling::check_finite;

/// Sums some positions' activations, after the output layer's norm.
pub(crate) struct Pooling {
    pub positions: Range<usize>,
    norm: LoadedNorm,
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
        Ok(Pooling { positions, norm: model.output_layer.norm.load(file), sum: vec![0.0; model.hidden] })
    }

    /// `states` is `[positions, hidden]`, from the position `first` on.
    pub fn add(&mut self, first: usize, states: &[f32]) {
        for (_, state) in (first..).zip(states.chunks(self.sum.len())).filter(|(at, _)| self.positions.contains(at)) {
            let mut normalized = state.to_vec();
            self.norm.apply(&mut normalized);
            self.sum.iter_mut().zip(normalized).for_each(|(sum, value)| *sum += f64::from(value));
        }
    }

    pub fn vector(&self) -> Result<Vec<f32>> {
        let length = self.sum.iter().map(|value| value * value).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        let vector = Vec::from_iter(self.sum.iter().map(|value| (value / length) as f32));
        check_finite(&vector).map(|()| vector)
    }
}
