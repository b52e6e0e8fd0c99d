//! The running softmax of several queries.

use std::ops::Range;

use vkinfer_model::PAGE_TOKENS;

use crate::simd::{Floats, Simd, exp};

/// What some positions give each query. Weights are relative to that of the highest score so far.
pub(super) struct Partial {
    tops: Vec<f32>,
    totals: Vec<f32>,
    /// `[queries, size]` of values times their weights.
    pub sums: Vec<f32>,
    size: usize,
}

impl Partial {
    pub fn empty(queries: usize, size: usize) -> Partial {
        Partial { tops: vec![f32::MIN; queries], totals: vec![0.0; queries], sums: vec![0.0; queries * size], size }
    }

    /// Gives each query a first token that has this score and no value.
    pub fn start_with(&mut self, scores: impl Iterator<Item = f32>) {
        self.tops.iter_mut().zip(scores).for_each(|(top, score)| *top = score);
        self.totals.fill(1.0);
    }

    /// Each query's sums, and their total weight.
    pub fn results(&self) -> impl Iterator<Item = (&[f32], f32)> {
        self.sums.chunks(self.size).zip(self.totals.iter().copied())
    }

    /// Turns the scores that each query may see into weights and the others into zeros. Earlier sums shrink to match.
    pub fn combine<S: Simd>(&mut self, simd: S, scores: &mut [[f32; PAGE_TOKENS]], visible: &[Range<usize>]) {
        simd.enter(
            #[inline(always)]
            || {
                for (query, (scores, visible)) in scores.iter_mut().zip(visible).enumerate() {
                    hide(scores, visible, f32::MIN);
                    let mut tops = Floats::load(simd, scores);
                    for vector in 1..PAGE_TOKENS / S::LANES {
                        tops = tops.max(Floats::load(simd, &scores[vector * S::LANES..]));
                    }
                    self.raise::<S>(query, tops.greatest());
                    let top = self.tops[query];
                    for score in scores.iter_mut() {
                        *score = exp::<S>(*score - top);
                    }
                    hide(scores, visible, 0.0);
                    let mut totals = Floats::load(simd, scores);
                    for vector in 1..PAGE_TOKENS / S::LANES {
                        totals = totals + Floats::load(simd, &scores[vector * S::LANES..]);
                    }
                    self.totals[query] += totals.total();
                }
            },
        );
    }

    /// Takes in what later positions gave.
    pub fn merge<S: Simd>(&mut self, simd: S, later: &Partial) {
        simd.enter(
            #[inline(always)]
            || {
                for (query, sums) in later.sums.chunks_exact(self.size).enumerate() {
                    self.raise::<S>(query, later.tops[query]);
                    let share = exp::<S>(later.tops[query] - self.tops[query]);
                    self.totals[query] += share * later.totals[query];
                    for (total, sum) in self.sums[query * self.size..].iter_mut().zip(sums) {
                        *total += share * sum;
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn raise<S: Simd>(&mut self, query: usize, top: f32) {
        if top > self.tops[query] {
            let kept = exp::<S>(self.tops[query] - top);
            (self.tops[query], self.totals[query]) = (top, self.totals[query] * kept);
            for sum in &mut self.sums[query * self.size..][..self.size] {
                *sum *= kept;
            }
        }
    }
}

#[inline(always)]
fn hide(scores: &mut [f32; PAGE_TOKENS], visible: &Range<usize>, value: f32) {
    if visible.len() < PAGE_TOKENS {
        scores[..visible.start].fill(value);
        scores[visible.end..].fill(value);
    }
}
