//! The KV cache is `[page, kv head]` of tiles. A tile of values is `[token, size]`, and one of keys `[size, token]`, so
//! that attention's two matmuls both run along rows. In 8 bits a tile's bytes are followed by their scales, in the same
//! order.

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use vkinfer_gguf::blocks::f16_to_f32;
use vkinfer_model::layout::BLOCK_LEN;
use vkinfer_model::{CacheFormat, PAGE_TOKENS};

use crate::simd::{Floats, Half, Simd};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Keys,
    Values,
}

#[derive(Clone, Copy)]
pub(crate) struct Tile {
    pub format: CacheFormat,
    /// Of a head.
    pub size: usize,
}

impl Tile {
    pub fn bytes(self) -> usize {
        PAGE_TOKENS * self.format.head_bytes(self.size)
    }

    /// Stores one head of a page's token. `halves` is working space of its size.
    #[inline(always)]
    pub fn store(self, side: Side, token: usize, head: &mut [f32], halves: &mut [u16], tile: &mut [u8]) {
        let place = |index: usize, len: usize| match side {
            Side::Keys => index * PAGE_TOKENS + token,
            Side::Values => token * len + index,
        };
        for value in head.iter_mut() {
            *value = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const());
        }
        if self.format == CacheFormat::F16 {
            halves.reinterpret_cast_mut::<f16>().convert_from_f32_slice(head);
            let tile: &mut [u16] = bytemuck::cast_slice_mut(tile);
            return halves.iter().enumerate().for_each(|(index, &half)| tile[place(index, self.size)] = half);
        }
        let (quants, scales) = tile.split_at_mut(PAGE_TOKENS * self.size);
        for (block, values) in head.chunks(BLOCK_LEN).enumerate() {
            let scale = f16::from_f32(values.iter().fold(0.0f32, |largest, value| largest.max(value.abs())) / 127.0);
            scales.as_chunks_mut().0[place(block, self.size / BLOCK_LEN)] = scale.to_ne_bytes();
            let inverse = if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() };
            for (index, value) in (block * BLOCK_LEN..).zip(values) {
                quants[place(index, self.size)] = (value * inverse).round_ties_even() as i8 as u8;
            }
        }
    }

    /// Turns a tile of 8 bits into floats.
    #[inline(always)]
    pub fn widen<S: Simd>(self, simd: S, side: Side, tile: &[u8], floats: &mut [f32]) {
        let (quants, scales) = tile.split_at(PAGE_TOKENS * self.size);
        let (quants, scales): (&[i8], &[u16]) = (bytemuck::cast_slice(quants), bytemuck::cast_slice(scales));
        if side == Side::Values {
            let blocks = floats.as_chunks_mut::<BLOCK_LEN>().0.iter_mut().zip(quants.as_chunks::<BLOCK_LEN>().0);
            for ((floats, quants), &scale) in blocks.zip(scales) {
                let scale = f16_to_f32(scale);
                for index in 0..BLOCK_LEN {
                    floats[index] = scale * f32::from(quants[index]);
                }
            }
            return;
        }
        let (scales, mut wide): (&[Half], _) = (bytemuck::cast_slice(scales), [0.0; PAGE_TOKENS]);
        let lines = floats.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(quants.as_chunks::<PAGE_TOKENS>().0);
        for (line, (floats, quants)) in lines.enumerate() {
            if line.is_multiple_of(BLOCK_LEN) {
                for token in (0..PAGE_TOKENS).step_by(S::LANES) {
                    Floats::load(simd, &scales[line / BLOCK_LEN * PAGE_TOKENS + token..]).store(&mut wide[token..]);
                }
            }
            for token in 0..PAGE_TOKENS {
                floats[token] = wide[token] * f32::from(quants[token]);
            }
        }
    }
}
