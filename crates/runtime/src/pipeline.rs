//! Carries a batch through the stages of one replica.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use vkinfer_common::{Error, Finished, MakeError};
use vkinfer_gguf::Gguf;
use vkinfer_model::{Batch, Fault, Model, Output};
use vkinfer_plan::{Plan, StagePlan};

use crate::group::{Group, StageFault};
use crate::open_stage::{Held, OpenStage, Submitted};

/// One segment on one stage, or on the tensor-parallel group that starts with that stage.
#[derive(Clone, Copy)]
pub(crate) struct Leg {
    pub stage: usize,
    pub segment: usize,
    station: usize,
}

pub(crate) struct Pipeline {
    pub plan: Plan,
    pub model: Arc<Model>,
    /// One for each of the plan's.
    pub stages: Vec<OpenStage>,
    groups: Vec<Group>,
    file: Arc<Gguf>,
    /// The way that a batch takes. A card that only streams is not on it. Each leg is a station of its own, which can
    /// work on another batch than the others, unless the way comes back to a stage.
    legs: Vec<Leg>,
    failure: Arc<OnceLock<Failure>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub error: Error,
    pub blame: Blame,
}

/// What a new plan must take into account. Devices are counted among the planner's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blame {
    Lost(usize),
    /// The device has less memory than these bytes, which it was given.
    ShortOfMemory(usize, u64),
    /// The fault was vkinfer's own.
    NoDevice,
}

/// A batch that a stage is working on.
struct Running<'a> {
    leg: Leg,
    stage: Held<'a>,
    submitted: Submitted,
}

impl Pipeline {
    pub fn new(file: Arc<Gguf>, model: Arc<Model>, plan: Plan, stages: Vec<OpenStage>, groups: Vec<Group>) -> Pipeline {
        let is_later_rank =
            |stage: usize| groups.iter().any(|group| group.stages.start < stage && stage < group.stages.end);
        let firsts = plan.stages.iter().enumerate().filter(|&(stage, _)| !is_later_rank(stage));
        let legs = firsts
            .flat_map(|(stage, plan)| (0..plan.ranges.len()).map(move |segment| Leg { stage, segment, station: 0 }));
        let mut legs = Vec::from_iter(legs);
        legs.sort_by_key(|leg| plan.stages[leg.stage].ranges[leg.segment].start);
        if legs.iter().all(|leg| leg.segment == 0) {
            legs.iter_mut().enumerate().for_each(|(station, leg)| leg.station = station);
        }
        Pipeline { plan, model, stages, groups, file, legs, failure: Arc::default() }
    }

    pub fn stations(&self) -> usize {
        self.legs.last().map_or(0, |leg| leg.station + 1)
    }

    /// Set by its first fault, and readable after the pipeline is gone.
    pub fn failure(&self) -> &Arc<OnceLock<Failure>> {
        &self.failure
    }

    /// The station's one leg, if its stage takes a batch while it works on another.
    pub fn queueing_leg(&self, station: usize) -> Option<Leg> {
        let is_alone = self.stations() == self.legs.len();
        Some(self.legs[station]).filter(|leg| is_alone && self.stages[leg.stage].frames > 1)
    }

    /// Looks up the batch's embeddings.
    pub fn begin(&self, mut batch: Batch) -> Finished {
        let (activations, seconds) = (self.model.embed(&self.file, &mut batch), vec![0.0; self.stations()]);
        Finished { batch: Arc::new(batch), activations, logits: Vec::new(), seconds, failure: None }
    }

    /// Takes a batch through some stations, on this thread.
    pub fn carry(&self, stations: Range<usize>, pass: &mut Finished) {
        if self.is_working(pass) {
            let legs = self.legs.iter().copied().filter(|leg| stations.contains(&leg.station));
            let outcome = self.take_legs(legs, pass);
            self.leave(stations.end - 1, pass, outcome);
        }
    }

    /// Once a batch has failed, no other waits for the device again.
    pub fn is_working(&self, pass: &mut Finished) -> bool {
        pass.failure = self.failure.get().map(|failure| failure.error.clone());
        pass.failure.is_none()
    }

    /// Ends a batch's time at a station.
    pub fn leave(&self, station: usize, pass: &mut Finished, outcome: Result<(), StageFault>) {
        match outcome {
            Err((stage, fault)) => {
                pass.failure = Some(self.failure.get_or_init(|| self.blame(stage, &fault)).error.clone())
            }
            Ok(()) if station + 1 == self.stations() => {
                pass.logits.iter_mut().for_each(|row| self.model.output_layer.scale_and_cap(row));
            }
            Ok(()) => {}
        }
    }

    /// Waits for a stage, and copies its output to the pass.
    pub fn collect(
        &self,
        leg: Leg,
        stage: &mut Held,
        submitted: Submitted,
        pass: &mut Finished,
    ) -> Result<(), StageFault> {
        let keep = |Output { activations, logits }: Output| {
            activations.clone_into(&mut pass.activations);
            pass.logits = logits;
        };
        pass.seconds[leg.station] += stage.wait(submitted, keep).map_err(|fault| (leg.stage, fault))?.1;
        Ok(())
    }

    fn take_legs(&self, legs: impl Iterator<Item = Leg>, pass: &mut Finished) -> Result<(), StageFault> {
        let mut running: Option<Running> = None;
        for leg in legs {
            let group = self.groups.iter().find(|group| group.stages.start == leg.stage);
            if let Some(mut earlier) = running.take_if(|earlier| group.is_some() || earlier.leg.stage == leg.stage) {
                self.collect(earlier.leg, &mut earlier.stage, earlier.submitted, pass)?;
            }
            match (group, running.take()) {
                (Some(group), _) => {
                    let start = Instant::now();
                    pass.logits = group.run(&self.stages, &pass.batch, &mut pass.activations)?;
                    pass.seconds[leg.station] += start.elapsed().as_secs_f64();
                }
                (None, Some(earlier)) => running = Some(self.hop(earlier, leg, pass)?),
                (None, None) => running = Some(self.start(leg, &pass.batch, &pass.activations)?),
            }
        }
        running.map_or(Ok(()), |mut last| self.collect(last.leg, &mut last.stage, last.submitted, pass))
    }

    fn start(&self, leg: Leg, batch: &Arc<Batch>, activations: &[f32]) -> Result<Running<'_>, StageFault> {
        let mut stage = self.stages[leg.stage].hold();
        let submitted = stage.submit(leg.segment, batch, activations).map_err(|fault| (leg.stage, fault))?;
        Ok(Running { leg, stage, submitted })
    }

    /// Prepares the next stage while the earlier one works. The activations then go straight from the memory of the one
    /// to that of the other.
    fn hop<'a>(&'a self, mut earlier: Running<'a>, leg: Leg, pass: &mut Finished) -> Result<Running<'a>, StageFault> {
        self.stages[leg.stage].hold().prepare(leg.segment, &pass.batch).map_err(|fault| (leg.stage, fault))?;
        let waited = earlier.stage.wait(earlier.submitted, |output| self.start(leg, &pass.batch, output.activations));
        let (next, seconds) = waited.map_err(|fault| (earlier.leg.stage, fault))?;
        pass.seconds[earlier.leg.station] += seconds;
        next
    }

    fn blame(&self, stage: usize, fault: &Fault) -> Failure {
        let StagePlan { device, index, bytes, .. } = &self.plan.stages[stage];
        let blame = match (fault, self.plan.stages.iter().position(|stage| stage.streams)) {
            (Fault::Offload(fault), Some(card)) => return self.blame(card, fault),
            (Fault::Device(_) | Fault::Compile(_), _) => Blame::Lost(*index),
            (Fault::OutOfMemory(_), _) => Blame::ShortOfMemory(*index, *bytes),
            (Fault::Internal(_) | Fault::Aborted | Fault::Offload(_), _) => Blame::NoDevice,
        };
        tracing::warn!(device = device.id, ?blame, "{fault}");
        Failure { error: Error::fault(device, fault), blame }
    }
}
