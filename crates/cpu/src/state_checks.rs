//! Checks of saved state and of checkpoints, for every backend. Stages are built from
//! [`ranges`](crate::conformance::ranges) with [`CAPACITY`](crate::conformance::CAPACITY), in any KV format.

use std::ops::Range;

use vkinfer_model::{Batch, Fault, Model, RingPages, STATE_SLOTS, SequenceRows, Stage, StateLocation};

/// More than a page.
const START: usize = 70;

fn location(sequence: u32) -> StateLocation {
    StateLocation {
        pages: if sequence == 0 { vec![0, 1] } else { vec![6, 3] },
        ring: Some(RingPages { ring: sequence, pages: 0..2 }),
        recurrent_slot: Some(sequence * STATE_SLOTS as u32),
    }
}

fn batch(sequence: u32, positions: Range<usize>, states: [u32; 2]) -> Batch {
    let mut batch = Batch::default();
    let rows = batch.push(&vec![0; positions.len()], positions.start, &location(sequence).pages);
    (rows.ring, rows.states) = (sequence, states.map(|state| sequence * STATE_SLOTS as u32 + state));
    batch
}

/// Returns what the layers add to the last row. A row's input depends on its position alone.
fn run(stage: &mut dyn Stage, model: &Model, mut batch: Batch) -> Result<Vec<f32>, Fault> {
    let row = |position: u32| {
        let mut rng = fastrand::Rng::with_seed(position.into());
        (0..model.hidden).map(move |_| rng.f32() - 0.5)
    };
    let input = Vec::from_iter(batch.rows.iter().flat_map(|found| row(found.position)));
    let mut activations = input.clone();
    batch.extras = vec![0.5; batch.rows.len() * model.extras_width()];
    (0..2).try_for_each(|segment| stage.run(segment, &batch, &mut activations).map(drop))?;
    Ok(activations
        .iter()
        .zip(input)
        .skip(activations.len() - model.hidden)
        .map(|(after, before)| after - before)
        .collect())
}

/// As a share of the length of `expected`.
pub fn distance(found: &[f32], expected: &[f32]) -> f32 {
    let squares: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

/// Reads a prompt, and returns its saved state with the result for the next token.
pub fn save_and_continue(stage: &mut dyn Stage, model: &Model) -> Result<(Vec<u8>, Vec<f32>), Fault> {
    run(stage, model, batch(0, 0..START, [0; 2]))?;
    Ok((stage.save_state(&location(0))?, run(stage, model, batch(0, START..START + 1, [0; 2]))?))
}

/// The result for that token, from state that is restored in other pages, rings and slots.
pub fn restore_and_continue(stage: &mut dyn Stage, model: &Model, saved: &[u8]) -> Result<Vec<f32>, Fault> {
    stage.restore_state(&location(1), saved)?;
    run(stage, model, batch(1, START..START + 1, [0; 2]))
}

/// The distances of going on from a checkpoint in a batch of so many rows, and from that batch's end, from reading the
/// same tokens plainly.
pub fn checkpoint_distances(stage: &mut dyn Stage, model: &Model, rows: usize) -> Result<[f32; 2], Fault> {
    let (middle, end) = (START + rows / 2, START + rows);
    let mut guessing = batch(1, START..end, [0, 1]);
    let before = guessing.sequences[0].states[0];
    guessing.checkpoints.push(SequenceRows { rows: 0..rows / 2, ring: 1, states: [before, before + 2] });
    run(stage, model, batch(1, 0..START, [0; 2]))?;
    run(stage, model, guessing)?;
    let mut distance_at = |position: usize, state| {
        run(stage, model, batch(0, 0..START, [0; 2]))?;
        let expected = run(stage, model, batch(0, START..position + 1, [0; 2]))?;
        Ok(distance(&run(stage, model, batch(1, position..position + 1, [state; 2]))?, &expected))
    };
    Ok([distance_at(end, 1)?, distance_at(middle, 2)?])
}
