//! The all-reduce of a tensor-parallel group, in host memory, so that cards of any vendors can mix.
//!
//! The host keeps the residual. It adds the ranks' partial sums in the order of the ranks, so the result does not depend
//! on timing, and answers each with the next branch's input.

use std::ops::Range;

use vkinfer_cpu::{Pool, Reduction};
use vkinfer_gguf::Gguf;
use vkinfer_model::{BranchKind, Model, Pause};

/// One branch of the model.
struct Round {
    reduction: Reduction,
    /// In a parallel layer the mixer keeps its input, and the feed-forward reads that instead of the residual.
    keeps_input: bool,
    reads_kept_input: bool,
}

/// Its arrays are the batch's `[rows, hidden]`.
pub(crate) struct AllReduce {
    rounds: Vec<Round>,
    hidden: usize,
    residual: Vec<f32>,
    kept_input: Vec<f32>,
    /// As [`Reduction::apply`] takes it.
    waiting: Vec<f32>,
}

impl AllReduce {
    pub fn new(file: &Gguf, model: &Model, blocks: Range<usize>) -> AllReduce {
        let branches = blocks.flat_map(|block| model.branches(block).into_iter().map(move |branch| (block, branch)));
        let rounds = branches.map(|(block, branch)| Round {
            reduction: Reduction::new(file, model, branch),
            keeps_input: model.planes(block + 1) > 1,
            reads_kept_input: model.planes(block) > 1 && branch.kind != BranchKind::LayerInput,
        });
        let (residual, kept_input, waiting) = Default::default();
        AllReduce { rounds: rounds.collect(), hidden: model.hidden, residual, kept_input, waiting }
    }

    pub fn rounds(&self) -> usize {
        self.rounds.len()
    }

    /// Starts a batch, and returns the first round's input.
    pub fn begin(&mut self, activations: &[f32], rows: usize) -> &[f32] {
        let (residual, kept_input) = activations.split_at(rows * self.hidden);
        residual.clone_into(&mut self.residual);
        kept_input.clone_into(&mut self.kept_input);
        self.waiting.resize(residual.len(), 0.0);
        self.input(0)
    }

    /// Answers the pause of every rank. All are for the same rows.
    pub fn reduce(&mut self, pool: &Pool, round: usize, ranks: &mut [Pause]) {
        let (Round { reduction, keeps_input, .. }, rows) = (&self.rounds[round], &ranks[0].rows);
        let floats = rows.start * self.hidden..rows.end * self.hidden;
        if *keeps_input {
            self.kept_input.resize(self.residual.len(), 0.0);
            self.kept_input[floats.clone()].copy_from_slice(&self.residual[floats.clone()]);
        }
        reduction.apply(pool, ranks, &mut self.waiting[floats.clone()], &mut self.residual[floats.clone()]);
        reduction.hand_out(pool, &self.input(round + 1)[floats], ranks);
    }

    /// Takes a rank's output. It is the residual if the ranks have kept that themselves, and otherwise empty.
    pub fn take_from_peers(&mut self, residual: &[f32]) {
        self.residual[..residual.len()].copy_from_slice(residual);
    }

    /// The first planes of the activations, after the last round.
    pub fn activations(&self, planes: usize) -> Vec<f32> {
        [&self.residual[..], &self.kept_input][..planes].concat()
    }

    /// Of a round, or after the last, of the output layer.
    fn input(&self, round: usize) -> &[f32] {
        if self.rounds.get(round).is_some_and(|round| round.reads_kept_input) {
            &self.kept_input
        } else {
            &self.residual
        }
    }
}
