//! One loaded copy of the model, as the scheduler sees it.

use std::sync::Arc;
use std::time::Duration;

use vkinfer_common::{Executor, Finished, Profile};
use vkinfer_model::Batch;
use vkinfer_model::program::Target;
use vkinfer_plan::Plan;

use crate::in_flight::InFlightQueue;
use crate::pipeline::Pipeline;

/// A replica's plan.
#[derive(Clone)]
pub struct Placed {
    pub plan: Plan,
    /// The bytes of each stage and then of each of its draft's, once it is loaded.
    pub allocated: Option<Vec<u64>>,
}

pub(crate) struct Replica {
    /// Only where several batches in flight gain anything.
    queue: Option<InFlightQueue>,
    pub pipeline: Arc<Pipeline>,
    draft: Option<Arc<Replica>>,
    profile: Profile,
}

impl Replica {
    pub fn new(pipeline: Pipeline, draft: Option<Pipeline>) -> std::io::Result<Replica> {
        let mut replica = Replica::without_queue(pipeline);
        replica.queue = replica.profile.queues_ahead.then(|| InFlightQueue::start(&replica.pipeline)).transpose()?;
        replica.draft = draft.map(|draft| Arc::new(Replica::without_queue(draft)));
        Ok(replica)
    }

    fn without_queue(pipeline: Pipeline) -> Replica {
        let Pipeline { plan, model, .. } = &pipeline;
        let (capacity, sections) = (plan.layout.capacity, pipeline.sections());
        let chunk_seconds: f64 = plan.places().map(|stage| stage.prefill_seconds).sum();
        let profile = Profile {
            capacity,
            hidden: model.hidden,
            vocabulary: model.vocabulary,
            state: model.state_kinds(),
            has_cache_on_host: plan
                .stages
                .iter()
                .any(|stage| stage.device.target == Target::Host && stage.cache_bytes > 0),
            sections,
            queues_ahead: sections > 1 || pipeline.queueing_visit(0).is_some(),
            decode_seconds: plan.places().map(|stage| stage.decode_seconds).collect(),
            prefill_seconds: chunk_seconds / capacity.rows.min(plan.prompt) as f64,
        };
        Replica { queue: None, pipeline: Arc::new(pipeline), draft: None, profile }
    }

    pub fn pipelines(&self) -> impl Iterator<Item = &Arc<Pipeline>> {
        [&self.pipeline].into_iter().chain(self.draft.iter().map(|draft| &draft.pipeline))
    }

    pub fn placed(&self) -> Placed {
        let allocated = self.pipelines().flat_map(|pipeline| &pipeline.stages).map(|stage| stage.allocated_bytes);
        Placed { plan: self.pipeline.plan.clone(), allocated: Some(allocated.collect()) }
    }
}

impl Executor for Replica {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn run(&self, batch: Batch) -> Finished {
        let mut pass = self.pipeline.begin(batch);
        self.pipeline.carry(0..self.profile.sections, &mut pass);
        pass
    }

    fn enqueue(&self, batch: Batch, deliver: Box<dyn FnOnce(Finished) + Send>) {
        match &self.queue {
            Some(queue) => queue.push((self.pipeline.begin(batch), deliver)),
            None => deliver(self.run(batch)),
        }
    }

    fn draft(&self) -> Option<Arc<dyn Executor>> {
        Some(self.draft.clone()?)
    }

    fn busy(&self) -> Vec<(String, Duration)> {
        let stages = self.pipeline.plan.stages.iter().zip(&self.pipeline.stages);
        stages.map(|(plan, stage)| (plan.device.id.clone(), stage.busy())).collect()
    }
}
