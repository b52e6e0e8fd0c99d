//! Which experts each token goes to.

use std::ops::Range;

use vkinfer_model::program::Route;

pub(crate) struct Routes {
    /// The token of each slot.
    pub tokens: Vec<u32>,
    /// Each expert that was chosen, with its slots, in order.
    pub groups: Vec<(usize, Range<usize>)>,
    /// For each token, what multiplies its dense part.
    pub dense_weights: Vec<f32>,
    /// `[tokens, used]` slots with their weights.
    choices: Vec<(usize, f32)>,
    used: usize,
}

impl Routes {
    /// Of equal logits the first wins.
    pub fn choose(op: Route, logits: &[f32], scales: Option<&[f32]>) -> Routes {
        let (mut experts, mut choices, mut dense_weights) = (Vec::new(), Vec::new(), Vec::new());
        for logits in logits.chunks(op.width()) {
            let mut order = Vec::from_iter(0..op.count);
            let better = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
            order.select_nth_unstable_by(op.used - 1, better);
            order.truncate(op.used);
            order.sort_by(better);
            let weight = |expert: usize| ((logits[expert] - logits[order[0]]) * op.sharpness).exp();
            let total: f32 = order.iter().map(|&expert| weight(expert)).sum();
            choices.extend(
                order.iter().map(|&expert| (0, weight(expert) / total * scales.map_or(1.0, |scales| scales[expert]))),
            );
            dense_weights.push(logits.get(op.count).map_or(1.0, |&gate| 1.0 / (1.0 + (-gate).exp())));
            experts.extend(order);
        }
        let mut sorted = Vec::from_iter(0..experts.len());
        sorted.sort_by_key(|&choice| experts[choice]);
        sorted.iter().enumerate().for_each(|(slot, &choice)| choices[choice].0 = slot);
        let group = |alike: &[usize]| (experts[alike[0]], choices[alike[0]].0..choices[alike[0]].0 + alike.len());
        let groups = sorted.chunk_by(|&a, &b| experts[a] == experts[b]).map(group).collect();
        let tokens = sorted.iter().map(|choice| (choice / op.used) as u32).collect();
        Routes { tokens, groups, dense_weights, choices, used: op.used }
    }

    /// The weighted sum of a token's rows in `[slots, width]`.
    #[inline(always)]
    pub fn gather(&self, token: usize, slots: &[f32], width: usize) -> Vec<f32> {
        let mut sum = vec![0.0; width];
        for &(slot, weight) in &self.choices[token * self.used..][..self.used] {
            sum.iter_mut().zip(&slots[slot * width..]).for_each(|(sum, value)| *sum += weight * value);
        }
        sum
    }
}
