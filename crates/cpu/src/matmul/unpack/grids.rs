//! Blocks of 256 values, in which each four or eight are a point of a grid.

use vkinfer_gguf::Format;
use vkinfer_gguf::blocks::{IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};

use super::{Blocks, Group, ONES, Unpack, field, spread};
use crate::simd::{Floats, Simd, Words};

/// More than any magnitude of these grids.
const CENTRE: u8 = 63;
/// Of the one-bit formats, whose values are in eighths from -9 to 9.
const SMALL_CENTRE: u8 = 9;

/// Sets the eight quants of point `index` of a group. `signs` has a bit for each of them.
#[inline(always)]
fn set_signed<S: Simd>(group: &mut Group<S>, index: usize, magnitudes: [Words<S>; 2], signs: Words<S>) {
    for (four, &magnitudes) in magnitudes.iter().enumerate() {
        let negative = spread(signs, 4 * four);
        let negated = magnitudes & ((negative << 8) - negative);
        group.quants[2 * index + four] = (magnitudes + u32::from(CENTRE) * ONES - (negated << 1)).1;
    }
}

/// Adds the eighth sign, which makes the number of negative values even.
#[inline(always)]
fn with_parity<S: Simd>(seven: Words<S>) -> Words<S> {
    let four = seven ^ seven << 4;
    let two = four ^ four << 2;
    seven | (two ^ two << 1) & 128
}

#[inline(always)]
fn point_of_eight<S: Simd>(format: Format, point: Words<S>) -> [Words<S>; 2] {
    [(point << 1).gather(format.codebook()), (point << 1 | 1).gather(format.codebook())]
}

#[inline(always)]
fn half_steps<S: Simd>(unit: Floats<S>, scale: Words<S>) -> Floats<S> {
    unit * (scale.to_floats() + 0.5)
}

/// Sets the eight quants of point `index` of a group. `lowered` is 0 or 1.
#[inline(always)]
fn set_shifted<S: Simd>(group: &mut Group<S>, index: usize, point: Words<S>, lowered: Words<S>) {
    let (levels, shift) = (point.gather(Format::IQ1_S.codebook()), (lowered ^ 1) * (2 * ONES));
    for four in 0..2 {
        group.quants[2 * index + four] = (levels.byte_bits(4 * four, 2) << 3 | shift).1;
    }
}

impl Unpack for IQ2_XXS {
    const QUANT_BITS: u32 = 7;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let unit = blocks.factor() * 0.25;
        for (pair, groups) in groups[..8].chunks_exact_mut(2).enumerate() {
            let words = blocks.four(2 + 16 * pair);
            for (group, &[points, signs]) in groups.iter_mut().zip(words.as_chunks().0) {
                for index in 0..4 {
                    let magnitudes = point_of_eight(Format::IQ2_XXS, points.bits(8 * index, 8));
                    set_signed(group, index, magnitudes, with_parity(signs.bits(7 * index, 7)));
                }
                group.set_centred(0, half_steps(unit, signs >> 28), CENTRE);
            }
        }
    }
}

impl Unpack for IQ2_XS {
    const QUANT_BITS: u32 = 7;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let (unit, [_, _, scales @ ..]) = (blocks.factor() * 0.25, blocks.four(58));
        for (pair, groups) in groups[..8].chunks_exact_mut(2).enumerate() {
            let codes = blocks.four(2 + 16 * pair);
            for (side, group) in groups.iter_mut().enumerate() {
                for index in 0..4 {
                    let code = field(&codes, 4 * side + index, 16);
                    set_signed(group, index, point_of_eight(Format::IQ2_XS, code), with_parity(code >> 9));
                }
                for half in 0..2 {
                    group.set_centred(half, half_steps(unit, field(&scales, 4 * pair + 2 * side + half, 4)), CENTRE);
                }
            }
        }
    }
}

impl Unpack for IQ2_S {
    const QUANT_BITS: u32 = 7;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let unit = blocks.factor() * 0.25;
        let points = blocks.eight(2);
        let signs = blocks.eight(34);
        let rest = blocks.four(66);
        for (run, group) in groups[..8].iter_mut().enumerate() {
            let high = field(&rest, run, 8);
            for index in 0..4 {
                let point = points[run].bits(8 * index, 8) | high.bits(2 * index, 2) << 8;
                set_signed(group, index, point_of_eight(Format::IQ2_S, point), signs[run] >> (8 * index));
            }
            for half in 0..2 {
                group.set_centred(half, half_steps(unit, field(&rest[2..], 2 * run + half, 4)), CENTRE);
            }
        }
    }
}

impl Unpack for IQ3_XXS {
    const QUANT_BITS: u32 = 7;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let (unit, signs, grid) = (blocks.factor() * 0.5, blocks.eight(66), Format::IQ3_XXS.codebook());
        for (pair, groups) in groups[..8].chunks_exact_mut(2).enumerate() {
            let points = blocks.four(2 + 16 * pair);
            for (side, group) in groups.iter_mut().enumerate() {
                let signs = signs[2 * pair + side];
                for index in 0..4 {
                    let two = field(&points, 4 * side + index, 16);
                    let magnitudes = [two.gather(grid), (two >> 8).gather(grid)];
                    set_signed(group, index, magnitudes, with_parity(signs.bits(7 * index, 7)));
                }
                group.set_centred(0, half_steps(unit, signs >> 28), CENTRE);
            }
        }
    }
}

impl Unpack for IQ3_S {
    const QUANT_BITS: u32 = 7;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let (unit, grid) = (blocks.factor() * 2.0, Format::IQ3_S.codebook());
        let (ninths, signs, scales) = (blocks.four(66), blocks.eight(74), blocks.four(94)[3]);
        for (pair, groups) in groups[..8].chunks_exact_mut(2).enumerate() {
            let points = blocks.four(2 + 16 * pair);
            for (side, group) in groups.iter_mut().enumerate() {
                let run = 2 * pair + side;
                let ninths = field(&ninths, run, 8) << 8;
                for index in 0..4 {
                    let (two, ninths) = (field(&points, 4 * side + index, 16), ninths >> (2 * index));
                    let magnitudes =
                        [(two & 255 | ninths & 256).gather(grid), (two >> 8 | ninths >> 1 & 256).gather(grid)];
                    set_signed(group, index, magnitudes, signs[run] >> (8 * index));
                }
                group.set_centred(0, half_steps(unit, scales.bits(4 * run, 4)), CENTRE);
            }
        }
    }
}

impl Unpack for IQ1_S {
    const QUANT_BITS: u32 = 5;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let (unit, points, rest) = (blocks.factor() * 0.25, blocks.eight(2), blocks.four(34));
        for (run, group) in groups[..8].iter_mut().enumerate() {
            let high = field(&rest, run, 16);
            for index in 0..4 {
                set_shifted(group, index, points[run].bits(8 * index, 8) | high.bits(3 * index, 3) << 8, high >> 15);
            }
            group.set_centred(0, half_steps(unit, high.bits(12, 3)), SMALL_CENTRE);
        }
    }
}

impl Unpack for IQ1_M {
    const QUANT_BITS: u32 = 5;

    #[inline(always)]
    fn unpack<S: Simd>(blocks: Blocks<S>, groups: &mut [Group<S>]) {
        let (points, nibbles, [_, _, scales @ ..]) = (blocks.eight(0), blocks.four(32), blocks.four(40));
        let mut factor = field(&scales, 3, 4);
        for place in 1..4 {
            factor = factor | field(&scales, 4 * place + 3, 4) << (4 * place);
        }
        let unit = factor.low_halves() * 0.25;
        for (run, group) in groups[..8].iter_mut().enumerate() {
            for index in 0..4 {
                let high = field(&nibbles, 4 * run + index, 4);
                set_shifted(group, index, points[run].bits(8 * index, 8) | high << 8, high >> 3);
            }
            for half in 0..2 {
                let scale = field(&scales, run / 2, 16).bits(6 * (run % 2) + 3 * half, 3);
                group.set_centred(half, half_steps(unit, scale), SMALL_CENTRE);
            }
        }
    }
}
