//! A member's own model. Its weights are still ranges of the same file.

use std::ops::Range;

use vkinfer_gguf::Tensor;

use super::Division;
use super::division::{Cut, LayerCuts};
use crate::{
    Attention, DeltaHeads, DeltaNet, Experts, FeedForward, Heads, Layer, Linear, Mixer, Mlp, Model, OutputLayer, Source,
};

type Run = Range<usize>;

fn scaled(run: &Run, size: usize) -> Run {
    run.start * size..run.end * size
}

fn rows(linear: &Linear, run: Run) -> Linear {
    Linear { rows: linear.rows.start + run.start..linear.rows.start + run.end, ..linear.clone() }
}

/// The bias is added once, by the member that has the first column.
fn columns(linear: &Linear, columns: Vec<Run>) -> Linear {
    Linear { bias: linear.bias.clone().filter(|_| columns[0].start == 0), columns, ..linear.clone() }
}

fn attention(whole: &Attention, kv: &Run) -> Attention {
    let (queries, size) = (scaled(kv, whole.heads.group()), whole.heads.size);
    Attention {
        heads: Heads { query: queries.len(), kv: kv.len(), size },
        query: rows(&whole.query, scaled(&queries, size * (1 + usize::from(whole.gated)))),
        source: match &whole.source {
            Source::Own(linears) => Source::Own(linears.iter().map(|linear| rows(linear, scaled(kv, size))).collect()),
            shared @ Source::Layer(_) => shared.clone(),
        },
        sinks: whole.sinks.as_ref().map(|sinks| sinks.part(queries.clone())),
        output: columns(&whole.output, Vec::from([scaled(&queries, size); 1])),
        ..whole.clone()
    }
}

/// Value heads take the key heads in turn, so a run of key heads has a run of them in every round of `key`.
fn delta_net(whole: &DeltaNet, keys: &Run) -> DeltaNet {
    let DeltaHeads { key, value, size, taps } = whole.heads;
    let rounds = |count: usize, first: usize, size: usize| {
        Vec::from_iter(
            (0..count)
                .map(|round| scaled(&(round * key + keys.start..round * key + keys.end), size))
                .map(|run| first + run.start..first + run.end),
        )
    };
    let (group, gated) = (value / key, whole.heads.channels() + whole.heads.value_width());
    let (mut projections, mut first) = (Vec::new(), 0);
    let wanted = [rounds(2 + 2 * group, 0, size), rounds(2 * group, gated, 1)].concat();
    for linear in &whole.projections {
        let within = |run: &Run| run.start.saturating_sub(first)..run.end.saturating_sub(first).min(linear.outputs());
        projections.extend(wanted.iter().map(within).filter(|run| !run.is_empty()).map(|run| rows(linear, run)));
        first += linear.outputs();
    }
    let parts = |tensors: &[Tensor], runs: Vec<Run>| runs.into_iter().map(|run| tensors[0].part(run)).collect();
    DeltaNet {
        heads: DeltaHeads { key: keys.len(), value: group * keys.len(), size, taps },
        projections,
        convolution: parts(&whole.convolution, rounds(2 + group, 0, size * taps)),
        decay_bias: parts(&whole.decay_bias, rounds(group, 0, 1)),
        decay: parts(&whole.decay, rounds(group, 0, 1)),
        output: columns(&whole.output, rounds(group, 0, size)),
        ..whole.clone()
    }
}

fn mlp(whole: &Mlp, run: Run) -> Mlp {
    let [gate, up] = [&whole.gate, &whole.up].map(|linear| rows(linear, run.clone()));
    Mlp { gate, up, down: columns(&whole.down, Vec::from([run; 1])), ..whole.clone() }
}

fn layer(Layer { mixer, feed_forward: whole, is_parallel }: &Layer, cuts: &LayerCuts, member: usize) -> Layer {
    let own = |cut: &Option<Cut>| cut.as_ref().map(|cut| cut.runs[member].clone()).filter(|run| !run.is_empty());
    let dense = whole.dense.as_ref().zip(own(&cuts.dense)).map(|(dense, run)| mlp(dense, run));
    let experts = whole.experts.as_ref().zip(own(&cuts.experts)).map(|(experts, run)| Experts {
        mlp: mlp(&experts.mlp, run),
        dense_gate: experts.dense_gate.clone().filter(|_| dense.is_some()),
        ..experts.clone()
    });
    let layer_input = own(&cuts.layer_input).and_then(|_| whole.layer_input.clone());
    let mixer = match mixer {
        Mixer::Attention(whole) => attention(whole, &cuts.mixer.runs[member]).into(),
        Mixer::DeltaNet(whole) => delta_net(whole, &cuts.mixer.runs[member]).into(),
    };
    let feed_forward = FeedForward { dense, experts, layer_input, post_norm: None, scale: None };
    Layer { mixer, feed_forward, is_parallel: *is_parallel }
}

impl Division {
    /// Where it has no share, a mixer has no heads, a feed-forward lacks that part, and the head has no rows.
    pub fn shard(&self, whole: &Model, member: usize) -> Model {
        let kinds = |block| whole.branches(block).iter().map(|branch| branch.kind).collect();
        let linear = rows(&whole.output_layer.linear, self.tokens(member));
        Model {
            vocabulary: self.tokens(member).len(),
            layers: whole.layers.iter().zip(&self.layers).map(|(own, cuts)| layer(own, cuts, member)).collect(),
            output_layer: OutputLayer { linear, ..whole.output_layer.clone() },
            all_reduces: Some((0..whole.block_count()).map(kinds).collect()),
            architecture: whole.architecture.clone(),
            embedding: whole.embedding.clone(),
            layer_embedding: whole.layer_embedding.clone(),
            ..*whole
        }
    }
}
