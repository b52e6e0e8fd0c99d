//! The model's own probabilities at one position.

use vkinfer_model::logits::top_k;

pub(crate) struct Softmax {
    logits: Vec<f32>,
    log_total: f64,
}

impl Softmax {
    /// The logits are finite.
    pub fn of(logits: &[f32]) -> Softmax {
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
        Softmax { logits: logits.into(), log_total: f64::from(top) + total.ln() }
    }

    pub fn logprob(&self, token: u32) -> f32 {
        (f64::from(self.logits[token as usize]) - self.log_total) as f32
    }

    /// Tokens with their logprobs, best first.
    pub fn likeliest(&self, count: usize) -> impl Iterator<Item = (u32, f32)> {
        top_k(&self.logits, count.max(1)).into_iter().take(count).map(|(token, _)| (token, self.logprob(token)))
    }
}
