//! What the output layer gives for one row.

use serde::{Deserialize, Serialize};

use crate::Wanted;

/// Tokens with their logits.
pub type TopK = Vec<(u32, f32)>;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Logits {
    All(Vec<f32>),
    /// In no order: at least as many of the largest as were wanted, or else one that is not finite.
    Top(TopK),
}

impl Logits {
    /// What is wanted of a whole row of logits.
    pub fn select(row: &[f32], wanted: Wanted) -> Logits {
        match wanted {
            Wanted::AllLogits => Logits::All(row.into()),
            Wanted::TopK(count) if all_finite(row) => Logits::Top(top_k(row, count)),
            Wanted::TopK(_) => Logits::Top(vec![(0, f32::NAN)]),
        }
    }

    /// Adds the logits of the tokens from `first_token` on, as the next rank of a tensor-parallel group gives them.
    pub fn append(&mut self, first_token: u32, more: Logits) {
        match (self, more) {
            (Logits::All(row), Logits::All(more)) => row.extend(more),
            (Logits::Top(top), Logits::Top(more)) => {
                top.extend(more.into_iter().map(|(token, logit)| (first_token + token, logit)));
            }
            _ => unreachable!("every stage gives a row what it wants"),
        }
    }

    pub fn change_each(&mut self, change: impl Fn(&mut f32)) {
        match self {
            Logits::All(row) => row.iter_mut().for_each(change),
            Logits::Top(top) => top.iter_mut().for_each(|(_, logit)| change(logit)),
        }
    }

    /// The values alone. For [`Logits::All`] they are in order of token.
    pub fn into_values(self) -> Vec<f32> {
        match self {
            Logits::All(row) => row,
            Logits::Top(top) => top.into_iter().map(|(_, logit)| logit).collect(),
        }
    }
}

pub fn all_finite(values: &[f32]) -> bool {
    // Folded without stopping early, so that it vectorises.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

/// Of equal logits the lower id comes first.
pub fn best_first(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The best `count` tokens, or all for 0, best first.
pub fn top_k(logits: &[f32], count: usize) -> TopK {
    let count = if count == 0 { logits.len() } else { count.min(logits.len()) };
    let (mut kept, mut threshold) = (Vec::new(), f32::NEG_INFINITY);
    for (token, &logit) in (0..).zip(logits) {
        if logit > threshold {
            kept.push((token, logit));
            if kept.len() == 2 * count {
                threshold = kept.select_nth_unstable_by(count - 1, best_first).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(best_first);
    kept.truncate(count);
    kept
}
