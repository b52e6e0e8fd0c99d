//! The plainest possible reading of a model, which every backend is tested against.
//!
//! It works from the [`Model`], not from a program, so it checks the lowering as well as the kernels.

mod feed_forward;
mod mixer;

use std::collections::HashMap;
use std::ops::Range;

use vkinfer_gguf::Gguf;
use vkinfer_model::{Linear, Mixer, Model, Norm, Step, Unit};

pub struct Reference<'a> {
    file: &'a Gguf,
    model: &'a Model,
    /// The keys and the values of one token, by layer and by where a layer without a window would hold them.
    cache: HashMap<(usize, usize), [Vec<f32>; 2]>,
    /// By layer and slot.
    states: HashMap<(usize, u32), mixer::State>,
}

type Rows = Vec<Vec<f32>>;

/// Over the length of `a`. Eight sums side by side keep users from waiting on one long chain of additions.
fn dot(a: &[f32], b: &[f32]) -> f64 {
    let ((a_runs, a_rest), (b_runs, b_rest)) = (a.as_chunks::<8>(), b[..a.len()].as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a_runs.iter().zip(b_runs) {
        sums = std::array::from_fn(|i| sums[i] + f64::from(a[i]) * f64::from(b[i]));
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(&a, &b)| f64::from(a) * f64::from(b))).sum()
}

fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + (-value).exp())
}

fn combine(a: &Rows, b: &Rows, both: impl Fn(f32, f32) -> f32) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| both(a, b)).collect()).collect()
}

/// Normalises each run of the weights' length: a whole row, or one head.
fn normalize_with(weights: &[f32], epsilon: f32, rows: &Rows) -> Rows {
    let run = |values: &[f32]| {
        let size = (dot(values, values) / values.len() as f64 + f64::from(epsilon)).sqrt() as f32;
        values.iter().zip(weights).map(|(value, weight)| value / size * weight).collect::<Vec<_>>()
    };
    rows.iter().map(|row| row.chunks(weights.len()).flat_map(run).collect()).collect()
}

impl<'a> Reference<'a> {
    pub fn new(file: &'a Gguf, model: &'a Model) -> Self {
        Reference { file, model, cache: HashMap::new(), states: HashMap::new() }
    }

    /// What [`vkinfer_model::Stage::run`] must give for these units.
    pub fn run(&mut self, units: Range<usize>, step: &Step, values: &[f32]) -> Vec<f32> {
        let mut rows: Rows = values.chunks(self.model.hidden).map(<[f32]>::to_vec).collect();
        for unit in units {
            rows = match self.model.unit(unit) {
                Unit::Mixer(Mixer::Attention(attention)) => {
                    let change = self.attention(unit / 2, attention, step, &rows);
                    self.add(&rows, change, &attention.post_norm)
                }
                Unit::Mixer(Mixer::DeltaNet(delta_net)) => {
                    let change = self.delta_net(unit / 2, delta_net, step, &rows);
                    self.add(&rows, change, &None)
                }
                Unit::FeedForward(feed_forward) => self.feed_forward(unit / 2, feed_forward, step, &rows),
                Unit::Head(head) => {
                    let picked: Rows = step.picks.iter().map(|&row| rows[row as usize].clone()).collect();
                    self.linear(&head.output, &self.normalize(&head.norm, &picked))
                }
            };
        }
        rows.concat()
    }

    fn add(&self, rows: &Rows, change: Rows, post_norm: &Option<Norm>) -> Rows {
        combine(rows, &self.perhaps_normalize(post_norm, change), |value, change| {
            value + self.model.residual_scale * change
        })
    }

    fn normalize(&self, norm: &Norm, rows: &Rows) -> Rows {
        normalize_with(&self.file.decode(&norm.weight), norm.epsilon, rows)
    }

    fn perhaps_normalize(&self, norm: &Option<Norm>, rows: Rows) -> Rows {
        norm.as_ref().map(|norm| self.normalize(norm, &rows)).unwrap_or(rows)
    }

    fn linear(&self, linear: &Linear, inputs: &Rows) -> Rows {
        let mut outputs = vec![linear.biases(self.file).remove(0); inputs.len()];
        let mut weights = vec![0.0; linear.inputs()];
        for row in 0..linear.outputs() {
            linear.format().decode(linear.stored(self.file, 0, row..row + 1), &mut weights);
            for (output, input) in outputs.iter_mut().zip(inputs) {
                output[row] += dot(&weights, input) as f32;
            }
        }
        outputs
    }
}
