//! Turns a request into a layout: tries each context, chunk and set of devices, and runs the search for each.

use std::cell::RefCell;
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use vkinfer_model::layout::{BLOCK_LEN, MAX_SLOTS};
use vkinfer_model::{CacheFormat, Capacity, MAX_BATCH_ROWS, Model, PAGE_TOKENS};

use crate::cost::{Nanos, Workload, pipelined};
use crate::error::{Error, Result};
use crate::footprint::Footprints;
use crate::groups::GROUP_MARGIN;
use crate::{Device, Grouping, HostExperts, Layout, Objective, Placement, Plan, Prediction, Request};

/// Without `-c`, the planner plans for the first of these that fits at all,
const USEFUL_CONTEXTS: [usize; 4] = [4096, 2048, 1024, 512];
/// and then takes each of these longer contexts that costs no speed.
pub(crate) const FREE_CONTEXTS: [usize; 3] = [8192, 16384, 32768];
pub(crate) const CONTEXT_STEP: usize = 256;
pub(crate) const CHUNKS: [usize; 4] = [512, 256, 128, 64];
const MAX_CONTEXT: usize = 1 << 24;
/// With more different cards than the first, only about as many counts of offloaded layers as the second are tried.
const MAX_EXACT_CARDS: usize = 6;
const COARSE_EXPERT_COUNTS: usize = 6;
const MAX_SEQUENCES: usize = 1024;
/// For `Throughput`: enough passes in flight that the slowest stage decides.
const PASSES_IN_FLIGHT: f64 = 1000.0;

#[derive(Clone)]
pub struct Planner<'a> {
    pub(crate) model: &'a Model,
    pub(crate) devices: &'a [Device],
    pub(crate) request: &'a Request,
    pub(crate) workload: Rc<Workload<'a>>,
    pub(crate) footprints: Rc<RefCell<Footprints>>,
    /// As [`Model::inseparable`], which takes too long to ask for every block of every search.
    pub(crate) inseparable: Range<usize>,
    /// Cards that are taken not to be there.
    pub(crate) left_out: Vec<usize>,
    /// The search moves the experts of this many more layers at a time.
    pub(crate) expert_step: usize,
}

fn check_range(name: &str, value: Option<usize>, limit: usize) -> Result<()> {
    match value {
        Some(value) if !(1..=limit).contains(&value) => {
            Err(Error::Request(format!("{name} is {value}, and must be from 1 to {limit}")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn check_capacity(context: Option<usize>, chunk: Option<usize>, sequences: usize) -> Result<()> {
    check_range("the context", context, MAX_CONTEXT)?;
    check_range("the ubatch size", chunk, MAX_BATCH_ROWS)?;
    check_range("the number of parallel sequences", Some(sequences), MAX_SEQUENCES)
}

/// One that a quantised KV cache cannot hold.
pub(crate) fn odd_head_size(model: &Model) -> Option<usize> {
    let cached = model.all_layers().filter_map(|layer| layer.mixer.state().head_sizes()).flatten();
    cached.chain(model.attentions().map(|attention| attention.heads.size)).find(|size| !size.is_multiple_of(BLOCK_LEN))
}

/// The longest context up to `limit` that fits.
pub(crate) fn longest_context(limit: usize, fits: impl Fn(usize) -> bool) -> Option<usize> {
    let contexts: Vec<_> = (1..=limit.div_ceil(CONTEXT_STEP)).map(|steps| limit.min(steps * CONTEXT_STEP)).collect();
    contexts[..contexts.partition_point(|&context| fits(context))].last().copied()
}

impl<'a> Planner<'a> {
    pub fn new(model: &'a Model, devices: &'a [Device], request: &'a Request) -> Result<Self> {
        check_capacity(request.context, request.chunk, request.sequences)?;
        check_range("the number of replicas", request.replicas, MAX_SEQUENCES)?;
        check_range("the prompt length", Some(request.prompt), MAX_CONTEXT)?;
        let context = request.context.unwrap_or(MAX_CONTEXT);
        if request.depth > context {
            return Err(Error::Request(format!("a depth of {} cannot occur in a context of {context}", request.depth)));
        }
        let cache =
            if let Placement::Saved(layouts) = &request.placement { layouts[0].capacity.cache } else { request.cache };
        if let Some((asked, longest)) =
            request.context.zip(model.longest_context).filter(|(asked, longest)| asked > longest)
        {
            return Err(Error::Request(format!(
                "the context is {asked}, and this model cannot run more than {longest}"
            )));
        }
        if let Some(obstacle) =
            model.obstacle_to_sharding().filter(|_| request.grouping == Grouping::Always && devices.len() > 1)
        {
            return Err(Error::Request(format!("--split-mode tensor cannot run {obstacle}; use --split-mode layer")));
        }
        if let Some(size) = odd_head_size(model).filter(|_| cache != CacheFormat::F16) {
            return Err(Error::Request(format!(
                "a {cache} KV cache needs heads whose size is a multiple of {BLOCK_LEN}, and this model's is {size}; use --kv f16"
            )));
        }
        let used = Some(model.slots_per_row()).filter(|&slots| slots > 0);
        let has_cards = !devices.iter().all(Device::is_host)
            && !matches!(request.placement, Placement::Cards { layers: Some(0), .. });
        if let Some(used) = used.filter(|_| has_cards) {
            check_range("the ubatch size for this model's experts or heads", request.chunk, MAX_SLOTS / used)?;
        }
        let workload = Workload::new(model, cache, request.depth, request.prompt);
        let planner = Planner {
            model,
            devices,
            request,
            workload: workload.into(),
            footprints: Rc::default(),
            inseparable: model.inseparable(),
            left_out: Vec::new(),
            expert_step: 1,
        };
        let is_large = model.has_experts() && planner.equal_cards().len() > MAX_EXACT_CARDS;
        Ok(Planner {
            expert_step: if is_large { model.layers.len().div_ceil(COARSE_EXPERT_COUNTS) } else { 1 },
            ..planner
        })
    }

    /// One copy of the model, with no regard to a saved plan.
    pub fn plan(&self) -> Result<Plan> {
        if self.request.grouping == Grouping::Always && self.devices.len() > 1 {
            return self.describe(self.forced_groups()?);
        }
        let route = self.fixed_route()?;
        let route = route.as_deref();
        self.describe(
            self.choose(
                |context, shorter| self.best_of_all(route, context, shorter),
                |context| self.fits(route, context),
            )
            .ok_or_else(|| self.refusal(route))?,
        )
    }

    pub fn predict(&self, layout: &Layout) -> Prediction {
        self.workload.predict(self.devices, layout)
    }

    /// What the objective minimises, in nanoseconds.
    pub fn score(&self, layout: &Layout) -> f64 {
        let visits = self.workload.visits(self.devices, layout);
        let margin = if layout.groups.is_empty() { 1.0 } else { GROUP_MARGIN };
        margin
            * match self.request.objective {
                Objective::Prefill => self.workload.prompt_time(&visits, layout.capacity.rows),
                _ if layout.host_experts.is_some() => {
                    visits.iter().map(|visit| visit.decode).sum::<Nanos>() as f64
                        * (1.0 + self.more_passes(layout.capacity))
                }
                _ => pipelined(
                    visits.iter().map(|visit| (visit.decode, visit.decode)),
                    self.more_passes(layout.capacity),
                ),
            }
    }

    pub(crate) fn more_passes(&self, capacity: Capacity) -> f64 {
        match self.request.objective {
            Objective::Latency | Objective::Context => 0.0,
            Objective::Prefill => self.workload.chunking(capacity.rows).1,
            Objective::Throughput => PASSES_IN_FLIGHT,
        }
    }

    pub(crate) fn cards(&self) -> Vec<usize> {
        (0..self.devices.len())
            .filter(|index| !self.devices[*index].is_host() && !self.left_out.contains(index))
            .collect()
    }

    pub(crate) fn host(&self) -> Option<usize> {
        self.devices.iter().position(Device::is_host)
    }

    pub(crate) fn smallest_context(&self) -> usize {
        self.request.context.unwrap_or(USEFUL_CONTEXTS[USEFUL_CONTEXTS.len() - 1].min(self.model.context))
    }

    /// Chooses the context, and the best layout for it. `best` is given a context, and any layout for a shorter one, whose
    /// score it must not exceed.
    pub(crate) fn choose(
        &self,
        best: impl Fn(usize, Option<&Layout>) -> Option<Layout>,
        fits: impl Fn(usize) -> bool,
    ) -> Option<Layout> {
        let trained = self.model.context.min(MAX_CONTEXT);
        let context = match self.request.context {
            None if self.request.objective == Objective::Context => Some(longest_context(trained, fits)?),
            context => context,
        };
        if let Some(context) = context {
            return best(context, None);
        }
        // Predictions for a depth and a prompt mean nothing in a context too short for them.
        let asked = (self.request.depth + self.request.prompt).next_multiple_of(CONTEXT_STEP);
        let useful = USEFUL_CONTEXTS.map(|context| context.max(asked).min(trained));
        let mut layout = useful.into_iter().find_map(|context| best(context, None))?;
        for context in FREE_CONTEXTS.map(|context| context.min(trained)) {
            if context > layout.capacity.context {
                let prefill_tps = self.predict(&layout).prefill_tps;
                let longer = best(context, Some(&layout));
                let Some(longer) = longer.filter(|longer| self.predict(longer).prefill_tps >= 0.95 * prefill_tps)
                else {
                    break;
                };
                layout = longer;
            }
        }
        Some(layout)
    }

    pub(crate) fn capacity(&self, context: usize, chunk: usize) -> Capacity {
        let Request { sequences, pool, cache, .. } = *self.request;
        if self.model.is_encoder() {
            // A batch holds whole texts, each of which starts a page. Nothing is kept from one batch to the next.
            let rows = self.request.chunk.unwrap_or(chunk).max(context);
            return Capacity { rows, context, sequences, pool: Some(rows + sequences * PAGE_TOKENS), cache };
        }
        // A picture whose rows see one another needs one batch, beside the other answers' rows.
        let least =
            if self.model.looks_ahead() { (self.model.inputs.tile_rows + sequences).next_multiple_of(64) } else { 0 };
        let chunk = chunk.max(least).min(MAX_SLOTS / self.model.slots_per_row().max(1));
        Capacity { rows: self.request.chunk.unwrap_or(chunk).min(context), context, sequences, pool, cache }
    }

    /// For each chunk size, largest first.
    pub(crate) fn capacities(&self, context: usize) -> Vec<Capacity> {
        let mut capacities = CHUNKS.map(|chunk| self.capacity(context, chunk)).to_vec();
        capacities.dedup();
        capacities
    }

    /// With the smallest chunk: if this does not fit, nothing at this context does.
    pub(crate) fn least_capacity(&self, context: usize) -> Capacity {
        self.capacity(context, CHUNKS[CHUNKS.len() - 1])
    }

    /// The user's route, with the experts that the user puts on the host.
    pub(crate) fn given_layout(&self, route: &[(usize, Range<usize>)], capacity: Capacity) -> Layout {
        Layout { host_experts: self.host_experts(*self.expert_counts().start()), ..Layout::new(capacity, route.into()) }
    }

    pub(crate) fn fits(&self, route: Option<&[(usize, Range<usize>)]>, context: usize) -> bool {
        let capacity = self.least_capacity(context);
        if let Some(route) = route {
            return self.check_fit(&self.given_layout(route, capacity)).is_ok();
        }
        self.expert_counts().flat_map(|layers| self.scenarios(capacity, layers)).any(|scenario| {
            match scenario.host_experts {
                Some(_) => self.solve(scenario, None, f64::INFINITY).is_some(),
                None => self.search(scenario, None).0.cheapest().is_some(),
            }
        })
    }

    /// As [`Planner::best`], or else with tensor-parallel groups or expert caches where those pay.
    pub(crate) fn best_of_all(
        &self,
        route: Option<&[(usize, Range<usize>)]>,
        context: usize,
        shorter: Option<&Layout>,
    ) -> Option<Layout> {
        if route.is_none() && self.is_for_requests() {
            return shorter
                .map_or_else(|| self.best_among_subsets(context), |shorter| self.as_good_as(shorter, context));
        }
        let to_beat = shorter.map_or(f64::INFINITY, |layout| self.score(layout));
        let by_layers = self.best(route, context, self.expert_counts(), to_beat);
        let cached = by_layers
            .as_ref()
            .filter(|_| self.request.cached_experts.is_some())
            .and_then(|layout| self.with_expert_caches(layout));
        let to_beat = by_layers.as_ref().map_or(to_beat, |layout| self.score(layout));
        self.best_grouped(context, to_beat, f64::INFINITY).or(cached).or(by_layers)
    }

    /// The best layout without groups at this context, if its score is at most `to_beat`. Faster prefill breaks ties.
    pub(crate) fn best(
        &self,
        route: Option<&[(usize, Range<usize>)]>,
        context: usize,
        expert_counts: RangeInclusive<usize>,
        to_beat: f64,
    ) -> Option<Layout> {
        let capacities = self.capacities(context);
        let mut best: Option<(f64, f64, Layout)> = None;
        let offer = |best: &mut Option<(f64, f64, Layout)>, layout: Layout| {
            let key = (self.score(&layout), -self.predict(&layout).prefill_tps);
            if key.0 <= to_beat && best.as_ref().is_none_or(|best| key < (best.0, best.1)) {
                *best = Some((key.0, key.1, layout));
            }
        };
        if let Some(route) = route {
            let cards: Vec<_> = route.iter().map(|(device, _)| *device).collect();
            for &capacity in &capacities {
                for streaming in [None, self.streaming(capacity, &cards)] {
                    let layout = self.simplified(Layout { streaming, ..self.given_layout(route, capacity) });
                    if self.check_fit(&layout).is_ok() {
                        offer(&mut best, layout);
                    }
                }
            }
            return best.map(|(.., layout)| layout);
        }

        let (decode, is_by_decoding) =
            (|index: usize| self.workload.decode(&self.devices[index]), self.request.objective != Objective::Prefill);
        let on_cards = Vec::from_iter(self.cards().into_iter().filter(|_| *expert_counts.end() > 0).map(decode));
        let least_score = |experts: HostExperts| {
            let is_moved = self.moved_blocks(Some(experts));
            if is_by_decoding && is_moved.contains(&true) {
                self.workload.least_decode(&on_cards, &decode(experts.device), &is_moved) as f64
            } else {
                0.0
            }
        };
        // Beside host layers, a small chunk or no streaming would win a card half a layer and cost most of the
        // prefill speed. So those are tried only if prefill is the objective, or nothing else fits.
        for last_resort in [false, true] {
            let full_chunk = capacities[0];
            // Small chunks come first: they usually win a pipeline, and a good score early cuts the others short.
            let is_tried = |layers: &usize| {
                last_resort || layers.is_multiple_of(self.expert_step) || layers == expert_counts.end()
            };
            let choices = expert_counts
                .clone()
                .filter(is_tried)
                .flat_map(|layers| capacities.iter().rev().map(move |&capacity| (capacity, layers)));
            for scenario in choices.flat_map(|(capacity, layers)| self.scenarios(capacity, layers)) {
                let uses_host = scenario.with_host || scenario.host_experts.is_some();
                let cramped = uses_host && scenario.capacity != full_chunk;
                if cramped && !last_resort && self.request.objective != Objective::Prefill {
                    continue;
                }
                if scenario
                    .host_experts
                    .is_some_and(|experts| least_score(experts) > best.as_ref().map_or(to_beat, |best| best.0))
                {
                    continue;
                }
                let candidates: Vec<_> =
                    self.cards().into_iter().filter(|&card| self.takes_part(card, scenario)).collect();
                let streaming =
                    if uses_host && !last_resort { self.streaming(scenario.capacity, &candidates) } else { None };
                let also_without = streaming.is_some() && self.request.objective == Objective::Prefill;
                for streaming in [streaming].into_iter().chain(also_without.then_some(None)) {
                    if let Some(layout) = self.solve(scenario, streaming, best.as_ref().map_or(to_beat, |best| best.0))
                    {
                        offer(&mut best, layout);
                    }
                }
            }
            if best.is_some() || to_beat.is_finite() {
                break;
            }
        }
        best.map(|(.., layout)| layout)
    }
}
