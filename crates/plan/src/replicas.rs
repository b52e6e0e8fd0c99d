//! Weighs several copies of the model, each on devices of its own, against one pipeline over them all.

use crate::error::{Error, Result};
use crate::planner::FREE_CONTEXTS;
use crate::{Device, DeviceKind, Grouping, Layout, Objective, Placement, Plan, Planner, Request};

/// A copy on the CPU takes the cores that feed the cards, so it must add this share to their throughput.
const MIN_HOST_GAIN: f64 = 0.1;

fn total_tps(plans: &[Plan]) -> f64 {
    plans.iter().map(|plan| plan.loaded_tps).sum()
}

impl Planner<'_> {
    /// One plan for each copy of the model. They have the same capacity, and no device in common.
    pub fn replicas(&self) -> Result<Vec<Plan>> {
        let Request { placement, replicas, objective, .. } = self.request;
        let is_one_group = self.request.grouping == Grouping::Always;
        match (placement, *replicas) {
            (Placement::Saved(layouts), _) => return self.follow(layouts),
            (_, Some(2..)) if is_one_group => {
                return Err(Error::Request(
                    "--split-mode tensor makes one copy over all the devices; leave out --replicas".into(),
                ));
            }
            (Placement::Auto, Some(2..)) => {}
            (Placement::Auto, None)
                if *objective == Objective::Throughput && !self.request.one_card && !is_one_group => {}
            (_, Some(2..)) => return Err(Error::Request("--replicas places the layers itself; give no split".into())),
            _ => return Ok(vec![self.plan()?]),
        }
        let pipeline = self.plan()?;
        let longest = pipeline.layout.capacity.context;
        let mut contexts = match self.request.context {
            Some(context) => vec![context],
            None => [FREE_CONTEXTS[0] / 2].iter().chain(&FREE_CONTEXTS).map(|&context| longest.min(context)).collect(),
        };
        contexts.dedup();
        let mut best: Option<Vec<Plan>> = None;
        for &context in &contexts {
            let is_as_good = |plans: &Vec<Plan>| best.as_ref().is_none_or(|best| total_tps(plans) >= total_tps(best));
            let Some(plans) = self.copies(context).filter(is_as_good) else { break };
            best = Some(plans);
        }
        match (best, replicas) {
            (Some(plans), Some(_)) => Ok(plans),
            (Some(plans), None) if total_tps(&plans) > pipeline.loaded_tps => Ok(plans),
            (_, None) => Ok(vec![pipeline]),
            (None, Some(count)) => Err(Error::NoFit(format!(
                "the devices cannot hold {count} replicas at a context of {}; name more devices, or one twice, or lower -c \
                 or --parallel",
                contexts[0]
            ))),
        }
    }

    /// Another release may need a little more working memory than the one that saved a plan. A smaller ubatch wins
    /// that back, and changes nothing else.
    fn follow(&self, saved: &[Layout]) -> Result<Vec<Plan>> {
        let with_ubatch_over = |divisor: usize| {
            let plan = |layout: &Layout| {
                let mut layout = layout.clone();
                layout.capacity.rows = layout.capacity.rows.div_ceil(divisor);
                self.check_fit(&layout).and_then(|()| self.describe(layout))
            };
            saved.iter().map(plan).collect::<Result<Vec<_>>>()
        };
        with_ubatch_over(1)
            .or_else(|error| [2, 4, 8].into_iter().find_map(|divisor| with_ubatch_over(divisor).ok()).ok_or(error))
    }

    /// As [`Planner::replicas`], on some of the devices.
    pub fn replicas_on(&self, group: &[usize]) -> Result<Vec<Plan>> {
        if group.is_empty() {
            return Err(Error::NoFit("no device is left".into()));
        }
        let devices: Vec<_> = group.iter().map(|&index| self.devices[index].clone()).collect();
        let plans = Planner::new(self.model, &devices, self.request)?.replicas()?;
        plans.into_iter().map(|plan| self.describe(plan.layout.renumbered(group))).collect()
    }

    /// Gives each copy the fewest of the fastest remaining cards that hold it. `None` if there are too few copies.
    fn copies(&self, context: usize) -> Option<Vec<Plan>> {
        let wanted = self.request.replicas;
        let mut order = Vec::from_iter(0..self.devices.len());
        let whole_model = |device: &Device| self.workload.decode(device).visit(&(0..self.model.block_count()));
        order.sort_by_key(|&index| (self.devices[index].is_host(), whole_model(&self.devices[index])));
        let (mut copies, mut spare) = (Vec::<(Vec<usize>, Plan)>::new(), Vec::new());
        for index in order {
            let (is_host, is_full) = (self.devices[index].is_host(), Some(copies.len()) == wanted);
            if !is_host {
                spare.push(index);
            }
            let group = if is_host { vec![index] } else { spare.clone() };
            let so_far: f64 = copies.iter().map(|(_, plan)| plan.loaded_tps).sum();
            let has_cards = copies.iter().any(|(group, _)| !self.devices[group[0]].is_host());
            let pays =
                |plan: &Plan| !is_host || !has_cards || wanted.is_some() || plan.loaded_tps >= MIN_HOST_GAIN * so_far;
            if let Some(plan) = (!is_full).then(|| self.plan_on(&group, context)).flatten().filter(pays) {
                spare.retain(|card| !group.contains(card));
                copies.push((group, plan));
            }
        }
        // Cards that hold no copy by themselves lengthen the slowest pipeline that they help.
        for card in spare {
            copies.sort_by(|a, b| a.1.loaded_tps.total_cmp(&b.1.loaded_tps));
            let Some((group, plan)) = copies.iter_mut().find(|(group, _)| !self.devices[group[0]].is_host()) else {
                break;
            };
            let longer = [&group[..], &[card]].concat();
            if let Some(better) = self.plan_on(&longer, context).filter(|other| other.loaded_tps > plan.loaded_tps) {
                (*group, *plan) = (longer, better);
            }
        }
        copies.sort_by_key(|(group, _)| group.iter().copied().min());
        let rows = copies.iter().map(|(_, plan)| plan.layout.capacity.rows).min()?;
        let alike = |(_, Plan { mut layout, .. }): (_, Plan)| {
            layout.capacity.rows = rows;
            self.describe(layout).ok()
        };
        let plans: Vec<_> = copies.into_iter().map(alike).collect::<Option<_>>()?;
        (plans.len() >= wanted.unwrap_or(2) && self.share_the_host(&plans)).then_some(plans)
    }

    /// Whether integrated GPUs and the CPU, which each copy's plan sees alone, also fit together.
    fn share_the_host(&self, plans: &[Plan]) -> bool {
        let pooled = || plans.iter().flat_map(|plan| &plan.stages).filter(|stage| stage.device.pool.is_some());
        let taken: u64 = pooled().map(|stage| stage.bytes).sum();
        pooled().all(|stage| stage.device.kind != DeviceKind::Integrated || Some(taken) <= stage.device.pool)
    }

    fn plan_on(&self, group: &[usize], context: usize) -> Option<Plan> {
        let devices: Vec<_> = group.iter().map(|&index| self.devices[index].clone()).collect();
        let request = Request { context: Some(context), may_spill: true, ..self.request.clone() };
        let planner = Planner::new(self.model, &devices, &request).ok()?;
        let layout: Layout = planner.best(None, context, 0..=0, f64::INFINITY)?;
        self.describe(layout.renumbered(group)).ok()
    }
}
