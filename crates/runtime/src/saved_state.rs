//! Gathers a sequence's state from all the stages of a pipeline, and scatters it to them.

use std::borrow::Cow;
use std::ops::Range;

use vkinfer_common::Result;
use vkinfer_model::tensor_parallel::Division;
use vkinfer_model::{Fault, StateLayout, StateLocation};

use crate::pipeline::Pipeline;

/// Which layers and heads each stage holds.
pub(crate) struct StateMap {
    pub layout: StateLayout,
    shares: Vec<Share>,
}

struct Share {
    layers: Vec<usize>,
    rank: Option<(Division, usize)>,
}

impl StateMap {
    pub fn of(pipeline: &Pipeline) -> StateMap {
        let Pipeline { plan, model, .. } = pipeline;
        let layout = StateLayout::new(model, plan.layout.capacity, pipeline.has_draft_head());
        // A draft head's layers go with the output layer.
        let block = |layer: usize| (2 * layer).min(model.block_count() - 1);
        let shares = plan.stages.iter().map(|stage| Share {
            layers: (0..layout.layer_count())
                .filter(|&layer| stage.ranges.iter().any(|blocks| blocks.contains(&block(layer))))
                .collect(),
            rank: plan.layout.group_of(stage.index).map(|(group, rank)| (Division::new(model, &group.weights), rank)),
        });
        StateMap { shares: shares.collect(), layout }
    }

    /// For each stage that holds any of it, where its bytes lie in the whole.
    fn pieces(&self, location: &StateLocation) -> impl Iterator<Item = (usize, Vec<Range<usize>>)> {
        let of_stage = |Share { layers, rank }: &Share| {
            self.layout.pieces(layers, rank.as_ref().map(|(division, rank)| (division, *rank)), location)
        };
        self.shares.iter().map(of_stage).enumerate().filter(|(_, pieces)| pieces.iter().any(|piece| !piece.is_empty()))
    }

    pub fn save(&self, pipeline: &Pipeline, location: &StateLocation) -> Result<Vec<u8>> {
        let (mut whole, bytes) = (Vec::new(), self.layout.bytes(location));
        for (stage, pieces) in self.pieces(location) {
            let saved = pipeline.with_stage(stage, |stage| {
                let is_whole = |saved: &Vec<u8>| saved.len() == pieces.iter().map(Range::len).sum::<usize>();
                Some(stage.save_state(location)?).filter(is_whole).ok_or_else(another_size)
            })?;
            if saved.len() == bytes {
                return Ok(saved);
            }
            whole.resize(bytes, 0);
            let mut rest = &saved[..];
            pieces.into_iter().for_each(|piece| {
                whole[piece.clone()].copy_from_slice(rest.split_off(..piece.len()).unwrap_or_default())
            });
        }
        Ok(whole)
    }

    /// A draft head's bytes come last. If they were not saved, it starts from zeros, which costs only some guesses.
    pub fn restore(&self, pipeline: &Pipeline, location: &StateLocation, whole: &[u8]) -> Result<()> {
        let of_model: usize =
            (0..pipeline.model.layers.len()).map(|layer| self.layout.layer_bytes(layer, location)).sum();
        let (mut whole, bytes) = (Cow::from(whole), self.layout.bytes(location));
        if (of_model..bytes).contains(&whole.len()) {
            whole.to_mut().resize(bytes, 0);
        }
        self.pieces(location).try_for_each(|(stage, pieces)| {
            pipeline.with_stage(stage, |stage| {
                let parts = pieces.into_iter().map(|piece| whole.get(piece)).collect::<Option<Vec<_>>>();
                stage.restore_state(location, &parts.ok_or_else(another_size)?.concat())
            })
        })
    }
}

fn another_size() -> Fault {
    Fault::Internal("saved state has another size".into())
}
