//! Cascade Lake, Ice Lake, Zen 4 and later: AVX-512 with VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Simd, read};

/// Only [`Avx512::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Avx512> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Avx512(()))
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
#[inline(never)]
fn enter<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Keeps a load out of the instruction that uses it. On Ice Lake `vpdpbusd` from memory runs at half the rate.
#[target_feature(enable = "avx512f")]
#[inline]
fn in_register(mut words: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) words, options(pure, nomem, nostack, preserves_flags)) };
    words
}

/// The intrinsic cannot read from memory, and from a register the instruction takes two operations.
#[target_feature(enable = "avx512f")]
#[inline]
fn load_halves(halves: &[u16; 16]) -> __m512 {
    let floats;
    // SAFETY: the feature is enabled, and the instruction reads only these 32 bytes.
    unsafe {
        asm!("vcvtph2ps {}, [{}]", lateout(zmm_reg) floats, in(reg) halves, options(pure, readonly, nostack, preserves_flags));
    }
    floats
}

impl Simd for Avx512 {
    const REGISTERS: usize = 32;
    const HAS_UNSIGNED_BYTES: bool = true;

    type Words = __m512i;
    type Floats = __m512;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the features were detected.
        unsafe { enter(work) }
    }

    #[inline(always)]
    unsafe fn columns(self, first: *const u8, stride: usize) -> [__m512i; 4] {
        // SAFETY: `self` proves the instructions, and the caller that 16 rows are readable.
        unsafe {
            let mut rows = [_mm512_setzero_si512(); 4];
            for (index, rows) in rows.iter_mut().enumerate() {
                let row = |quarter: usize| first.add((4 * quarter + index) * stride).cast();
                *rows = _mm512_castsi128_si512(_mm_loadu_si128(row(0)));
                *rows = _mm512_inserti32x4::<1>(*rows, _mm_loadu_si128(row(1)));
                *rows = _mm512_inserti32x4::<2>(*rows, _mm_loadu_si128(row(2)));
                *rows = _mm512_inserti32x4::<3>(*rows, _mm_loadu_si128(row(3)));
            }
            let (a, b) = (_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpacklo_epi32(rows[2], rows[3]));
            let (c, d) = (_mm512_unpackhi_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[2], rows[3]));
            [
                _mm512_unpacklo_epi64(a, b),
                _mm512_unpackhi_epi64(a, b),
                _mm512_unpacklo_epi64(c, d),
                _mm512_unpackhi_epi64(c, d),
            ]
        }
    }

    #[inline(always)]
    fn dot(self, _: u32, sums: __m512i, weights: __m512i, inputs: __m512i) -> __m512i {
        // SAFETY: `self` proves the instruction.
        unsafe { _mm512_dpbusd_epi32(sums, weights, inputs) }
    }

    #[inline(always)]
    fn gather(self, table: &[u32], indices: __m512i) -> __m512i {
        assert!(!table.is_empty());
        let indices = self.and(indices, self.splat_word((table.len() - 1) as u32));
        // SAFETY: `self` proves the instruction, and the mask keeps every index inside the table.
        unsafe { _mm512_i32gather_epi32::<4>(indices, table.as_ptr().cast()) }
    }

    intrinsics! {
        fn broadcast(word: &u32) -> __m512i = in_register(_mm512_set1_epi32(*word as i32));
        fn look_up(table: [u8; 16], nibbles: __m512i) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(table)), nibbles);
        fn splat_word(word: u32) -> __m512i = _mm512_set1_epi32(word as i32);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn add_words(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn subtract_words(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi32(a, b);
        fn multiply_words(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        fn shift_left(words: __m512i, bits: usize) -> __m512i = _mm512_sllv_epi32(words, _mm512_set1_epi32(bits as i32));
        fn shift_right(words: __m512i, bits: usize) -> __m512i = _mm512_srlv_epi32(words, _mm512_set1_epi32(bits as i32));
        fn to_floats(words: __m512i) -> __m512 = _mm512_cvtepi32_ps(words);
        fn low_halves(words: __m512i) -> __m512 = _mm512_cvtph_ps(_mm512_cvtepi32_epi16(words));
        fn load_halves(halves: &[u16]) -> __m512 = load_halves(&halves[..16].as_chunks().0[0]);
        fn load_shorts(shorts: &[u16]) -> __m512i = _mm512_cvtepu16_epi32(read(shorts));
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn multiply(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn multiply_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn total(floats: __m512) -> f32 = _mm512_reduce_add_ps(floats);
        fn greatest(floats: __m512) -> f32 = _mm512_reduce_max_ps(floats);
    }
}
