//! The exact search: which devices, in what order, with which ranges.
//!
//! A state is how many devices of each class are used and how many blocks they hold. Bytes and times add up along a
//! range, so each class extends a state through a sliding window, in time linear in the blocks.

use std::collections::VecDeque;
use std::ops::Range;

use crate::cost::{Nanos, Times, pipelined};
use crate::prefix_sums::{earliest_starts, prefix_sums};

const UNREACHED: i64 = i64::MAX;

/// Devices that are interchangeable.
pub(crate) struct Class {
    pub count: usize,
    pub is_card: bool,
    /// For each end of a range, the first start whose bytes fit.
    pub earliest: Vec<usize>,
    /// What is summed along the route.
    pub cost: Times,
    /// What a limit on any one stage applies to.
    pub load: Times,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cut {
    Usual,
    Forbidden,
    /// The token comes from the host's experts, so the hop is already paid for.
    Paid,
}

pub(crate) struct Search {
    pub classes: Vec<Class>,
    /// The blocks to place.
    pub blocks: Range<usize>,
    /// For each block, and for the end, what a cut before it is.
    pub cuts: Vec<Cut>,
    pub max_cards: usize,
}

#[derive(Clone)]
pub(crate) struct Found {
    /// Classes and their blocks, in order.
    pub route: Vec<(usize, Range<usize>)>,
    pub cost: Nanos,
    pub heaviest: Nanos,
}

impl Search {
    pub fn cheapest(&self) -> Option<Found> {
        self.cheapest_up_to(Nanos::MAX, Nanos::MAX)
    }

    /// For each start, a bound on the cost of the blocks from there on: that of each on the device where it costs least.
    fn least_remaining(&self) -> Vec<i64> {
        let least = |block| self.classes.iter().map(|class| class.cost.block(block)).min().unwrap_or(0);
        let before = prefix_sums((0..self.blocks.end).map(least));
        before.iter().map(|sum| (before[self.blocks.end] - sum) as i64).collect()
    }

    /// The route of least cost in which no stage's load exceeds `limit`, if it costs no more than `most`.
    fn cheapest_up_to(&self, most: Nanos, limit: Nanos) -> Option<Found> {
        let width = self.blocks.end + 1;
        let mut strides = vec![1];
        for (index, class) in self.classes.iter().enumerate() {
            strides.push(strides[index] * (class.count + 1));
        }
        let states = strides[self.classes.len()];
        let windows: Vec<_> = self.classes.iter().map(|class| class.windows(limit)).collect();
        // By state and end: the least cost, and the class and start of the last range.
        let (mut costs, mut last) = (vec![UNREACHED; states * width], vec![(0u16, 0u16); states * width]);
        costs[self.blocks.start] = 0;
        let (remaining, too_dear) = (self.least_remaining(), most.min(UNREACHED as Nanos - 1) as i64 + 1);
        let (mut queue, mut best) = (VecDeque::<(usize, i64)>::new(), (too_dear, 0));

        for state in 0..states {
            let (from, later) = costs[state * width..].split_at_mut(width);
            best = best.min((from[self.blocks.end], state));
            let may_win = |&start: &usize| from[start] < best.0 - remaining[start];
            let Some(first) = (0..self.blocks.end).find(may_win) else { continue };
            let furthest = (0..self.blocks.end).rfind(may_win).unwrap_or(first);
            let used = |index: usize| state / strides[index] % (self.classes[index].count + 1);
            let cards: usize = (0..self.classes.len()).filter(|&index| self.classes[index].is_card).map(used).sum();
            for (index, class) in self.classes.iter().enumerate() {
                if used(index) == class.count || class.is_card && cards == self.max_cards {
                    continue;
                }
                let to = &mut later[(strides[index] - 1) * width..][..width];
                let last = &mut last[(state + strides[index]) * width..][..width];
                queue.clear();
                for end in first + 1..width {
                    let start = end - 1;
                    if may_win(&start) {
                        let hop = match start {
                            0 => class.cost.first_hop,
                            _ if self.cuts[start] == Cut::Paid => 0,
                            _ => class.cost.hop,
                        };
                        let key = from[start] + hop as i64 - class.cost.before[start] as i64;
                        while queue.back().is_some_and(|&(_, other)| other >= key) {
                            queue.pop_back();
                        }
                        queue.push_back((start, key));
                    }
                    // Only the empty state starts at block 0, and it starts nowhere else.
                    let earliest = windows[index][usize::from(first == 0)][end];
                    while queue.front().is_some_and(|&(start, _)| start < earliest) {
                        queue.pop_front();
                    }
                    match queue.front() {
                        Some(_) if self.cuts[end] == Cut::Forbidden => {}
                        Some(&(start, key)) if key + (class.cost.before[end] as i64) < to[end] => {
                            (to[end], last[end]) = (key + class.cost.before[end] as i64, (index as u16, start as u16));
                        }
                        None if end > furthest => break,
                        _ => {}
                    }
                }
            }
        }

        let (cost, mut state) = Some(best).filter(|best| best.0 < too_dear)?;
        let (mut route, mut end) = (Vec::new(), self.blocks.end);
        while state != 0 {
            let (class, start) = last[state * width + end];
            route.insert(0, (usize::from(class), usize::from(start)..end));
            (state, end) = (state - strides[usize::from(class)], start.into());
        }
        let heaviest = route.iter().map(|(class, blocks)| self.classes[*class].load.visit(blocks)).max()?;
        Some(Found { route, cost: cost as Nanos, heaviest })
    }

    /// The route that minimises `cost + more_passes * heaviest`, if that is at most `to_beat`.
    ///
    /// The least cost only falls as the limit rises, which bounds the total over a whole interval of limits.
    pub fn cheapest_pipelined(&self, more_passes: f64, mut to_beat: f64) -> Option<Found> {
        let total = |found: &Found| pipelined([(found.cost, found.heaviest)], more_passes);
        let mut best = None;
        // Limits not yet ruled out, a bound on their cost, and whether to try their middle or their top next.
        let mut open = vec![(0..Nanos::MAX, 0, false)];
        while let Some((mut limits, least_cost, halve)) = open.pop() {
            if more_passes > 0.0 {
                limits.end = limits.end.min((((to_beat - least_cost as f64) / more_passes) as Nanos).saturating_add(2));
            }
            if limits.is_empty() {
                continue;
            }
            let limit = if halve { limits.start.midpoint(limits.end - 1) } else { limits.end - 1 };
            // The top is tried now and then, because only that can close an interval without halving it to nothing.
            open.push((limit + 1..limits.end, least_cost, false));
            let Some(found) = self.cheapest_up_to(to_beat as Nanos, limit) else { continue };
            if more_passes > 0.0 {
                open.push((limits.start..found.heaviest, found.cost, true));
            }
            if total(&found) < to_beat || best.is_none() && total(&found) == to_beat {
                (to_beat, best) = (total(&found), Some(found));
            }
        }
        best
    }

    /// Of the routes as cheap as `found`, one whose heaviest stage is within 1% of the lightest possible.
    pub fn balance(&self, mut found: Found) -> Found {
        let (mut too_low, mut limit) = (0, found.heaviest.saturating_sub(1));
        while found.heaviest - too_low > found.heaviest / 100 + 1 {
            match self.cheapest_up_to(found.cost, limit) {
                Some(other) => found = other,
                None => too_low = limit,
            }
            limit = too_low.midpoint(found.heaviest);
        }
        found
    }
}

impl Class {
    /// For each end of a range, the first start that fits both memory and `limit`: after a hop, and as the first stage.
    fn windows(&self, limit: Nanos) -> [Vec<usize>; 2] {
        let before = &self.load.before;
        [self.load.hop, self.load.first_hop].map(|hop| {
            let too_large = |start, end: usize| start < self.earliest[end] || before[end] - before[start] + hop > limit;
            earliest_starts(before.len() - 1, too_large)
        })
    }
}
