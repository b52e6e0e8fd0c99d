//! The plainest possible reading of a model, which every backend is tested against.
//!
//! It works from the [`Model`], not from a program, so it checks the lowering as well as the kernels.

use std::collections::HashMap;
use std::ops::Range;

use half::f16;
use vkinfer_gguf::Gguf;
use vkinfer_model::{Attention, FeedForward, Linear, Model, Norm, Step, Unit};

pub struct Reference<'a> {
    file: &'a Gguf,
    model: &'a Model,
    /// The keys and the values of one token, by unit and cache slot.
    cache: HashMap<(usize, usize), [Vec<f32>; 2]>,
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

impl<'a> Reference<'a> {
    pub fn new(file: &'a Gguf, model: &'a Model) -> Self {
        Reference { file, model, cache: HashMap::new() }
    }

    /// What [`vkinfer_model::Stage::run`] must give for these units.
    pub fn run(&mut self, units: Range<usize>, step: &Step, values: &[f32]) -> Vec<f32> {
        let mut rows: Rows = values.chunks(self.model.hidden).map(<[f32]>::to_vec).collect();
        for unit in units {
            let change = match self.model.unit(unit) {
                Unit::Mixer(attention) => self.attention(unit, attention, step, &rows),
                Unit::FeedForward(feed_forward) => self.feed_forward(feed_forward, &rows),
                Unit::Head(head) => {
                    let picked: Rows = step.picks.iter().map(|&row| rows[row as usize].clone()).collect();
                    return self.linear(&head.output, &self.normalize(&head.norm, &picked)).concat();
                }
            };
            rows.iter_mut().flatten().zip(change.concat()).for_each(|(value, change)| *value += change);
        }
        rows.concat()
    }

    /// Normalises each run of the weight's length: a whole row, or one head.
    fn normalize(&self, norm: &Norm, rows: &Rows) -> Rows {
        let weight = self.file.decode(&norm.weight);
        let run = |values: &[f32]| {
            let size = (dot(values, values) / values.len() as f64 + f64::from(norm.epsilon)).sqrt() as f32;
            values.iter().zip(&weight).map(|(value, weight)| value / size * weight).collect::<Vec<_>>()
        };
        rows.iter().map(|row| row.chunks(weight.len()).flat_map(run).collect()).collect()
    }

    fn linear(&self, Linear { weight, bias }: &Linear, inputs: &Rows) -> Rows {
        let bias = bias.as_ref().map_or_else(|| vec![0.0; weight.rows()], |bias| self.file.decode(bias));
        let mut outputs = vec![bias; inputs.len()];
        let mut weights = vec![0.0; weight.columns()];
        for row in 0..weight.rows() {
            weight.format.decode(self.file.rows(weight, row..row + 1), &mut weights);
            for (output, input) in outputs.iter_mut().zip(inputs) {
                output[row] += dot(&weights, input) as f32;
            }
        }
        outputs
    }

    fn feed_forward(&self, feed_forward: &FeedForward, rows: &Rows) -> Rows {
        let input = self.normalize(&feed_forward.norm, rows);
        let mut inner = self.linear(&feed_forward.up, &input);
        for (value, gate) in inner.iter_mut().flatten().zip(self.linear(&feed_forward.gate, &input).concat()) {
            *value *= gate / (1.0 + (-gate).exp());
        }
        self.linear(&feed_forward.down, &inner)
    }

    fn rotate(&self, Attention { rope, heads, .. }: &Attention, step: &Step, rows: &mut Rows) {
        let turns = rope.turns(self.file);
        for (values, row) in rows.iter_mut().zip(&step.rows) {
            for head in values.chunks_mut(heads.size) {
                for (pair, &turn) in turns.iter().enumerate() {
                    let ((sin, cos), (a, b)) = (rope.sin_cos(turn, row.position), rope.places(pair));
                    (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
                }
            }
        }
    }

    fn attention(&mut self, unit: usize, attention: &Attention, step: &Step, rows: &Rows) -> Rows {
        let input = self.normalize(&attention.norm, rows);
        let [mut queries, mut keys, values] =
            [&attention.query, &attention.key, &attention.value].map(|linear| self.linear(linear, &input));
        if let Some([query_norm, key_norm]) = &attention.head_norms {
            (queries, keys) = (self.normalize(query_norm, &queries), self.normalize(key_norm, &keys));
        }
        self.rotate(attention, step, &mut queries);
        self.rotate(attention, step, &mut keys);
        for ((&row, key), value) in step.rows.iter().zip(keys).zip(values) {
            let round = |value: &f32| f16::from_f32(value.clamp(-65504.0, 65504.0)).to_f32();
            let entry = [key, value].map(|values| values.iter().map(round).collect());
            self.cache.insert((unit, step.slot(row, row.position as usize)), entry);
        }

        let heads = attention.heads;
        let mut mixed = vec![Vec::new(); rows.len()];
        for ((&row, queries), mixed) in step.rows.iter().zip(&queries).zip(&mut mixed) {
            let past: Vec<_> = (0..=row.position as usize).map(|at| &self.cache[&(unit, step.slot(row, at))]).collect();
            for (head, query) in queries.chunks(heads.size).enumerate() {
                let start = head / heads.group() * heads.size;
                let score = |[key, _]: &&[Vec<f32>; 2]| dot(query, &key[start..]) * f64::from(attention.scale);
                let scores: Vec<_> = past.iter().map(score).collect();
                let top = scores.iter().copied().fold(f64::MIN, f64::max);
                let weights: Vec<_> = scores.iter().map(|score| (score - top).exp()).collect();
                let total: f64 = weights.iter().sum();
                mixed.extend((start..start + heads.size).map(|at| {
                    let terms = past.iter().zip(&weights).map(|([_, value], weight)| f64::from(value[at]) * weight);
                    (terms.sum::<f64>() / total) as f32
                }));
            }
        }
        self.linear(&attention.output, &mixed)
    }
}
