//! Compares a backend with the reference, one unit at a time, so that a failure names the kernel.

use std::ops::Range;

use vkinfer_gguf::Gguf;
use vkinfer_model::{Capacity, Fault, Model, PAGE_TOKENS, Stage, Step, Unit};

use crate::Reference;

/// Rounding to `f32` leaves about 1e-6. A key or value that lands on the other side of an `f16` tie adds the rest.
pub const EXACT_TOLERANCE: f64 = 5e-4;
/// Rounding a product's input to 8 bits leaves about 0.5%, and a unit has up to three in a row.
pub const INT8_TOLERANCE: f64 = 3e-2;

/// Holds the passes of [`worst_error`].
pub const CAPACITY: Capacity = Capacity { rows: 75, context: 200, sequences: 2 };

/// Tokens that each of two sequences adds in each pass: single rows, every small batch shape, a full batch,
/// mixed batches, and pages entered midway.
pub const PASSES: [[usize; 2]; 9] = [[1, 0], [2, 0], [0, 3], [75, 0], [1, 1], [6, 1], [21, 46], [30, 0], [1, 0]];

/// One segment for each unit.
pub fn ranges(model: &Model) -> Vec<Range<usize>> {
    (0..model.unit_count()).map(|unit| unit..unit + 1).collect()
}

#[derive(Clone, Debug, Default)]
pub struct Deviation {
    /// The root-mean-square error of the worst row, as a share of what the unit adds to that row.
    pub error: f64,
    pub place: String,
}

/// Feeds random activations to a stage that was built from [`ranges`] and [`CAPACITY`].
pub fn worst_error(
    stage: &mut dyn Stage,
    file: &Gguf,
    model: &Model,
    passes: &[[usize; 2]],
) -> Result<Deviation, Fault> {
    let mut reference = Reference::new(file, model);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut pages: Vec<u32> = (0..CAPACITY.pages() as u32).collect();
    rng.shuffle(&mut pages);
    let tables: Vec<_> = pages.chunks(CAPACITY.context.div_ceil(PAGE_TOKENS)).collect();
    let (mut lengths, mut worst) = ([0; 2], Deviation::default());

    for counts in passes {
        let mut step = Step::default();
        for (sequence, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            step.push(&vec![0; count], lengths[sequence], tables[sequence], count.min(11));
            lengths[sequence] += count;
        }
        let input: Vec<f32> = (0..step.rows.len() * model.hidden).map(|_| 4.0 * rng.f32() - 2.0).collect();
        for unit in 0..model.unit_count() {
            let expected = reference.run(unit..unit + 1, &step, &input);
            let mut found = input.clone();
            stage.run(unit, &step, &mut found)?;
            let (name, width, base) = match model.unit(unit) {
                Unit::Mixer(_) => ("attention", model.hidden, &input),
                Unit::FeedForward(_) => ("feed-forward", model.hidden, &input),
                Unit::Head(_) => ("head", model.vocabulary, &vec![0.0; expected.len()]),
            };
            let error =
                if found.len() == expected.len() { row_error(&found, &expected, base, width) } else { f64::INFINITY };
            if error > worst.error {
                worst = Deviation { error, place: format!("{name}, {counts:?} rows at lengths {lengths:?}") };
            }
        }
    }
    Ok(worst)
}

fn row_error(found: &[f32], expected: &[f32], base: &[f32], width: usize) -> f64 {
    let distance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt();
    let rows = found.chunks(width).zip(expected.chunks(width)).zip(base.chunks(width));
    rows.map(|((found, expected), base)| distance(found, expected) / distance(expected, base))
        .map(|error| if error.is_nan() { f64::INFINITY } else { error })
        .fold(0.0, f64::max)
}
