use half::f16;
use vkinfer_model::{Attention, Batch, DeltaHeads, DeltaNet, Source};

use super::{Reference, Rows, combine, dot, normalize_with, sigmoid};

/// Of one sequence in a delta net.
#[derive(Clone)]
pub(super) struct State {
    /// A row for each value of each head, which maps a key to that value.
    matrices: Rows,
    /// The projected rows that the convolution still needs, oldest first.
    inputs: Rows,
}

impl Reference<'_> {
    fn apply_rope(&self, Attention { rope, heads, .. }: &Attention, batch: &Batch, mut rows: Rows) -> Rows {
        let turns = rope.turns(self.file, 0);
        for (values, row) in rows.iter_mut().zip(&batch.rows) {
            for head in values.chunks_mut(heads.size) {
                for (pair, &turn) in turns.iter().enumerate() {
                    let (sin, cos) = rope.sin_cos(turn, row.position);
                    let (a, b) = rope.places(pair);
                    (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
                }
            }
        }
        rows
    }

    /// Stores the keys and values that a layer makes. Returns the layer whose KV cache it reads.
    fn remember(&mut self, layer: usize, attention: &Attention, batch: &Batch, input: &Rows) -> usize {
        let linears = match &attention.source {
            Source::Projections(linears) => linears,
            Source::Layer(source) => return *source,
        };
        let [mut keys, mut values] = [0, linears.len() - 1].map(|index| self.linear(&linears[index], input));
        if let Some([_, norm]) = &attention.head_norms {
            keys = self.normalize(norm, &keys);
            if attention.normalizes_values {
                values = normalize_with(&vec![1.0; attention.heads.size], norm.epsilon, &values);
            }
        }
        for ((&row, key), value) in batch.rows.iter().zip(self.apply_rope(attention, batch, keys)).zip(values) {
            let round = |value: &f32| f16::from_f32(value.clamp(-65504.0, 65504.0)).to_f32();
            let entry = [key, value].map(|values| values.iter().map(round).collect());
            self.cache.insert((layer, batch.slot(row, row.position as usize, None)), entry);
        }
        layer
    }

    pub(super) fn attention(&mut self, layer: usize, attention: &Attention, batch: &Batch, rows: &Rows) -> Rows {
        let (heads, input) = (attention.heads, self.normalize(&attention.norm, rows));
        let (source, projected) =
            (self.remember(layer, attention, batch, &input), self.linear(&attention.query, &input));
        let every = |first: usize| {
            let heads = |row: &Vec<f32>| {
                row.chunks(heads.size)
                    .skip(first)
                    .step_by(1 + usize::from(attention.gated))
                    .flatten()
                    .copied()
                    .collect()
            };
            Rows::from_iter(projected.iter().map(heads))
        };
        let norm = attention.head_norms.as_ref().map(|[norm, _]| norm.clone());
        let queries = self.apply_rope(attention, batch, self.perhaps_normalize(&norm, every(0)));
        let sinks =
            attention.sinks.as_ref().map_or_else(|| vec![f32::MIN; heads.query], |sinks| self.file.decode(sinks));

        let mut mixed = vec![Vec::new(); rows.len()];
        for ((&row, queries), mixed) in batch.rows.iter().zip(&queries).zip(&mut mixed) {
            let seen = (0..=row.position as usize).rev().take(attention.window.unwrap_or(usize::MAX));
            let past: Vec<_> = seen.map(|at| &self.cache[&(source, batch.slot(row, at, None))]).collect();
            let scale = attention.scale * attention.temperature.map_or(1.0, |temperature| temperature.at(row.position));
            for (head, query) in queries.chunks(heads.size).enumerate() {
                let start = head / heads.group() * heads.size;
                let score = |[key, _]: &&[Vec<f32>; 2]| dot(query, &key[start..]) * f64::from(scale);
                let scores: Vec<_> = past.iter().map(score).chain([sinks[head].into()]).collect();
                let top = scores.iter().copied().fold(f64::MIN, f64::max);
                let weights: Vec<_> = scores.iter().map(|score| (score - top).exp()).collect();
                let total: f64 = weights.iter().sum();
                mixed.extend((start..start + heads.size).map(|at| {
                    let terms = past.iter().zip(&weights).map(|([_, value], weight)| f64::from(value[at]) * weight);
                    (terms.sum::<f64>() / total) as f32
                }));
            }
        }
        if attention.gated {
            mixed = combine(&mixed, &every(1), |value, gate| value * sigmoid(gate));
        }
        self.linear(&attention.output, &mixed)
    }

    pub(super) fn delta_net(&mut self, layer: usize, net: &DeltaNet, batch: &Batch, rows: &Rows) -> Rows {
        let (heads, input) = (net.heads, self.normalize(&net.norm, rows));
        let parts: Vec<_> = net.projections.iter().map(|linear| self.linear(linear, &input)).collect();
        let projected: Rows =
            (0..rows.len()).map(|row| parts.iter().flat_map(|part| &part[row]).copied().collect()).collect();
        let mut results = Rows::new();
        for sequence in &batch.sequences {
            let mut state = match batch.rows[sequence.rows.start].position {
                0 => State {
                    matrices: vec![vec![0.0; heads.size]; heads.value_width()],
                    inputs: vec![vec![0.0; heads.channels()]; heads.taps - 1],
                },
                _ => self.states[&(layer, sequence.states[0])].clone(),
            };
            results.extend(projected[sequence.rows.clone()].iter().map(|row| self.advance(net, &mut state, row)));
            self.states.insert((layer, sequence.states[1]), state);
        }
        let gates = projected.iter().map(|row| row[heads.channels()..].to_vec()).collect();
        let gated =
            combine(&self.normalize(&net.head_norm, &results), &gates, |value, gate| value * gate * sigmoid(gate));
        self.linear(&net.output, &gated)
    }

    fn advance(&self, net: &DeltaNet, state: &mut State, projected: &[f32]) -> Vec<f32> {
        let DeltaHeads { key: key_heads, value: value_heads, size, taps } = net.heads;
        let [weights, biases, decays] = [&net.convolution, &net.decay_bias, &net.decay]
            .map(|parts| Vec::from_iter(parts.iter().flat_map(|part| self.file.decode(part))));
        state.inputs.push(projected.into());
        let convolve = |channel: usize| {
            (0..taps).map(|tap| weights[channel * taps + tap] * state.inputs[tap][channel]).sum::<f32>()
        };
        let channels: Vec<_> = (0..net.heads.channels()).map(convolve).map(|sum| sum * sigmoid(sum)).collect();
        state.inputs.remove(0);
        let unit = |head: usize| {
            let values = &channels[head * size..][..size];
            let length = (dot(values, values) as f32 + net.head_norm.epsilon).sqrt();
            Vec::from_iter(values.iter().map(|value| value / length))
        };
        let (rates, mut result) = (&projected[projected.len() - 2 * value_heads..], Vec::new());
        for (head, matrix) in state.matrices.chunks_mut(size).enumerate() {
            let (query, key) = (unit(head % key_heads), unit(key_heads + head % key_heads));
            let decay = (decays[head] * (rates[value_heads + head] + biases[head]).exp().ln_1p()).exp();
            for (line, value) in matrix.iter_mut().zip(&channels[(2 * key_heads + head) * size..]) {
                line.iter_mut().for_each(|entry| *entry *= decay);
                let correction = sigmoid(rates[head]) * (value - dot(line, &key) as f32);
                line.iter_mut().zip(&key).for_each(|(entry, key)| *entry += correction * key);
                result.push(dot(line, &query) as f32 / (size as f32).sqrt());
            }
        }
        result
    }
}
