use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use vkinfer_model::program::{Blueprint, Sizes, Target};
use vkinfer_model::{Capacity, Model};

use crate::{Group, Planner};

/// The bytes of a model on one kind of device at one capacity.
pub(crate) struct Footprint {
    /// The sum of all units before each index.
    pub before: Vec<u64>,
    /// By whether the device streams, then whether it has the head.
    pub scratch: [[u64; 2]; 2],
}

impl Footprint {
    pub fn block_bytes(&self, units: &Range<usize>) -> u64 {
        self.before[units.end] - self.before[units.start]
    }

    /// For a device whose last range has this end.
    pub fn scratch_bytes(&self, end: usize, streams: bool) -> u64 {
        self.scratch[usize::from(streams)][usize::from(end == self.before.len() - 1)]
    }

    pub fn bytes(&self, units: &Range<usize>, streams: bool) -> u64 {
        self.scratch_bytes(units.end, streams) + self.block_bytes(units)
    }

    /// As if these units, which are in order, took no room.
    pub fn without(&self, units: &[usize]) -> Footprint {
        let mut before = vec![0];
        for unit in 0..self.before.len() - 1 {
            before.push(
                before[unit] + if units.binary_search(&unit).is_ok() { 0 } else { self.block_bytes(&(unit..unit + 1)) },
            );
        }
        Footprint { before, ..*self }
    }
}

/// Also by a member's place and its group's weights.
pub(crate) type Footprints = HashMap<(Capacity, Target, Option<(usize, Vec<u32>)>), Result<Rc<Footprint>, String>>;

fn measure(model: &Model, capacity: Capacity, target: Target) -> Result<Rc<Footprint>, vkinfer_model::Error> {
    let Sizes { blocks, scratch } = Blueprint::new(model, capacity, target).sizes()?;
    let mut before = vec![0];
    blocks.iter().for_each(|bytes| before.push(before[before.len() - 1] + bytes));
    Ok(Rc::new(Footprint { before, scratch }))
}

impl Planner<'_> {
    pub(crate) fn footprint(&self, capacity: Capacity, target: Target) -> Result<Rc<Footprint>, String> {
        self.footprint_of(capacity, target, None)
    }

    /// Of the whole model, or of a member's share.
    pub(crate) fn footprint_of(
        &self,
        capacity: Capacity,
        target: Target,
        member: Option<(&Group, usize)>,
    ) -> Result<Rc<Footprint>, String> {
        let measured = || {
            let share = member.map(|(group, member)| group.division(self.model).shard(self.model, member));
            measure(share.as_ref().unwrap_or(self.model), capacity, target).map_err(|error| error.to_string())
        };
        let key = (capacity, target, member.map(|(group, member)| (member, group.weights.clone())));
        self.footprints.borrow_mut().entry(key).or_insert_with(measured).clone()
    }
}
