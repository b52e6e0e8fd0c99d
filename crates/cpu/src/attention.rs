//! Rotation, and attention a page at a time.

use half::f16;
use rayon::prelude::*;
use vkinfer_model::program::{Attend, Rotate};
use vkinfer_model::{CacheFormat, PAGE_TOKENS, Row, Step, Window};

use crate::cache;
use crate::columns::Columns;
use crate::pass::normalize;
use crate::simd::{Simd, exp, sigmoid};

/// Rows of one task, which share the work of widening each page.
const TILE_ROWS: usize = 16;

/// Writes each row's queries, as they are projected: each head followed by its gates, if it has any. Returns each row's
/// keys and values for the cache.
pub(crate) fn rotate(
    op: &Rotate,
    turns: &[u32],
    norms: Option<(&[f32], f32)>,
    step: &Step,
    projected: &[f32],
    queries: &mut [f32],
) -> Vec<[Vec<f32>; 2]> {
    let (size, head_stride) = (op.heads.size, (1 + usize::from(op.gated)) * op.heads.size);
    let rows =
        queries.par_chunks_mut(op.heads.query * head_stride).zip(projected.par_chunks(op.width())).zip(&step.rows);
    let rotate_row = |((queries, projected), row): ((&mut [f32], &[f32]), &Row)| {
        let angles: Vec<_> = turns.iter().map(|&turn| op.rope.sin_cos(turn, row.position)).collect();
        let turn = |head: &mut [f32], first_weight: usize| {
            norms.into_iter().for_each(|(weights, epsilon)| normalize(head, &weights[first_weight..], epsilon));
            for (pair, (sin, cos)) in angles.iter().enumerate() {
                let (a, b) = op.rope.places(pair);
                (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
            }
        };
        let (own, rest) = projected.split_at(queries.len());
        let scale = op.scale * op.temperature.map_or(1.0, |temperature| temperature.at(row.position));
        queries.copy_from_slice(own);
        for head in queries.chunks_mut(head_stride) {
            turn(&mut head[..size], 0);
            head[..size].iter_mut().for_each(|value| *value *= scale);
        }
        let width = rest.len().min(op.heads.kv_width());
        let mut entry = [rest[..width].to_vec(), rest[rest.len() - width..].to_vec()];
        entry[0].chunks_mut(size).for_each(|head| turn(head, size));
        if let Some((_, epsilon)) = norms.filter(|_| op.normalizes_values) {
            entry[1].chunks_mut(size).for_each(|head| normalize(head, &[], epsilon));
        }
        entry
            .iter_mut()
            .flatten()
            .for_each(|value| *value = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const()));
        entry
    };
    rows.map(rotate_row).collect()
}

pub(crate) struct Attention<'a, S> {
    pub simd: S,
    pub op: &'a Attend,
    pub step: &'a Step,
    pub format: CacheFormat,
    pub keys: &'a [u8],
    pub values: &'a [u8],
    pub sinks: Option<&'a [f32]>,
}

/// The running softmax of one query.
#[derive(Clone, Copy)]
struct Softmax {
    top: f32,
    total: f32,
}

impl<S: Simd> Attention<'_, S> {
    fn head_stride(&self) -> usize {
        (1 + usize::from(self.op.gated)) * self.op.heads.size
    }

    /// `queries` are as [`rotate`] writes them, and `mixed` is `[rows, query width]`.
    pub fn run(&self, queries: &[f32], mixed: &mut [f32]) {
        let heads = self.op.heads;
        let (width, group_width, stride) =
            (heads.query_width(), heads.group() * heads.size, heads.query * self.head_stride());
        let tiles = mixed.par_chunks_mut(TILE_ROWS * width).zip(queries.par_chunks(TILE_ROWS * stride));
        tiles.zip(self.step.rows.par_chunks(TILE_ROWS)).for_each(|((mixed, queries), rows)| {
            Columns::bands(mixed, width, 0..width, group_width).for_each(|(column, mut mixed)| {
                let mut first = 0;
                for rows in rows.chunk_by(|a, b| a.run == b.run) {
                    let sums = self.simd.enter(
                        #[inline(always)]
                        || self.mix(rows, column / group_width, &queries[first * stride..]),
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
        let (heads, window) = (self.op.heads, self.op.cache.window);
        let (size, group) = (heads.size, heads.group());
        let head_of = |index: usize| kv_head * group + index % group;
        let query_of = |index: usize| {
            &queries[(index / group * heads.query + head_of(index)) * self.head_stride()..][..self.head_stride()]
        };
        let mut sums = vec![0.0; rows.len() * group * size];
        let start_of = |index| {
            self.sinks.map_or(Softmax { top: f32::MIN, total: 0.0 }, |sinks| Softmax {
                top: sinks[head_of(index)],
                total: 1.0,
            })
        };
        let mut softmaxes: Vec<_> = (0..rows.len() * group).map(start_of).collect();
        let (mut keys, mut values) = (vec![0.0; PAGE_TOKENS * size], vec![0.0; PAGE_TOKENS * size]);
        let (first, end) =
            (Window::start(window, rows[0].position as usize), rows[rows.len() - 1].position as usize + 1);
        for start in (first - first % PAGE_TOKENS..end).step_by(PAGE_TOKENS) {
            let at = cache::start(self.format, heads, self.step.slot(rows[0], start, window), kv_head);
            let len = PAGE_TOKENS.min(end - start) * size;
            cache::widen(self.simd, self.format, size, &self.keys[at..], &mut keys[..len]);
            cache::widen(self.simd, self.format, size, &self.values[at..], &mut values[..len]);
            for (index, (softmax, sums)) in softmaxes.iter_mut().zip(sums.chunks_exact_mut(size)).enumerate() {
                let position = rows[index / group].position as usize;
                let [hidden, visible] = [Window::start(window, position), position + 1]
                    .map(|end| end.saturating_sub(start).min(PAGE_TOKENS));
                if hidden == visible {
                    continue;
                }
                let (query, mut scores) = (&query_of(index)[..size], [[0.0; 8]; PAGE_TOKENS / 8]);
                for (scores, keys) in
                    scores.iter_mut().zip(keys.chunks_exact(8 * size)).take(visible.div_ceil(8)).skip(hidden / 8)
                {
                    [*scores] = self.simd.dot_floats(std::array::from_fn(|key| &keys[key * size..][..size]), [query]);
                }
                let scores = &mut scores.as_flattened_mut()[hidden..visible];
                let kept = softmax.absorb(scores);
                sums.iter_mut().for_each(|sum| *sum *= kept);
                self.simd.add_weighted(sums, scores, &values[hidden * size..]);
            }
        }
        for (index, (softmax, sums)) in softmaxes.iter().zip(sums.chunks_exact_mut(size)).enumerate() {
            sums.iter_mut().for_each(|sum| *sum /= softmax.total);
            sums.iter_mut().zip(&query_of(index)[size..]).for_each(|(sum, &gate)| *sum *= sigmoid(gate));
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
