//! Applies RoPE to queries and keys, and puts keys and values into the KV cache.

use vkinfer_model::program::ApplyRope;
use vkinfer_model::{Batch, CacheFormat, PAGE_TOKENS, Pairing};

use crate::cache::{Side, Tile, rotate};
use crate::columns::Columns;
use crate::pool::Pool;
use crate::simd::{Simd, normalize};

pub(crate) struct RopeKernel<'a, S> {
    pub simd: S,
    pub op: &'a ApplyRope,
    pub batch: &'a Batch,
    pub format: CacheFormat,
    /// The query heads' norm weights followed by the key heads', and their epsilon.
    pub norms: Option<(&'a [f32], f32)>,
    pub projected: &'a [f32],
    /// As [`angles`] gives them.
    pub angles: &'a [f32],
}

/// For each row, every pair's sine and then every pair's cosine.
pub(crate) fn angles(pool: &Pool, op: &ApplyRope, turns: &[u32], batch: &Batch) -> Vec<f32> {
    let mut angles = vec![0.0; batch.rows.len() * 2 * turns.len()];
    pool.for_rows(&mut angles, (2 * turns.len()).max(1), |row, angles| {
        for (pair, &turn) in turns.iter().enumerate() {
            (angles[pair], angles[turns.len() + pair]) =
                op.rope.sin_cos(turn, batch.rows[row].position + op.position_offset);
        }
    });
    angles
}

impl<S: Simd> RopeKernel<'_, S> {
    /// A turned pair is written side by side, as on a card. Queries and keys then differ from the model's order in the
    /// same way, which their product does not notice. `spare` is working space of a head's size.
    #[inline(always)]
    fn turn(&self, row: usize, head: &mut [f32], spare: &mut [f32], first_weight: usize) {
        if let Some((weights, epsilon)) = self.norms {
            normalize(head, &weights[first_weight..], epsilon);
        }
        let pairs = self.op.rope.dimensions / 2;
        let (sines, cosines) = self.angles[row * 2 * pairs..][..2 * pairs].split_at(pairs);
        let angles = sines.iter().zip(cosines);
        if self.op.rope.pairing == Pairing::Adjacent {
            for ([a, b], (sin, cos)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        } else {
            spare.copy_from_slice(head);
            let (low, high) = spare.split_at(pairs);
            for ((pair, (a, b)), (sin, cos)) in head.as_chunks_mut().0.iter_mut().zip(low.iter().zip(high)).zip(angles)
            {
                *pair = [a * cos - b * sin, a * sin + b * cos];
            }
        }
        if self.format.rotates_keys() {
            rotate(head);
        }
    }

    /// Writes each row's queries as they are projected: each head followed by its gates, if it has any.
    pub fn queries(&self, pool: &Pool, queries: &mut [f32]) {
        let (op, size) = (self.op, self.op.heads.size);
        let head_stride = (1 + usize::from(op.gated)) * size;
        let width = op.heads.query * head_stride;
        pool.for_rows(&mut queries[..self.batch.rows.len() * width], width, |row, queries| {
            let position = self.batch.rows[row].position;
            let scale = op.scale * op.temperature.map_or(1.0, |temperature| temperature.at(position));
            queries.copy_from_slice(&self.projected[row * op.width()..][..width]);
            self.simd.enter(
                #[inline(always)]
                || {
                    let mut spare = vec![0.0; size];
                    for head in queries.chunks_mut(head_stride) {
                        self.turn(row, &mut head[..size], &mut spare, 0);
                        for value in &mut head[..size] {
                            *value *= scale;
                        }
                    }
                },
            );
        });
    }

    pub fn store(&self, pool: &Pool, keys: &mut [u8], values: &mut [u8]) {
        let (kv, size) = (self.op.heads.kv, self.op.heads.size);
        let heads = Pool::grain(self.batch.rows.len() * size * 8);
        let [key_tile, value_tile] = Tile::both(self.format, size);
        let bands = |tile: Tile, cache| {
            let bands = Columns::new(cache, kv * tile.bytes()).bands(heads * tile.bytes());
            bands.enumerate().map(move |(band, pages)| (tile, band * heads, pages))
        };
        pool.for_each(bands(key_tile, keys).chain(bands(value_tile, values)), |(tile, first, pages)| {
            self.simd.enter(
                #[inline(always)]
                || self.store_heads(tile, first, pages),
            );
        });
    }

    /// `pages` has the tiles of some heads, from `first` on.
    #[inline(always)]
    fn store_heads(&self, tile: Tile, first: usize, mut pages: Columns<u8>) {
        let (op, Tile { side, size, .. }) = (self.op, tile);
        let column = op.width() - op.heads.kv_width() * if side == Side::Keys { op.sources } else { 1 };
        let (mut head, mut spare, mut halves) = (vec![0.0; size], vec![0.0; size], vec![0; size]);
        for (index, &row) in self.batch.rows.iter().enumerate() {
            let slot = self.batch.slot(row, row.position as usize, op.cache.window);
            let heads = self.projected[index * op.width() + column + first * size..].chunks(size);
            for (bytes, projected) in pages.row(slot / PAGE_TOKENS).chunks_mut(tile.bytes()).zip(heads) {
                head.copy_from_slice(projected);
                match (side, self.norms) {
                    (Side::Keys, _) => self.turn(index, &mut head, &mut spare, size),
                    (Side::Values, Some((_, epsilon))) if op.normalizes_values => normalize(&mut head, &[], epsilon),
                    (Side::Values, _) => {}
                }
                tile.store(slot % PAGE_TOKENS, &mut head, &mut halves, bytes);
            }
        }
    }
}
