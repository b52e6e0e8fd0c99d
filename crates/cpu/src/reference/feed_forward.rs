use vkinfer_model::{Activation, Batch, Experts, FeedForward, LayerInput, Linear, Mlp};

use super::{Reference, Rows, combine, sigmoid};

fn activate(activation: Activation, gates: &Rows, ups: &Rows) -> Rows {
    combine(gates, ups, |gate, up| activation.apply(gate, up, f32::exp))
}

impl Reference<'_> {
    /// Returns the new residual. `rows` are its input, which is the old residual unless the layer is parallel.
    pub(super) fn feed_forward(
        &self,
        layer: usize,
        feed_forward: &FeedForward,
        batch: &Batch,
        [rows, residual]: [&Rows; 2],
    ) -> Rows {
        let FeedForward { dense, experts, post_norm, layer_input, scale } = feed_forward;
        let mut change = vec![vec![0.0; self.model.hidden]; rows.len()];
        if let Some(dense) = dense {
            change = self.mlp(dense, 0, rows);
            if let Some((experts, gate)) =
                experts.as_ref().and_then(|experts| Some((experts, experts.dense_gate.as_ref()?)))
            {
                for (change, gate) in
                    change.iter_mut().zip(self.linear(gate, &self.normalize(&experts.router_norm, rows)))
                {
                    change.iter_mut().for_each(|value| *value *= sigmoid(gate[0]));
                }
            }
            change = self.perhaps_normalize(&dense.post_norm, change);
        }
        if let Some(experts) = experts {
            change = combine(&change, &self.experts(experts, rows), |dense, experts| dense + experts);
        }
        let mut rows = self.add(residual, change, post_norm);
        if let Some(input) = layer_input {
            rows = self.add(&rows, self.layer_input(layer, input, batch, &rows), &Some(input.post_norm.clone()));
        }
        let scale = scale.as_ref().map_or(1.0, |scale| self.file.decode(scale)[0]);
        rows.iter_mut().flatten().for_each(|value| *value *= scale);
        rows
    }

    fn mlp(&self, mlp: &Mlp, expert: usize, rows: &Rows) -> Rows {
        let (input, linear) =
            (self.normalize(&mlp.norm, rows), |linear: &Linear, rows: &Rows| self.linear(&linear.expert(expert), rows));
        linear(&mlp.down, &activate(mlp.activation, &linear(&mlp.gate, &input), &linear(&mlp.up, &input)))
    }

    fn experts(&self, experts: &Experts, rows: &Rows) -> Rows {
        let scales =
            experts.scales.as_ref().map_or_else(|| vec![1.0; experts.count()], |scales| self.file.decode(scales));
        // For each expert, its tokens with their weights.
        let mut takers = vec![Vec::new(); experts.count()];
        for (token, logits) in
            self.linear(&experts.router, &self.normalize(&experts.router_norm, rows)).iter().enumerate()
        {
            let mut order = Vec::from_iter(0..logits.len());
            order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            let (chosen, weight) =
                (&order[..experts.used], |expert: usize| f64::from(logits[expert] * experts.sharpness).exp());
            let total: f64 = chosen.iter().map(|&expert| weight(expert)).sum();
            chosen
                .iter()
                .for_each(|&expert| takers[expert].push((token, (weight(expert) / total) as f32 * scales[expert])));
        }
        let mut sums = vec![vec![0.0; self.model.hidden]; rows.len()];
        for (expert, takers) in takers.iter().enumerate().filter(|(_, takers)| !takers.is_empty()) {
            let results =
                self.mlp(&experts.mlp, expert, &takers.iter().map(|&(token, _)| rows[token].clone()).collect());
            for (&(token, weight), result) in takers.iter().zip(results) {
                sums[token].iter_mut().zip(result).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        self.perhaps_normalize(&experts.mlp.post_norm, sums)
    }

    fn layer_input(&self, layer: usize, input: &LayerInput, batch: &Batch, rows: &Rows) -> Rows {
        let (hidden, width) = (self.model.hidden, input.gate.outputs());
        let extras = |start: usize, len: usize| {
            Rows::from_iter(batch.extras.chunks(self.model.extras_width()).map(|row| row[start..][..len].to_vec()))
        };
        let projected = self.normalize(&input.norm, &self.linear(&input.projection, &extras(0, hidden)));
        let layer_input = combine(&projected, &extras(hidden + layer * width, width), |a, b| (a + b) / 2f32.sqrt());
        self.linear(&input.output, &activate(Activation::Gelu, &self.linear(&input.gate, rows), &layer_input))
    }
}
