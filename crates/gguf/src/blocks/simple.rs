//! Blocks of 32 values with one scale.
#![allow(clippy::single_range_in_vec_init)]

use std::ops::Range;

use super::{Block, Scales, f16_at};

/// `[scale: f16] [offset: f16]? [fifth bits: u32]? [nibbles: 16]`. Byte `i` holds values `i` and `i + 16`.
pub struct Nibbles<const BITS: usize, const HAS_OFFSET: bool>;

pub type Q4_0 = Nibbles<4, false>;
pub type Q4_1 = Nibbles<4, true>;
pub type Q5_0 = Nibbles<5, false>;
pub type Q5_1 = Nibbles<5, true>;

impl<const BITS: usize, const HAS_OFFSET: bool> Block for Nibbles<BITS, HAS_OFFSET> {
    const LEN: usize = 32;
    const BYTES: usize = 4 * BITS + if HAS_OFFSET { 4 } else { 2 };
    const BITS: usize = BITS;
    const GROUP: usize = 32;
    const HAS_OFFSET: bool = HAS_OFFSET;
    const SCALE_FIELDS: &'static [Range<usize>] = if HAS_OFFSET { &[0..4] } else { &[0..2] };
    const FACTORS: &'static [usize] = if HAS_OFFSET { &[0, 2] } else { &[0] };

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        let nibbles = &block[Self::BYTES - 16..Self::BYTES];
        let mut unsigned = [0; 32];
        for i in 0..16 {
            unsigned[i] = nibbles[i] & 15;
            unsigned[i + 16] = nibbles[i] >> 4;
        }
        if BITS == 5 {
            for (eight, &bits) in unsigned.chunks_exact_mut(8).zip(&block[Self::BYTES - 20..]) {
                for (quant, bit) in eight.iter_mut().zip(spread_bits(bits).to_le_bytes()) {
                    *quant |= bit << 4;
                }
            }
        }
        let centre = if HAS_OFFSET { 0 } else { 1 << (BITS - 1) };
        for (quant, unsigned) in quants[..32].iter_mut().zip(unsigned) {
            *quant = (unsigned as i8).wrapping_sub(centre);
        }
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        Scales::single(f16_at(block, 0), if HAS_OFFSET { f16_at(block, 2) } else { 0.0 })
    }
}

/// Moves bit `i` to the lowest bit of byte `i`.
#[inline(always)]
fn spread_bits(bits: u8) -> u64 {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let bit_of_byte = (u64::from(bits) * ONES) & 0x8040_2010_0804_0201;
    ((bit_of_byte + 0x7f * ONES) >> 7) & ONES
}

/// `[scale: f16] [quants: 32]`
pub struct Q8_0;

impl Block for Q8_0 {
    const LEN: usize = 32;
    const BYTES: usize = 34;
    const BITS: usize = 8;
    const GROUP: usize = 32;
    const HAS_OFFSET: bool = false;
    const SCALE_FIELDS: &'static [Range<usize>] = &[0..2];
    const FACTORS: &'static [usize] = &[0];

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        for (quant, &byte) in quants[..32].iter_mut().zip(&block[2..34]) {
            *quant = byte as i8;
        }
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        Scales::single(f16_at(block, 0), 0.0)
    }
}
