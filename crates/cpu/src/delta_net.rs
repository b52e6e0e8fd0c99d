//! Gated delta net. A convolved row is its channels (queries, keys, values), and then for each value head its decay
//! and its rate of correction.

use rayon::prelude::*;
use vkinfer_model::program::Recur;
use vkinfer_model::{DeltaHeads, Run, Step};

use crate::columns::Columns;
use crate::simd::{Simd, sigmoid};

fn is_fresh(step: &Step, run: &Run) -> bool {
    step.rows[run.rows.start].position == 0
}

/// Fills `convolved`, and moves each run's history on.
pub(crate) fn convolve(
    simd: impl Simd,
    op: &Recur,
    step: &Step,
    constants: &[f32],
    projected: &[f32],
    history: &mut [f32],
    convolved: &mut [f32],
) {
    let (heads, channels, [_, kept]) = (op.heads, op.heads.channels(), op.heads.state_floats());
    for run in &step.runs {
        let [before, after] = run.states.map(|slot| slot as usize * kept..(slot as usize + 1) * kept);
        let earlier = if is_fresh(step, run) { vec![0.0; kept] } else { history[before].to_vec() };
        let own = projected.chunks(heads.projected_width()).take(run.rows.end).skip(run.rows.start);
        let inputs: Vec<&[f32]> = earlier.chunks(channels).chain(own).collect();
        let rows = convolved[run.rows.start * heads.convolved_width()..].par_chunks_mut(heads.convolved_width());
        rows.zip(inputs.par_windows(heads.taps)).for_each(|(row, inputs)| {
            simd.enter(
                #[inline(always)]
                || convolve_row(op, constants, inputs, row),
            );
        });
        for (kept, input) in history[after].chunks_mut(channels).zip(&inputs[run.rows.len()..]) {
            kept.copy_from_slice(&input[..channels]);
        }
    }
}

/// `inputs` end with the row's own, which is a whole projected row.
#[inline(always)]
fn convolve_row(op: &Recur, constants: &[f32], inputs: &[&[f32]], row: &mut [f32]) {
    let DeltaHeads { key, value, size, taps } = op.heads;
    let (weights, decays) = constants.split_at(op.heads.channels() * taps);
    let (channels, pairs) = row.split_at_mut(op.heads.channels());
    channels.fill(0.0);
    for (tap, inputs) in inputs.iter().enumerate() {
        for ((sum, input), weights) in channels.iter_mut().zip(*inputs).zip(weights.chunks_exact(taps)) {
            *sum += input * weights[tap];
        }
    }
    channels.iter_mut().for_each(|sum| *sum *= sigmoid(*sum));
    for (index, head) in channels.chunks_mut(size).take(2 * key).enumerate() {
        let squares = head.iter().map(|value| value * value).sum::<f32>() + op.epsilon;
        let inverse = (squares * if index < key { size as f32 } else { 1.0 }).sqrt().recip();
        head.iter_mut().for_each(|value| *value *= inverse);
    }
    let rates = &inputs[taps - 1][op.heads.projected_width() - 2 * value..];
    for (head, pair) in pairs.as_chunks_mut().0.iter_mut().take(value).enumerate() {
        let rate = rates[value + head] + decays[head];
        let softplus = rate.max(0.0) + (-rate.abs()).exp().ln_1p();
        *pair = [(decays[value + head] * softplus).exp(), sigmoid(rates[head])];
    }
}

/// `states` are `[slot, head, key, value]`, and `results` `[rows, head, value]`.
pub(crate) fn recur(
    simd: impl Simd,
    heads: DeltaHeads,
    step: &Step,
    convolved: &[f32],
    states: &mut [f32],
    results: &mut [f32],
) {
    let ([floats, _], width, size) = (heads.state_floats(), heads.value_width(), heads.size);
    for run in &step.runs {
        let [before, after] = run.states.map(|slot| slot as usize * floats);
        if is_fresh(step, run) {
            states[after..][..floats].fill(0.0);
        } else if before != after {
            states.copy_within(before..before + floats, after);
        }
        let rows = || convolved.chunks(heads.convolved_width()).take(run.rows.end).skip(run.rows.start);
        let results = Columns::bands(&mut results[run.rows.start * width..run.rows.end * width], width, 0..width, size);
        states[after..][..floats].par_chunks_mut(size * size).zip(results).for_each(
            |(state, (column, mut results))| {
                for (index, row) in rows().enumerate() {
                    simd.enter(
                        #[inline(always)]
                        || advance(simd, heads, column / size, row, state, results.row(index)),
                    );
                }
            },
        );
    }
}

#[inline(always)]
fn advance(simd: impl Simd, heads: DeltaHeads, head: usize, row: &[f32], state: &mut [f32], result: &mut [f32]) {
    let (size, shared) = (heads.size, head % heads.key);
    let [query, key, value] =
        [shared, heads.key + shared, 2 * heads.key + head].map(|index| &row[index * size..][..size]);
    let (decay, rate) = (row[heads.channels() + 2 * head], row[heads.channels() + 2 * head + 1]);
    // `result` first holds what the state recalls for the key, and then its correction.
    result.fill(0.0);
    simd.add_weighted(result, key, state);
    result.iter_mut().zip(value).for_each(|(recalled, value)| *recalled = rate * (value - decay * *recalled));
    for (line, key) in state.chunks_exact_mut(size).zip(key) {
        line.iter_mut().zip(&*result).for_each(|(entry, correction)| *entry = *entry * decay + key * correction);
    }
    result.fill(0.0);
    simd.add_weighted(result, query, state);
}
