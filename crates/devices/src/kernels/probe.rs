//! Asks a card with matrix units for their order of elements, once for each driver.

use vkinfer_common::Reporter;
use vkinfer_gguf::Format;
use vkinfer_model::program::Blueprint;
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Capacity, Fault};
use vkinfer_vulkan::kernels::{FragmentOrder, Tuning};
use vkinfer_vulkan::{Card, Options, VulkanStage};

use super::record::{Record, RecordFile};
use super::unbuildable;

/// The card with what the probe finds. One that cannot be opened stays as it is, and fails when it is used.
pub(super) fn probed(card: &Card) -> Card {
    let (mut card, possible) = (card.clone(), card.features.possible_orders());
    if possible.is_empty() {
        return card;
    }
    let file = RecordFile::of_kind(&card, "probe");
    let name = file.read().fragment_order.or_else(|| {
        let name = probe(&card).ok()?.map_or("unknown".into(), |order| order.to_string());
        file.write(&Record { fragment_order: Some(name.clone()), ..Record::default() }, &Reporter::default());
        Some(name)
    });
    card.features.fragments = possible.into_iter().find(|order| Some(order.to_string()) == name);
    card
}

fn probe(card: &Card) -> Result<Option<FragmentOrder>, Fault> {
    let (file, model) = Shape::awkward(Format::F16).build(0).map_err(unbuildable)?;
    let program = Blueprint::new(&model, Capacity::new(1, 1, 1), card.target()).program(&[]).map_err(unbuildable)?;
    let tuning = Tuning::untimed(card.features, None).map_err(Fault::Device)?;
    VulkanStage::new(card, &file, program, Options::new(tuning))?.probe_fragments()
}
