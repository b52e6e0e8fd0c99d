use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use vkinfer_model::Capacity;
use vkinfer_model::program::{Blueprint, Sizes, Target};
use vkinfer_model::tensor_parallel::Division;

use crate::prefix_sums::prefix_sums;
use crate::{Group, Planner};

/// The bytes of a model on one kind of device at one capacity.
pub(crate) struct Footprint {
    /// Prefix sums: the total of all blocks before each index.
    pub before: Vec<u64>,
    /// By whether the device streams, then whether it has the output layer.
    pub scratch: [[u64; 2]; 2],
}

impl Footprint {
    pub fn block_bytes(&self, blocks: &Range<usize>) -> u64 {
        self.before[blocks.end] - self.before[blocks.start]
    }

    /// For a device whose last range has this end.
    pub fn scratch_bytes(&self, end: usize, streams: bool) -> u64 {
        self.scratch[usize::from(streams)][usize::from(end == self.before.len() - 1)]
    }

    pub fn bytes(&self, blocks: &Range<usize>, streams: bool) -> u64 {
        self.scratch_bytes(blocks.end, streams) + self.block_bytes(blocks)
    }

    /// As if the moved blocks took no room.
    pub fn without(&self, is_moved: &[bool]) -> Footprint {
        let bytes = |block: usize| if is_moved[block] { 0 } else { self.block_bytes(&(block..block + 1)) };
        Footprint { before: prefix_sums((0..is_moved.len()).map(bytes)), ..*self }
    }
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Holding {
    Whole,
    /// A rank, and its group's weights.
    Shard(usize, Vec<u32>),
    CachedExperts(usize),
}

/// What has been worked out so far.
#[derive(Default)]
pub(crate) struct Footprints {
    measured: HashMap<(Capacity, Target, Holding), Result<Rc<Footprint>, String>>,
    /// By a group's weights.
    divisions: HashMap<Vec<u32>, Division>,
}

fn measure(blueprint: Blueprint) -> Result<Rc<Footprint>, String> {
    let Sizes { blocks, scratch } = blueprint.sizes().map_err(|error| error.to_string())?;
    Ok(Rc::new(Footprint { before: prefix_sums(blocks.into_iter()), scratch }))
}

impl Planner<'_> {
    pub(crate) fn footprint(&self, capacity: Capacity, target: Target) -> Result<Rc<Footprint>, String> {
        self.footprint_of(capacity, target, None)
    }

    /// As if every layer held only so many of its experts.
    pub(crate) fn cached_footprint(
        &self,
        capacity: Capacity,
        target: Target,
        cached_experts: usize,
    ) -> Result<Rc<Footprint>, String> {
        let measured = || measure(Blueprint { cached_experts, ..Blueprint::new(self.model, capacity, target) });
        let key = (capacity, target, Holding::CachedExperts(cached_experts));
        self.footprints.borrow_mut().measured.entry(key).or_insert_with(measured).clone()
    }

    /// Of the whole model, or of a rank's shard.
    pub(crate) fn footprint_of(
        &self,
        capacity: Capacity,
        target: Target,
        rank: Option<(&Group, usize)>,
    ) -> Result<Rc<Footprint>, String> {
        let Footprints { measured, divisions } = &mut *self.footprints.borrow_mut();
        let measure_share = || {
            let share = rank.map(|(group, rank)| {
                let division = divisions.entry(group.weights.clone()).or_insert_with(|| group.division(self.model));
                division.shard(self.model, rank)
            });
            measure(Blueprint::new(share.as_ref().unwrap_or(self.model), capacity, target))
        };
        let key = (
            capacity,
            target,
            rank.map_or(Holding::Whole, |(group, rank)| Holding::Shard(rank, group.weights.clone())),
        );
        measured.entry(key).or_insert_with(measure_share).clone()
    }
}
