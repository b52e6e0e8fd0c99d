//! Blocks of 256 values, whose groups have small integer scales under one or two `f16` factors.
#![allow(clippy::single_range_in_vec_init)]

use std::ops::Range;

use bytemuck::cast;

use super::{Block, Scales, f16_at};

/// Fills the block 32 quants at a time; `run(r)` gives the quants of values `32 r..32 r + 32`.
#[inline(always)]
fn fill_runs(quants: &mut [i8], centre: i8, run: impl Fn(usize) -> [u8; 32]) {
    // Written out so that every shift is a constant, which the compiler needs to use byte-wide SIMD.
    let runs = [run(0), run(1), run(2), run(3), run(4), run(5), run(6), run(7)];
    for (quant, &unsigned) in quants[..256].iter_mut().zip(runs.as_flattened()) {
        *quant = (unsigned as i8).wrapping_sub(centre);
    }
}

/// One bit field from each of the 32 bytes at `at`.
#[inline(always)]
fn field(block: &[u8], at: usize, shift: usize, mask: u8) -> [u8; 32] {
    let mut fields = [0; 32];
    for (field, byte) in fields.iter_mut().zip(&block[at..at + 32]) {
        *field = (byte >> shift) & mask;
    }
    fields
}

#[inline(always)]
fn join(mut low: [u8; 32], high: [u8; 32], shift: usize) -> [u8; 32] {
    for (low, high) in low.iter_mut().zip(high) {
        *low |= high << shift;
    }
    low
}

/// `N` words from `at` on, for working on four small fields at once.
#[inline(always)]
fn words<const N: usize>(block: &[u8], at: usize) -> [u32; N] {
    let mut words = [0; N];
    for (word, &bytes) in words.iter_mut().zip(block[at..at + 4 * N].as_chunks().0) {
        *word = u32::from_le_bytes(bytes);
    }
    words
}

const NIBBLES: u32 = 0x0f0f_0f0f;
/// The top two bits of a six-bit field in each byte.
const TOPS: u32 = 0x3030_3030;

/// Run `r` of the 64 bytes of two-bit fields at `at`.
#[inline(always)]
fn two_bits(block: &[u8], at: usize, r: usize) -> [u8; 32] {
    field(block, at + r / 4 * 32, r % 4 * 2, 3)
}

/// `[scale and minimum nibbles: 16] [quants: 64] [scale factor: f16] [minimum factor: f16]`
pub struct Q2_K;

impl Block for Q2_K {
    const LEN: usize = 256;
    const BYTES: usize = 84;
    const BITS: usize = 2;
    const GROUP: usize = 16;
    const HAS_OFFSET: bool = true;
    const SCALE_FIELDS: &'static [Range<usize>] = &[0..16, 80..84];
    const FACTORS: &'static [usize] = &[80, 82];

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill_runs(
            quants,
            0,
            #[inline(always)]
            |r| two_bits(block, 16, r),
        );
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        let [scales, minimums] = [0, 4].map(|shift| words::<4>(block, 0).map(|word| (word >> shift & NIBBLES).to_le()));
        Scales::factored::<16>((f16_at(block, 80), cast(scales)), (f16_at(block, 82), cast(minimums)))
    }
}

/// `[third bits: 32] [low two bits: 64] [six-bit scales: 12] [factor: f16]`
pub struct Q3_K;

impl Block for Q3_K {
    const LEN: usize = 256;
    const BYTES: usize = 110;
    const BITS: usize = 3;
    const GROUP: usize = 16;
    const HAS_OFFSET: bool = false;
    const SCALE_FIELDS: &'static [Range<usize>] = &[96..110];
    const FACTORS: &'static [usize] = &[108];

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill_runs(
            quants,
            4,
            #[inline(always)]
            |r| join(two_bits(block, 32, r), field(block, 0, r, 1), 2),
        );
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        let [a, b, tops] = words(block, 96);
        let fields = [(a, tops << 4), (b, tops << 2), (a >> 4, tops), (b >> 4, tops >> 2)];
        let scales: [i8; 16] = cast(fields.map(|(low, top)| (low & NIBBLES | top & TOPS).to_le()));
        Scales::factored((f16_at(block, 108), scales.map(|scale| scale - 32)), (0.0, [0; 16]))
    }
}

/// `[scale factor: f16] [minimum factor: f16] [six-bit scales and minimums: 12] [fifth bits: 32]? [nibbles: 128]`
pub struct SuperNibbles<const BITS: usize>;

pub type Q4_K = SuperNibbles<4>;
pub type Q5_K = SuperNibbles<5>;

impl<const BITS: usize> Block for SuperNibbles<BITS> {
    const LEN: usize = 256;
    const BYTES: usize = 16 + 32 * BITS;
    const BITS: usize = BITS;
    const GROUP: usize = 32;
    const HAS_OFFSET: bool = true;
    const SCALE_FIELDS: &'static [Range<usize>] = &[0..16];
    const FACTORS: &'static [usize] = &[0, 2];

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill_runs(
            quants,
            0,
            #[inline(always)]
            |r| {
                let nibbles = field(block, Self::BYTES - 128 + r / 2 * 32, r % 2 * 4, 15);
                if BITS == 5 { join(nibbles, field(block, 16, r, 1), 4) } else { nibbles }
            },
        );
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        let [scales, minimums, late] = words(block, 4);
        let eight =
            |early: u32, late: u32| [early & (NIBBLES | TOPS), late & NIBBLES | early >> 2 & TOPS].map(u32::to_le);
        Scales::factored::<8>(
            (f16_at(block, 0), cast(eight(scales, late))),
            (f16_at(block, 2), cast(eight(minimums, late >> 4))),
        )
    }
}

/// `[low nibbles: 128] [high two bits: 64] [signed scales: 16] [factor: f16]`
pub struct Q6_K;

impl Block for Q6_K {
    const LEN: usize = 256;
    const BYTES: usize = 210;
    const BITS: usize = 6;
    const GROUP: usize = 16;
    const HAS_OFFSET: bool = false;
    const SCALE_FIELDS: &'static [Range<usize>] = &[192..210];
    const FACTORS: &'static [usize] = &[208];

    #[inline(always)]
    fn quants(block: &[u8], quants: &mut [i8]) {
        fill_runs(
            quants,
            32,
            #[inline(always)]
            |r| join(field(block, r / 4 * 64 + r % 2 * 32, r % 4 / 2 * 4, 15), two_bits(block, 128, r), 4),
        );
    }

    #[inline(always)]
    fn scales(block: &[u8]) -> Scales {
        Scales::factored::<16>((f16_at(block, 208), cast(words::<4>(block, 192).map(u32::to_le))), (0.0, [0; 16]))
    }
}
