//! Saved state, checkpoints and the 4-bit KV cache, beside the CPU.

use std::sync::Arc;

use vkinfer_cpu::conformance::{self, CAPACITY};
use vkinfer_cpu::state_checks::{checkpoint_distances, distance, restore_and_continue, save_and_continue};
use vkinfer_cpu::{CpuStage, Isa};
use vkinfer_gguf::Format;
use vkinfer_model::program::{Blueprint, Target};
use vkinfer_model::synthetic::{Shape, Style};
use vkinfer_model::{CacheFormat, Capacity, Heads};
use vkinfer_vulkan::Card;
use vkinfer_vulkan::kernels::{Family, Tuning};

use crate::setup::{open, variant};

/// The CPU rounds to the same format, so this is far tighter than the distance from the unrounded reference. A value
/// that lands on the other side of a tie is all that differs.
const TOLERANCE: f32 = 0.02;

pub fn state_moves_between_cpu_and_card(card: &Card, family: Family, style: Style, size: usize, cache: CacheFormat) {
    let heads = Heads { query: 4, kv: 2, size };
    let (file, model) =
        Shape { style, heads, rope_dimensions: 24, layers: 2, ..Shape::awkward(Format::F16) }.build(1).unwrap();
    let program = |target| {
        Blueprint::new(&model, Capacity { cache, ..CAPACITY }, target).program(&conformance::ranges(&model)).unwrap()
    };
    let on_card = &mut open(card, &file, &program(card.target()), variant(card, family, size / 32));
    let on_cpu = &mut CpuStage::new(Arc::new(file), program(Target::Host), 1, Isa::best()).unwrap();
    let ((cards_state, cards), (cpus_state, cpus)) =
        (save_and_continue(on_card, &model).unwrap(), save_and_continue(on_cpu, &model).unwrap());
    assert_eq!(restore_and_continue(on_card, &model, &cards_state).unwrap(), cards);
    let distances = [
        distance(&restore_and_continue(on_card, &model, &cpus_state).unwrap(), &cpus),
        distance(&restore_and_continue(on_cpu, &model, &cards_state).unwrap(), &cards),
        // Rounding the matmuls to fp16 moves more values across ties.
        distance(&cards, &cpus) / if family == Family::Fp32 { 1.0 } else { 3.0 },
    ];
    assert!(distances.iter().all(|&distance| distance < TOLERANCE), "{distances:?}");
}

pub fn checkpoints_keep_the_state_after_their_rows(card: &Card) {
    let (file, model) = Shape { style: Style::Qwen35, layers: 2, ..Shape::awkward(Format::F16) }.build(1).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&conformance::ranges(&model)).unwrap();
    let features = vkinfer_vulkan::kernels::Features { software: false, ..card.features };
    let stage = &mut open(card, &file, &program, Tuning::untimed(features, Some(Family::Fp32)).unwrap());
    for rows in [5, 21] {
        let distances = checkpoint_distances(stage, &model, rows).unwrap();
        assert!(distances.iter().all(|&distance| distance < 1e-3), "{rows} rows: {distances:?}");
    }
}
