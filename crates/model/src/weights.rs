use std::ops::Range;

use vkinfer_gguf::{Format, Gguf, Tensor};

/// A matrix, or one for each expert. Files may fuse several in one tensor, of which this is then a part.
#[derive(Clone, Debug)]
pub struct Linear {
    pub weight: Tensor,
    /// A value for each of the tensor's rows.
    pub bias: Option<Tensor>,
    /// Which rows of the tensor, or of each expert's share of it.
    pub rows: Range<usize>,
    /// Which of its columns, in whole blocks. All of them, except in a rank of a tensor-parallel group.
    pub columns: Vec<Range<usize>>,
    /// 1 for a dense matrix.
    pub experts: usize,
}

impl Linear {
    pub fn whole(weight: Tensor, bias: Option<Tensor>, experts: usize) -> Linear {
        Linear { rows: 0..weight.rows() / experts, columns: Vec::from([0..weight.columns(); 1]), weight, bias, experts }
    }

    /// Takes the first rows off a fused matrix.
    pub fn take(&mut self, outputs: usize) -> Linear {
        self.rows.start += outputs;
        Linear { rows: self.rows.start - outputs..self.rows.start, ..self.clone() }
    }

    pub fn expert(&self, expert: usize) -> Linear {
        Linear { rows: self.in_tensor(expert, 0..self.outputs()), experts: 1, ..self.clone() }
    }

    pub fn format(&self) -> Format {
        self.weight.format
    }

    pub fn inputs(&self) -> usize {
        self.columns.iter().map(Range::len).sum()
    }

    pub fn has_whole_rows(&self) -> bool {
        self.inputs() == self.weight.columns()
    }

    pub fn outputs(&self) -> usize {
        self.rows.len()
    }

    /// In the file, for all experts.
    pub fn bytes(&self) -> u64 {
        (self.experts * self.outputs()) as u64 * self.format().bytes(self.inputs()) as u64
    }

    fn in_tensor(&self, expert: usize, outputs: Range<usize>) -> Range<usize> {
        let first = expert * (self.weight.rows() / self.experts) + self.rows.start;
        first + outputs.start..first + outputs.end
    }

    /// Whole rows of the tensor, whichever columns it has.
    pub fn stored<'a>(&self, file: &'a Gguf, expert: usize, outputs: Range<usize>) -> &'a [u8] {
        file.rows(&self.weight, self.in_tensor(expert, outputs))
    }

    /// The bytes of its own columns in one row.
    pub fn runs<'a>(&'a self, file: &'a Gguf, expert: usize, output: usize) -> impl Iterator<Item = &'a [u8]> {
        let (row, format) = (self.stored(file, expert, output..output + 1), self.format());
        self.columns.iter().map(move |columns| &row[format.bytes(columns.start)..format.bytes(columns.end)])
    }

    /// `[experts, outputs]`, and zeros where it has no bias.
    pub fn biases(&self, file: &Gguf) -> Vec<Vec<f32>> {
        let all = self.bias.as_ref().map_or_else(|| vec![0.0; self.weight.rows()], |bias| file.decode(bias));
        (0..self.experts).map(|expert| all[self.in_tensor(expert, 0..self.outputs())].to_vec()).collect()
    }
}
