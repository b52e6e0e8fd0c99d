use std::ops::Range;

use vkinfer_model::program::Blueprint;
use vkinfer_model::{Capacity, Model};

use crate::Device;

/// Which device runs which units, in order.
pub(crate) type Route = Vec<(usize, Range<usize>)>;

/// Every decision of a plan. Devices are indices into the planner's list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub capacity: Capacity,
    /// Each device appears at most once.
    pub route: Route,
    pub streaming: Option<Streaming>,
}

/// A card does the products of the host's layers, for batches of at least `from_rows`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Streaming {
    pub device: usize,
    pub from_rows: usize,
}

impl Layout {
    /// Each device to open with its units, in order of first use. A card that only streams has no units.
    pub fn stages(&self) -> Route {
        let mut stages = self.route.clone();
        let streamer = self.streaming.map(|streaming| streaming.device);
        stages.extend(
            streamer
                .filter(|&streamer| self.route.iter().all(|(device, _)| *device != streamer))
                .map(|device| (device, 0..0)),
        );
        stages
    }

    pub fn blueprint<'a>(&self, model: &'a Model, devices: &[Device], device: usize) -> Blueprint<'a> {
        let streams = self.streaming.is_some_and(|streaming| streaming.device == device);
        Blueprint { streams, ..Blueprint::new(model, self.capacity, devices[device].target) }
    }
}

/// Turns a count of whole layers for each of these devices into a route. The head follows the last layer.
pub(crate) fn route_of_layers(counts: impl Iterator<Item = (usize, usize)>) -> Route {
    let mut route: Route = Vec::new();
    for (device, layers) in counts.filter(|(_, layers)| *layers > 0) {
        let start = route.last().map_or(0, |(_, units)| units.end);
        route.push((device, start..start + 2 * layers));
    }
    if let Some((_, units)) = route.last_mut() {
        units.end += 1;
    }
    route
}

/// Shares `layers` out in proportion. The shares are not negative, and not all zero.
pub(crate) fn apportion(layers: usize, shares: &[f64]) -> Vec<usize> {
    let total: f64 = shares.iter().sum();
    let boundary = |index: usize| (layers as f64 * shares[..index].iter().sum::<f64>() / total).round() as usize;
    (0..shares.len()).map(|index| boundary(index + 1) - boundary(index)).collect()
}
