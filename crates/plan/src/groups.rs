//! Tensor-parallel groups: which cards form one, with what shares, and whether that beats a split by layers.

use vkinfer_model::Capacity;
use vkinfer_model::program::Target;

use crate::error::{Error, Result};
use crate::layout::{Route, route_of_layers};
use crate::manual::check_shares;
use crate::planner::longest_context;
use crate::prefix_sums::earliest_starts;
use crate::search::Class;
use crate::{DeviceKind, Group, Grouping, Layout, Objective, Placement, Plan, Planner, Prediction};

/// A group's time counts as this much longer, since an all-reduce's time is known less well than a layer's.
pub(crate) const GROUP_MARGIN: f64 = 1.05;
const MAX_RANKS: usize = 16;
/// Of the groups that could win, this many of the fastest are tried against the cards' memory.
const MAX_TRIED: usize = 6;
/// The largest of a group's weights.
const WEIGHT_SCALE: f64 = 1000.0;
/// How many times shares are moved off ranks that are too full.
const MAX_REBALANCES: usize = 6;
/// How full they are then meant to be, since shares are whole heads and quantisation blocks.
const HEADROOM: f64 = 0.99;

/// The best plan with tensor-parallel groups, against the best without.
#[derive(Clone, Debug)]
pub struct Comparison {
    pub members: usize,
    pub grouped: Prediction,
    pub by_layers: Option<Prediction>,
    pub exchange_us: f64,
    /// The all-reduce time below which groups decode faster, allowing for `GROUP_MARGIN`.
    pub break_even_us: Option<f64>,
    /// Whether what they lose on the prompt outweighs what they gain on a typical answer.
    pub delays_requests: bool,
}

fn weights(shares: &[f64]) -> Vec<u32> {
    let largest = shares.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    shares.iter().map(|share| (share / largest * WEIGHT_SCALE).ceil() as u32).collect()
}

impl Planner<'_> {
    fn group(&self, cards: &[usize]) -> Group {
        let rates = Vec::from_iter(cards.iter().map(|&card| self.workload.reading_rate(&self.devices[card])));
        Group { ranks: cards.into(), weights: weights(&rates) }
    }

    fn alone(&self, group: Group, capacity: Capacity) -> Layout {
        let route = vec![(group.ranks[0], 0..self.model.block_count())];
        Layout { groups: vec![group], ..Layout::new(capacity, route) }
    }

    /// Moves shares off ranks that are too full, for as long as the others have room.
    fn fitted(&self, layout: Layout) -> Option<Layout> {
        // Near the limit, whole heads can make rebalancing step over the few shares that fit.
        let by_memory = |group: &Group| {
            let budgets = Vec::from_iter(group.ranks.iter().map(|&card| self.devices[card].budget() as f64));
            Group { weights: weights(&budgets), ..group.clone() }
        };
        let second = Layout { groups: layout.groups.iter().map(by_memory).collect(), ..layout.clone() };
        let is_other = second != layout;
        self.rebalanced_until_it_fits(layout).or_else(|| is_other.then(|| self.rebalanced_until_it_fits(second))?)
    }

    fn rebalanced_until_it_fits(&self, mut layout: Layout) -> Option<Layout> {
        for _ in 0..MAX_REBALANCES {
            if self.check_fit(&layout).is_ok() {
                return Some(layout);
            }
            let rebalanced = layout.groups.iter().map(|group| self.rebalanced(&layout, group));
            layout.groups = rebalanced.collect::<Option<_>>()?;
        }
        None
    }

    fn rebalanced(&self, layout: &Layout, group: &Group) -> Option<Group> {
        let ranges = [layout.blocks_of(group.ranks[0])?.clone()];
        let (mut loads, mut rooms) = (Vec::new(), Vec::new());
        for &card in &group.ranks {
            let (bytes, scratch) = self.stage_bytes(layout, card, &ranges).ok()?;
            loads.push((bytes - scratch) as f64);
            rooms.push(self.devices[card].budget().saturating_sub(scratch) as f64);
        }
        let total: f64 = loads.iter().sum();
        // Ranks with room all grow by one factor, until they have taken what the others shed.
        let factor = |rank: usize, growth: f64| growth.min(HEADROOM * rooms[rank] / loads[rank].max(1.0));
        let held = |growth: f64| (0..loads.len()).map(|rank| loads[rank] * factor(rank, growth)).sum::<f64>();
        let growth = (0..64).fold(1.0, |growth, _| growth * total / held(growth).max(1.0));
        let shares = (0..loads.len()).map(|rank| f64::from(group.weights[rank]) * factor(rank, growth));
        (total <= rooms.iter().sum()).then(|| Group { weights: weights(&Vec::from_iter(shares)), ..group.clone() })
    }

    /// The cards that may join a group, fastest first.
    fn joiners(&self) -> Vec<usize> {
        let may_join = |&card: &usize| self.devices[card].kind == DeviceKind::Card && self.devices[card].budget() > 0;
        let mut cards = Vec::from_iter(self.cards().into_iter().filter(may_join));
        let key = |&card: &usize| (-self.workload.reading_rate(&self.devices[card]), self.devices[card].speed_order());
        cards.sort_by(|a, b| key(a).partial_cmp(&key(b)).unwrap_or(std::cmp::Ordering::Equal));
        cards
    }

    /// For each card, the fastest few of those in its machine whose all-reduce is no slower than its own.
    fn candidates(&self) -> Vec<Group> {
        let (cards, mut all) = (self.joiners(), Vec::new());
        let all_reduce = |card: usize| self.workload.all_reduce(&self.devices[card], 1);
        for &last in &cards {
            let peers = cards.iter().filter(|&&card| {
                self.devices[card].rank == self.devices[last].rank && all_reduce(card) <= all_reduce(last)
            });
            let peers = Vec::from_iter(peers.copied().take(MAX_RANKS));
            all.extend((2..=peers.len()).map(|count| peers[..count].to_vec()));
        }
        all.iter_mut().for_each(|cards| cards.sort_unstable());
        all.sort();
        all.dedup();
        all.iter().map(|cards| self.group(cards)).collect()
    }

    /// The best layout with groups whose score is at most `to_beat`, and whose request takes under `seconds`.
    pub(crate) fn best_grouped(&self, context: usize, to_beat: f64, seconds: f64) -> Option<Layout> {
        let is_free = matches!(self.request.placement, Placement::Auto)
            && self.request.host_experts.is_none_or(|layers| layers == 0)
            && self.model.obstacle_to_sharding().is_none();
        if self.request.grouping != Grouping::IfFaster || !is_free || self.request.objective == Objective::Throughput {
            return None;
        }
        let capacities = self.capacities(context);
        let room = |cards: &[usize]| cards.iter().map(|&card| self.devices[card].budget()).sum::<u64>();
        let needed = self.footprint(capacities[0], Target::Host).ok()?.before[self.model.block_count()];
        if room(&self.cards()) < needed {
            return None;
        }
        let measure = |layout: &Layout| {
            let score = self.score(layout);
            (score <= to_beat).then(|| if self.is_for_requests() { self.request_seconds(layout) } else { score })
        };
        // With no limit to its memory, a group does best alone.
        let bounded = |group: Group| Some((measure(&self.alone(group.clone(), capacities[0]))?, group));
        let mut candidates = Vec::from_iter(self.candidates().into_iter().filter_map(bounded));
        candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut least, mut best) = (seconds, None);
        for (bound, group) in candidates.into_iter().take(MAX_TRIED) {
            if bound >= least {
                break;
            }
            let at = |&capacity: &Capacity| self.fitted(self.alone(group.clone(), capacity));
            // Finding that a group does not fit takes longest, so it is found once, with the smallest chunk.
            let holds_all = room(&group.ranks) >= needed && capacities.last().and_then(at).is_some();
            let alone = capacities.iter().filter(|_| holds_all).find_map(at);
            let has_others = group.ranks.len() < self.cards().len();
            let found = alone.or_else(|| {
                capacities.iter().rev().filter(|_| has_others).find_map(|&capacity| self.pipeline(&group, capacity))
            });
            if let Some(layout) = found.filter(|layout| !layout.groups.is_empty())
                && let Some(measured) = measure(&layout).filter(|&measured| measured < least)
            {
                (least, best) = (measured, Some(layout));
            }
        }
        best
    }

    /// A group that cannot hold the model, followed by single cards or by each machine's other cards as a group.
    fn pipeline(&self, first: &Group, capacity: Capacity) -> Option<Layout> {
        let mut others = self.joiners();
        others.retain(|card| !first.ranks.contains(card));
        others.sort_by_key(|&card| self.devices[card].rank);
        let machines = others
            .chunk_by(|&a, &b| self.devices[a].rank == self.devices[b].rank)
            .flat_map(|cards| cards.chunks(MAX_RANKS));
        let all =
            [first.clone()].into_iter().chain(machines.filter(|cards| cards.len() > 1).map(|cards| self.group(cards)));
        let mut choices = vec![vec![first.clone()], all.collect()];
        choices.dedup();
        let layouts = choices.into_iter().filter_map(|groups| {
            let scenario = self.scenarios(capacity, 0).next().filter(|scenario| !scenario.with_host)?;
            let (mut search, mut members) = self.search(scenario, None);
            for (class, cards) in search.classes.iter_mut().zip(&mut members) {
                cards.retain(|card| groups.iter().all(|group| !group.ranks.contains(card)));
                class.count = class.count.min(cards.len());
            }
            for group in &groups {
                search.classes.push(self.class(group, capacity)?);
                members.push(vec![group.ranks[0]]);
            }
            self.solve_with((search, members), scenario, None, groups, f64::INFINITY)
        });
        layouts.min_by(|a, b| self.score(a).total_cmp(&self.score(b)))
    }

    fn class(&self, group: &Group, capacity: Capacity) -> Option<Class> {
        let shard = |(rank, &index): (usize, &usize)| {
            let device = &self.devices[index];
            Some((self.footprint_of(capacity, device.target, Some((group, rank))).ok()?, device.budget()))
        };
        let shards = group.ranks.iter().enumerate().map(shard).collect::<Option<Vec<_>>>()?;
        let too_large = |start: usize, end| {
            shards.iter().any(|(footprint, budget)| footprint.bytes(&(start..end), false) > *budget)
        };
        let earliest = earliest_starts(self.model.block_count(), too_large);
        let (workload, first, rows) = (&self.workload, group.ranks[0], self.workload.chunking(capacity.rows).0);
        let load = || {
            workload.of_place(self.devices, first, Some(group), rows, |device| {
                workload.prefill(device, capacity.rows, None)
            })
        };
        let cost = match self.request.objective {
            Objective::Prefill => load(),
            _ => workload.of_place(self.devices, first, Some(group), 1, |device| workload.decode(device)),
        };
        Some(Class { count: 1, is_card: true, earliest, cost, load: load() })
    }

    /// The groups and the route that the user asks for, and whether the shares are left to the planner.
    fn given_groups(&self) -> Result<(Vec<Group>, Route, bool)> {
        let (all, layers) = (
            Vec::from_iter((0..self.devices.len()).filter(|&index| self.devices[index].memory > 0)),
            self.model.layers.len(),
        );
        let refuse = |problem: &str| Err(Error::Request(format!("--split-mode tensor {problem}")));
        let (counts, shares) = match &self.request.placement {
            _ if self.request.host_experts.is_some_and(|layers| layers > 0) => {
                return refuse("cannot be used with --n-cpu-moe");
            }
            Placement::Cards { layers: Some(given), .. } if *given < layers => {
                return refuse("cannot leave layers to the CPU; leave out --n-gpu-layers");
            }
            Placement::Cards { shares: Some(shares), .. } if shares.len() != all.len() => {
                return refuse(&format!("needs a share for each of its {} devices", all.len()));
            }
            Placement::Cards { shares, .. } => (vec![layers], shares.as_ref()),
            Placement::Layers(counts)
                if counts.len() == all.len() || !all.len().is_multiple_of(counts.len()) || counts.contains(&0) =>
            {
                return refuse(
                    "takes --split as the layers of equal groups of two or more devices; --tensor-split sets one group's shares",
                );
            }
            Placement::Layers(counts) => (self.check_sum(counts).map(|()| counts.clone())?, None),
            Placement::Auto | Placement::Saved(_) => (vec![layers], None),
        };
        let mut groups =
            Vec::from_iter(all.chunks(all.len().div_ceil(counts.len()).max(1)).map(|cards| self.group(cards)));
        if let Some(shares) = shares {
            check_shares(shares)?;
            (groups[0].ranks, groups[0].weights) =
                all.iter().zip(weights(shares)).filter(|(_, weight)| *weight > 0).unzip();
        }
        let route = route_of_layers(groups.iter().map(|group| group.ranks[0]).zip(counts));
        route.iter().try_for_each(|(_, blocks)| self.check_cut(blocks.end))?;
        groups.retain(|group| group.ranks.len() > 1);
        Ok((groups, route, shares.is_none()))
    }

    pub(crate) fn forced_groups(&self) -> Result<Layout> {
        let (groups, route, may_rebalance) = self.given_groups()?;
        let given = |capacity| Layout { groups: groups.clone(), ..Layout::new(capacity, route.clone()) };
        let at = |capacity| match may_rebalance {
            true => self.fitted(given(capacity)),
            false => Some(given(capacity)).filter(|layout| self.check_fit(layout).is_ok()),
        };
        let best = |context, shorter: Option<&Layout>| {
            let to_beat = shorter.map_or(f64::INFINITY, |layout| self.score(layout));
            self.capacities(context).into_iter().find_map(at).filter(|layout| self.score(layout) <= to_beat)
        };
        let fits = |context| at(self.least_capacity(context)).is_some();
        self.choose(best, fits).ok_or_else(|| {
            let context = self.smallest_context();
            let problem = self.check_fit(&given(self.least_capacity(context))).err().map(|error| error.to_string());
            let remedy = longest_context(context, fits)
                .map_or("try --split-mode auto".into(), |context| format!("-c {context} would fit"));
            Error::NoFit(format!("the model does not fit: {}; {remedy}", problem.unwrap_or_default()))
        })
    }

    /// `None` if no group was there to be chosen.
    pub(crate) fn compare_groups(&self, plan: &Plan) -> Option<Comparison> {
        let context = plan.layout.capacity.context;
        let (grouped, by_layers) = match plan.layout.groups[..] {
            [] => (self.best_grouped(context, f64::INFINITY, f64::INFINITY)?, Some(plan.layout.clone())),
            _ => (plan.layout.clone(), self.best(None, context, self.expert_counts(), f64::INFINITY)),
        };
        let cards = || grouped.groups.iter().flat_map(|group| &group.ranks);
        let exchange_us =
            cards().map(|&card| self.workload.all_reduce(&self.devices[card], 1) / 1e3).fold(0.0, f64::max);
        let blocks = grouped.groups.iter().filter_map(|group| grouped.blocks_of(group.ranks[0])).cloned().flatten();
        let (all_reduces, predicted) =
            (blocks.map(|block| self.workload.all_reduces(block)).sum::<usize>(), self.predict(&grouped));
        let other = by_layers.as_ref().map(|layout| self.predict(layout));
        let slack_us = |other: Prediction| 1e6 / other.decode_tps / GROUP_MARGIN - 1e6 / predicted.decode_tps;
        Some(Comparison {
            members: cards().count(),
            grouped: predicted,
            by_layers: other,
            exchange_us,
            break_even_us: other.map(|other| (exchange_us + slack_us(other) / all_reduces as f64).max(0.0)),
            delays_requests: self.is_for_requests()
                && by_layers.is_some_and(|other| self.request_seconds(&grouped) > self.request_seconds(&other)),
        })
    }
}
