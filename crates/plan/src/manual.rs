//! Placements that the user gives.

use std::ops::RangeInclusive;

use crate::error::{Error, Result};
use crate::layout::{Route, apportion, route_of_layers};
use crate::{HostExperts, Placement, Planner};

pub(crate) fn check_shares(shares: &[f64]) -> Result<()> {
    if !shares.iter().all(|share| (0.0..=1e15).contains(share)) || shares.iter().all(|&share| share == 0.0) {
        return Err(Error::Request("--tensor-split needs shares that are not negative, and not all zero".into()));
    }
    Ok(())
}

impl Planner<'_> {
    pub(crate) fn check_sum(&self, counts: &[usize]) -> Result<()> {
        let (sum, layers) =
            (counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count)), self.model.layers.len());
        (sum == layers)
            .then_some(())
            .ok_or_else(|| Error::Request(format!("--split adds up to {sum} layers, but the model has {layers}")))
    }

    /// The layers that the request keeps on the host, if it says.
    pub(crate) fn host_layers(&self) -> Option<usize> {
        match self.request.placement {
            Placement::Cards { layers, .. } => {
                Some(self.model.layers.len().saturating_sub(layers.unwrap_or(usize::MAX)))
            }
            _ => None,
        }
    }

    /// For how many layers the experts may be on the host.
    pub(crate) fn expert_counts(&self) -> RangeInclusive<usize> {
        let can_move = self.model.has_experts() && self.host().is_some() && !self.cards().is_empty();
        let most = if can_move { self.model.layers.len() } else { 0 };
        match (self.request.host_experts, &self.request.placement) {
            (Some(layers), _) => layers.min(most)..=layers.min(most),
            (None, Placement::Auto) => 0..=most,
            (None, _) => 0..=0,
        }
    }

    pub(crate) fn host_experts(&self, layers: usize) -> Option<HostExperts> {
        self.host().filter(|_| layers > 0).map(|device| HostExperts { device, layers })
    }

    /// For a route made from proportions: moves each cut among layers that share their KV caches to the nearer edge of
    /// those.
    pub(crate) fn uncut(&self, route: Route) -> Route {
        let (shared, blocks) = (&self.inseparable, self.model.block_count());
        // The output layer follows the last layer.
        let after = if shared.end + 2 >= blocks { blocks } else { shared.end + 1 };
        let moved = |cut: usize| match self.check_cut(cut) {
            Ok(()) => cut,
            Err(_) if 2 * cut <= shared.start + after => shared.start,
            Err(_) => after,
        };
        route
            .into_iter()
            .map(|(device, range)| (device, moved(range.start)..moved(range.end)))
            .filter(|(_, range)| !range.is_empty())
            .collect()
    }

    /// The route, where the request leaves no choice of one.
    pub(crate) fn fixed_route(&self) -> Result<Option<Route>> {
        let (layers, cards) = (self.model.layers.len(), self.cards());
        let host =
            self.host().map(|host| (host, if cards.is_empty() { layers } else { self.host_layers().unwrap_or(0) }));
        // A host that has every layer has the output layer too.
        self.check_cut(2 * host.map_or(0, |(_, on_host)| on_host % layers))?;
        let counts: Vec<_> = match &self.request.placement {
            Placement::Layers(counts) if counts.len() > self.devices.len() => {
                let ids: Vec<_> = self.devices.iter().map(|device| device.id.as_str()).collect();
                let problem = format!("--split has {} counts, but the devices are {}", counts.len(), ids.join(", "));
                return Err(Error::Request(format!("{problem}; name one for each with --device")));
            }
            Placement::Layers(counts) => {
                self.check_sum(counts)?;
                counts.iter().copied().enumerate().collect()
            }
            Placement::Cards { shares: Some(_), .. } if cards.is_empty() => {
                return Err(Error::Request(
                    "--tensor-split needs cards, and none is in use; `vkinfer devices` shows what this machine has"
                        .into(),
                ));
            }
            Placement::Cards { shares: Some(shares), .. } => {
                if shares.len() > cards.len() {
                    return Err(Error::Request(format!(
                        "--tensor-split has {} shares for {} cards",
                        shares.len(),
                        cards.len()
                    )));
                }
                check_shares(shares)?;
                let on_cards = layers - host.map_or(0, |(_, layers)| layers);
                host.into_iter().chain(cards.into_iter().zip(apportion(on_cards, shares))).collect()
            }
            Placement::Cards { .. } if host.is_some_and(|(_, on_host)| on_host == layers) => host.into_iter().collect(),
            Placement::Auto | Placement::Cards { .. } | Placement::Saved(_) => return Ok(None),
        };
        let mut route = route_of_layers(counts.into_iter());
        if matches!(self.request.placement, Placement::Cards { .. }) {
            route = self.uncut(route);
        }
        route.iter().try_for_each(|(_, blocks)| self.check_cut(blocks.end))?;
        if self.request.one_card && route.iter().filter(|(device, _)| !self.devices[*device].is_host()).count() > 1 {
            return Err(Error::Request("--split-mode none keeps to one card, but the split uses several".into()));
        }
        Ok(Some(route))
    }
}
