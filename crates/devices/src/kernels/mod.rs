//! Which kernels a card runs: timing the variants, checking them against the reference, and remembering both.

mod compare;
mod coverage;
mod doctor;
mod job_timer;
mod probe;
mod record;
mod self_test;
mod timing;
mod trial;
mod workloads;

pub(crate) use doctor::{Finding, check_cpu};
pub(crate) use timing::{Effort, usual_model};
pub(crate) use trial::Trial;
use vkinfer_model::Fault;
use vkinfer_vulkan::kernels::{Family, Tuning};
use vkinfer_vulkan::{CacheData, Card};

/// The arithmetic that Vulkan devices use for matmuls. A family that is forced is used wherever it has a kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kernels {
    /// Whatever each device runs fastest, as timed at its first use.
    #[default]
    Auto,
    /// Single-precision floats, which every device has.
    Fp32,
    /// Integer dot products, with activations rounded to 8 bits.
    Int8,
    /// Packed half-precision floats, for quantised weights in prefill.
    Fp16,
    /// Cooperative matrices (tensor cores), for matmuls and attention in prefill.
    Coopmat,
}

#[derive(Clone)]
pub struct TunedCard {
    pub card: Card,
    forced: Option<Family>,
    pub tuning: Tuning,
    /// Whether timing chose its variants.
    pub is_timed: bool,
    /// The driver's pipeline cache, once [`TunedCard::self_test`] has read it.
    pub pipelines: CacheData,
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
        Ok(TunedCard { card, forced, tuning, is_timed: false, pipelines: CacheData::default() })
    }

    /// A key for cached speeds. It leaves out the variants, since they differ a little for every model.
    pub fn identity(&self) -> String {
        let Card { pci_address, driver, features, unrolls, .. } = &self.card;
        format!("{pci_address:?} {driver} {features:?} {unrolls} {:?} {}", self.forced, self.is_timed)
    }

    fn name(&self) -> String {
        format!("vk{} ({})", self.card.index, self.card.name)
    }
}

/// For a test model.
pub(crate) fn unbuildable(error: vkinfer_model::Error) -> Fault {
    Fault::Device(format!("it could not be tested: {error}"))
}
