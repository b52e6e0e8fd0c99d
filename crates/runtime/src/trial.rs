//! Before a plan relies on cards and the host working together within a pass, a small random model goes the same way.
//! Its logits are compared with the reference, and a group's all-reduce is timed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use vkinfer_common::files::{read_text_file, write_text_file};
use vkinfer_common::{Error, MakeError, Reporter, Result};
use vkinfer_cpu::Reference;
use vkinfer_cpu::conformance::HALF_TOLERANCE;
use vkinfer_devices::{Situation, speeds};
use vkinfer_gguf::{Format, Gguf};
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Batch, Capacity, Fault, Heads, Logits, Model, PAGE_TOKENS, Wanted};
use vkinfer_plan::{Group, Grouping, HostExperts, Layout, Placement, Plan, Planner, Request};

use crate::group::MIN_HALVED_ROWS;
use crate::opening::{Opener, Refusal};
use crate::pipeline::Pipeline;

const LAYERS: usize = 4;
/// Enough for the grouping of experts' slots.
const EXPERT_ROWS: usize = 40;
const PAGES: [u32; 5] = [0, 1, 2, 3, 4];
const REPEAT_FOR: Duration = Duration::from_millis(200);
/// Each new time may make another group the best.
const MAX_PLANS: usize = 4;

/// The devices that work together.
#[derive(Clone, PartialEq)]
enum Team {
    Group(Vec<usize>),
    ExpertCache { card: usize, host: usize },
}

/// As [`Situation::place`], but only with groups and expert caches that have passed their trial, and with the groups'
/// measured times.
pub fn place_tried(situation: &mut Situation, model: &Model, reporter: &Reporter) -> Result<Vec<Plan>> {
    let (mut plans, mut tried) = (situation.place(model)?, Vec::new());
    for _ in 0..MAX_PLANS {
        let new = Vec::from_iter(teams(situation, &plans).into_iter().filter(|team| !tried.contains(team)));
        if new.is_empty() {
            break;
        }
        for team in new {
            team.settle(situation, model, reporter)?;
            tried.push(team);
        }
        plans = situation.place(model)?;
    }
    Ok(plans)
}

/// Those that have a card, and are wholly in this machine.
fn teams(situation: &Situation, plans: &[Plan]) -> Vec<Team> {
    let of_layout = |layout: &Layout| {
        let caches = layout.host_experts.iter().flat_map(|experts| {
            layout.expert_caches.iter().map(|cache| Team::ExpertCache { card: cache.device, host: experts.device })
        });
        Vec::from_iter(layout.groups.iter().map(|group| Team::Group(group.ranks.clone())).chain(caches))
    };
    let is_here = |team: &Team| {
        team.members().iter().all(|&index| index < situation.backends.len())
            && !team.members().iter().all(|&index| situation.devices[index].is_host())
    };
    plans.iter().flat_map(|plan| of_layout(&plan.layout)).filter(is_here).collect()
}

impl Team {
    fn members(&self) -> Vec<usize> {
        match *self {
            Team::Group(ref ranks) => ranks.clone(),
            Team::ExpertCache { card, host } => vec![card, host],
        }
    }

    /// Of the batch that goes the way of a prompt. A lone row follows it.
    fn first_rows(&self) -> usize {
        if let Team::Group(_) = self { MIN_HALVED_ROWS } else { EXPERT_ROWS }
    }

    /// Tells the planner the result. A failure is an error only where the user has asked for the team.
    fn settle(&self, situation: &mut Situation, model: &Model, reporter: &Reporter) -> Result<()> {
        let outcome = match self.connect(situation, model, reporter) {
            Some(us) => Ok(us),
            None => self.remembered(situation, reporter),
        };
        let request = &mut situation.request;
        let is_saved = matches!(request.placement, Placement::Saved(_));
        match (outcome, self) {
            (Ok(us), Team::Group(ranks)) => {
                ranks.iter().for_each(|&rank| situation.devices[rank].speeds.exchange_us = Some(us))
            }
            (Ok(_), Team::ExpertCache { .. }) => {}
            (Err(error), Team::Group(_)) if !is_saved && request.grouping != Grouping::Always => {
                request.grouping = Grouping::Never;
                reporter.note(format!("{error}; going on without tensor parallelism"));
            }
            (Err(error), Team::ExpertCache { .. }) if !is_saved => {
                request.cached_experts = Some(0);
                reporter.note(format!("{error}; going on without an expert cache"));
            }
            (Err(error), _) => return Err(error),
        }
        Ok(())
    }

    fn names(&self, situation: &Situation) -> String {
        Vec::from_iter(self.members().into_iter().map(|index| &*situation.devices[index].id)).join(" + ")
    }

    /// Makes a group work peer to peer if it can, and then returns the microseconds of its all-reduce.
    fn connect(&self, situation: &mut Situation, model: &Model, reporter: &Reporter) -> Option<f64> {
        let (Team::Group(ranks), backends) = (self, &situation.backends) else { return None };
        situation.peer_groups.retain(|others| others != ranks);
        if !ranks.iter().any(|&rank| backends[rank].is_peer_of(&backends[rank])) {
            return None;
        }
        let obstacle = if !ranks.iter().all(|&rank| backends[rank].is_peer_of(&backends[ranks[0]])) {
            "they cannot share memory".into()
        } else if !model.has_plain_branches() {
            "this model's layers need the host between their branches".into()
        } else {
            situation.peer_groups.push(ranks.clone());
            match self.remembered(situation, reporter) {
                Ok(us) => return Some(us),
                Err(error) => {
                    situation.peer_groups.pop();
                    error.to_string()
                }
            }
        };
        let names = self.names(situation);
        reporter.note(format!("{names} will exchange sums through the host, not peer to peer: {obstacle}"));
        None
    }

    /// The microseconds of an all-reduce, from an earlier trial if one has passed.
    fn remembered(&self, situation: &Situation, reporter: &Reporter) -> Result<f64> {
        let members = self.members().into_iter().map(|index| (&situation.devices[index], &situation.backends[index]));
        let kind = match self {
            Team::Group(ranks) if situation.peer_groups.contains(ranks) => "peer-to-peer",
            Team::Group(_) => "all-reduce",
            Team::ExpertCache { .. } => "expert-cache",
        };
        // Without the devices' speeds, nothing is timed.
        let path =
            speeds::cache_path(members, &format!("{kind}{}", if situation.has_speeds { "" } else { "-untimed" }));
        let read = read_text_file(&path).ok().and_then(|text| text.strip_suffix(" us\n")?.parse().ok());
        if let Some(us) = read.filter(|us| (0.0..1e7).contains(us)) {
            return Ok(us);
        }
        let names = self.names(situation);
        reporter.note(format!("testing {names} together; the result is kept"));
        let us = self.try_out(situation)?;
        tracing::info!(devices = names, kind, us, "passed");
        let _ = path.parent().map(std::fs::create_dir_all);
        // If it cannot be kept, the trial is only repeated.
        let _ = write_text_file(&path, &format!("{us} us\n"));
        Ok(us)
    }

    fn model_and_layout(&self) -> std::result::Result<(Gguf, Model, Layout), vkinfer_model::Error> {
        let (members, capacity) = (self.members(), Capacity::new(self.first_rows(), PAGES.len() * PAGE_TOKENS, 1));
        let (ranks, experts) = if let Team::Group(_) = self { (members.len(), None) } else { (1, Some((8, 3))) };
        let heads = Heads { query: ranks, kv: ranks, size: 32 };
        let shape = Shape {
            layers: LAYERS,
            hidden: 128,
            feed_forward: 64 * ranks,
            heads,
            rope_dimensions: 32,
            experts,
            ..Shape::awkward(Format::F32)
        };
        let (file, model) = shape.build(1)?;
        let mut layout = Layout::new(capacity, vec![(members[0], 0..model.block_count())]);
        match *self {
            Team::Group(_) => layout.groups.push(Group { ranks: members, weights: vec![1; ranks] }),
            Team::ExpertCache { card, host } => {
                layout.host_experts = Some(HostExperts { device: host, layers: LAYERS });
                layout.expert_caches.push(vkinfer_plan::ExpertCache { device: card, size: 3 });
            }
        }
        Ok((file, model, layout))
    }

    fn try_out(&self, situation: &Situation) -> Result<f64> {
        let blame = |(index, fault): Refusal| Error::fault(&situation.devices[index], &fault);
        let (file, model, layout) = self.model_and_layout().map_err(Error::model)?;
        let (file, model, request) = (&Arc::new(file), &Arc::new(model), Request::default());
        // With all-reduces that cost nothing, the plan predicts the time of the kernels alone.
        let mut devices = situation.devices.clone();
        devices.iter_mut().for_each(|device| device.speeds.exchange_us = Some(0.0));
        let plan = Planner::new(model, &devices, &request)
            .and_then(|planner| planner.describe(layout))
            .map_err(Error::plan)?;
        let quiet = Reporter::default();
        let pipeline =
            Opener { file, model, situation, trace: None, reporter: &quiet }.open(&[&plan]).map_err(blame)?.remove(0);
        let (mut reference, mut position) = (Reference::new(file, model), 0);
        for rows in [self.first_rows(), 1] {
            let mut batch = batch_at(position, rows);
            let input = model.embed(file, &mut batch);
            let expected = reference.run(0..model.block_count(), &batch, &input);
            if !is_close(&logits(&pipeline, batch)?, &expected, rows) {
                let problem = "it computes wrong results together with other devices; VKINFER_HIDE=timeline may help";
                return Err(blame((self.members()[0], Fault::Device(problem.into()))));
            }
            position += rows;
        }
        if !situation.has_speeds || !matches!(self, Team::Group(_)) {
            return Ok(0.0);
        }
        let (mut passes, start) = (0.0, Instant::now());
        while passes < 3.0 || start.elapsed() < REPEAT_FOR {
            logits(&pipeline, batch_at(0, 1))?;
            passes += 1.0;
        }
        let (pass, all_reduces) = (start.elapsed().as_secs_f64() / passes, model.block_count() as f64);
        Ok(((pass - plan.predicted.decode_tps.recip()).max(pass / 4.0) * 1e6 / all_reduces).round())
    }
}

fn batch_at(position: usize, rows: usize) -> Batch {
    let mut batch = Batch::default();
    batch.push(&Vec::from_iter((position..position + rows).map(|token| token as u32 % 64)), position, &PAGES);
    batch.request(rows, Wanted::AllLogits);
    batch
}

fn logits(pipeline: &Pipeline, batch: Batch) -> Result<Vec<f32>> {
    let mut pass = pipeline.begin(batch);
    pipeline.carry(0..1, &mut pass);
    pass.failure.map_or_else(|| Ok(pass.logits.into_iter().flat_map(Logits::into_values).collect()), Err)
}

/// Rounding may tip a router's choice, so one row in ten may differ.
fn is_close(found: &[f32], expected: &[f32], rows: usize) -> bool {
    let is_right = |(found, expected): &(&[f32], &[f32])| {
        let error: f32 = found.iter().zip(*expected).map(|(found, expected)| (found - expected).powi(2)).sum();
        f64::from(error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt() <= HALF_TOLERANCE
    };
    let width = expected.len() / rows;
    found.chunks(width).zip(expected.chunks(width)).filter(is_right).count() >= rows - rows / 10
}
