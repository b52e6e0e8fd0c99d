//! The inner loops, once per instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;

use bytemuck::{Pod, Zeroable};
use vkinfer_gguf::Format;

/// 32 activations rounded to 8 bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct InputBlock {
    pub quants: [i8; 32],
    pub scale: f32,
    /// The sum of each half, which the weights' offsets multiply. Taken after rounding, so that the errors cancel.
    pub sums: [f32; 2],
}

/// 32 weights of any quantised format, with a scale and an offset for each half.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct WeightBlock {
    pub quants: [i8; 32],
    pub scales: [f32; 2],
    pub offsets: [f32; 2],
}

/// A value of an implementing type proves that the processor has its instructions.
pub(crate) trait Simd: Copy + Send + Sync {
    /// Runs `work` with the instructions enabled, so that plain loops inlined into it use them too.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    /// Each of `R` rows of weights times each of `T` rows of inputs, all of one length.
    fn dot_blocks<const R: usize, const T: usize, const HAS_OFFSET: bool>(
        self,
        weights: [&[WeightBlock]; R],
        inputs: [&[InputBlock]; T],
    ) -> [[f32; R]; T];

    fn dot_floats<const R: usize, const T: usize>(self, weights: [&[f32]; R], inputs: [&[f32]; T]) -> [[f32; R]; T];

    fn widen(self, format: Format, bytes: &[u8], values: &mut [f32]);

    /// `sums += weights[i] * rows[i]` for each row of `sums`' length, a multiple of 8.
    fn add_weighted(self, sums: &mut [f32], weights: &[f32], rows: &[f32]);
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    Portable(portable::Portable),
}

impl Isa {
    /// Fastest first, and never empty.
    pub fn available() -> Vec<Isa> {
        let mut sets = Vec::new();
        #[cfg(target_arch = "x86_64")]
        sets.extend(avx2::Avx2::detect().map(Isa::Avx2));
        sets.push(Isa::Portable(portable::Portable));
        sets
    }

    pub fn best() -> Isa {
        Isa::available()[0]
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "AVX2",
            Isa::Portable(_) => "portable",
        }
    }
}

/// `e^x` within a few units in the last place, in arithmetic that vectorises. Below -87 it gives about 1e-38.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the sum.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let x = x.clamp(-87.0, 88.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let whole = shifted - ROUNDER;
    let rest = x - whole * LN_2_HIGH - whole * LN_2_LOW;
    let series =
        [120.0, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(1.0 / 720.0, |sum, factorial| sum * rest + 1.0 / factorial);
    series * f32::from_bits((shifted.to_bits() << 23).wrapping_add(127 << 23))
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_follows_the_standard_library() {
        for x in (-8700..8800).map(|hundredths| hundredths as f32 / 100.0) {
            assert!((super::exp(x) / x.exp() - 1.0).abs() < 1e-6, "{x}");
        }
        assert!(super::exp(f32::NAN).is_nan());
    }
}
