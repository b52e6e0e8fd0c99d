//! A rank's shard of the model. Its weights are still ranges of the same file.

use std::ops::Range;

use vkinfer_gguf::Tensor;

use super::Division;
use super::division::{Cut, LayerCuts};
use crate::{
    Attention, DeltaHeads, DeltaNet, Experts, FeedForward, Heads, Layer, Linear, Mixer, Mlp, Model, OutputLayer, Source,
};

type Indices = Range<usize>;

fn scaled(range: &Indices, size: usize) -> Indices {
    range.start * size..range.end * size
}

fn rows(linear: &Linear, range: Indices) -> Linear {
    Linear { rows: linear.rows.start + range.start..linear.rows.start + range.end, ..linear.clone() }
}

/// The bias is added once, by the rank that has the first column.
fn columns(linear: &Linear, columns: Vec<Indices>) -> Linear {
    Linear { bias: linear.bias.clone().filter(|_| columns[0].start == 0), columns, ..linear.clone() }
}

fn attention(whole: &Attention, kv: &Indices) -> Attention {
    let (queries, size) = (scaled(kv, whole.heads.group()), whole.heads.size);
    Attention {
        heads: Heads { query: queries.len(), kv: kv.len(), size },
        query: rows(&whole.query, scaled(&queries, size * (1 + usize::from(whole.gated)))),
        source: match &whole.source {
            Source::Projections(linears) => {
                Source::Projections(linears.iter().map(|linear| rows(linear, scaled(kv, size))).collect())
            }
            shared @ Source::Layer(_) => shared.clone(),
        },
        sinks: whole.sinks.as_ref().map(|sinks| sinks.part(queries.clone())),
        output: columns(&whole.output, Vec::from([scaled(&queries, size); 1])),
        ..whole.clone()
    }
}

/// Value heads take the key heads in turn, so a range of key heads has a range of them in every round of `key`.
fn delta_net(whole: &DeltaNet, keys: &Indices) -> DeltaNet {
    let DeltaHeads { key, value, size, taps } = whole.heads;
    let rounds = |count: usize, first: usize, size: usize| {
        Vec::from_iter(
            (0..count)
                .map(|round| scaled(&(round * key + keys.start..round * key + keys.end), size))
                .map(|range| first + range.start..first + range.end),
        )
    };
    let (group, gated) = (value / key, whole.heads.channels() + whole.heads.value_width());
    let (mut projections, mut first) = (Vec::new(), 0);
    let wanted = [rounds(2 + 2 * group, 0, size), rounds(2 * group, gated, 1)].concat();
    for linear in &whole.projections {
        let within =
            |range: &Indices| range.start.saturating_sub(first)..range.end.saturating_sub(first).min(linear.outputs());
        projections
            .extend(wanted.iter().map(within).filter(|range| !range.is_empty()).map(|range| rows(linear, range)));
        first += linear.outputs();
    }
    let parts =
        |tensors: &[Tensor], ranges: Vec<Indices>| ranges.into_iter().map(|range| tensors[0].part(range)).collect();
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

fn mlp(whole: &Mlp, range: Indices) -> Mlp {
    let [gate, up] = [&whole.gate, &whole.up].map(|linear| rows(linear, range.clone()));
    Mlp { gate, up, down: columns(&whole.down, Vec::from([range; 1])), ..whole.clone() }
}

fn layer(Layer { mixer, feed_forward: whole, is_parallel }: &Layer, cuts: &LayerCuts, rank: usize) -> Layer {
    let range_of =
        |cut: &Option<Cut>| cut.as_ref().map(|cut| cut.ranges[rank].clone()).filter(|range| !range.is_empty());
    let dense = whole.dense.as_ref().zip(range_of(&cuts.dense)).map(|(dense, range)| mlp(dense, range));
    let experts = whole.experts.as_ref().zip(range_of(&cuts.experts)).map(|(experts, range)| Experts {
        mlp: mlp(&experts.mlp, range),
        dense_gate: experts.dense_gate.clone().filter(|_| dense.is_some()),
        ..experts.clone()
    });
    let layer_input = range_of(&cuts.layer_input).and_then(|_| whole.layer_input.clone());
    let mixer = match mixer {
        Mixer::Attention(whole) => attention(whole, &cuts.mixer.ranges[rank]).into(),
        Mixer::DeltaNet(whole) => delta_net(whole, &cuts.mixer.ranges[rank]).into(),
    };
    let feed_forward = FeedForward { dense, experts, layer_input, post_norm: None, scale: None };
    Layer { mixer, feed_forward, is_parallel: *is_parallel }
}

impl Division {
    /// Where it has no share, a mixer has no heads, a feed-forward lacks that part, and the output layer has no rows.
    pub fn shard(&self, whole: &Model, rank: usize) -> Model {
        let kinds = |block| whole.branches(block).iter().map(|branch| branch.kind).collect();
        let linear = rows(&whole.output_layer.linear, self.tokens(rank));
        Model {
            vocabulary: self.tokens(rank).len(),
            layers: whole.layers.iter().zip(&self.layers).map(|(full, cuts)| layer(full, cuts, rank)).collect(),
            output_layer: OutputLayer { linear, ..whole.output_layer.clone() },
            all_reduces: Some((0..whole.block_count()).map(kinds).collect()),
            architecture: whole.architecture.clone(),
            embedding: whole.embedding.clone(),
            layer_embedding: whole.layer_embedding.clone(),
            draft_head: None,
            ..*whole
        }
    }
}
