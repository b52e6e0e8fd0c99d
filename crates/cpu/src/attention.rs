//! Rotation, and attention a page at a time.

use rayon::prelude::*;
use vkinfer_model::program::Rotate;
use vkinfer_model::{CacheFormat, Heads, PAGE_TOKENS, Row, Step};

use crate::cache;
use crate::columns::Columns;
use crate::simd::{Simd, exp};
use crate::stage::normalize;

/// Rows of one task, which share the work of widening each page.
const TILE_ROWS: usize = 16;

/// Normalises and rotates the queries and keys in `projected`, and scales the queries.
pub(crate) fn rotate(op: &Rotate, turns: &[u32], norms: Option<(&[f32], f32)>, step: &Step, projected: &mut [f32]) {
    let Rotate { heads, rope, scale, .. } = op;
    projected.par_chunks_mut(heads.projected_width()).zip(&step.rows).for_each(|(values, row)| {
        let angles: Vec<_> = turns.iter().map(|&turn| rope.sin_cos(turn, row.position)).collect();
        for (index, head) in values.chunks_mut(heads.size).take(heads.query + heads.kv).enumerate() {
            let is_query = index < heads.query;
            if let Some((weights, epsilon)) = norms {
                normalize(head, &weights[if is_query { 0 } else { heads.size }..], epsilon);
            }
            for (pair, (sin, cos)) in angles.iter().enumerate() {
                let (a, b) = rope.places(pair);
                (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
            }
            if is_query {
                head.iter_mut().for_each(|value| *value *= scale);
            }
        }
    });
}

pub(crate) struct Attention<'a, S> {
    pub simd: S,
    pub heads: Heads,
    pub step: &'a Step,
    pub format: CacheFormat,
    pub keys: &'a [u8],
    pub values: &'a [u8],
}

/// The running softmax of one query.
#[derive(Clone, Copy)]
struct Softmax {
    top: f32,
    total: f32,
}

impl<S: Simd> Attention<'_, S> {
    /// `queries` and `mixed` are `[rows, query width]`.
    pub fn run(&self, queries: &[f32], mixed: &mut [f32]) {
        let (width, group_width) = (self.heads.query_width(), self.heads.group() * self.heads.size);
        let tiles = mixed.par_chunks_mut(TILE_ROWS * width).zip(queries.par_chunks(TILE_ROWS * width));
        tiles.zip(self.step.rows.par_chunks(TILE_ROWS)).for_each(|((mixed, queries), rows)| {
            Columns::bands(mixed, width, 0..width, group_width).for_each(|(column, mut mixed)| {
                let mut first = 0;
                for rows in rows.chunk_by(|a, b| a.table == b.table) {
                    let queries = &queries[first * width + column..];
                    let sums = self.simd.enter(
                        #[inline(always)]
                        || self.mix(rows, column / group_width, queries),
                    );
                    for (row, sums) in sums.chunks(group_width).enumerate() {
                        mixed.row(first + row).copy_from_slice(sums);
                    }
                    first += rows.len();
                }
            });
        });
    }

    /// Attends from rows of one sequence to one key head. Returns `[rows, group, head size]`.
    #[inline(always)]
    fn mix(&self, rows: &[Row], kv_head: usize, queries: &[f32]) -> Vec<f32> {
        let (size, group) = (self.heads.size, self.heads.group());
        let mut sums = vec![0.0; rows.len() * group * size];
        let mut softmaxes = vec![Softmax { top: f32::MIN, total: 0.0 }; rows.len() * group];
        let (mut keys, mut values) = (vec![0.0; PAGE_TOKENS * size], vec![0.0; PAGE_TOKENS * size]);
        let end = rows[rows.len() - 1].position as usize + 1;
        for start in (0..end).step_by(PAGE_TOKENS) {
            let at = cache::start(self.format, self.heads, self.step.slot(rows[0], start), kv_head);
            let len = PAGE_TOKENS.min(end - start) * size;
            cache::widen(self.simd, self.format, size, &self.keys[at..], &mut keys[..len]);
            cache::widen(self.simd, self.format, size, &self.values[at..], &mut values[..len]);
            for (index, (softmax, sums)) in softmaxes.iter_mut().zip(sums.chunks_exact_mut(size)).enumerate() {
                let (row, head) = (index / group, index % group);
                let visible = (rows[row].position as usize + 1).saturating_sub(start).min(PAGE_TOKENS);
                let query = &queries[row * self.heads.query_width() + head * size..][..size];
                let mut scores = [[0.0; 8]; PAGE_TOKENS / 8];
                for (scores, keys) in scores.iter_mut().zip(keys.chunks_exact(8 * size)).take(visible.div_ceil(8)) {
                    [*scores] = self.simd.dot_floats(std::array::from_fn(|key| &keys[key * size..][..size]), [query]);
                }
                let scores = &mut scores.as_flattened_mut()[..visible];
                let kept = softmax.absorb(scores);
                sums.iter_mut().for_each(|sum| *sum *= kept);
                self.simd.add_weighted(sums, scores, &values);
            }
        }
        for (softmax, sums) in softmaxes.iter().zip(sums.chunks_exact_mut(size)) {
            sums.iter_mut().for_each(|sum| *sum /= softmax.total);
        }
        sums
    }
}

impl Softmax {
    /// Turns scores into weights, and returns the factor by which earlier weights shrink.
    #[inline(always)]
    fn absorb(&mut self, scores: &mut [f32]) -> f32 {
        let top = scores.iter().copied().fold(self.top, f32::max);
        let kept = exp(self.top - top);
        scores.iter_mut().for_each(|score| *score = exp(*score - top));
        *self = Softmax { top, total: self.total * kept + scores.iter().sum::<f32>() };
        kept
    }
}
