//! Runs a batch on a tensor-parallel group: every rank at once, each on a thread of its own.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use vkinfer_cpu::Pool;
use vkinfer_model::{Batch, Fault, Logits};

use crate::all_reduce::AllReduce;
use crate::open_stage::OpenStage;

/// Which of the pipeline's stages failed, and how.
pub(crate) type StageFault = (usize, Fault);

pub(crate) struct Group {
    /// Its stages' indices in the pipeline, by rank.
    pub stages: Range<usize>,
    all_reduce: Arc<AllReduce>,
    hidden: usize,
    /// Of the activations that it gives, unless it has the output layer.
    planes: Option<usize>,
    /// The first token of each rank's logits.
    first_tokens: Vec<u32>,
    pool: Mutex<Pool>,
}

impl Group {
    /// `vocabularies` are the ranks' shares of the output layer.
    pub fn new(
        stages: Range<usize>,
        all_reduce: Arc<AllReduce>,
        (hidden, planes): (usize, Option<usize>),
        vocabularies: &[usize],
    ) -> Result<Group, Fault> {
        let pool = Pool::new(stages.len()).map_err(|error| Fault::Device(format!("cannot start a thread: {error}")))?;
        let first_tokens =
            (0..vocabularies.len()).map(|rank| vocabularies[..rank].iter().sum::<usize>() as u32).collect();
        Ok(Group { stages, all_reduce, hidden, planes, first_tokens, pool: pool.into() })
    }

    /// As [`Stage::run`](vkinfer_model::Stage::run).
    pub fn run(
        &self,
        stages: &[OpenStage],
        batch: &Arc<Batch>,
        activations: &mut Vec<f32>,
    ) -> Result<Vec<Logits>, StageFault> {
        let (pool, mut results) = (self.pool.lock(), vec![Ok(Vec::new()); self.stages.len()]);
        self.all_reduce.begin(activations, batch.rows.len() * self.hidden);
        pool.for_each(stages[self.stages.clone()].iter().zip(&mut results), |(open, result)| {
            let mut stage = open.hold();
            let finished =
                stage.submit(0, batch, &[]).and_then(|submitted| stage.wait(submitted, |output| output.logits));
            *result = finished.map(|(logits, _)| logits).inspect_err(|_| self.all_reduce.abort());
        });
        let faults =
            self.stages.clone().zip(&results).filter_map(|(stage, result)| Some((stage, result.as_ref().err()?)));
        if let Some((stage, fault)) = faults.min_by_key(|(_, fault)| matches!(fault, Fault::Aborted)) {
            return Err((stage, fault.clone()));
        }
        *activations = self.all_reduce.activations(self.planes.unwrap_or(batch.returns_activations.into()));
        // The first rank that has a share of the output layer starts at token 0.
        let shares = results.into_iter().flatten().zip(&self.first_tokens).filter(|(share, _)| !share.is_empty());
        let joined = shares.reduce(|(mut whole, start), (share, &first_token)| {
            whole.iter_mut().zip(share).for_each(|(row, more)| row.append(first_token, more));
            (whole, start)
        });
        Ok(joined.map(|(logits, _)| logits).unwrap_or_default())
    }
}
