//! Sizes the KV caches of models that serve many requests, and that share a machine.

use std::sync::Arc;

use vkinfer_common::{Error, ErrorKind, MakeError, Result};
use vkinfer_model::Model;

use crate::{EngineBuilder, ModelFile, Objective, Plan};
use vkinfer_devices::{Neighbour, Situation};

/// Context lengths and slots, from the largest down. For throughput the slots are doubled.
const SIZES: [(usize, usize); 7] = [(32768, 8), (16384, 8), (8192, 8), (8192, 4), (8192, 2), (4096, 2), (4096, 1)];
/// This many of the first sizes are used only if they leave as much memory free as their KV caches take.
const GENEROUS_SIZES: usize = 4;
/// A larger KV cache must keep this share of the speed that the smallest gives.
const KEPT_SPEED: f64 = 0.98;

struct SharedModel<'a> {
    builder: &'a EngineBuilder,
    model: Arc<Model>,
    /// Its situation as if it had the machine to itself.
    situation: Situation,
}

/// Plans models that are to be loaded side by side, and gives each the longest context and the most slots that slow
/// none of them down. Sizes that a builder sets are kept. Earlier models choose their devices first.
///
/// Each builder comes back with its sizes fixed. Load them in order, each [`beside`](EngineBuilder::beside) those
/// before. It is [`ErrorKind::OutOfMemory`] if sharing would push layers to the CPU that alone would be on cards.
pub fn plan_together(builders: &[EngineBuilder]) -> Result<Vec<(EngineBuilder, Plan)>> {
    let models = builders.iter().map(SharedModel::new).collect::<Result<Vec<_>>>()?;
    let least = match (all_at(&models, SIZES[SIZES.len() - 1]), &models[..]) {
        (Err(error), [only]) if error.kind() == ErrorKind::OutOfMemory && only.builder.neighbours.is_empty() => {
            return Ok(vec![only.fixed(Plan::make(&only.builder.model, &only.model, only.situation.clone())?)]);
        }
        (least, _) => least?,
    };
    for (shared, plan) in models.iter().zip(&least) {
        if host_weights(plan) > host_weights(&shared.plan(SIZES[SIZES.len() - 1], &[])?) {
            let name = shared.builder.model.file_name().unwrap_or_default().to_string_lossy();
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                format!("the cards have no room for {name} beside the others"),
            ));
        }
    }
    let keeps_speed = |(plan, least): (&Plan, &Plan)| {
        speed(plan) >= KEPT_SPEED * speed(least) && plan.replicas.len() >= least.replicas.len()
    };
    let larger = SIZES[..SIZES.len() - 1].iter().enumerate().find_map(|(rank, &size)| {
        let plans =
            all_at(&models, size).ok().filter(|plans| rank >= GENEROUS_SIZES || plans.iter().all(leaves_room))?;
        plans.iter().zip(&least).all(keeps_speed).then_some(plans)
    });
    Ok(models.iter().zip(larger.unwrap_or(least)).map(|(shared, plan)| shared.fixed(plan)).collect())
}

fn all_at(models: &[SharedModel], size: (usize, usize)) -> Result<Vec<Plan>> {
    let mut plans = Vec::new();
    for shared in models {
        let neighbours = shared.builder.neighbours.iter().cloned().chain(plans.iter().flat_map(Plan::as_neighbours));
        plans.push(shared.plan(size, &Vec::from_iter(neighbours))?);
    }
    Ok(plans)
}

fn speed(plan: &Plan) -> f64 {
    plan.replicas.iter().map(|replica| replica.predicted.decode_tps).fold(0.0, f64::max)
}

/// The weights on the host, in the replica that has the least there.
fn host_weights(plan: &Plan) -> Option<u64> {
    let host_bytes = |replica: &vkinfer_plan::Plan| {
        replica.stages.iter().filter(|stage| stage.device.is_host()).map(|stage| stage.weight_bytes()).sum::<u64>()
    };
    plan.replicas.iter().map(host_bytes).min()
}

fn leaves_room(plan: &Plan) -> bool {
    plan.stages().iter().all(|stage| stage.planned_bytes + stage.cache_bytes <= stage.budget_bytes)
}

impl<'a> SharedModel<'a> {
    fn new(builder: &'a EngineBuilder) -> Result<Self> {
        let model = ModelFile::open(&builder.model, builder.report())?.model()?;
        Ok(SharedModel { builder, situation: builder.situation(&model, false)?, model: Arc::new(model) })
    }

    fn plan(&self, (context, sequences): (usize, usize), neighbours: &[Neighbour]) -> Result<Plan> {
        let (EngineBuilder { objective, .. }, mut situation) =
            (self.builder, self.situation.clone().beside(neighbours));
        let (request, factor) = (&mut situation.request, if *objective == Objective::Throughput { 2 } else { 1 });
        request.context =
            self.builder.context.or((*objective != Objective::Context).then_some(context.min(self.model.context)));
        request.sequences = self.builder.parallel.unwrap_or(factor * sequences);
        Plan::make(&self.builder.model, &self.model, situation)
    }

    fn fixed(&self, plan: Plan) -> (EngineBuilder, Plan) {
        let builder = self.builder.clone();
        (
            if builder.devices.saved_plan.is_some() {
                builder
            } else {
                builder.context(plan.context()).parallel(plan.parallel())
            },
            plan,
        )
    }
}
