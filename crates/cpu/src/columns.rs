use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

/// Some columns of every row of a row-major matrix, borrowed exclusively.
///
/// A product is shared out by weight rows, which are the output's columns, and slices cannot express that.
pub(crate) struct Columns<'a> {
    first: *mut f32,
    rows: usize,
    stride: usize,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a `Columns` is the only way to its values, like the `&mut [f32]` that it was cut from.
unsafe impl Send for Columns<'_> {}

impl<'a> Columns<'a> {
    /// Cuts `columns` of a `[rows, stride]` matrix into bands of `width`, each with its offset within `columns`.
    pub fn bands(
        values: &'a mut [f32],
        stride: usize,
        columns: Range<usize>,
        width: usize,
    ) -> impl IndexedParallelIterator<Item = (usize, Columns<'a>)> {
        assert!(columns.end <= stride);
        let (base, rows) = (values.as_mut_ptr(), values.len() / stride);
        let band = |start: usize| {
            let len = width.min(columns.end - start);
            (start - columns.start, Columns { first: base.wrapping_add(start), rows, stride, len, borrow: PhantomData })
        };
        columns.clone().step_by(width).map(band).collect::<Vec<_>>().into_par_iter()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: `bands` checked that these columns lie inside each of `rows` rows, and its bands do not overlap.
        unsafe { std::slice::from_raw_parts_mut(self.first.add(row * self.stride), self.len) }
    }
}
