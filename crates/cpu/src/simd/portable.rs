//! Plain loops, shaped so that the compiler vectorises them with whatever the target always has.

use vkinfer_gguf::Format;

use super::{InputBlock, Simd, WeightBlock};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

fn dot_blocks(weights: &[WeightBlock], inputs: &[InputBlock]) -> f32 {
    let mut sum = 0.0;
    for (weight, input) in weights.iter().zip(inputs) {
        for half in 0..2 {
            let products =
                (16 * half..16 * half + 16).map(|i| i32::from(weight.quants[i]) * i32::from(input.quants[i]));
            sum += products.sum::<i32>() as f32 * weight.scales[half] * input.scale
                + weight.offsets[half] * input.sums[half];
        }
    }
    sum
}

fn dot_floats(weights: &[f32], inputs: &[f32]) -> f32 {
    let ((weights, weight_tail), (inputs, input_tail)) = (weights.as_chunks::<8>(), inputs.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (weights, inputs) in weights.iter().zip(inputs) {
        (0..8).for_each(|lane| sums[lane] += weights[lane] * inputs[lane]);
    }
    sums.into_iter().chain(weight_tail.iter().zip(input_tail).map(|(weight, input)| weight * input)).sum()
}

impl Simd for Portable {
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn dot_blocks<const R: usize, const T: usize, const HAS_OFFSET: bool>(
        self,
        weights: [&[WeightBlock]; R],
        inputs: [&[InputBlock]; T],
    ) -> [[f32; R]; T] {
        inputs.map(|inputs| weights.map(|weights| dot_blocks(weights, inputs)))
    }

    fn dot_floats<const R: usize, const T: usize>(self, weights: [&[f32]; R], inputs: [&[f32]; T]) -> [[f32; R]; T] {
        inputs.map(|inputs| weights.map(|weights| dot_floats(weights, inputs)))
    }

    fn widen(self, format: Format, bytes: &[u8], values: &mut [f32]) {
        format.decode(bytes, values);
    }

    fn add_weighted(self, sums: &mut [f32], weights: &[f32], rows: &[f32]) {
        for (weight, row) in weights.iter().zip(rows.chunks_exact(sums.len())) {
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value);
        }
    }
}
