//! Runs a batch on a tensor-parallel group. Every rank is given its whole pass at once, and one thread then answers
//! their pauses.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use vkinfer_cpu::Pool;
use vkinfer_model::{Batch, Fault, Logits, Need, Output, Pause};

use crate::all_reduce::AllReduce;
use crate::open_stage::{Held, OpenStage};

/// A batch of at least this many rows goes through cards in two halves. Smaller halves would waste their arithmetic.
pub(crate) const MIN_HALVED_ROWS: usize = 256;

/// Which of the pipeline's stages failed, and how.
pub(crate) type StageFault = (usize, Fault);

pub(crate) struct Group {
    /// Its stages' indices in the pipeline, by rank.
    pub stages: Range<usize>,
    /// Of the activations that it gives, unless it has the output layer.
    planes: Option<usize>,
    /// The first token of each rank's logits.
    first_tokens: Vec<u32>,
    /// Ranks on the CPU compute while they are waited for, so several need a thread each.
    waits_side_by_side: bool,
    working: Mutex<(AllReduce, Pool)>,
}

impl Group {
    /// `vocabularies` are the ranks' shares of the output layer.
    pub fn new(
        stages: Range<usize>,
        all_reduce: AllReduce,
        planes: Option<usize>,
        vocabularies: &[usize],
        cpu_ranks: usize,
    ) -> Result<Group, Fault> {
        let pool = Pool::new(stages.len()).map_err(|error| Fault::Device(format!("cannot start a thread: {error}")))?;
        let first_tokens =
            (0..vocabularies.len()).map(|rank| vocabularies[..rank].iter().sum::<usize>() as u32).collect();
        Ok(Group {
            stages,
            planes,
            first_tokens,
            waits_side_by_side: cpu_ranks > 1,
            working: (all_reduce, pool).into(),
        })
    }

    /// As [`Stage::run`](vkinfer_model::Stage::run). If one rank fails, no other is left waiting.
    pub fn run(
        &self,
        stages: &[OpenStage],
        batch: &Arc<Batch>,
        activations: &mut Vec<f32>,
    ) -> Result<Vec<Logits>, StageFault> {
        let mut ranks = Vec::from_iter(stages[self.stages.clone()].iter().map(OpenStage::hold));
        let shares = self.run_ranks(&mut ranks, batch, activations).map_err(|(rank, fault)| {
            ranks.iter_mut().for_each(Held::abandon);
            (self.stages.start + rank, fault)
        })?;
        // The first rank that has a share of the output layer starts at token 0.
        let shares = shares.into_iter().zip(&self.first_tokens).filter(|(share, _)| !share.is_empty());
        let joined = shares.reduce(|(mut whole, start), (share, &first_token)| {
            whole.iter_mut().zip(share).for_each(|(row, more)| row.append(first_token, more));
            (whole, start)
        });
        Ok(joined.map(|(logits, _)| logits).unwrap_or_default())
    }

    /// Returns each rank's logits. A fault comes with its rank.
    fn run_ranks(
        &self,
        ranks: &mut [Held],
        batch: &Arc<Batch>,
        activations: &mut Vec<f32>,
    ) -> Result<Vec<Vec<Logits>>, StageFault> {
        let ((all_reduce, pool), rows) = (&mut *self.working.lock(), batch.rows.len());
        let may_halve = rows >= MIN_HALVED_ROWS && ranks.iter().all(|rank| rank.frames() > 1);
        let halves =
            may_halve.then(|| batch.split(rows.next_power_of_two() / 2)).flatten().map(|halves| halves.map(Arc::new));
        let input = all_reduce.begin(activations, rows);
        let submitted = by_rank(ranks.iter_mut().map(|rank| rank.submit_rank(batch, halves.as_ref(), input)))?;
        for round in 0..all_reduce.rounds() {
            for _ in 0..1 + usize::from(halves.is_some()) {
                let ended = || Fault::Internal("a rank has left out an all-reduce".into());
                let mut pauses = by_rank(self.pauses(pool, ranks)?.into_iter().map(|pause| pause.ok_or_else(ended)))?;
                if pauses[0].need != Need::Peers {
                    all_reduce.reduce(pool, round, &mut pauses);
                }
                by_rank(ranks.iter_mut().map(Held::resume))?;
            }
            if round == all_reduce.rounds() / 2 {
                by_rank(ranks.iter().map(Held::rehearse_loss))?;
            }
        }
        // Here the CPU's ranks run their output layers.
        self.pauses(pool, ranks)?;
        let mut keep = |output: Output| {
            all_reduce.take_from_peers(output.activations);
            output.logits
        };
        let wait = |(rank, submitted): (&mut Held, _)| rank.wait(submitted, &mut keep).map(|(logits, _)| logits);
        let logits = by_rank(ranks.iter_mut().zip(submitted).map(wait))?;
        *activations = all_reduce.activations(self.planes.unwrap_or(batch.returns_activations.into()));
        Ok(logits)
    }

    fn pauses<'a>(&self, pool: &Pool, ranks: &'a mut [Held]) -> Result<Vec<Option<Pause<'a>>>, StageFault> {
        if !self.waits_side_by_side {
            return by_rank(ranks.iter_mut().map(Held::pause));
        }
        let mut pauses = Vec::from_iter(ranks.iter().map(|_| Ok(None)));
        pool.for_each(ranks.iter_mut().map(Held::stage).zip(&mut pauses), |(stage, pause)| {
            *pause = Fault::catching(|| stage.pause());
        });
        by_rank(pauses.into_iter())
    }
}

/// Stops at the first fault.
fn by_rank<T>(outcomes: impl Iterator<Item = Result<T, Fault>>) -> Result<Vec<T>, StageFault> {
    outcomes.enumerate().map(|(rank, outcome)| outcome.map_err(|fault| (rank, fault))).collect()
}
