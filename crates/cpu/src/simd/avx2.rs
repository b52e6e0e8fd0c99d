//! Haswell and later: AVX2 with FMA and F16C.
// Indexed loops over the const-sized tiles are what keeps the accumulators in registers.
#![allow(clippy::needless_range_loop)]

use std::arch::x86_64::*;

use bytemuck::cast;
use vkinfer_gguf::Format;

use super::{InputBlock, Simd, WeightBlock};

/// Only [`Avx2::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Avx2> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Avx2(()))
    }
}

impl Simd for Avx2 {
    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the features were detected.
        unsafe { enter(work) }
    }

    #[inline(always)]
    fn dot_blocks<const R: usize, const T: usize, const HAS_OFFSET: bool>(
        self,
        weights: [&[WeightBlock]; R],
        inputs: [&[InputBlock]; T],
    ) -> [[f32; R]; T] {
        // SAFETY: `self` proves that the features were detected.
        unsafe { dot_blocks::<R, T, HAS_OFFSET>(weights, inputs) }
    }

    #[inline(always)]
    fn dot_floats<const R: usize, const T: usize>(self, weights: [&[f32]; R], inputs: [&[f32]; T]) -> [[f32; R]; T] {
        // SAFETY: `self` proves that the features were detected.
        unsafe { dot_floats(weights, inputs) }
    }

    #[inline(always)]
    fn widen(self, format: Format, bytes: &[u8], values: &mut [f32]) {
        // SAFETY: `self` proves that the features were detected.
        unsafe { widen(format, bytes, values) }
    }

    #[inline(always)]
    fn add_weighted(self, sums: &mut [f32], weights: &[f32], rows: &[f32]) {
        // SAFETY: `self` proves that the features were detected.
        unsafe { add_weighted(sums, weights, rows) }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enter<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn total(sums: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps::<1>(sums));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

/// `[a, b]` as `[a, b, a, b, a, b, a, b]`: one load.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn repeat_pair(pair: [f32; 2]) -> __m256 {
    _mm256_castpd_ps(_mm256_set1_pd(cast(pair)))
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn dot_blocks<const R: usize, const T: usize, const HAS_OFFSET: bool>(
    weights: [&[WeightBlock]; R],
    inputs: [&[InputBlock]; T],
) -> [[f32; R]; T] {
    let len = inputs[0].len();
    assert!(weights.iter().all(|row| row.len() == len) && inputs.iter().all(|row| row.len() == len));
    let halves = _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1);
    let mut sums = [[_mm256_setzero_ps(); R]; T];
    for block in 0..len {
        for r in 0..R {
            let weight = &weights[r][block];
            let quants: __m256i = cast(weight.quants);
            // The byte multiply takes one unsigned side, so signed weights hand their signs to the inputs.
            let unsigned = if HAS_OFFSET { quants } else { _mm256_abs_epi8(quants) };
            let scales = _mm256_permutevar8x32_ps(repeat_pair(weight.scales), halves);
            // Four lanes add each offset.
            let offsets = _mm256_mul_ps(repeat_pair(weight.offsets), _mm256_set1_ps(0.25));
            for t in 0..T {
                let input = &inputs[t][block];
                let signed = if HAS_OFFSET { cast(input.quants) } else { _mm256_sign_epi8(cast(input.quants), quants) };
                let products = _mm256_madd_epi16(_mm256_maddubs_epi16(unsigned, signed), _mm256_set1_epi16(1));
                let scale = _mm256_mul_ps(scales, _mm256_set1_ps(input.scale));
                sums[t][r] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), scale, sums[t][r]);
                if HAS_OFFSET {
                    sums[t][r] = _mm256_fmadd_ps(offsets, repeat_pair(input.sums), sums[t][r]);
                }
            }
        }
    }
    sums.map(|sums| sums.map(|sums| total(sums)))
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn dot_floats<const R: usize, const T: usize>(weights: [&[f32]; R], inputs: [&[f32]; T]) -> [[f32; R]; T] {
    let len = inputs[0].len();
    assert!(weights.iter().chain(&inputs).all(|row| row.len() == len));
    let mut sums = [[_mm256_setzero_ps(); R]; T];
    for chunk in 0..len / 8 {
        for t in 0..T {
            let input = cast(inputs[t].as_chunks::<8>().0[chunk]);
            for r in 0..R {
                sums[t][r] = _mm256_fmadd_ps(cast(weights[r].as_chunks::<8>().0[chunk]), input, sums[t][r]);
            }
        }
    }
    let mut totals = [[0.0; R]; T];
    for t in 0..T {
        for r in 0..R {
            totals[t][r] = (len / 8 * 8..len).fold(total(sums[t][r]), |sum, i| sum + weights[r][i] * inputs[t][i]);
        }
    }
    totals
}

#[target_feature(enable = "avx2,fma,f16c")]
fn widen(format: Format, bytes: &[u8], values: &mut [f32]) {
    if format.block_bytes() != 2 {
        return format.decode(bytes, values);
    }
    let ((chunks, byte_tail), (values, value_tail)) = (bytes.as_chunks::<16>(), values.as_chunks_mut::<8>());
    for (values, &chunk) in values.iter_mut().zip(chunks) {
        *values = match format {
            Format::F16 => cast(_mm256_cvtph_ps(cast(chunk))),
            _ => cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast(chunk)))),
        };
    }
    format.decode(byte_tail, value_tail);
}

#[target_feature(enable = "avx2,fma,f16c")]
fn add_weighted(sums: &mut [f32], weights: &[f32], rows: &[f32]) {
    let (sums, rows) = (sums.as_chunks_mut::<8>().0, rows.as_chunks::<8>().0);
    let stride = sums.len();
    let (wide, narrow) = sums.as_chunks_mut::<8>();
    for (index, sums) in wide.iter_mut().enumerate() {
        add_columns(sums, weights, &rows[8 * index..], stride);
    }
    for (index, sums) in narrow.iter_mut().enumerate() {
        add_columns(std::array::from_mut(sums), weights, &rows[8 * wide.len() + index..], stride);
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn add_columns<const N: usize>(sums: &mut [[f32; 8]; N], weights: &[f32], rows: &[[f32; 8]], stride: usize) {
    let mut lanes: [__m256; N] = sums.map(cast);
    for (&weight, row) in weights.iter().zip(rows.chunks(stride)) {
        let row = &row[..N];
        for n in 0..N {
            lanes[n] = _mm256_fmadd_ps(_mm256_set1_ps(weight), cast(row[n]), lanes[n]);
        }
    }
    *sums = lanes.map(cast);
}
