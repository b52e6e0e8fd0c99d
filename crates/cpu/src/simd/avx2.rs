//! Haswell, Zen and later: AVX2 with FMA and F16C. Alder Lake and Zen 5 add AVX-VNNI's dot product of bytes.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Simd, read};

/// How bytes are multiplied.
pub const PLAIN: u8 = 0;
pub const VNNI: u8 = 1;
/// AVX-VNNI's instruction as AVX-512 encodes it. No emulator at hand has the former, so tests use this in its place.
pub const VNNI_TWIN: u8 = 2;

/// Only [`Avx2::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct Avx2<const DOT: u8>(());

#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn enter<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
#[inline(never)]
fn enter_vnni<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "avx2,fma,f16c,avx512vl,avx512vnni")]
#[inline(never)]
fn enter_twin<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl<const DOT: u8> Avx2<DOT> {
    pub(crate) fn detect() -> Option<Self> {
        let has_dot = match DOT {
            VNNI => is_x86_feature_detected!("avxvnni"),
            VNNI_TWIN => is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512vnni"),
            _ => true,
        };
        let has_base =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (has_base && has_dot).then_some(Avx2(()))
    }
}

/// Folds eight lanes to one.
macro_rules! reduce {
    ($operation:ident, $floats:expr) => {{
        let four = $operation(_mm256_castps256_ps128($floats), _mm256_extractf128_ps::<1>($floats));
        let two = $operation(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($operation(two, _mm_movehdup_ps(two)))
    }};
}

impl<const DOT: u8> Simd for Avx2<DOT> {
    const REGISTERS: usize = 16;
    const HAS_UNSIGNED_BYTES: bool = DOT != PLAIN;

    type Words = __m256i;
    type Floats = __m256;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the features were detected.
        unsafe {
            if const { DOT == VNNI } {
                enter_vnni(work)
            } else if const { DOT == VNNI_TWIN } {
                enter_twin(work)
            } else {
                enter(work)
            }
        }
    }

    #[inline(always)]
    unsafe fn columns(self, first: *const u8, stride: usize) -> [__m256i; 4] {
        // SAFETY: `self` proves the instructions, and the caller that 8 rows are readable.
        unsafe {
            let mut rows = [_mm256_setzero_si256(); 4];
            for (index, rows) in rows.iter_mut().enumerate() {
                *rows = _mm256_loadu2_m128i(first.add((4 + index) * stride).cast(), first.add(index * stride).cast());
            }
            let (a, b) = (_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3]));
            let (c, d) = (_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3]));
            [
                _mm256_unpacklo_epi64(a, b),
                _mm256_unpackhi_epi64(a, b),
                _mm256_unpacklo_epi64(c, d),
                _mm256_unpackhi_epi64(c, d),
            ]
        }
    }

    #[inline(always)]
    fn dot(self, bits: u32, sums: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
        // SAFETY: `self` proves the instructions that `DOT` names.
        unsafe {
            match DOT {
                VNNI => _mm256_dpbusd_avx_epi32(sums, weights, inputs),
                VNNI_TWIN => _mm256_dpbusd_epi32(sums, weights, inputs),
                // One side must be unsigned, so signed weights hand their signs to the inputs. The run is 1.
                _ if bits == 8 => _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights)),
                _ => _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, inputs)),
            }
        }
    }

    /// Without VNNI the sums have 16 bits, and each addition brings less than `2 * 2^bits * 128`.
    #[inline(always)]
    fn dot_run(bits: u32) -> usize {
        if DOT == PLAIN { (128 >> bits).max(1) } else { usize::MAX }
    }

    #[inline(always)]
    fn gather(self, table: &[u32], indices: __m256i) -> __m256i {
        assert!(!table.is_empty());
        let indices = self.and(indices, self.splat_word((table.len() - 1) as u32));
        // SAFETY: `self` proves the instruction, and the mask keeps every index inside the table.
        unsafe { _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), indices) }
    }

    intrinsics! {
        fn end_dot(sums: __m256i) -> __m256i =
            if DOT == PLAIN { _mm256_madd_epi16(sums, _mm256_set1_epi16(1)) } else { sums };
        fn look_up(table: [u8; 16], nibbles: __m256i) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(table)), nibbles);
        fn splat_word(word: u32) -> __m256i = _mm256_set1_epi32(word as i32);
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn add_words(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn subtract_words(a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi32(a, b);
        fn multiply_words(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        fn shift_left(words: __m256i, bits: usize) -> __m256i = _mm256_sllv_epi32(words, _mm256_set1_epi32(bits as i32));
        fn shift_right(words: __m256i, bits: usize) -> __m256i = _mm256_srlv_epi32(words, _mm256_set1_epi32(bits as i32));
        fn to_floats(words: __m256i) -> __m256 = _mm256_cvtepi32_ps(words);
        fn low_halves(words: __m256i) -> __m256 = {
            let low = _mm256_and_si256(words, _mm256_set1_epi32(0xffff));
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)))
        };
        fn load_halves(halves: &[u16]) -> __m256 = _mm256_cvtph_ps(read(halves));
        fn load_shorts(shorts: &[u16]) -> __m256i = _mm256_cvtepu16_epi32(read(shorts));
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn multiply(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn multiply_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn total(floats: __m256) -> f32 = reduce!(_mm_add_ps, floats);
        fn greatest(floats: __m256) -> f32 = reduce!(_mm_max_ps, floats);
    }
}
