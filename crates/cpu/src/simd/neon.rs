//! Arm v8.2 and later: NEON with dot products.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::{Simd, read};

/// Only [`Neon::detect`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Neon> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Neon(()))
    }
}

#[target_feature(enable = "dotprod")]
#[inline(never)]
fn enter<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// The intrinsic is not in stable Rust.
#[inline]
#[target_feature(enable = "dotprod")]
fn dot(mut sums: uint32x4_t, weights: uint32x4_t, inputs: uint32x4_t) -> uint32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) weights, in(vreg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline(always)]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every 64-bit Arm CPU has the instruction, and it touches only these registers.
    unsafe {
        asm!(
            "fcvtl {0:v}.4s, {1:v}.4h",
            lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    floats
}

impl Simd for Neon {
    const REGISTERS: usize = 32;
    const HAS_UNSIGNED_BYTES: bool = false;

    type Words = uint32x4_t;
    type Floats = float32x4_t;

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the feature was detected.
        unsafe { enter(work) }
    }

    #[inline(always)]
    unsafe fn columns(self, first: *const u8, stride: usize) -> [uint32x4_t; 4] {
        // SAFETY: `self` proves the instructions, and the caller that 4 rows are readable.
        unsafe {
            let row = |index: usize| vreinterpretq_u32_u8(vld1q_u8(first.add(index * stride)));
            let (uint32x4x2_t(a, b), uint32x4x2_t(c, d)) = (vzipq_u32(row(0), row(2)), vzipq_u32(row(1), row(3)));
            [vzip1q_u32(a, c), vzip2q_u32(a, c), vzip1q_u32(b, d), vzip2q_u32(b, d)]
        }
    }

    #[inline(always)]
    fn dot(self, _: u32, sums: uint32x4_t, weights: uint32x4_t, inputs: uint32x4_t) -> uint32x4_t {
        // SAFETY: `self` proves the instruction.
        unsafe { dot(sums, weights, inputs) }
    }

    intrinsics! {
        fn look_up(table: [u8; 16], nibbles: uint32x4_t) -> uint32x4_t = cast(vqtbl1q_u8(cast(table), cast(nibbles)));
        fn splat_word(word: u32) -> uint32x4_t = vdupq_n_u32(word);
        fn and(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vandq_u32(a, b);
        fn or(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vorrq_u32(a, b);
        fn xor(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = veorq_u32(a, b);
        fn add_words(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vaddq_u32(a, b);
        fn subtract_words(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vsubq_u32(a, b);
        fn multiply_words(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vmulq_u32(a, b);
        fn shift_left(words: uint32x4_t, bits: usize) -> uint32x4_t = vshlq_u32(words, vdupq_n_s32(bits as i32));
        fn shift_right(words: uint32x4_t, bits: usize) -> uint32x4_t = vshlq_u32(words, vdupq_n_s32(-(bits as i32)));
        fn to_floats(words: uint32x4_t) -> float32x4_t = vcvtq_f32_s32(cast(words));
        fn low_halves(words: uint32x4_t) -> float32x4_t = widen(vmovn_u32(words));
        fn load_shorts(shorts: &[u16]) -> uint32x4_t = vmovl_u16(read(shorts));
        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn multiply(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn multiply_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
        fn total(floats: float32x4_t) -> f32 = vaddvq_f32(floats);
        fn greatest(floats: float32x4_t) -> f32 = vmaxvq_f32(floats);
    }

    #[inline(always)]
    fn load_halves(self, halves: &[u16]) -> float32x4_t {
        widen(read(halves))
    }
}
