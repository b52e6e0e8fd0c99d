//! One vector for a whole text, from the last layer's activations.

use std::ops::Range;

use vkinfer_gguf::Gguf;
use vkinfer_model::Model;

use crate::generation::{Watch, engine_stopped};
use crate::job::Event;
use crate::sampling::check_finite;
use crate::{Error, Result};

/// An embedding in progress. Several that are started together share passes. Dropping one cancels it.
#[derive(Debug)]
#[must_use]
pub struct PendingEmbedding(pub(crate) Watch);

impl PendingEmbedding {
    /// Waits for the vector, whose length is 1.
    pub fn wait(self) -> Result<Vec<f32>> {
        vector(self.0.events.recv_blocking().ok())
    }

    /// As [`PendingEmbedding::wait`], under any async runtime.
    pub async fn finish(self) -> Result<Vec<f32>> {
        vector(self.0.events.recv().await.ok())
    }
}

fn vector(event: Option<Event>) -> Result<Vec<f32>> {
    match event {
        Some(Event::Values(vector)) => Ok(vector),
        Some(Event::Done(Err(error))) => Err(error),
        _ => Err(engine_stopped()),
    }
}

/// Sums some positions' activations, after the head's norm.
pub(crate) struct Pooling {
    pub positions: Range<usize>,
    weights: Vec<f32>,
    epsilon: f64,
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
        let (weights, epsilon) = (file.decode(&model.head.norm.weight), model.head.norm.epsilon.into());
        Ok(Pooling { positions, weights, epsilon, sum: vec![0.0; model.hidden] })
    }

    /// `states` is `[positions, hidden]`, from the position `first` on.
    pub fn add(&mut self, first: usize, states: &[f32]) {
        for (_, state) in (first..).zip(states.chunks(self.sum.len())).filter(|(at, _)| self.positions.contains(at)) {
            let squares: f64 = state.iter().map(|&value| f64::from(value).powi(2)).sum();
            let scale = (squares / state.len() as f64 + self.epsilon).sqrt().recip();
            self.sum.iter_mut().zip(state).for_each(|(sum, &value)| *sum += f64::from(value) * scale);
        }
    }

    pub fn vector(&self) -> Result<Vec<f32>> {
        let weighted = || self.sum.iter().zip(&self.weights).map(|(sum, &weight)| sum * f64::from(weight));
        let length = weighted().map(|value| value * value).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        let vector = Vec::from_iter(weighted().map(|value| (value / length) as f32));
        check_finite(&vector).map(|()| vector)
    }
}
