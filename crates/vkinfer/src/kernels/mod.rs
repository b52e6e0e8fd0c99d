//! Which kernels a card runs: timing the variants, checking them against the reference, and remembering both.

mod checkup;
mod doctor;
mod exam;
mod likeness;
mod proof;
mod record;
mod timing;

pub use checkup::Checkup;
use vkinfer_model::Fault;
use vkinfer_vulkan::Card;
use vkinfer_vulkan::kernels::{Family, Tuning};

use crate::Kernels;

#[derive(Clone)]
pub(crate) struct TunedCard {
    pub card: Card,
    forced: Option<Family>,
    pub tuning: Tuning,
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
        let tuning = card.unusable.clone().map_or_else(|| Tuning::untimed(card.features, forced), Err)?;
        Ok(TunedCard { card: card.clone(), forced, tuning, pipelines: Vec::new() })
    }

    fn name(&self) -> String {
        format!("vk{} ({})", self.card.index, self.card.name)
    }
}

/// For a random model of our own making.
fn unbuildable(error: vkinfer_model::Error) -> Fault {
    Fault::Device(format!("it could not be tested: {error}"))
}
