//! The all-reduce of a tensor-parallel group, in host memory, so that cards of any vendors can mix.
//!
//! Each rank leaves its partial sums in its own exchange buffer. The last to arrive adds them in the order of the ranks,
//! so the result does not depend on timing, and writes the next branch's input.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;
use vkinfer_cpu::{Pool, Reduction, Signal};
use vkinfer_gguf::Gguf;
use vkinfer_model::tensor_parallel::{ExchangeBuffer, ExchangeBuffers, Transport};
use vkinfer_model::{BranchKind, Fault, Model};

/// One branch of the model.
struct Round {
    reduction: Reduction,
    /// In a parallel layer the mixer keeps its input, and the feed-forward reads that instead of the residual.
    keeps_input: bool,
    reads_kept_input: bool,
}

/// What the ranks share while a batch goes through the group. All arrays are `[rows, hidden]`.
struct Progress {
    residual: Vec<f32>,
    kept_input: Vec<f32>,
    /// As [`Reduction::apply`] takes it.
    waiting: Vec<f32>,
    /// The ranks that have reached this round, each with whether it has a share.
    arrived: Vec<(usize, bool)>,
    pool: Pool,
}

pub(crate) struct AllReduce {
    rounds: Vec<Round>,
    /// By rank.
    buffers: Vec<ExchangeBuffers>,
    progress: Mutex<Progress>,
    rounds_done: AtomicUsize,
    is_aborted: AtomicBool,
    changed: Signal,
}

struct Rank {
    group: Arc<AllReduce>,
    index: usize,
}

impl AllReduce {
    /// For batches of up to `rows`.
    pub fn new(
        file: &Gguf,
        model: &Model,
        blocks: Range<usize>,
        ranks: usize,
        rows: usize,
    ) -> Result<Arc<AllReduce>, Fault> {
        let branches = blocks.flat_map(|block| model.branches(block).into_iter().map(move |branch| (block, branch)));
        let rounds = branches.map(|(block, branch)| Round {
            reduction: Reduction::new(file, model, branch),
            keeps_input: model.planes(block + 1) > 1,
            reads_kept_input: model.planes(block) > 1 && branch.kind != BranchKind::LayerInput,
        });
        let input = ExchangeBuffer::new(rows * model.hidden)?;
        let buffers =
            |_| Ok(ExchangeBuffers { input: input.clone(), partial_sums: ExchangeBuffer::new(rows * model.hidden)? });
        let pool = Pool::new(ranks).map_err(|error| Fault::Device(format!("cannot start a thread: {error}")))?;
        let (residual, kept_input, waiting, arrived) = Default::default();
        Ok(Arc::new(AllReduce {
            rounds: rounds.collect(),
            buffers: (0..ranks).map(buffers).collect::<Result<_, Fault>>()?,
            progress: Mutex::new(Progress { residual, kept_input, waiting, arrived, pool }),
            rounds_done: 0.into(),
            is_aborted: false.into(),
            changed: Signal::default(),
        }))
    }

    pub fn transport(self: &Arc<Self>, rank: usize) -> Arc<dyn Transport> {
        Arc::new(Rank { group: self.clone(), index: rank })
    }

    /// Starts a batch. Each plane of `activations` has `plane` floats.
    pub fn begin(&self, activations: &[f32], plane: usize) {
        let progress = &mut *self.progress.lock();
        activations[..plane].clone_into(&mut progress.residual);
        activations[plane..].clone_into(&mut progress.kept_input);
        progress.waiting.resize(plane, 0.0);
        self.rounds_done.store(0, SeqCst);
        self.publish(progress, 0);
    }

    /// The first planes of the activations, after the last round.
    pub fn activations(&self, planes: usize) -> Vec<f32> {
        let progress = self.progress.lock();
        [&progress.residual[..], &progress.kept_input][..planes].concat()
    }

    /// Frees every rank that waits for one which has failed. The group cannot be used again.
    pub fn abort(&self) {
        self.is_aborted.store(true, SeqCst);
        self.changed.notify();
    }

    /// Writes the input of a round, or after the last that of the output layer.
    fn publish(&self, progress: &Progress, round: usize) {
        let is_kept = self.rounds.get(round).is_some_and(|round| round.reads_kept_input);
        self.buffers[0].input.put(if is_kept { &progress.kept_input } else { &progress.residual });
    }

    fn reduce(&self, progress: &mut Progress, round: usize) {
        let Progress { residual, kept_input, waiting, arrived, pool } = progress;
        arrived.sort_unstable();
        let contributors = arrived.drain(..).filter(|&(_, has_share)| has_share);
        let buffers = Vec::from_iter(contributors.map(|(rank, _)| self.buffers[rank].partial_sums.read()));
        if self.rounds[round].keeps_input {
            kept_input.clone_from(residual);
        }
        let parts = Vec::from_iter(buffers.iter().map(|pages| bytemuck::cast_slice(pages)));
        self.rounds[round].reduction.apply(pool, &parts, waiting, residual);
        self.publish(progress, round + 1);
    }
}

impl Transport for Rank {
    fn buffers(&self) -> &ExchangeBuffers {
        &self.group.buffers[self.index]
    }

    fn all_reduce(&self, has_share: bool) -> Result<(), Fault> {
        let (group, mut progress) = (&*self.group, self.group.progress.lock());
        let round = group.rounds_done.load(SeqCst);
        progress.arrived.push((self.index, has_share));
        if progress.arrived.len() == group.buffers.len() {
            group.reduce(&mut progress, round);
            drop(progress);
            group.rounds_done.store(round + 1, SeqCst);
            group.changed.notify();
        } else {
            drop(progress);
            group.changed.wait(|| group.rounds_done.load(SeqCst) > round || group.is_aborted.load(SeqCst));
        }
        if group.is_aborted.load(SeqCst) { Err(Fault::Aborted) } else { Ok(()) }
    }
}
