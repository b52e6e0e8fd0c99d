//! Which kernels a card runs: timing the variants, checking them against the reference, and remembering both.

mod checkup;
mod doctor;
mod exam;
mod likeness;
mod probe;
mod proof;
mod race;
mod record;
mod timing;
mod tracks;
mod trial;

pub use checkup::Checkup;
pub(crate) use timing::{Effort, usual_model};
pub(crate) use trial::Trial;
use vkinfer_model::Fault;
use vkinfer_vulkan::Card;
use vkinfer_vulkan::kernels::{Family, Tuning};

use crate::Kernels;

#[derive(Clone)]
pub(crate) struct TunedCard {
    pub card: Card,
    forced: Option<Family>,
    pub tuning: Tuning,
    /// Whether timing chose its variants.
    pub is_timed: bool,
    /// The driver's pipeline cache, once [`TunedCard::prove`] has read it.
    pub pipelines: Vec<u8>,
}

impl TunedCard {
    /// Fails with the reason why the card cannot run these kernels.
    pub fn untimed(card: &Card, kernels: Kernels) -> Result<TunedCard, String> {
        let forced = match kernels {
            Kernels::Auto => None,
            Kernels::Fp32 => Some(Family::Fp32),
            Kernels::Fp16 => Some(Family::Fp16),
            Kernels::Int8 => Some(Family::Int8),
            Kernels::Coopmat => Some(Family::Coopmat),
        };
        let card = card.unusable.clone().map_or_else(|| Ok(probe::probed(card)), Err)?;
        let tuning = Tuning::untimed(card.features, forced)?;
        Ok(TunedCard { card, forced, tuning, is_timed: false, pipelines: Vec::new() })
    }

    /// Differs wherever measured speeds would. The variants are left out, since they differ a little for every model.
    pub fn identity(&self) -> String {
        let Card { pci_address, driver, features, .. } = &self.card;
        format!("{pci_address:?} {driver} {features:?} {:?} {}", self.forced, self.is_timed)
    }

    fn name(&self) -> String {
        format!("vk{} ({})", self.card.index, self.card.name)
    }
}

/// For a random model of our own making.
pub(crate) fn unbuildable(error: vkinfer_model::Error) -> Fault {
    Fault::Device(format!("it could not be tested: {error}"))
}
