//! Matrix products: a few weight rows are unpacked to one common form, then multiplied with every token.

use bytemuck::Zeroable;
use rayon::prelude::*;
use vkinfer_gguf::blocks::{Block, MAX_LEN, Scales};
use vkinfer_gguf::{Gguf, with_block};
use vkinfer_model::program::{Finish, Product};

use crate::columns::Columns;
use crate::simd::{InputBlock, Simd, WeightBlock, exp};

/// Weight rows and tokens multiplied together: their sums fill half of AVX2's registers.
const TILE_ROWS: usize = 4;
const TILE_TOKENS: usize = 2;
/// Weight rows in one task.
const BAND_ROWS: usize = 32;

/// Writes one row of a product's input: the floats themselves if `exact`, else 8-bit blocks.
#[inline(always)]
pub(crate) fn prepare(values: &[f32], exact: bool, row: &mut [u32]) {
    if exact {
        return row.copy_from_slice(bytemuck::cast_slice(values));
    }
    for (block, values) in bytemuck::cast_slice_mut::<_, InputBlock>(row).iter_mut().zip(values.as_chunks::<32>().0) {
        // As integers the magnitudes vectorise, and a NaN wins, so it is not hidden.
        let largest = f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
        let inverse = if largest > 0.0 { 127.0 / largest } else { 0.0 };
        block.scale = largest / 127.0;
        for (quant, value) in block.quants.iter_mut().zip(values) {
            // Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits.
            *quant = (value * inverse + 12_582_912.0).to_bits() as i8;
        }
        let sum = |half: &[i8]| half.iter().map(|&quant| i32::from(quant)).sum::<i32>() as f32 * block.scale;
        block.sums = [sum(&block.quants[..16]), sum(&block.quants[16..])];
    }
}

/// Words that [`prepare`] writes for one row.
pub(crate) fn prepared_words(width: usize, exact: bool) -> usize {
    if exact { width } else { width / 32 * size_of::<InputBlock>() / 4 }
}

/// `input` and `output` hold the same number of rows. `bias` is the expert's.
pub(crate) fn multiply<S: Simd>(
    simd: S,
    file: &Gguf,
    (op, expert): (&Product, usize),
    bias: Option<&[f32]>,
    input: &[u32],
    output: &mut [f32],
) {
    let (linear, tensor, columns) = (&op.matrix.sources[0], &op.matrix.sources[0].weight, op.matrix.columns());
    let bands = Columns::bands(output, op.stride, op.column..op.column + op.matrix.rows.len(), BAND_ROWS);
    bands.for_each_init(Panels::default, |panels, (start, output)| {
        let first = op.matrix.rows.start + start;
        let weights = linear.stored(file, expert, first..first + output.len());
        let bias = bias.map(|bias| &bias[start..]);
        let band = Band { weights, row_bytes: tensor.row_bytes(), bias, finish: op.finish, output };
        simd.enter(
            #[inline(always)]
            || {
                if op.exact {
                    panels.floats.resize(TILE_ROWS * columns, 0.0);
                    band.run(Floats(simd, tensor.format), &mut panels.floats, bytemuck::cast_slice(input));
                } else {
                    panels.blocks.resize(TILE_ROWS * columns / 32, WeightBlock::zeroed());
                    let (panel, input) = (&mut panels.blocks, bytemuck::cast_slice(input));
                    with_block!(
                        tensor.format,
                        B => band.run(Blocks::<S, B>(simd, std::marker::PhantomData), panel, input),
                        float => unreachable!("lowering makes the input of a float matrix exact")
                    );
                }
            },
        );
    });
}

/// One thread's unpacked rows.
#[derive(Default)]
struct Panels {
    floats: Vec<f32>,
    blocks: Vec<WeightBlock>,
}

/// A common form of weights, and the inputs that it multiplies. A row of either has the same length.
trait Form {
    type Weight;
    type Input;
    fn unpack(&self, bytes: &[u8], row: &mut [Self::Weight]);
    fn dot<const T: usize>(
        &self,
        rows: [&[Self::Weight]; TILE_ROWS],
        inputs: [&[Self::Input]; T],
    ) -> [[f32; TILE_ROWS]; T];
}

struct Floats<S>(S, vkinfer_gguf::Format);

impl<S: Simd> Form for Floats<S> {
    type Weight = f32;
    type Input = f32;

    #[inline(always)]
    fn unpack(&self, bytes: &[u8], row: &mut [f32]) {
        self.0.widen(self.1, bytes, row);
    }

    #[inline(always)]
    fn dot<const T: usize>(&self, rows: [&[f32]; TILE_ROWS], inputs: [&[f32]; T]) -> [[f32; TILE_ROWS]; T] {
        self.0.dot_floats(rows, inputs)
    }
}

struct Blocks<S, B>(S, std::marker::PhantomData<B>);

impl<S: Simd, B: Block> Form for Blocks<S, B> {
    type Weight = WeightBlock;
    type Input = InputBlock;

    #[inline(always)]
    fn unpack(&self, bytes: &[u8], row: &mut [WeightBlock]) {
        let mut quants = [0; MAX_LEN];
        for (block, unpacked) in bytes.chunks_exact(B::BYTES).zip(row.chunks_exact_mut(B::LEN / 32)) {
            B::quants(block, &mut quants[..B::LEN]);
            let Scales { scales, offsets } = B::scales(block);
            for (index, unpacked) in unpacked[..B::LEN / 32].iter_mut().enumerate() {
                let (low, high) = (32 * index / B::GROUP, (32 * index + 16) / B::GROUP);
                (unpacked.quants, unpacked.scales) = (quants.as_chunks().0[index], [scales[low], scales[high]]);
                if B::HAS_OFFSET {
                    unpacked.offsets = [offsets[low], offsets[high]];
                }
            }
        }
    }

    #[inline(always)]
    fn dot<const T: usize>(
        &self,
        rows: [&[WeightBlock]; TILE_ROWS],
        inputs: [&[InputBlock]; T],
    ) -> [[f32; TILE_ROWS]; T] {
        if B::HAS_OFFSET {
            self.0.dot_blocks::<TILE_ROWS, T, true>(rows, inputs)
        } else {
            self.0.dot_blocks::<TILE_ROWS, T, false>(rows, inputs)
        }
    }
}

struct Band<'a> {
    weights: &'a [u8],
    row_bytes: usize,
    bias: Option<&'a [f32]>,
    finish: Finish,
    output: Columns<'a>,
}

impl Band<'_> {
    #[inline(always)]
    fn run<F: Form>(mut self, form: F, panel: &mut [F::Weight], inputs: &[F::Input]) {
        let len = panel.len() / TILE_ROWS;
        for (tile, bytes) in self.weights.chunks(TILE_ROWS * self.row_bytes).enumerate() {
            // A short last tile keeps stale rows in the panel, whose sums are dropped.
            for (bytes, row) in bytes.chunks_exact(self.row_bytes).zip(panel.chunks_exact_mut(len)) {
                form.unpack(bytes, row);
            }
            let rows = std::array::from_fn(|row| &panel[row * len..][..len]);
            for (group, inputs) in inputs.chunks(TILE_TOKENS * len).enumerate() {
                let token = group * TILE_TOKENS;
                if inputs.len() == len {
                    self.store(token, tile * TILE_ROWS, &form.dot(rows, [inputs]));
                } else {
                    self.store(token, tile * TILE_ROWS, &form.dot(rows, [&inputs[..len], &inputs[len..]]));
                }
            }
        }
    }

    #[inline(always)]
    fn store(&mut self, first_token: usize, first_row: usize, sums: &[[f32; TILE_ROWS]]) {
        for (token, sums) in (first_token..).zip(sums) {
            finish(
                self.finish,
                sums,
                self.bias.map(|bias| &bias[first_row..]),
                &mut self.output.row(token)[first_row..],
            );
        }
    }
}

/// Applies as many of one token's sums as `output` has room for.
#[inline(always)]
pub(crate) fn finish(finish: Finish, sums: &[f32], bias: Option<&[f32]>, output: &mut [f32]) {
    for (row, (value, sum)) in output.iter_mut().zip(sums).enumerate() {
        let sum = sum + bias.map_or(0.0, |bias| bias[row]);
        *value = match finish {
            Finish::Store | Finish::Aside => sum,
            Finish::Add(share) => *value + share * sum,
            Finish::Gate(activation) => activation.apply(*value, sum, exp),
            Finish::GatePair(_) => unreachable!("lowering pairs matrices only for devices"),
        };
    }
}
