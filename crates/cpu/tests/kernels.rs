//! The SIMD backend against the scalar reference, with every instruction set that this CPU has.

use std::sync::Arc;

use vkinfer_cpu::conformance::{self, CAPACITY, Comparison, EXACT_TOLERANCE, INT8_TOLERANCE, PASSES};
use vkinfer_cpu::state_checks;
use vkinfer_cpu::{CpuStage, Isa};
use vkinfer_gguf::Format;
use vkinfer_model::KvType;
use vkinfer_model::program::{Blueprint, Target};
use vkinfer_model::synthetic::{Shape, Style, TestModel};
use vkinfer_model::{Batch, CacheFormat, Capacity, Heads, Stage};

fn check(shape: &Shape, tolerance: f64) {
    check_with(shape, CAPACITY, tolerance);
}

fn check_with(shape: &Shape, capacity: Capacity, tolerance: f64) {
    let (file, model) = shape.build(7).unwrap();
    let file = Arc::new(file);
    let blueprint = Blueprint::new(&model, capacity, Target::Host);
    let program = blueprint.program(&conformance::ranges(&model)).unwrap();
    for (isa, threads) in Isa::available().into_iter().zip([3, 1, 2, 2]) {
        let mut stage = CpuStage::new(file.clone(), program.clone(), threads, isa).unwrap();
        let worst = conformance::worst_error(&mut stage, Comparison::new(&file, &model, capacity), &PASSES).unwrap();
        assert!(worst.error < tolerance, "{} on {shape:?}: {worst:?}", isa.name());
        assert_eq!(stage.allocated_bytes(), program.bytes());
    }
}

#[test]
fn every_quantised_format() {
    Format::ALL
        .into_iter()
        .filter(|format| !format.is_float())
        .for_each(|format| check(&Shape::awkward(format), INT8_TOLERANCE));
}

/// Rows of whole vectors are read directly, and others through a copy.
#[test]
fn float_formats() {
    for format in Format::ALL.into_iter().filter(|format| format.is_float()) {
        check(&Shape { hidden: 96, ..Shape::awkward(format) }, EXACT_TOLERANCE);
    }
}

#[test]
fn biases_head_norms_and_partial_rope() {
    let shape = Shape { style: Style::Qwen3, biases: true, rope_dimensions: 10, ..Shape::awkward(Format::F32) };
    check(&shape, EXACT_TOLERANCE);
}

#[test]
fn a_float_matrix_beside_quantised_ones() {
    check(&Shape { second_format: Format::F16, ..Shape::awkward(Format::Q5_1) }, INT8_TOLERANCE);
}

#[test]
fn head_sizes_and_groups() {
    for (query, kv, size) in [(2, 2, 8), (7, 1, 80), (4, 2, 128), (2, 1, 512)] {
        let shape = Shape { heads: Heads { query, kv, size }, rope_dimensions: size, ..Shape::awkward(Format::F16) };
        check(&shape, EXACT_TOLERANCE);
    }
}

#[test]
fn a_quantised_cache() {
    for size in [32, 96, 128] {
        let shape =
            Shape { heads: Heads { query: 4, kv: 2, size }, rope_dimensions: size, ..Shape::awkward(Format::F16) };
        let mixed = CacheFormat { keys: KvType::F16, values: KvType::Q4_0 };
        for cache in [CacheFormat::Q8_0, CacheFormat::Q4_0, mixed] {
            check_with(&shape, Capacity { cache, ..CAPACITY }, conformance::cache_tolerance(cache));
        }
    }
}

#[test]
fn every_familys_features() {
    for (format, tolerance) in [(Format::F32, EXACT_TOLERANCE), (Format::Q8_0, INT8_TOLERANCE)] {
        Shape::features(format).iter().for_each(|(_, shape)| check(shape, tolerance));
    }
}

#[test]
fn a_window_goes_round_its_ring_and_every_router_looks_at_its_input() {
    for style in [Style::GptOss, Style::Gemma4] {
        let shape =
            Shape { style, layers: 3, experts: Some((6, 2)), steady_routing: false, ..Shape::awkward(Format::F32) };
        let ((file, model), capacity) = (shape.build(7).unwrap(), Capacity::new(20, 600, 2));
        let (file, program) =
            (Arc::new(file), Blueprint::new(&model, capacity, Target::Host).program(&conformance::ranges(&model)));
        let mut stage = CpuStage::new(file.clone(), program.unwrap(), 2, Isa::best()).unwrap();
        let worst =
            conformance::worst_error(&mut stage, Comparison::new(&file, &model, capacity), &[[17, 3]; 25]).unwrap();
        assert!(worst.error < EXACT_TOLERANCE, "{style:?}: {worst:?}");
    }
}

/// A card whose test model failed by rounding alone would lose its integer kernels for nothing.
#[test]
fn rounding_leaves_the_test_model_of_every_family_well_within_the_tolerance() {
    let families = [
        (Style::Llama, (32, 8, 128), Some((8, 2))),
        (Style::Qwen3, (32, 4, 128), None),
        (Style::Qwen35, (32, 16, 128), None),
        (Style::Qwen35, (16, 16, 128), Some((256, 8))),
        (Style::Gemma4, (8, 2, 256), None),
        (Style::Gemma4, (16, 2, 512), Some((128, 8))),
        (Style::GptOss, (64, 8, 64), Some((32, 4))),
    ];
    let mut largest = 0f64;
    for (style, (query, kv, size), experts) in families {
        let shape = Shape {
            style,
            layers: 3,
            heads: Heads { query, kv, size },
            rope_dimensions: size,
            experts,
            ..Shape::awkward(Format::Q4_K)
        };
        let real = shape.outline(|_| Format::Q4_K).unwrap();
        for layer in [0, 2] {
            let (file, model) = TestModel { model: &real, layer, hidden: 256, feed_forward: 512 }.build().unwrap();
            let (file, program) =
                (Arc::new(file), Blueprint::new(&model, CAPACITY, Target::Host).program(&conformance::ranges(&model)));
            let mut stage = CpuStage::new(file.clone(), program.unwrap(), 1, Isa::best()).unwrap();
            let worst =
                conformance::worst_error(&mut stage, Comparison::new(&file, &model, CAPACITY), &[[65, 10]]).unwrap();

            largest = largest.max(worst.error);
        }
    }
    assert!(largest < 0.7 * INT8_TOLERANCE, "{largest}");
}

/// So a seed gives the same answer alone, among other clients, from a cached prefix, and on any number of cores.
#[test]
fn a_tokens_result_depends_neither_on_its_batch_nor_on_the_threads() {
    for (style, format) in [(Style::Llama, Format::Q4_K), (Style::GptOss, Format::F16), (Style::Qwen35, Format::Q8_0)] {
        let shape = Shape { style, layers: 2, hidden: 256, feed_forward: 256, ..Shape::awkward(format) };
        let ((file, model), capacity) = (shape.build(7).unwrap(), Capacity::new(100, 600, 1));
        let layers = 0..model.block_count() - 1;
        let program = Blueprint::new(&model, capacity, Target::Host).program(&[layers]).unwrap();
        let (file, mut rng) = (Arc::new(file), fastrand::Rng::with_seed(1));
        let input = Vec::from_iter((0..600 * model.hidden).map(|_| rng.f32() - 0.5));
        let outputs = [(100, 1), (1, 3), (7, 2)].map(|(rows, threads)| {
            let mut stage = CpuStage::new(file.clone(), program.clone(), threads, Isa::best()).unwrap();
            let batches = input.chunks(rows * model.hidden).enumerate().flat_map(|(index, input)| {
                let (mut batch, mut values) = (Batch::default(), input.to_vec());
                batch.push(&vec![0; input.len() / model.hidden], index * rows, &Vec::from_iter(0..10));
                stage.run(0, &batch, &mut values).unwrap();
                values
            });
            batches.collect::<Vec<_>>()
        });
        assert!(outputs[0] == outputs[1] && outputs[0] == outputs[2], "{style:?}");
    }
}

#[test]
fn a_context_of_several_segments() {
    let shape = Shape { layers: 1, hidden: 64, ..Shape::awkward(Format::F32) };
    let ((file, model), capacity) = (shape.build(7).unwrap(), Capacity::new(370, 1200, 2));
    let program = Blueprint::new(&model, capacity, Target::Host).program(&conformance::ranges(&model)).unwrap();
    let (file, passes) = (Arc::new(file), [[370, 0], [370, 0], [1, 3], [360, 0], [1, 0]]);
    let mut stage = CpuStage::new(file.clone(), program, 2, Isa::best()).unwrap();
    let mut comparison = Comparison::new(&file, &model, capacity);
    assert!(passes.into_iter().all(|pass| comparison.error(&mut stage, 0, pass).unwrap() < EXACT_TOLERANCE));
}

#[test]
fn saved_state_is_restored() {
    for style in [Style::Qwen35, Style::GptOss] {
        let (file, model) = Shape { style, layers: 2, ..Shape::awkward(Format::F16) }.build(1).unwrap();
        let program = Blueprint::new(&model, CAPACITY, Target::Host).program(&conformance::ranges(&model)).unwrap();
        let mut stage = CpuStage::new(Arc::new(file), program, 1, Isa::best()).unwrap();
        let (saved, expected) = state_checks::save_and_continue(&mut stage, &model).unwrap();
        assert_eq!(state_checks::restore_and_continue(&mut stage, &model, &saved).unwrap(), expected, "{style:?}");
        assert!(state_checks::restore_and_continue(&mut stage, &model, &saved[4..]).is_err());
        assert_eq!(state_checks::checkpoint_distances(&mut stage, &model, 5).unwrap(), [0.0; 2], "{style:?}");
    }
}

/// An emulator that lacked the instructions would otherwise pass every test with the portable kernels.
#[test]
#[ignore = "scripts/test-emulated runs it, and says which set to expect"]
fn the_best_instruction_set_is_the_expected_one() {
    assert_eq!(Isa::best().name(), std::env::var("EXPECTED_ISA").unwrap());
}
