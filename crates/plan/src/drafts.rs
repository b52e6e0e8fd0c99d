//! Finds a home for the small model that drafts for a plan.

use crate::error::{Error, Result};
use crate::{Device, Grouping, Objective, Placement, Plan, Planner, Request, StagePlan};

/// Passes of the draft for each of the model's, by which their times are weighed.
const DRAFTED_TOKENS: f64 = 3.0;
/// It reads a prompt only if drafts are expected to pay, so its chunk need not take the model's memory.
const DRAFT_CHUNK: usize = 128;

impl Plan {
    /// Its own, then its draft's.
    pub fn all_stages(&self) -> impl Iterator<Item = &StagePlan> {
        self.stages.iter().chain(self.draft.iter().flat_map(|draft| &draft.stages))
    }

    fn round_seconds(&self) -> f64 {
        1.0 / self.predicted.decode_tps
            + self.draft.as_ref().map_or(0.0, |draft| DRAFTED_TOKENS / draft.predicted.decode_tps)
    }
}

impl Planner<'_> {
    /// The devices, less what these stages take.
    fn left_by<'p>(&self, stages: impl Iterator<Item = &'p StagePlan>) -> Vec<Device> {
        let mut devices = self.devices.to_vec();
        for stage in stages {
            devices[stage.index].reserve += stage.bytes;
            if stage.device.pool.is_some() {
                devices
                    .iter_mut()
                    .filter_map(|device| device.pool.as_mut())
                    .for_each(|pool| *pool = pool.saturating_sub(stage.bytes));
            }
        }
        devices
    }

    /// The whole of a draft on each device that it fits, at the capacity of `plan`.
    fn homes(&self, draft: &vkinfer_model::Model, plan: &Plan, devices: &[Device]) -> Vec<Plan> {
        let capacity = plan.layout.capacity;
        let sizes_suit = draft.attentions().all(|own| own.heads.size.is_multiple_of(vkinfer_model::layout::BLOCK_LEN));
        let request = Request {
            objective: Objective::Latency,
            placement: Placement::Auto,
            grouping: Grouping::Never,
            context: Some(capacity.context),
            chunk: Some(capacity.rows.min(DRAFT_CHUNK)),
            sequences: capacity.sequences,
            cache: if sizes_suit { capacity.cache } else { Default::default() },
            depth: self.request.depth,
            ..Request::default()
        };
        let Ok(planner) = Planner::new(draft, devices, &request) else { return Vec::new() };
        let local = (0..devices.len()).filter(|&index| devices[index].rank == 0);
        local.filter_map(|index| planner.replicas_on(&[index]).ok()?.pop()).collect()
    }

    /// Gives each replica a draft where a round of both is fastest: beside it, on a spare device, or in memory that a
    /// lone replica gives up.
    pub fn with_drafts(&self, draft: &vkinfer_model::Model, mut plans: Vec<Plan>) -> Result<Vec<Plan>> {
        for index in 0..plans.len() {
            let (plan, left) = (&plans[index], self.left_by(plans.iter().flat_map(Plan::all_stages)));
            let others = plans.iter().enumerate().filter(|(other, _)| *other != index);
            let busy = Vec::from_iter(others.flat_map(|(_, other)| other.all_stages()).map(|stage| stage.index));
            let with = |plan: &Plan, home: Plan| Plan { draft: Some(home.into()), ..plan.clone() };
            let beside =
                self.homes(draft, plan, &left).into_iter().filter(|home| !busy.contains(&home.stages[0].index));
            let mut choices = Vec::from_iter(beside.map(|home| with(plan, home)));
            if plans.len() == 1 && !matches!(self.request.placement, Placement::Saved(_)) {
                let fastest = choices
                    .iter()
                    .filter_map(|own| own.draft.as_ref())
                    .map(|own| own.predicted.decode_tps)
                    .fold(0.0, f64::max);
                for home in
                    self.homes(draft, plan, self.devices).into_iter().filter(|home| home.predicted.decode_tps > fastest)
                {
                    let devices = self.left_by(home.stages.iter());
                    let Ok(smaller) = Planner::new(self.model, &devices, self.request)?.plan() else { continue };
                    let smaller = self.describe(smaller.layout)?;
                    let homes = self.homes(draft, &smaller, &self.left_by(smaller.stages.iter()));
                    choices.extend(homes.into_iter().map(|home| with(&smaller, home)));
                }
            }
            plans[index] = choices.into_iter().min_by(|a, b| a.round_seconds().total_cmp(&b.round_seconds())).ok_or_else(|| {
                Error::NoFit("no device has room for the draft beside the model; lower -c or --parallel, or use --draft ngram".into())
            })?;
        }
        Ok(plans)
    }
}
