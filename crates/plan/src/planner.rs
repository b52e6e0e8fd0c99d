//! Turns a request into a layout: tries each context, chunk and set of devices, and runs the search for each.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use vkinfer_model::program::{Blueprint, Target};
use vkinfer_model::{Capacity, Model};

use crate::cost::{Nanos, Workload, pipelined};
use crate::error::{Error, Result};
use crate::layout::{apportion, route_of_layers};
use crate::search::{Class, Search};
use crate::{Device, DeviceKind, Layout, Objective, Placement, Plan, Prediction, Request, Streaming};

/// Without `-c`, the planner plans for the first of these that fits at all,
const USEFUL_CONTEXTS: [usize; 4] = [4096, 2048, 1024, 512];
/// and then takes each of these that costs nothing.
const FREE_CONTEXTS: [usize; 3] = [8192, 16384, 32768];
pub(crate) const CONTEXT_STEP: usize = 256;
pub(crate) const CHUNKS: [usize; 4] = [512, 256, 128, 64];
const MAX_CONTEXT: usize = 1 << 24;
const MAX_CHUNK: usize = 8192;
const MAX_SEQUENCES: usize = 1024;
/// The search is exact for this many different cards. Any more are taken to be as bad as the worst of them.
const EXACT_CLASSES: usize = 8;
/// For `Throughput`: enough passes in flight that the slowest stage decides.
const PASSES_IN_FLIGHT: f64 = 1000.0;

/// The bytes of a model on one kind of device at one capacity.
pub(crate) struct Footprint {
    /// The sum of all units before each index.
    pub before: Vec<u64>,
    /// By whether the device streams, then whether it has the head.
    pub scratch: [[u64; 2]; 2],
}

impl Footprint {
    pub fn bytes(&self, units: &Range<usize>, streams: bool) -> u64 {
        let has_head = units.end == self.before.len() - 1;
        self.scratch[usize::from(streams)][usize::from(has_head)] + self.before[units.end] - self.before[units.start]
    }
}

type Footprints = HashMap<(Capacity, Target), std::result::Result<Rc<Footprint>, String>>;

/// One set of choices within which the search is exact.
#[derive(Clone, Copy)]
struct Scenario {
    capacity: Capacity,
    with_host: bool,
    with_integrated: bool,
}

pub struct Planner<'a> {
    pub(crate) model: &'a Model,
    pub(crate) devices: &'a [Device],
    pub(crate) request: &'a Request,
    pub(crate) workload: Workload,
    footprints: RefCell<Footprints>,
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
    check_range("the ubatch size", chunk, MAX_CHUNK)?;
    check_range("the number of parallel sequences", Some(sequences), MAX_SEQUENCES)
}

impl<'a> Planner<'a> {
    pub fn new(model: &'a Model, devices: &'a [Device], request: &'a Request) -> Result<Self> {
        check_capacity(request.context, request.chunk, request.sequences)?;
        check_range("the prompt length", Some(request.prompt), MAX_CONTEXT)?;
        check_range("the depth", Some(request.depth.max(1)), MAX_CONTEXT)?;
        let workload = Workload::new(model, request.depth, request.prompt);
        Ok(Planner { model, devices, request, workload, footprints: RefCell::default() })
    }

    pub fn plan(&self) -> Result<Plan> {
        let route = self.fixed_route()?;
        let layout = match &self.request.placement {
            Placement::Saved(layout) => self.check_fit(layout).map(|()| layout.clone())?,
            _ => self.choose(route.as_deref()).ok_or_else(|| self.refusal(route.as_deref()))?,
        };
        self.describe(layout)
    }

    pub fn predict(&self, layout: &Layout) -> Prediction {
        self.workload.predict(self.devices, layout)
    }

    /// What the objective minimises, in nanoseconds.
    pub fn score(&self, layout: &Layout) -> f64 {
        let (decode, prefill): (Vec<_>, Vec<_>) = self.workload.visits(self.devices, layout).into_iter().unzip();
        pipelined(
            if self.request.objective == Objective::Prefill { &prefill } else { &decode },
            self.more_passes(layout.capacity),
        )
    }

    fn more_passes(&self, capacity: Capacity) -> f64 {
        match self.request.objective {
            Objective::Latency | Objective::Context => 0.0,
            Objective::Prefill => self.workload.chunking(capacity.rows).1,
            Objective::Throughput => PASSES_IN_FLIGHT,
        }
    }

    pub(crate) fn footprint(&self, capacity: Capacity, target: Target) -> std::result::Result<Rc<Footprint>, String> {
        let measure = || -> std::result::Result<_, vkinfer_model::Error> {
            let blueprint = Blueprint::new(self.model, capacity, target);
            let mut before = vec![0];
            for unit in 0..self.model.unit_count() {
                before.push(before[unit] + blueprint.unit_bytes(unit)?);
            }
            let scratch = |streams, has_head| Blueprint { streams, ..blueprint }.scratch_bytes(has_head);
            let scratch =
                [[scratch(false, false)?, scratch(false, true)?], [scratch(true, false)?, scratch(true, true)?]];
            Ok(Rc::new(Footprint { before, scratch }))
        };
        let mut footprints = self.footprints.borrow_mut();
        footprints.entry((capacity, target)).or_insert_with(|| measure().map_err(|error| error.to_string())).clone()
    }

    fn cards(&self) -> Vec<usize> {
        (0..self.devices.len()).filter(|&index| !self.devices[index].is_host()).collect()
    }

    pub(crate) fn host(&self) -> Option<usize> {
        self.devices.iter().position(Device::is_host)
    }

    /// The layers that the request keeps on the host, if it says.
    fn host_layers(&self) -> Option<usize> {
        match self.request.placement {
            Placement::Cards { layers, .. } => {
                Some(self.model.layers.len().saturating_sub(layers.unwrap_or(usize::MAX)))
            }
            _ => None,
        }
    }

    /// The route, where the request leaves no choice of one.
    fn fixed_route(&self) -> Result<Option<Vec<(usize, Range<usize>)>>> {
        let (layers, cards) = (self.model.layers.len(), self.cards());
        let host =
            self.host().map(|host| (host, if cards.is_empty() { layers } else { self.host_layers().unwrap_or(0) }));
        let counts: Vec<_> = match &self.request.placement {
            Placement::Layers(counts) if counts.len() > self.devices.len() => {
                let ids: Vec<_> = self.devices.iter().map(|device| device.id.as_str()).collect();
                let problem = format!("--split has {} counts, but the devices are {}", counts.len(), ids.join(", "));
                return Err(Error::Request(format!("{problem}; name one for each with --device")));
            }
            Placement::Layers(counts) => {
                let sum = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
                if sum != layers {
                    return Err(Error::Request(format!("--split adds up to {sum} layers, but the model has {layers}")));
                }
                counts.iter().copied().enumerate().collect()
            }
            Placement::Cards { shares: Some(shares), .. } => {
                if shares.len() > cards.len() {
                    return Err(Error::Request(format!(
                        "--tensor-split has {} shares for {} cards",
                        shares.len(),
                        cards.len()
                    )));
                }
                if !shares.iter().all(|share| (0.0..=1e15).contains(share)) || shares.iter().all(|&share| share == 0.0)
                {
                    return Err(Error::Request(
                        "--tensor-split needs shares that are not negative, and not all zero".into(),
                    ));
                }
                let on_cards = layers - host.map_or(0, |(_, layers)| layers);
                host.into_iter().chain(cards.into_iter().zip(apportion(on_cards, shares))).collect()
            }
            Placement::Cards { .. } if host.is_some_and(|(_, on_host)| on_host == layers) => host.into_iter().collect(),
            Placement::Auto | Placement::Cards { .. } | Placement::Saved(_) => return Ok(None),
        };
        Ok(Some(route_of_layers(counts.into_iter())))
    }

    pub(crate) fn smallest_context(&self) -> usize {
        self.request.context.unwrap_or(USEFUL_CONTEXTS[USEFUL_CONTEXTS.len() - 1].min(self.model.context))
    }

    /// Chooses the context, and the best layout for it.
    fn choose(&self, route: Option<&[(usize, Range<usize>)]>) -> Option<Layout> {
        let trained = self.model.context.min(MAX_CONTEXT);
        let context = match self.request.context {
            None if self.request.objective == Objective::Context => Some(self.longest_context(route, trained)?),
            context => context,
        };
        if let Some(context) = context {
            return self.best(route, context, f64::INFINITY);
        }
        // Predictions for a depth and a prompt mean nothing in a context too short for them.
        let asked = (self.request.depth + self.request.prompt).next_multiple_of(CONTEXT_STEP);
        let useful = USEFUL_CONTEXTS.map(|context| context.max(asked).min(trained));
        let mut layout = useful.into_iter().find_map(|context| self.best(route, context, f64::INFINITY))?;
        for context in FREE_CONTEXTS.map(|context| context.min(trained)) {
            if context > layout.capacity.context {
                let prefill_tps = self.predict(&layout).prefill_tps;
                let longer = self.best(route, context, self.score(&layout));
                let Some(longer) = longer.filter(|longer| self.predict(longer).prefill_tps >= 0.95 * prefill_tps)
                else {
                    break;
                };
                layout = longer;
            }
        }
        Some(layout)
    }

    /// The longest context up to `limit` at which anything fits.
    pub(crate) fn longest_context(&self, route: Option<&[(usize, Range<usize>)]>, limit: usize) -> Option<usize> {
        let contexts: Vec<_> =
            (1..=limit.div_ceil(CONTEXT_STEP)).map(|steps| limit.min(steps * CONTEXT_STEP)).collect();
        contexts[..contexts.partition_point(|&context| self.fits(route, context))].last().copied()
    }

    pub(crate) fn capacity(&self, context: usize, chunk: usize) -> Capacity {
        Capacity { rows: self.request.chunk.unwrap_or(chunk).min(context), context, sequences: self.request.sequences }
    }

    pub(crate) fn fits(&self, route: Option<&[(usize, Range<usize>)]>, context: usize) -> bool {
        let capacity = self.capacity(context, CHUNKS[CHUNKS.len() - 1]);
        match route {
            Some(route) => self.check_fit(&Layout { capacity, route: route.into(), streaming: None }).is_ok(),
            None => {
                self.scenarios(capacity).any(|scenario| self.search(scenario, None).0.cheapest(Nanos::MAX).is_some())
            }
        }
    }

    fn scenarios(&self, capacity: Capacity) -> impl Iterator<Item = Scenario> {
        let has = |kind| self.devices.iter().any(|device| device.kind == kind);
        let allowed = move |scenario: &Scenario| {
            (!scenario.with_integrated || has(DeviceKind::Integrated))
                && self
                    .host_layers()
                    .map_or(!scenario.with_host || has(DeviceKind::Host), |layers| scenario.with_host == (layers > 0))
        };
        let all = [(false, false), (true, false), (false, true), (true, true)];
        all.map(|(with_host, with_integrated)| Scenario { capacity, with_host, with_integrated })
            .into_iter()
            .filter(allowed)
    }

    /// The best layout at this context, if its score is at most `to_beat`. Faster prefill breaks ties.
    fn best(&self, route: Option<&[(usize, Range<usize>)]>, context: usize, to_beat: f64) -> Option<Layout> {
        let mut capacities = CHUNKS.map(|chunk| self.capacity(context, chunk)).to_vec();
        capacities.dedup();
        let mut best: Option<(f64, f64, Layout)> = None;
        let offer = |best: &mut Option<(f64, f64, Layout)>, layout: Layout| {
            let rank = (self.score(&layout), -self.predict(&layout).prefill_tps);
            if rank.0 <= to_beat && best.as_ref().is_none_or(|best| rank < (best.0, best.1)) {
                *best = Some((rank.0, rank.1, layout));
            }
        };
        if let Some(route) = route {
            let cards: Vec<_> = route.iter().map(|(device, _)| *device).collect();
            for &capacity in &capacities {
                for streaming in [None, self.streaming(capacity, &cards)] {
                    let layout = self.without_idle_streaming(Layout { capacity, route: route.into(), streaming });
                    if self.check_fit(&layout).is_ok() {
                        offer(&mut best, layout);
                    }
                }
            }
            return best.map(|(.., layout)| layout);
        }

        // Beside host layers, a small chunk or no streaming would win a card half a layer and cost most of the
        // prefill speed. So those are tried only if prefill is the objective, or nothing else fits.
        for last_resort in [false, true] {
            let full_chunk = capacities[0];
            // Small chunks come first: they usually win a pipeline, and a good score early cuts the others short.
            for scenario in capacities.iter().rev().flat_map(|&capacity| self.scenarios(capacity)) {
                let cramped = scenario.with_host && scenario.capacity != full_chunk;
                if cramped && !last_resort && self.request.objective != Objective::Prefill {
                    continue;
                }
                let candidates: Vec<_> =
                    self.cards().into_iter().filter(|&card| self.takes_part(card, scenario)).collect();
                let streaming =
                    self.streaming(scenario.capacity, &candidates).filter(|_| scenario.with_host && !last_resort);
                if let Some(layout) = self.solve(scenario, streaming, best.as_ref().map_or(to_beat, |best| best.0)) {
                    offer(&mut best, layout);
                }
            }
            if best.is_some() || to_beat.is_finite() {
                break;
            }
        }
        best.map(|(.., layout)| layout)
    }

    fn takes_part(&self, device: usize, scenario: Scenario) -> bool {
        match self.devices[device].kind {
            DeviceKind::Card => true,
            DeviceKind::Integrated => scenario.with_integrated,
            DeviceKind::Host => scenario.with_host && self.host_layers().is_none(),
        }
    }

    /// The card among `candidates` that would stream the host's layers fastest, if that pays.
    fn streaming(&self, capacity: Capacity, candidates: &[usize]) -> Option<Streaming> {
        let host = &self.devices[self.host()?];
        let usable = candidates.iter().filter_map(|&device| {
            let card = Some(&self.devices[device]).filter(|card| card.kind == DeviceKind::Card)?;
            let fits = self.footprint(capacity, card.target).ok()?.bytes(&(0..0), true) <= card.budget();
            let from_rows = self.workload.streaming_pays_from(capacity.rows, host, card).filter(|_| fits)?;
            Some((
                (self.workload.host_products(capacity.rows, host, Some(card)), rank(card)),
                Streaming { device, from_rows },
            ))
        });
        usable.reduce(|best, other| if other.0 < best.0 { other } else { best }).map(|(_, streaming)| streaming)
    }

    fn without_idle_streaming(&self, mut layout: Layout) -> Layout {
        let head = self.model.unit_count() - 1;
        let host_has_layers =
            layout.route.iter().any(|(device, units)| self.devices[*device].is_host() && units.start < head);
        let is_second_card = |streaming: &Streaming| {
            layout.route.iter().any(|(device, _)| !self.devices[*device].is_host() && *device != streaming.device)
        };
        layout.streaming = layout
            .streaming
            .filter(|streaming| host_has_layers && !(self.request.one_card && is_second_card(streaming)));
        layout
    }

    /// A device as the scenario sees it: integrated GPUs and the host get shares of the memory that they have in common.
    fn within(&self, device: usize, scenario: Scenario) -> Device {
        let mut device = self.devices[device].clone();
        let integrated = || self.devices.iter().filter(|other| other.kind == DeviceKind::Integrated);
        if let Some(host) = self.host().filter(|_| scenario.with_integrated) {
            let pool = self.devices[host].budget();
            let share = |device: &Device| {
                device.budget().min(pool / (integrated().count() as u64 + u64::from(scenario.with_host)))
            };
            match device.kind {
                DeviceKind::Integrated => device.reserve = device.memory - share(&device),
                DeviceKind::Host => device.reserve += integrated().map(share).sum::<u64>(),
                DeviceKind::Card => {}
            }
        }
        device
    }

    /// Returns the search, and the devices of each of its classes.
    fn search(&self, scenario: Scenario, streaming: Option<Streaming>) -> (Search, Vec<Vec<usize>>) {
        let streams = |device: usize| streaming.is_some_and(|streaming| streaming.device == device);
        let taking_part = (0..self.devices.len()).filter(|&device| self.takes_part(device, scenario));
        let mut sorted: Vec<_> = taking_part.map(|index| (index, self.within(index, scenario))).collect();
        // An order that the listing does not affect, best first.
        let key = |(index, device): &(usize, Device)| (!streams(*index), rank(device));
        sorted.sort_by(|a, b| key(a).partial_cmp(&key(b)).unwrap_or(std::cmp::Ordering::Equal));
        let mut groups: Vec<(Device, Vec<usize>)> = Vec::new();
        for equal in sorted.chunk_by(|a, b| key(a) == key(b)) {
            let (device, members) = (&equal[0].1, equal.iter().map(|(index, _)| *index));
            let cards = groups.iter().filter(|(other, _)| !other.is_host()).count();
            match groups.iter_mut().rfind(|(other, _)| !other.is_host()) {
                Some((rest, others))
                    if cards > EXACT_CLASSES + usize::from(streaming.is_some()) && !device.is_host() =>
                {
                    (rest.memory, rest.reserve) = (rest.budget().min(device.budget()), 0);
                    (rest.speeds, rest.target) = (rest.speeds.worst(&device.speeds), rest.target.min(device.target));
                    others.extend(members);
                }
                _ => groups.push((device.clone(), members.collect())),
            }
        }

        let (capacity, unit_count) = (scenario.capacity, self.model.unit_count());
        let helper = streaming.map(|streaming| (&self.devices[streaming.device], streaming.from_rows));
        let class = |(device, members): (Device, Vec<usize>)| {
            let footprint = self.footprint(capacity, device.target).ok()?;
            let too_large = |start: usize, end| footprint.bytes(&(start..end), streams(members[0])) > device.budget();
            let starts: Vec<_> = (0..=unit_count).collect();
            let earliest =
                starts.iter().map(|&end| starts[..end].partition_point(|&start| too_large(start, end))).collect();
            let (decode, prefill) =
                (|| self.workload.decode(&device), || self.workload.prefill(&device, capacity.rows, helper));
            let (cost, load) = match self.request.objective {
                Objective::Latency | Objective::Context => (decode(), prefill()),
                Objective::Prefill => (prefill(), prefill()),
                Objective::Throughput => (decode(), decode()),
            };
            Some((
                Class { count: members.len().min(unit_count), is_card: !device.is_host(), earliest, cost, load },
                members,
            ))
        };
        let (classes, members) = groups.into_iter().filter_map(class).unzip();
        let units = 2 * self.host_layers().unwrap_or(0)..unit_count;
        (Search { classes, units, max_cards: if self.request.one_card { 1 } else { usize::MAX } }, members)
    }

    fn solve(&self, scenario: Scenario, streaming: Option<Streaming>, to_beat: f64) -> Option<Layout> {
        let (search, mut members) = self.search(scenario, streaming);
        let mut found = search.cheapest_pipelined(self.more_passes(scenario.capacity), to_beat)?;
        if matches!(self.request.objective, Objective::Latency | Objective::Context) {
            found = search.balance(found);
        }
        let on_host = self.host().filter(|_| search.units.start > 0).map(|host| (host, 0..search.units.start));
        let route =
            on_host.into_iter().chain(found.route.into_iter().map(|(class, units)| (members[class].remove(0), units)));
        let layout =
            self.without_idle_streaming(Layout { capacity: scenario.capacity, route: route.collect(), streaming });
        self.check_fit(&layout).ok().map(|()| layout)
    }
}

/// Sorts faster devices first, and is equal only for interchangeable ones.
fn rank(device: &Device) -> impl PartialOrd + use<> {
    (-device.speeds.weights_gbs, u64::MAX - device.budget(), device.kind, device.target, device.speeds.clone())
}
