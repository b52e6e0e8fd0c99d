//! Weights times inputs that stay floats. Lanes run along the rows, which are widened as they are loaded.

use vkinfer_gguf::Format;

use super::{Band, Room};
use crate::simd::{Brain, Element, Floats, Half, Simd, prefetch};

/// Rows that are multiplied together.
const ROWS: usize = 4;

/// Adds to `sums`, which is `[tokens, stride]` with room for whole tiles.
pub(super) fn multiply<S: Simd>(simd: S, band: &Band, room: &mut Room, sums: &mut [f32], stride: usize) {
    let (format, bytes) = (band.format, band.weights);
    // Rows that fill no whole vectors are rare, and so are a file's tensors that are not aligned.
    let is_direct = band.columns.is_multiple_of(S::LANES) && bytes.as_ptr().addr().is_multiple_of(4);
    let input: &[f32] = bytemuck::cast_slice(band.input);
    match format {
        Format::F16 if is_direct => {
            rows::<S, Half>(simd, bytemuck::cast_slice(bytes), input, band.columns, sums, stride)
        }
        Format::BF16 if is_direct => {
            rows::<S, Brain>(simd, bytemuck::cast_slice(bytes), input, band.columns, sums, stride)
        }
        Format::F32 if is_direct => {
            rows::<S, f32>(simd, bytemuck::cast_slice(bytes), input, band.columns, sums, stride)
        }
        _ => {
            let width = band.columns.next_multiple_of(S::LANES);
            let (weights, padded) = room.take::<f32>((ROWS + band.tokens) * width).split_at_mut(ROWS * width);
            weights.fill(0.0);
            for (padded, input) in padded.chunks_exact_mut(width).zip(input.chunks_exact(band.columns)) {
                padded[..band.columns].copy_from_slice(input);
                padded[band.columns..].fill(0.0);
            }
            for (tile, bytes) in bytes.chunks(ROWS * band.row_bytes()).enumerate() {
                for (row, bytes) in weights.chunks_exact_mut(width).zip(bytes.chunks_exact(band.row_bytes())) {
                    format.decode(bytes, &mut row[..band.columns]);
                }
                rows::<S, f32>(simd, weights, padded, width, &mut sums[tile * ROWS..], stride);
            }
        }
    }
}

fn rows<S: Simd, E: Element>(simd: S, weights: &[E], input: &[f32], columns: usize, sums: &mut [f32], stride: usize) {
    simd.enter(
        #[inline(always)]
        move || {
            let (tokens, mut done) = (input.len() / columns, 0);
            while done < tokens {
                let (input, sums) = (&input[done * columns..], &mut sums[done * stride..]);
                done += match tokens - done {
                    6.. if S::REGISTERS == 32 => tiles::<S, E, 6>(simd, weights, input, columns, sums, stride),
                    3.. => tiles::<S, E, 3>(simd, weights, input, columns, sums, stride),
                    2 => tiles::<S, E, 2>(simd, weights, input, columns, sums, stride),
                    _ => tiles::<S, E, 1>(simd, weights, input, columns, sums, stride),
                };
            }
        },
    );
}

/// Takes the first `T` tokens, and returns that number.
#[inline(always)]
fn tiles<S: Simd, E: Element, const T: usize>(
    simd: S,
    weights: &[E],
    input: &[f32],
    columns: usize,
    sums: &mut [f32],
    stride: usize,
) -> usize {
    let count = weights.len() / columns;
    for first_row in (0..count).step_by(ROWS) {
        let (mut rows, mut tokens) = ([&weights[..columns]; ROWS], [&input[..columns]; T]);
        for (r, row) in rows.iter_mut().enumerate() {
            // A short last tile repeats a row, whose sums are not used.
            *row = &weights[(first_row + r).min(count - 1) * columns..][..columns];
        }
        for (t, token) in tokens.iter_mut().enumerate() {
            *token = &input[t * columns..][..columns];
        }
        let mut totals = [[Floats::splat(simd, 0.0); ROWS]; T];
        for vector in 0..columns / S::LANES {
            let at = vector * S::LANES;
            for r in 0..ROWS {
                if T < 3 {
                    prefetch(rows[r].as_ptr().wrapping_add(at + ROWS * columns).cast());
                }
                let row = Floats::load(simd, &rows[r][at..]);
                for t in 0..T {
                    totals[t][r] = row.mul_add(Floats::load(simd, &tokens[t][at..]), totals[t][r]);
                }
            }
        }
        for t in 0..T {
            for r in 0..ROWS {
                sums[t * stride + first_row + r] = totals[t][r].total();
            }
        }
    }
    T
}
