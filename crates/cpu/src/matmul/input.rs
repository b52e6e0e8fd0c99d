//! A matmul's input: floats, or blocks of 8-bit integers.

use bytemuck::{Pod, Zeroable};

use crate::simd::{Floats, Simd};

/// 32 activations rounded to 8 bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct InputBlock {
    /// Four signed bytes to a word.
    pub quants: [u32; 8],
    pub scale: f32,
    /// Of the quants, which the weights' offsets multiply: of all, and of each half.
    pub sum: f32,
    pub half_sums: [f32; 2],
}

/// Writes one row: the floats themselves if `exact`, else 8-bit blocks.
#[inline(always)]
pub(crate) fn quantize_row<S: Simd>(simd: S, values: &[f32], exact: bool, row: &mut [u32]) {
    if exact {
        return row.copy_from_slice(bytemuck::cast_slice(values));
    }
    // Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    for (block, values) in bytemuck::cast_slice_mut::<_, InputBlock>(row).iter_mut().zip(values.as_chunks::<32>().0) {
        // As integers the magnitudes vectorise, and a NaN wins, so it is not hidden.
        let mut largest = 0;
        for value in values {
            largest = value.abs().to_bits().max(largest);
        }
        let largest = f32::from_bits(largest);
        let inverse = Floats::splat(simd, if largest > 1e-30 { 127.0 / largest } else { 0.0 });
        let (mut raised, mut quants, mut half_sums) = ([0.0f32; 32], [0u8; 32], [0.0; 2]);
        for half in 0..2 {
            let mut sums = Floats::splat(simd, 0.0);
            for vector in 0..16 / S::LANES {
                let at = 16 * half + vector * S::LANES;
                let rounded = Floats::load(simd, &values[at..]).mul_add(inverse, Floats::splat(simd, ROUNDER));
                rounded.store(&mut raised[at..]);
                sums = sums + (rounded + -ROUNDER);
            }
            half_sums[half] = sums.total();
        }
        for index in 0..32 {
            quants[index] = raised[index].to_bits() as u8;
        }
        let quants = bytemuck::cast(quants);
        *block = InputBlock { quants, scale: largest / 127.0, sum: half_sums[0] + half_sums[1], half_sums };
    }
}

/// Words that [`quantize_row`] writes for one row.
pub(crate) fn quantized_words(width: usize, exact: bool) -> usize {
    if exact { width } else { width / 32 * size_of::<InputBlock>() / 4 }
}
