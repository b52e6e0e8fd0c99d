//! The small matmul that attention makes twice for each page: queries times keys, and weights times values.

use std::ops::Range;

use crate::simd::{Element, Floats, LINE, Simd, prefetch};

/// `[rows, left_width]` times `[left_width, width]`, over part of the shared dimension.
pub(super) struct Matmul<'a> {
    pub left: &'a [f32],
    pub left_width: usize,
    pub depth: Range<usize>,
    /// Whole vectors.
    pub width: usize,
    /// The tile that is needed next, which is fetched meanwhile.
    pub ahead: &'a [u8],
}

impl Matmul<'_> {
    pub fn add_to<S: Simd, E: Element>(&self, simd: S, right: &[E], sums: &mut [f32]) {
        simd.enter(
            #[inline(always)]
            || {
                let (rows, mut row) = (sums.len() / self.width, 0);
                while row < rows {
                    row += match rows - row {
                        6 | 7 | 9.. => self.rows::<S, E, 6>(simd, row, right, sums),
                        4.. => self.rows::<S, E, 4>(simd, row, right, sums),
                        3 => self.rows::<S, E, 3>(simd, row, right, sums),
                        2 => self.rows::<S, E, 2>(simd, row, right, sums),
                        _ => self.rows::<S, E, 1>(simd, row, right, sums),
                    };
                }
            },
        );
    }

    /// Takes `R` rows, and returns that number.
    #[inline(always)]
    fn rows<S: Simd, E: Element, const R: usize>(&self, simd: S, row: usize, right: &[E], sums: &mut [f32]) -> usize {
        let mut column = 0;
        while column < self.width {
            column += match (self.width - column) / S::LANES {
                4.. if 4 * R + 5 <= S::REGISTERS => self.tile::<S, E, R, 4>(simd, row, column, right, sums),
                2.. => self.tile::<S, E, R, 2>(simd, row, column, right, sums),
                _ => self.tile::<S, E, R, 1>(simd, row, column, right, sums),
            };
        }
        R
    }

    /// Takes `N` vectors of columns, and returns how many columns that is.
    #[inline(always)]
    fn tile<S: Simd, E: Element, const R: usize, const N: usize>(
        &self,
        simd: S,
        row: usize,
        column: usize,
        right: &[E],
        sums: &mut [f32],
    ) -> usize {
        let (zero, depth, width) = (Floats::splat(simd, 0.0), self.depth.len(), self.width);
        let (mut lefts, mut totals) = ([&self.left[..depth]; R], [[zero; N]; R]);
        for r in 0..R {
            lefts[r] = &self.left[(row + r) * self.left_width + self.depth.start..][..depth];
            for n in 0..N {
                totals[r][n] = Floats::load(simd, &sums[(row + r) * width + column + n * S::LANES..]);
            }
        }
        // The first rows fetch the next tile from end to end, at the pace at which they read this one.
        let (step, ahead) = (2 * N * S::LANES, self.ahead.as_ptr().wrapping_add(2 * column * self.left_width));
        for (index, line) in (0..depth).zip(right[self.depth.start * width..].chunks_exact(width)) {
            if row == 0 {
                for offset in (0..step).step_by(LINE) {
                    prefetch(ahead.wrapping_add(index * step + offset));
                }
            }
            let (line, mut rights) = (&line[column..][..N * S::LANES], [zero; N]);
            for n in 0..N {
                rights[n] = Floats::load(simd, &line[n * S::LANES..]);
            }
            for r in 0..R {
                for n in 0..N {
                    totals[r][n] = rights[n].mul_add(Floats::splat(simd, lefts[r][index]), totals[r][n]);
                }
            }
        }
        for r in 0..R {
            for n in 0..N {
                totals[r][n].store(&mut sums[(row + r) * width + column + n * S::LANES..]);
            }
        }
        N * S::LANES
    }
}
