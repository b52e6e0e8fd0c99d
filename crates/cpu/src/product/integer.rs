//! Quantised weights times 8-bit inputs.
//!
//! A tile is as many rows as a vector has lanes. It is unpacked into a panel, which is then multiplied with every token.
//! Each sum takes its groups in order however the work is cut, so a token's result does not depend on its batch.

use vkinfer_gguf::blocks::Block;
use vkinfer_gguf::with_block;

use super::input::InputBlock;
use super::unpack::{Group, Unpack, unpack};
use super::{Band, Room};
use crate::simd::{Floats, Simd, Words};

/// Groups of a row that are unpacked at once. For few tokens one tile's panel stays in the first-level cache. For many,
/// a band's panels stay in the second, and a few tokens' inputs in the first.
const FEW_TOKENS_GROUPS: usize = 8;
const MANY_TOKENS_GROUPS: usize = 32;
/// Up to here all tokens' inputs stay in the second-level cache, so tiles gain nothing from sharing them.
pub(super) const FEW_TOKENS: usize = 16;
/// Rows that share each token's inputs.
const PANEL_ROWS: usize = 64;

type Unpacker<S> = fn(S, &[u8], usize, *const u8, &mut [Group<S>]);
type Multiplier<S> = fn(S, &[Group<S>], Tokens<InputBlock>, &mut [f32], usize);

/// Consecutive tokens' values.
#[derive(Clone, Copy)]
struct Tokens<'a, T> {
    values: &'a [T],
    stride: usize,
    count: usize,
}

/// Tokens whose sums, as integers and as floats, fill half of the registers.
const fn tile_tokens<S: Simd>() -> usize {
    S::REGISTERS / 4
}

fn kernels<S: Simd, B: Unpack>() -> (Unpacker<S>, Multiplier<S>) {
    let multiplier = match (B::QUANT_BITS, B::GROUP) {
        (4, 16) => multiply_panel::<S, 4, true>,
        (4, _) => multiply_panel::<S, 4, false>,
        (5 | 6, 16) => multiply_panel::<S, 6, true>,
        (5, _) => multiply_panel::<S, 5, false>,
        (7, 16) => multiply_panel::<S, 7, true>,
        (7, _) => multiply_panel::<S, 7, false>,
        _ => multiply_panel::<S, 8, false>,
    };
    (unpack::<S, B>, multiplier)
}

/// Adds to `sums`, which is `[tokens, stride]` with room for whole tiles.
pub(super) fn multiply<S: Simd>(simd: S, band: &Band, room: &mut Room, sums: &mut [f32], stride: usize) {
    let ((unpack, multiply), block_groups, block_bytes) = with_block!(
        band.format,
        B => (kernels::<S, B>(), B::LEN / 32, B::BYTES),
        float => unreachable!("lowering makes the input of a float matrix exact")
    );
    let (inputs, groups): (&[InputBlock], _) = (bytemuck::cast_slice(band.input), band.columns / 32);
    let (row_bytes, tile_bytes) = (band.row_bytes(), S::LANES * band.row_bytes());
    let (tiles, depth) =
        if band.tokens <= FEW_TOKENS { (1, FEW_TOKENS_GROUPS) } else { (PANEL_ROWS / S::LANES, MANY_TOKENS_GROUPS) };
    let panels: &mut [Group<S>] = room.take(tiles * depth);
    // The matrix's last rows may not fill a tile.
    let (whole, rest) = band.weights.split_at(band.weights.len() / tile_bytes * tile_bytes);
    let mut padded = rest.to_vec();
    padded.resize(rest.len().next_multiple_of(tile_bytes), 0);
    let tile_count = band.weights.len().div_ceil(tile_bytes);
    for first_tile in (0..tile_count).step_by(tiles) {
        let own = first_tile..tile_count.min(first_tile + tiles);
        for first in (0..groups).step_by(depth) {
            let (len, byte) = (depth.min(groups - first), first / block_groups * block_bytes);
            for (tile, panel) in own.clone().zip(panels.chunks_exact_mut(depth)) {
                let rows = whole.get(tile * tile_bytes..(tile + 1) * tile_bytes).unwrap_or(&padded);
                let ahead = band.weights.as_ptr().wrapping_add((tile + tiles) * tile_bytes + byte * S::LANES);
                unpack(simd, &rows[byte..], row_bytes, ahead, &mut panel[..len]);
            }
            for token in (0..band.tokens).step_by(tile_tokens::<S>()) {
                let count = tile_tokens::<S>().min(band.tokens - token);
                let inputs = Tokens { values: &inputs[token * groups + first..], stride: groups, count };
                for (tile, panel) in own.clone().zip(panels.chunks_exact(depth)) {
                    multiply(simd, &panel[..len], inputs, &mut sums[token * stride + tile * S::LANES..], stride);
                }
            }
        }
    }
}

/// With `HALVES`, each half of a group has its own scale and offset.
fn multiply_panel<S: Simd, const BITS: u32, const HALVES: bool>(
    simd: S,
    panel: &[Group<S>],
    inputs: Tokens<InputBlock>,
    sums: &mut [f32],
    stride: usize,
) {
    simd.enter(
        #[inline(always)]
        move || {
            let mut done = 0;
            while done < inputs.count {
                let rest = Tokens { values: &inputs.values[done * inputs.stride..], ..inputs };
                let sums = &mut sums[done * stride..];
                done += match inputs.count - done {
                    8.. if tile_tokens::<S>() == 8 => {
                        multiply_tile::<S, BITS, HALVES, 8>(simd, panel, rest, sums, stride)
                    }
                    4.. => multiply_tile::<S, BITS, HALVES, 4>(simd, panel, rest, sums, stride),
                    2.. => multiply_tile::<S, BITS, HALVES, 2>(simd, panel, rest, sums, stride),
                    _ => multiply_tile::<S, BITS, HALVES, 1>(simd, panel, rest, sums, stride),
                };
            }
        },
    );
}

/// Takes the first `T` tokens, and returns that number.
#[inline(always)]
fn multiply_tile<S: Simd, const BITS: u32, const HALVES: bool, const T: usize>(
    simd: S,
    panel: &[Group<S>],
    inputs: Tokens<InputBlock>,
    sums: &mut [f32],
    stride: usize,
) -> usize {
    let has_offset = BITS < 8 || S::HAS_UNSIGNED_BYTES;
    let (mut rows, mut totals) = ([&inputs.values[..panel.len()]; T], [Floats::splat(simd, 0.0); T]);
    for t in 0..T {
        (rows[t], totals[t]) =
            (&inputs.values[t * inputs.stride..][..panel.len()], Floats::load(simd, &sums[t * stride..]));
    }
    for (index, group) in panel.iter().enumerate() {
        for half in 0..1 + usize::from(HALVES) {
            let dots = if HALVES {
                let mut quants = [&[0; 4]; T];
                for t in 0..T {
                    quants[t] = &rows[t][index].quants.as_chunks().0[half];
                }
                simd.dot::<BITS, 4, T>(&group.quants.as_chunks().0[half], quants)
            } else {
                let mut quants = [&[0; 8]; T];
                for t in 0..T {
                    quants[t] = &rows[t][index].quants;
                }
                simd.dot::<BITS, 8, T>(&group.quants, quants)
            };
            let [scale, offset] = group.factors[half];
            for t in 0..T {
                let input = &rows[t][index];
                let mut part = Words(simd, dots[t]).to_floats() * Floats(simd, scale);
                if has_offset {
                    let sum = if HALVES { input.half_sums[half] } else { input.sum };
                    part = Floats(simd, offset).mul_add(Floats::splat(simd, sum), part);
                }
                totals[t] = part.mul_add(Floats::splat(simd, input.scale), totals[t]);
            }
        }
    }
    for t in 0..T {
        totals[t].store(&mut sums[t * stride..]);
    }
    T
}
