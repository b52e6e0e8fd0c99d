//! Carries a step through the stages of one replica.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use vkinfer_gguf::Gguf;
use vkinfer_model::{Activity, Fault, Model, Shortlist, Span, Stage, Step};
use vkinfer_plan::StagePlan;

use crate::group::{Group, StageFault};
use crate::plan::Replica;
use crate::trace::Trace;
use crate::{Error, lock};

pub(crate) struct OpenStage {
    /// Shared because a card that streams is also reached from the host's stage.
    pub stage: Arc<Mutex<dyn Stage>>,
    allocated_bytes: u64,
    pub busy_nanos: AtomicU64,
    /// With the stage's index in it.
    trace: Option<(Arc<Trace>, usize)>,
    passes: AtomicU64,
    /// The pass at which it pretends to be lost.
    rehearsed_loss: Option<u64>,
}

#[derive(Clone, Copy)]
struct Leg {
    /// For a group, its first member.
    stage: usize,
    segment: usize,
}

pub(crate) struct Pipeline {
    pub plan: vkinfer_plan::Plan,
    pub model: Arc<Model>,
    /// One for each of the plan's.
    pub stages: Vec<OpenStage>,
    /// The model that drafts for it.
    pub draft: Option<Arc<Pipeline>>,
    /// By their first members.
    pub groups: HashMap<usize, Group>,
    file: Arc<Gguf>,
    /// The way that a step takes, in stretches that can each work on another step. A stage that only streams is not on it.
    stations: Vec<Vec<Leg>>,
    loss: OnceLock<Failure>,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub error: Error,
    /// The device that no longer works, among the planner's.
    pub lost: Option<usize>,
}

pub(crate) struct Pass {
    pub step: Step,
    /// As [`Stage::run`] takes and leaves them.
    pub values: Vec<f32>,
    pub shortlists: Vec<Shortlist>,
    /// At each station so far.
    pub seconds: Vec<f64>,
    pub failure: Option<Failure>,
}

impl OpenStage {
    pub fn new(plan: &StagePlan, stage: Arc<Mutex<dyn Stage>>, trace: Option<&Arc<Trace>>) -> OpenStage {
        let (device, allocated_bytes) = (&plan.device, lock(&stage).allocated_bytes());
        let rehearsal = std::env::var("VKINFER_LOSE").unwrap_or_default();
        let rehearsed_loss = rehearsal.split(',').find_map(|loss| loss.strip_prefix(&device.id)?.strip_prefix(':'));
        OpenStage {
            stage,
            allocated_bytes,
            busy_nanos: 0.into(),
            trace: trace.map(|trace| (trace.clone(), trace.add_stage(format!("{} ({})", device.id, device.name)))),
            passes: 0.into(),
            rehearsed_loss: rehearsed_loss.and_then(|passes| passes.parse().ok()),
        }
    }

    /// Times and traces a call to the stage, and turns its panic into a fault.
    pub fn work<T>(&self, step: &Step, call: impl FnOnce(&mut dyn Stage) -> Result<T, Fault>) -> Result<T, Fault> {
        if Some(self.passes.fetch_add(1, Relaxed)) == self.rehearsed_loss {
            return Err(Fault::Device("the device was lost, as VKINFER_LOSE asked".into()));
        }
        let (mut stage, start) = (lock(&self.stage), Instant::now());
        let outcome = catch_unwind(AssertUnwindSafe(|| call(&mut *stage)));
        let result = outcome.unwrap_or_else(|_| Err(Fault::Device("it stopped after an internal error".into())))?;
        self.busy_nanos.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        if let Some((trace, index)) = &self.trace {
            let name = format!("{} tokens from {}", step.rows.len(), step.rows[0].position);
            trace.add(*index, [Span::since(start, Activity::Pass, name)].into_iter().chain(stage.take_spans()));
        }
        Ok(result)
    }
}

impl Pipeline {
    pub fn new(file: Arc<Gguf>, model: Arc<Model>, plan: vkinfer_plan::Plan, stages: Vec<OpenStage>) -> Pipeline {
        let firsts = plan
            .stages
            .iter()
            .enumerate()
            .filter(|(index, own)| *index == 0 || plan.stages[index - 1].place != own.place);
        let own_legs =
            |(stage, own): (usize, &StagePlan)| (0..own.ranges.len()).map(move |segment| Leg { stage, segment });
        let mut legs = Vec::from_iter(firsts.flat_map(own_legs));
        legs.sort_by_key(|leg| plan.stages[leg.stage].ranges[leg.segment].start);
        let comes_back = legs.iter().any(|leg| leg.segment > 0);
        let stations = legs.chunks(if comes_back { legs.len() } else { 1 }).map(Vec::from).collect();
        Pipeline { plan, model, stages, draft: None, groups: HashMap::new(), file, stations, loss: OnceLock::new() }
    }

    /// Its plan, with the bytes that were allocated.
    pub fn replica(&self) -> Replica {
        Replica {
            plan: self.plan.clone(),
            allocated: Some(
                self.stages
                    .iter()
                    .chain(self.draft.iter().flat_map(|draft| &draft.stages))
                    .map(|open| open.allocated_bytes)
                    .collect(),
            ),
        }
    }

    pub fn stations(&self) -> usize {
        self.stations.len()
    }

    pub fn begin(&self, mut step: Step) -> Pass {
        let values = self.model.embed(&self.file, &mut step);
        Pass { step, values, shortlists: Vec::new(), seconds: Vec::new(), failure: None }
    }

    /// Takes a step through every station, on this thread.
    pub fn run(&self, step: Step) -> Pass {
        let mut pass = self.begin(step);
        (0..self.stations()).for_each(|station| self.carry(station, &mut pass));
        pass
    }

    /// Does nothing after a failure. Once a device is lost, no pass waits for it again.
    pub fn carry(&self, station: usize, pass: &mut Pass) {
        let start = Instant::now();
        pass.failure = pass.failure.take().or_else(|| self.loss.get().cloned()).or_else(|| {
            let failed = self.stations[station].iter().try_for_each(|&leg| self.take(leg, pass)).err();
            failed.map(|(stage, fault)| self.blame(stage, &fault))
        });
        if pass.failure.is_none() && station + 1 == self.stations() {
            let states = if pass.step.keeps_states { pass.step.rows.len() * self.model.hidden } else { 0 };
            let shortlisted = pass.shortlists.iter_mut().flatten().map(|(_, logit)| logit);
            self.model.head.finish(pass.values[states..].iter_mut().chain(shortlisted));
        }
        pass.seconds.push(start.elapsed().as_secs_f64());
    }

    fn take(&self, Leg { stage, segment }: Leg, pass: &mut Pass) -> Result<(), StageFault> {
        if let Some(group) = self.groups.get(&stage) {
            return group.run(&self.stages, pass);
        }
        let Pass { step, values, shortlists, .. } = pass;
        *shortlists =
            self.stages[stage].work(step, |own| own.run(segment, step, values)).map_err(|fault| (stage, fault))?;
        Ok(())
    }

    fn blame(&self, stage: usize, fault: &Fault) -> Failure {
        let StagePlan { device, index, .. } = &self.plan.stages[stage];
        let error = Error::fault(device, fault);
        let streamer = self.plan.layout.streaming.filter(|_| device.is_host()).map(|streaming| streaming.device);
        match fault {
            Fault::Device(_) => self.loss.get_or_init(|| Failure { error, lost: streamer.or(Some(*index)) }).clone(),
            Fault::OutOfMemory { .. } | Fault::Compile(_) => Failure { error, lost: None },
        }
    }

    /// Collects what stages did outside their own passes, such as streaming.
    pub fn flush_trace(&self) {
        for open in &self.stages {
            open.trace.iter().for_each(|(trace, index)| trace.add(*index, lock(&open.stage).take_spans()));
        }
    }
}
