//! Four lanes of whatever the target always has: SSE2 on CPUs without AVX2, and NEON without dot products.

use bytemuck::cast;
use wide::{f32x4, i16x8, i32x4, u32x4};

use super::{Simd, read};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

/// The even bytes and the odd ones, as signed.
#[inline(always)]
fn split_bytes(words: u32x4) -> [i16x8; 2] {
    let pairs: i16x8 = cast(words);
    [pairs << 8 >> 8, pairs >> 8]
}

macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            $body
        }
    )*};
}

impl Simd for Portable {
    const REGISTERS: usize = 16;
    const IS_FUSED: bool = false;
    const HAS_UNSIGNED_BYTES: bool = false;

    type Words = u32x4;
    type Floats = f32x4;

    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn columns(self, first: *const u8, stride: usize) -> [u32x4; 4] {
        // SAFETY: the caller proves that 4 rows are readable.
        let row = |index: usize| unsafe { first.add(index * stride).cast::<f32x4>().read_unaligned() };
        cast(f32x4::transpose([row(0), row(1), row(2), row(3)]))
    }

    #[inline(always)]
    fn dot(self, _: u32, sums: u32x4, weights: u32x4, inputs: u32x4) -> u32x4 {
        let ([even, odd], [even_inputs, odd_inputs]) = (split_bytes(weights), split_bytes(inputs));
        sums + cast::<_, u32x4>(even.dot(even_inputs) + odd.dot(odd_inputs))
    }

    #[inline(always)]
    fn low_halves(self, words: u32x4) -> f32x4 {
        let magnitude = words & u32x4::splat(0x7fff);
        // All ones where the exponent is the lowest, and where it is the highest.
        let is_below = |bound: i32| cast::<_, u32x4>((cast::<_, i32x4>(magnitude) - i32x4::splat(bound)) >> 31);
        let (is_tiny, is_special) = (is_below(0x0400), !is_below(0x7c00));
        let tiny: u32x4 = cast(self.to_floats(magnitude) * f32x4::splat(1.0 / 16_777_216.0));
        let usual = (magnitude << 13) + u32x4::splat(112 << 23) + (is_special & u32x4::splat(112 << 23));
        cast(tiny & is_tiny | usual & !is_tiny | (words & u32x4::splat(0x8000)) << 16)
    }

    methods! {
        fn look_up(table: [u8; 16], nibbles: u32x4) -> u32x4 =
            cast(cast::<_, [u8; 16]>(nibbles).map(|nibble| table[usize::from(nibble & 15)]));
        fn splat_word(word: u32) -> u32x4 = u32x4::splat(word);
        fn and(a: u32x4, b: u32x4) -> u32x4 = a & b;
        fn or(a: u32x4, b: u32x4) -> u32x4 = a | b;
        fn xor(a: u32x4, b: u32x4) -> u32x4 = a ^ b;
        fn add_words(a: u32x4, b: u32x4) -> u32x4 = a + b;
        fn subtract_words(a: u32x4, b: u32x4) -> u32x4 = a - b;
        fn multiply_words(a: u32x4, b: u32x4) -> u32x4 = a * b;
        fn shift_left(words: u32x4, bits: usize) -> u32x4 = words << bits as u32;
        fn shift_right(words: u32x4, bits: usize) -> u32x4 = words >> bits as u32;
        fn to_floats(words: u32x4) -> f32x4 = cast::<_, i32x4>(words).round_float();
        fn load_halves(halves: &[u16]) -> f32x4 = Portable.low_halves(Portable.load_shorts(halves));
        fn load_shorts(shorts: &[u16]) -> u32x4 = u32x4::new(read::<[u16; 4], _>(shorts).map(u32::from));
        fn splat(value: f32) -> f32x4 = f32x4::splat(value);
        fn add(a: f32x4, b: f32x4) -> f32x4 = a + b;
        fn multiply(a: f32x4, b: f32x4) -> f32x4 = a * b;
        fn multiply_add(a: f32x4, b: f32x4, c: f32x4) -> f32x4 = a * b + c;
        fn max(a: f32x4, b: f32x4) -> f32x4 = a.fast_max(b);
        fn total(floats: f32x4) -> f32 = floats.reduce_add();
        fn greatest(floats: f32x4) -> f32 = floats.to_array().into_iter().fold(f32::MIN, f32::max);
    }
}
