//! Sets up one search: which devices take part, in which classes, and which card streams.

use vkinfer_model::Capacity;

use crate::prefix_sums::earliest_starts;
use crate::search::{Class, Cut, Search};
use crate::{Device, DeviceKind, Group, HostExperts, Layout, Objective, Planner, Streaming};

/// The search is exact for this many different cards. Any more are taken to be as bad as the worst of them.
const EXACT_CLASSES: usize = 8;

/// One set of choices within which the search is exact.
#[derive(Clone, Copy)]
pub(crate) struct Scenario {
    pub capacity: Capacity,
    pub with_host: bool,
    pub host_experts: Option<HostExperts>,
    with_integrated: bool,
}

impl Planner<'_> {
    /// With the experts of this many layers on the host.
    pub(crate) fn scenarios(&self, capacity: Capacity, layers: usize) -> impl Iterator<Item = Scenario> {
        let (has, host_experts) = (|kind| self.present().any(|device| device.kind == kind), self.host_experts(layers));
        // Experts free the most memory for the time that they cost, so whole layers follow only once all are there.
        let may_take_layers =
            self.request.may_spill && has(DeviceKind::Host) && (layers == 0 || layers == *self.expert_counts().end());
        let allowed = move |scenario: &Scenario| {
            (!scenario.with_integrated || has(DeviceKind::Integrated))
                && self
                    .host_layers()
                    .map_or(!scenario.with_host || may_take_layers, |layers| scenario.with_host == (layers > 0))
        };
        let all = [(false, false), (true, false), (false, true), (true, true)];
        all.map(|(with_host, with_integrated)| Scenario { capacity, with_host, host_experts, with_integrated })
            .into_iter()
            .filter(allowed)
    }

    fn present(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().enumerate().filter(|(index, _)| !self.left_out.contains(index)).map(|(_, device)| device)
    }

    pub(crate) fn takes_part(&self, device: usize, scenario: Scenario) -> bool {
        match self.devices[device].kind {
            _ if self.left_out.contains(&device) => false,
            DeviceKind::Card => true,
            DeviceKind::Integrated => scenario.with_integrated,
            DeviceKind::Host => scenario.with_host && self.host_layers().is_none(),
        }
    }

    /// The card among `candidates` that would stream the host's layers fastest, if that pays.
    pub(crate) fn streaming(&self, capacity: Capacity, candidates: &[usize]) -> Option<Streaming> {
        let host = &self.devices[self.host()?];
        let usable = candidates.iter().filter_map(|&device| {
            let card = Some(&self.devices[device]).filter(|card| card.kind == DeviceKind::Card && card.rank == 0)?;
            let fits = self.footprint(capacity, card.target).ok()?.bytes(&(0..0), true) <= card.budget();
            let from_rows = self.workload.streaming_pays_from(capacity.rows, host, card).filter(|_| fits)?;
            Some((
                (self.workload.host_matmuls(capacity.rows, host, Some(card)), card.speed_order()),
                Streaming { device, from_rows },
            ))
        });
        usable.reduce(|best, other| if other.0 < best.0 { other } else { best }).map(|(_, streaming)| streaming)
    }

    /// Drops streaming and visits to the host's experts where they would never occur.
    pub(crate) fn simplified(&self, mut layout: Layout) -> Layout {
        let (output_layer, legs) = (self.model.block_count() - 1, layout.legs(self.model));
        layout.host_experts = layout.host_experts.filter(|_| legs != layout.route);
        let host_has_layers =
            legs.iter().any(|(device, blocks)| self.devices[*device].is_host() && blocks.start < output_layer);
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
        let integrated = || self.present().filter(|other| other.kind == DeviceKind::Integrated);
        if let Some(pool) = device.pool.filter(|_| scenario.with_integrated) {
            let sharers =
                integrated().count() as u64 + u64::from(scenario.with_host || scenario.host_experts.is_some());
            let share = |device: &Device| device.budget().min(device.pool.unwrap_or(pool) / sharers);
            let budget =
                if device.is_host() { pool.saturating_sub(integrated().map(share).sum()) } else { share(&device) };
            device.reserve = device.memory - budget.min(device.budget());
        }
        device
    }

    /// For each block, whether it is among the host's experts.
    pub(crate) fn moved_blocks(&self, host_experts: Option<HostExperts>) -> Vec<bool> {
        let mut is_moved = vec![false; self.model.block_count()];
        host_experts.iter().flat_map(|experts| experts.blocks(self.model)).for_each(|block| is_moved[block] = true);
        is_moved
    }

    /// Returns the search, and the devices of each of its classes.
    pub(crate) fn search(&self, scenario: Scenario, streaming: Option<Streaming>) -> (Search, Vec<Vec<usize>>) {
        let streams = |device: usize| streaming.is_some_and(|streaming| streaming.device == device);
        let taking_part = (0..self.devices.len()).filter(|&device| self.takes_part(device, scenario));
        let mut sorted: Vec<_> = taking_part.map(|index| (index, self.within(index, scenario))).collect();
        // An order that the listing does not affect, best first.
        let key = |(index, device): &(usize, Device)| (!streams(*index), device.speed_order());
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

        let (capacity, block_count) = (scenario.capacity, self.model.block_count());
        let helper = streaming.map(|streaming| (&self.devices[streaming.device], streaming.from_rows));
        let is_moved = self.moved_blocks(scenario.host_experts);
        let decode = |device: &Device| self.workload.decode(device);
        let prefill = |device: &Device| self.workload.prefill(device, capacity.rows, helper);
        let on_host = scenario.host_experts.map(|experts| match self.request.objective {
            Objective::Prefill => prefill(&self.devices[experts.device]),
            _ => decode(&self.devices[experts.device]),
        });
        let class = |(device, members): (Device, Vec<usize>)| {
            let whole = self.footprint(capacity, device.target).ok()?;
            let footprint = whole.without(&is_moved);
            let experts = if device.is_host() { whole.before[block_count] - footprint.before[block_count] } else { 0 };
            let too_large =
                |start: usize, end| experts + footprint.bytes(&(start..end), streams(members[0])) > device.budget();
            let earliest = earliest_starts(block_count, too_large);
            let (cost, load) = match (self.request.objective, on_host.as_ref().filter(|_| !device.is_host())) {
                (Objective::Prefill, Some(host)) => (prefill(&device).with_visits(host, &is_moved), decode(&device)),
                (Objective::Prefill, None) if is_moved.contains(&true) => (prefill(&device), decode(&device)),
                (Objective::Prefill, None) => self.workload.prompt_terms(&device, capacity.rows, helper),
                (_, Some(host)) => {
                    let alone = decode(&device);
                    (alone.with_visits(host, &is_moved), alone)
                }
                (Objective::Latency | Objective::Context, None) => (decode(&device), prefill(&device)),
                (Objective::Throughput, None) => (decode(&device), decode(&device)),
            };
            Some((
                Class { count: members.len().min(block_count), is_card: !device.is_host(), earliest, cost, load },
                members,
            ))
        };
        let (classes, members) = groups.into_iter().filter_map(class).unzip();
        let blocks = 2 * self.host_layers().unwrap_or(0)..block_count;
        let cut = |block: usize| match block.checked_sub(1) {
            // A cut before a visit to the host is the same as one after it.
            _ if is_moved.get(block) == Some(&true) || self.parts_a_shared_cache(block) => Cut::Forbidden,
            Some(last) if is_moved[last] => Cut::Paid,
            _ => Cut::Usual,
        };
        (
            Search {
                classes,
                blocks,
                cuts: (0..=block_count).map(cut).collect(),
                max_cards: if self.request.one_card { 1 } else { usize::MAX },
            },
            members,
        )
    }

    pub(crate) fn solve(&self, scenario: Scenario, streaming: Option<Streaming>, to_beat: f64) -> Option<Layout> {
        self.solve_with(self.search(scenario, streaming), scenario, streaming, Vec::new(), to_beat)
    }

    /// Each of `groups` is a class of the search, under its first rank.
    pub(crate) fn solve_with(
        &self,
        (search, mut members): (Search, Vec<Vec<usize>>),
        scenario: Scenario,
        streaming: Option<Streaming>,
        mut groups: Vec<Group>,
        to_beat: f64,
    ) -> Option<Layout> {
        let found = match (scenario.host_experts, self.request.objective) {
            // Nothing overlaps, so only the sum counts.
            (Some(_), _) => search.cheapest()?,
            (None, Objective::Latency | Objective::Context) => search.balance(search.cheapest_pipelined(0.0, to_beat)?),
            (None, _) => search.cheapest_pipelined(self.more_passes(scenario.capacity), to_beat)?,
        };
        let on_host = self.host().filter(|_| search.blocks.start > 0).map(|host| (host, 0..search.blocks.start));
        let route = on_host
            .into_iter()
            .chain(found.route.into_iter().map(|(class, blocks)| (members[class].remove(0), blocks)));
        let route = Vec::from_iter(route);
        let Scenario { capacity, host_experts, .. } = scenario;
        groups.retain(|group| route.iter().any(|(device, _)| *device == group.ranks[0]));
        let layout = self.simplified(Layout { groups, host_experts, streaming, ..Layout::new(capacity, route) });
        self.check_fit(&layout).ok().map(|()| layout)
    }
}
