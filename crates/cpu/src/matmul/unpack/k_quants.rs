//! Blocks of 256 values with small integer scales.

use vkinfer_gguf::blocks::{Block, Q2_K, Q3_K, Q6_K, SuperNibbles};

use super::{Blocks, Group, ONES, Unpack, field};
use crate::simd::Simd;

const NIBBLES: u32 = 15 * ONES;
/// The top two bits of a six-bit field in each byte.
const TOPS: u32 = 48 * ONES;

impl Unpack for Q2_K {
    const QUANT_BITS: u32 = 4;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let (scales, factors) = (blocks.four(0), blocks.four(68)[3]);
        let (scale, minimum) = (factors.low_halves(), (factors >> 16).low_halves() * -1.0);
        for (side, groups) in groups[..8].chunks_exact_mut(4).enumerate() {
            let words = blocks.eight(16 + 32 * side);
            for (run, group) in groups.iter_mut().enumerate() {
                for (quants, words) in group.quants.iter_mut().zip(&words) {
                    *quants = words.byte_bits(2 * run, 2).1;
                }
                for half in 0..2 {
                    let both = field(&scales[2 * side..], 2 * run + half, 8);
                    group.set(half, scale * (both & 15).to_floats(), minimum * (both >> 4).to_floats());
                }
            }
        }
    }
}

impl Unpack for Q3_K {
    const QUANT_BITS: u32 = 4;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let [_, middle, late, last] = blocks.four(94);
        let thirds = blocks.eight(0);
        let first = blocks.four(92)[1];
        let (second, tops, factor) = (middle >> 16 | late << 16, late >> 16 | last << 16, (last >> 16).low_halves());
        for (side, groups) in groups[..8].chunks_exact_mut(4).enumerate() {
            let (words, tops) = (blocks.eight(32 + 32 * side), tops >> (4 * side));
            let scales =
                [first.byte_bits(4 * side, 4) | tops << 4 & TOPS, second.byte_bits(4 * side, 4) | tops << 2 & TOPS];
            for (run, group) in groups.iter_mut().enumerate() {
                for (index, quants) in group.quants.iter_mut().enumerate() {
                    *quants = (words[index].byte_bits(2 * run, 2) | thirds[index].byte_bits(4 * side + run, 1) << 2).1;
                }
                for half in 0..2 {
                    group.set_centred(half, factor * (field(&scales, 2 * run + half, 8) - 32).to_floats(), 4);
                }
            }
        }
    }
}

impl<const BITS: usize> Unpack for SuperNibbles<BITS> {
    const QUANT_BITS: u32 = BITS as u32;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let [factors, scales, minimums, late] = blocks.four(0);
        let fifths = blocks.eight(16);
        let (scale, minimum) = (factors.low_halves(), (factors >> 16).low_halves() * -1.0);
        let scales = [scales & (NIBBLES | TOPS), late & NIBBLES | scales >> 2 & TOPS];
        let minimums = [minimums & (NIBBLES | TOPS), late >> 4 & NIBBLES | minimums >> 2 & TOPS];
        for (run, group) in groups[..8].iter_mut().enumerate() {
            group.set(0, scale * field(&scales, run, 8).to_floats(), minimum * field(&minimums, run, 8).to_floats());
        }
        for (pair, groups) in groups[..8].chunks_exact_mut(2).enumerate() {
            let words = blocks.eight(Self::BYTES - 128 + 32 * pair);
            for (side, group) in groups.iter_mut().enumerate() {
                for (index, quants) in group.quants.iter_mut().enumerate() {
                    let low = words[index].byte_bits(4 * side, 4);
                    *quants =
                        if BITS == 5 { (low | fifths[index].byte_bits(2 * pair + side, 1) << 4).1 } else { low.1 };
                }
            }
        }
    }
}

impl Unpack for Q6_K {
    const QUANT_BITS: u32 = 6;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let (scales, factor) = (blocks.four(192), (blocks.four(194)[3] >> 16).low_halves());
        for (side, groups) in groups[..8].chunks_exact_mut(4).enumerate() {
            for half in 0..2 {
                let high = blocks.four(128 + 32 * side + 16 * half);
                let (even, odd) = (blocks.four(64 * side + 16 * half), blocks.four(64 * side + 32 + 16 * half));
                for index in 0..4 {
                    let high = high[index];
                    let even = even[index];
                    let odd = odd[index];
                    let at = 4 * half + index;
                    groups[0].quants[at] = (even & NIBBLES | high << 4 & TOPS).1;
                    groups[1].quants[at] = (odd & NIBBLES | high << 2 & TOPS).1;
                    groups[2].quants[at] = (even >> 4 & NIBBLES | high & TOPS).1;
                    groups[3].quants[at] = (odd >> 4 & NIBBLES | high >> 2 & TOPS).1;
                }
            }
        }
        // A signed byte at the top of a word is 2^24 times its value.
        let factor = factor * (1.0 / 16_777_216.0);
        for (scales, groups) in scales.iter().zip(groups.chunks_exact_mut(2)) {
            for byte in 0..4 {
                let scale = *scales << (24 - 8 * byte) & 0xff00_0000;
                groups[byte / 2].set_centred(byte % 2, factor * scale.to_floats(), 32);
            }
        }
    }
}
