//! Vectors that carry their proof, so that kernels can use operators.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use bytemuck::{Pod, Zeroable};

use super::{Simd, read};

#[derive(Clone, Copy)]
pub(crate) struct Words<S: Simd>(pub S, pub S::Words);

#[derive(Clone, Copy)]
pub(crate) struct Floats<S: Simd>(pub S, pub S::Floats);

/// With a vector on the right, and with one number for all lanes.
macro_rules! operators {
    ($vector:ident, $scalar:ty, $($operator:ident $name:ident $method:ident),*) => {$(
        impl<S: Simd> $operator for $vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $name(self, other: Self) -> Self {
                $vector(self.0, self.0.$method(self.1, other.1))
            }
        }

        impl<S: Simd> $operator<$scalar> for $vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $name(self, other: $scalar) -> Self {
                self.$name($vector::splat(self.0, other))
            }
        }
    )*};
}

operators!(Words, u32, BitAnd bitand and, BitOr bitor or, BitXor bitxor xor);
operators!(Words, u32, Add add add_words, Sub sub subtract_words, Mul mul multiply_words);
operators!(Floats, f32, Add add add, Mul mul multiply);

impl<S: Simd> Shl<usize> for Words<S> {
    type Output = Self;
    #[inline(always)]
    fn shl(self, bits: usize) -> Self {
        Words(self.0, self.0.shift_left(self.1, bits))
    }
}

impl<S: Simd> Shr<usize> for Words<S> {
    type Output = Self;
    #[inline(always)]
    fn shr(self, bits: usize) -> Self {
        Words(self.0, self.0.shift_right(self.1, bits))
    }
}

impl<S: Simd> Words<S> {
    #[inline(always)]
    pub fn splat(simd: S, word: u32) -> Self {
        Words(simd, simd.splat_word(word))
    }

    /// `len` bits of each word, from bit `first` up.
    #[inline(always)]
    pub fn bits(self, first: usize, len: usize) -> Self {
        self >> first & ((1 << len) - 1)
    }

    /// The same, of each byte.
    #[inline(always)]
    pub fn byte_bits(self, first: usize, len: usize) -> Self {
        self >> first & (((1 << len) - 1) * 0x0101_0101)
    }

    #[inline(always)]
    pub fn look_up(self, table: [u8; 16]) -> Self {
        Words(self.0, self.0.look_up(table, self.1))
    }

    #[inline(always)]
    pub fn gather(self, table: &[u32]) -> Self {
        Words(self.0, self.0.gather(table, self.1))
    }

    #[inline(always)]
    pub fn to_floats(self) -> Floats<S> {
        Floats(self.0, self.0.to_floats(self.1))
    }

    #[inline(always)]
    pub fn low_halves(self) -> Floats<S> {
        Floats(self.0, self.0.low_halves(self.1))
    }

    /// The floats that have these bits.
    #[inline(always)]
    pub fn reinterpret(self) -> Floats<S> {
        Floats(self.0, bytemuck::cast(self.1))
    }
}

impl<S: Simd> Floats<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Floats(simd, simd.splat(value))
    }

    /// The first `LANES` values.
    #[inline(always)]
    pub fn load<E: Element>(simd: S, values: &[E]) -> Self {
        E::load(simd, values)
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32]) {
        values[..S::LANES].copy_from_slice(bytemuck::cast_slice(&[self.1]));
    }

    /// `self * factor + addend`
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Floats(self.0, self.0.multiply_add(self.1, factor.1, addend.1))
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Floats(self.0, self.0.max(self.1, other.1))
    }

    #[inline(always)]
    pub fn total(self) -> f32 {
        self.0.total(self.1)
    }

    #[inline(always)]
    pub fn greatest(self) -> f32 {
        self.0.greatest(self.1)
    }
}

/// A float as it is stored.
pub(crate) trait Element: Pod {
    fn load<S: Simd>(simd: S, values: &[Self]) -> Floats<S>;
}

/// An `f16`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Half(u16);

/// A `bf16`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Brain(u16);

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[f32]) -> Floats<S> {
        Floats(simd, read(values))
    }
}

impl Element for Half {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Half]) -> Floats<S> {
        Floats(simd, simd.load_halves(bytemuck::cast_slice(values)))
    }
}

impl Element for Brain {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Brain]) -> Floats<S> {
        (Words(simd, simd.load_shorts(bytemuck::cast_slice(values))) << 16).reinterpret()
    }
}
