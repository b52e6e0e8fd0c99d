use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use vkinfer_model::Capacity;
use vkinfer_model::program::{Blueprint, Target};

use crate::Planner;

/// The bytes of a model on one kind of device at one capacity.
pub(crate) struct Footprint {
    /// The sum of all units before each index.
    pub before: Vec<u64>,
    /// By whether the device streams, then whether it has the head.
    pub scratch: [[u64; 2]; 2],
}

impl Footprint {
    pub fn unit_bytes(&self, units: &Range<usize>) -> u64 {
        self.before[units.end] - self.before[units.start]
    }

    /// For a device whose last range has this end.
    pub fn scratch_bytes(&self, end: usize, streams: bool) -> u64 {
        self.scratch[usize::from(streams)][usize::from(end == self.before.len() - 1)]
    }

    pub fn bytes(&self, units: &Range<usize>, streams: bool) -> u64 {
        self.scratch_bytes(units.end, streams) + self.unit_bytes(units)
    }

    /// As if these units, which are in order, took no room.
    pub fn without(&self, units: &[usize]) -> Footprint {
        let mut before = vec![0];
        for unit in 0..self.before.len() - 1 {
            before.push(
                before[unit] + if units.binary_search(&unit).is_ok() { 0 } else { self.unit_bytes(&(unit..unit + 1)) },
            );
        }
        Footprint { before, ..*self }
    }
}

pub(crate) type Footprints = HashMap<(Capacity, Target), Result<Rc<Footprint>, String>>;

impl Planner<'_> {
    pub(crate) fn footprint(&self, capacity: Capacity, target: Target) -> Result<Rc<Footprint>, String> {
        let measure = || -> Result<_, vkinfer_model::Error> {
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
}
