//! Blocks of 256 values, in which each four or eight are a point of a fixed grid.
#![allow(clippy::single_range_in_vec_init)]

use std::ops::Range;

use super::{Block, Codebook, Scales, f16_at, f16_to_f32, points};

/// A byte for each of the points' values, four to a word.
const fn magnitudes<const WORDS: usize>(points: &[u16], levels: &[u8]) -> [u32; WORDS] {
    let (point_len, bits) = if levels.len() == 3 { (8, 2) } else { (4, 3) };
    let (mut words, mut at) = ([0; WORDS], 0);
    while at < 4 * WORDS {
        let level = points[at / point_len] as usize >> (at % point_len * bits) & ((1 << bits) - 1);
        words[at / 4] |= (levels[level] as u32) << (at % 4 * 8);
        at += 1;
    }
    words
}

const THREE_LEVELS: [u8; 3] = [8, 25, 43];
static IQ2_XXS_GRID: [u32; 512] = magnitudes(&points::IQ2_XXS, &THREE_LEVELS);
static IQ2_XS_GRID: [u32; 1024] = magnitudes(&points::IQ2_XS, &THREE_LEVELS);
static IQ2_S_GRID: [u32; 2048] = magnitudes(&points::IQ2_S, &THREE_LEVELS);
static IQ3_XXS_GRID: [u32; 256] = magnitudes(&points::IQ3_XXS, &[4, 12, 20, 28, 36, 44, 52, 62]);
static IQ3_S_GRID: [u32; 512] = magnitudes(&points::IQ3_S, &[1, 3, 5, 7, 9, 11, 13, 15]);
/// A word for each point: its first four levels in the low nibbles, and the others in the high ones.
static IQ1_GRID: [u32; 2048] = {
    let (bytes, mut words, mut point) = (magnitudes::<4096>(&points::IQ1, &[0, 1, 2]), [0; 2048], 0);
    while point < 2048 {
        words[point] = bytes[2 * point] | bytes[2 * point + 1] << 4;
        point += 1;
    }
    words
};

const ONES: u32 = 0x0101_0101;

#[inline(always)]
fn u16_at(block: &[u8], at: usize) -> usize {
    u16::from_le_bytes([block[at], block[at + 1]]).into()
}

#[inline(always)]
fn u32_at(block: &[u8], at: usize) -> usize {
    u16_at(block, at) | u16_at(block, at + 2) << 16
}

#[inline(always)]
fn nibble(block: &[u8], at: usize, index: usize) -> usize {
    usize::from(block[at + index / 2] >> (index % 2 * 4) & 15)
}

/// The eighth sign is not stored: it makes the number of negative values even.
#[inline(always)]
fn with_parity(signs: usize) -> usize {
    signs & 127 | ((signs & 127).count_ones() as usize & 1) << 7
}

/// `four(i)` gives the bytes of values `4 i..4 i + 4`.
#[inline(always)]
fn fill(quants: &mut [i8], four: impl Fn(usize) -> u32) {
    for (index, quants) in quants[..256].as_chunks_mut().0.iter_mut().enumerate() {
        *quants = four(index).to_le_bytes().map(|byte| byte as i8);
    }
}

/// Negates the bytes of four `i`, whose eight has these signs. No magnitude is zero, so nothing carries.
#[inline(always)]
fn signed(magnitudes: u32, signs: usize, i: usize) -> u32 {
    let negative = ((signs >> (i % 2 * 4) & 15) as u32 * 0x0020_4081) & ONES;
    (magnitudes ^ (negative * 255)) + negative
}

/// Eight times a level from -1 to 1, less an eighth if `lowered`, and otherwise plus one.
#[inline(always)]
fn shifted(point: usize, lowered: bool, i: usize) -> u32 {
    ((IQ1_GRID[point] >> (i % 2 * 4) & (3 * ONES)) * 8 + if lowered { 119 * ONES } else { 121 * ONES }) ^ (128 * ONES)
}

#[inline(always)]
fn half_steps(block: &[u8], scale: usize, unit: f32) -> f32 {
    f16_at(block, 0) * (0.5 + scale as f32) * unit
}

/// For each quarter of the block, its share of each field in turn.
fn by_quarters(block: &[u8], fields: &[Range<usize>], mut codes: &mut [u8]) {
    for quarter in 0..4 {
        for field in fields {
            let len = field.len() / 4;
            let share;
            (share, codes) = codes.split_at_mut(len);
            share.copy_from_slice(&block[field.start + quarter * len..][..len]);
        }
    }
}

/// `[factor: f16]`, then for each 32 values `[points: 4] [four times seven signs, and a scale: u32]`
pub struct IQ2_XXS;

impl Block for IQ2_XXS {
    const LEN: usize = 256;
    const BYTES: usize = 66;
    const BITS: usize = 2;
    const GROUP: usize = 32;
    const SCALE_FIELDS: &'static [Range<usize>] = &[0..2];
    const CODEBOOK: Option<Codebook> =
        Some(Codebook { words: &IQ2_XXS_GRID, arrange: |block, codes| by_quarters(block, &[2..66], codes) });

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill(quants, |i| {
            let (at, eight) = (2 + i / 8 * 8, i / 2 % 4);
            let signs = with_parity(u32_at(block, at + 4) >> (7 * eight));
            signed(IQ2_XXS_GRID[2 * usize::from(block[at + eight]) + i % 2], signs, i)
        });
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        Scales::each(8, |group| half_steps(block, nibble(block, 9 + 8 * group, 1), 0.25))
    }
}

/// `[factor: f16] [a point and seven signs for each eight values: 32 u16] [scale nibbles: 8]`
pub struct IQ2_XS;

impl Block for IQ2_XS {
    const LEN: usize = 256;
    const BYTES: usize = 74;
    const BITS: usize = 2;
    const GROUP: usize = 16;
    const SCALE_FIELDS: &'static [Range<usize>] = &[66..74, 0..2];
    const CODEBOOK: Option<Codebook> =
        Some(Codebook { words: &IQ2_XS_GRID, arrange: |block, codes| by_quarters(block, &[2..66], codes) });

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill(quants, |i| {
            let code = u16_at(block, 2 + i / 2 * 2);
            signed(IQ2_XS_GRID[2 * (code & 511) + i % 2], with_parity(code >> 9), i)
        });
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        Scales::each(16, |group| half_steps(block, nibble(block, 66, group), 0.25))
    }
}

/// `[factor: f16] [points' low bytes: 32] [signs: 32] [points' high two bits: 8] [scale nibbles: 8]`
pub struct IQ2_S;

impl Block for IQ2_S {
    const LEN: usize = 256;
    const BYTES: usize = 82;
    const BITS: usize = 2;
    const GROUP: usize = 16;
    const SCALE_FIELDS: &'static [Range<usize>] = &[66..82, 0..2];
    const CODEBOOK: Option<Codebook> =
        Some(Codebook { words: &IQ2_S_GRID, arrange: |block, codes| by_quarters(block, &[2..34, 34..66], codes) });

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill(quants, |i| {
            let point = usize::from(block[2 + i / 2]) | usize::from(block[66 + i / 8] >> (i / 2 % 4 * 2) & 3) << 8;
            signed(IQ2_S_GRID[2 * point + i % 2], block[34 + i / 2].into(), i)
        });
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        Scales::each(16, |group| half_steps(block, nibble(block, 74, group), 0.25))
    }
}

/// `[factor: f16] [points: 64] [four times seven signs, and a scale: 8 u32]`
pub struct IQ3_XXS;

impl Block for IQ3_XXS {
    const LEN: usize = 256;
    const BYTES: usize = 98;
    const BITS: usize = 3;
    const GROUP: usize = 32;
    const SCALE_FIELDS: &'static [Range<usize>] = &[0..2];
    const CODEBOOK: Option<Codebook> =
        Some(Codebook { words: &IQ3_XXS_GRID, arrange: |block, codes| by_quarters(block, &[2..66, 66..98], codes) });

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill(quants, |i| {
            let signs = with_parity(u32_at(block, 66 + i / 8 * 4) >> (i / 2 % 4 * 7));
            signed(IQ3_XXS_GRID[usize::from(block[2 + i])], signs, i)
        });
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        Scales::each(8, |group| half_steps(block, nibble(block, 69 + 4 * group, 1), 0.5))
    }
}

/// `[factor: f16] [points' low bytes: 64] [their ninth bits: 8] [signs: 32] [scale nibbles: 4]`
pub struct IQ3_S;

impl Block for IQ3_S {
    const LEN: usize = 256;
    const BYTES: usize = 110;
    const BITS: usize = 3;
    const GROUP: usize = 32;
    const SCALE_FIELDS: &'static [Range<usize>] = &[66..74, 106..110, 0..2];
    const CODEBOOK: Option<Codebook> =
        Some(Codebook { words: &IQ3_S_GRID, arrange: |block, codes| by_quarters(block, &[2..66, 74..106], codes) });

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill(quants, |i| {
            let point = usize::from(block[2 + i]) | usize::from(block[66 + i / 8] >> (i % 8) & 1) << 8;
            signed(IQ3_S_GRID[point], block[74 + i / 2].into(), i)
        });
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        Scales::each(8, |group| f16_at(block, 0) * (1 + 2 * nibble(block, 106, group)) as f32)
    }
}

/// `[factor: f16] [points' low bytes: 32] [four points' high three bits, a scale of three, and a shift: 8 u16]`
pub struct IQ1_S;

impl Block for IQ1_S {
    const LEN: usize = 256;
    const BYTES: usize = 50;
    const BITS: usize = 1;
    const GROUP: usize = 32;
    const SCALE_FIELDS: &'static [Range<usize>] = &[34..50, 0..2];
    const CODEBOOK: Option<Codebook> =
        Some(Codebook { words: &IQ1_GRID, arrange: |block, codes| by_quarters(block, &[2..34], codes) });

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill(quants, |i| {
            let high = u16_at(block, 34 + i / 8 * 2);
            shifted(usize::from(block[2 + i / 2]) | (high >> (i / 2 % 4 * 3) & 7) << 8, high >> 15 == 1, i)
        });
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        Scales::each(8, |group| f16_at(block, 0) * (2 * (block[35 + 2 * group] >> 4 & 7) + 1) as f32 / 8.0)
    }
}

/// `[points' low bytes: 32] [their high three bits and a shift: 32 nibbles] [four scales of three bits: 4 u16]`.
/// The factor is the top nibbles of the last field.
pub struct IQ1_M;

impl Block for IQ1_M {
    const LEN: usize = 256;
    const BYTES: usize = 56;
    const BITS: usize = 1;
    const GROUP: usize = 16;
    const SCALE_FIELDS: &'static [Range<usize>] = &[32..56];
    const CODEBOOK: Option<Codebook> =
        Some(Codebook { words: &IQ1_GRID, arrange: |block, codes| by_quarters(block, &[0..32], codes) });

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill(quants, |i| {
            let high = nibble(block, 32, i / 2);
            shifted(usize::from(block[i / 2]) | (high & 7) << 8, high >= 8, i)
        });
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        let factor = f16_to_f32((0..4).map(|i| (nibble(block, 49 + 2 * i, 1) as u16) << (4 * i)).sum());
        Scales::each(16, |group| {
            factor * (2 * (u16_at(block, 48 + group / 4 * 2) >> (group % 4 * 3) & 7) + 1) as f32 / 8.0
        })
    }

    fn set_factors(block: &mut [u8], [scale, _]: [f32; 2]) {
        let bits = half::f16::from_f32(scale).to_bits();
        (0..4).for_each(|i| block[49 + 2 * i] = block[49 + 2 * i] & 15 | ((bits >> (4 * i)) as u8) << 4);
    }
}
