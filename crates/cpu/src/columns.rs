use std::marker::PhantomData;

/// Some columns of every row of a row-major matrix, borrowed exclusively.
///
/// Work is shared out by weight rows or by heads, which are the output's columns, and slices cannot express that.
pub(crate) struct Columns<'a, T> {
    first: *mut T,
    rows: usize,
    stride: usize,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a `Columns` is the only way to its values, like the `&mut [T]` that it was cut from.
unsafe impl<T: Send> Send for Columns<'_, T> {}

impl<'a, T> Columns<'a, T> {
    /// All the columns of a `[rows, stride]` matrix.
    pub fn new(values: &'a mut [T], stride: usize) -> Self {
        Columns { first: values.as_mut_ptr(), rows: values.len() / stride, stride, len: stride, borrow: PhantomData }
    }

    /// Takes off the first `len` columns.
    pub fn split_off(&mut self, len: usize) -> Self {
        assert!(len <= self.len);
        let taken = Columns { len, ..*self };
        (self.first, self.len) = (self.first.wrapping_add(len), self.len - len);
        taken
    }

    /// The last band may be narrower.
    pub fn bands(mut self, width: usize) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || (self.len > 0).then(|| self.split_off(width.min(self.len))))
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: these columns lie inside each of `rows` rows, and `split_off` gave them to nobody else.
        unsafe { std::slice::from_raw_parts_mut(self.first.add(row * self.stride), self.len) }
    }
}
