//! The plainest possible reading of a model, which every backend is tested against.
//!
//! It works from the [`Model`], not from a program, so it checks the lowering as well as the kernels.

mod feed_forward;
mod mixer;

use std::collections::HashMap;
use std::ops::Range;

use vkinfer_gguf::Gguf;
use vkinfer_model::{Batch, Block, Linear, Mixer, Model, Norm, NormKind};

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

    /// What a stage must give for these blocks: activations, or all logits of the output rows.
    pub fn run(&mut self, blocks: Range<usize>, batch: &Batch, activations: &[f32]) -> Vec<f32> {
        let mut rows: Rows = activations.chunks(self.model.hidden).map(<[f32]>::to_vec).collect();
        // The second plane, inside a parallel layer.
        let mut layer_input = rows.split_off(batch.rows.len());
        for block in blocks {
            let earlier_input = std::mem::take(&mut layer_input);
            if self.model.planes(block + 1) > 1 {
                layer_input = rows.clone();
            }
            rows = match self.model.block(block) {
                Block::Mixer(Mixer::Attention(attention)) => {
                    let change = self.attention(block / 2, attention, batch, &rows);
                    self.add(&rows, change, &attention.post_norm)
                }
                Block::Mixer(Mixer::DeltaNet(delta_net)) => {
                    let change = self.delta_net(block / 2, delta_net, batch, &rows);
                    self.add(&rows, change, &None)
                }
                Block::FeedForward(feed_forward) => {
                    let input = if self.model.layers[block / 2].is_parallel { &earlier_input } else { &rows };
                    self.feed_forward(block / 2, feed_forward, batch, [input, &rows])
                }
                Block::Output(output) => {
                    let wanted: Rows = batch.outputs.iter().map(|output| rows[output.row as usize].clone()).collect();
                    self.linear(&output.linear, &self.normalize(&output.norm, &wanted))
                }
            };
        }
        [rows, layer_input].concat().concat()
    }

    fn add(&self, rows: &Rows, change: Rows, post_norm: &Option<Norm>) -> Rows {
        combine(rows, &self.perhaps_normalize(post_norm, change), |value, change| {
            value + self.model.residual_scale * change
        })
    }

    fn normalize(&self, norm: &Norm, rows: &Rows) -> Rows {
        let centre = |row: &Vec<f32>| {
            let mean = (dot(row, &vec![1.0; row.len()]) / row.len() as f64) as f32;
            row.iter().map(|value| if norm.kind == NormKind::Layer { value - mean } else { *value }).collect()
        };
        let scaled = normalize_with(&self.file.decode(&norm.weight), norm.epsilon, &rows.iter().map(centre).collect());
        let Some(bias) = &norm.bias else { return scaled };
        combine(&scaled, &vec![self.file.decode(bias); rows.len()], |value, bias| value + bias)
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
