//! Every kernel and format against the scalar reference, on every Vulkan device of this machine, in NaN-filled memory
//! and under the validation layer. A test that the machine cannot run is reported as ignored.

use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};
use vkinfer_cpu::Reference;
use vkinfer_cpu::conformance::{self, CAPACITY, EXACT_TOLERANCE, INT8_TOLERANCE, PASSES};
use vkinfer_gguf::{Format, Gguf};
use vkinfer_model::program::{Blueprint, Matrix, Op, Program, Target};
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Capacity, Heads, Stage, Step};
use vkinfer_vulkan::kernels::{Family, Tuning};
use vkinfer_vulkan::{Card, Counters, Instance, Options, VulkanStage};

/// Software drivers take seconds to compile some kernels, so most cases leave out the middle batch sizes.
const FEW_PASSES: [[usize; 2]; 4] = [[1, 0], [3, 2], [21, 46], [1, 0]];

fn open(card: &Card, file: &Gguf, program: &Program, tuning: Tuning) -> VulkanStage {
    let stage =
        VulkanStage::new(card, file, program.clone(), Options { tuning, poison: true, trace: true, progress: &|_| () })
            .unwrap();
    assert_eq!(stage.allocated_bytes(), program.bytes());
    stage
}

fn check(card: &Card, shape: &Shape, tuning: Tuning, target: Target, passes: &[[usize; 2]]) -> Program {
    let tolerance = if tuning.family == Family::Int8 { INT8_TOLERANCE } else { EXACT_TOLERANCE };
    let (file, model) = shape.build(7).unwrap();
    let program = Blueprint::new(&model, CAPACITY, target).program(&conformance::ranges(&model)).unwrap();
    let worst = conformance::worst_error(&mut open(card, &file, &program, tuning), &file, &model, passes).unwrap();
    assert!(worst.error < tolerance, "{shape:?}: {worst:?}");
    program
}

fn matrices_larger_than_a_binding(card: &Card) {
    let heads = Heads { query: 5, kv: 5, size: 32 };
    let shape =
        Shape { hidden: 512, heads, rope_dimensions: 32, vocabulary: 900, biases: true, ..Shape::awkward(Format::F32) };
    let program = check(card, &shape, Tuning::amd(Family::Fp32), Target::Device { max_binding: 300_000 }, &FEW_PASSES);
    let products = |ops: &[Op]| ops.iter().filter(|op| matches!(op, Op::Product(_))).count();
    assert!(products(&program.segments[0].layers) > 4 && products(&program.segments[2].head) > 4);
}

fn head_of_more_than_128_mib(card: &Card) {
    let (file, model) = Shape { hidden: 256, vocabulary: 140_000, ..Shape::awkward(Format::F32) }.build(1).unwrap();
    assert!(model.head.output.weight.bytes > 128 << 20);
    let capacity = Capacity { rows: 2, context: 64, sequences: 1 };
    let program = Blueprint::new(&model, capacity, card.target()).program(std::slice::from_ref(&(0..3))).unwrap();
    let (mut step, mut values) = (Step::default(), Vec::new());
    step.push(&[139_999], 0, &[0], 1);
    model.embed(&file, &step.tokens, &mut values);
    let expected = Reference::new(&file, &model).run(0..3, &step, &values);
    open(card, &file, &program, Tuning::for_card(card, None).unwrap()).run(0, &step, &mut values).unwrap();
    assert_eq!(values.len(), 140_000);
    assert!(values.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-2));
}

fn decoding_only_replays(card: &Card) {
    let (file, model) = Shape { layers: 3, ..Shape::awkward(Format::F16) }.build(1).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&[0..3, 3..7]).unwrap();
    let mut stage = open(card, &file, &program, Tuning { submit_work: 1, ..Tuning::for_card(card, None).unwrap() });
    let mut pass = |tokens: &[u32], position| {
        let (mut step, mut values, before) = (Step::default(), Vec::new(), stage.counters());
        step.push(tokens, position, &[0, 1, 2], 1);
        model.embed(&file, tokens, &mut values);
        (0..2).for_each(|segment| stage.run(segment, &step, &mut values).unwrap());
        assert!(values.len() == model.vocabulary && values.iter().all(|logit| logit.is_finite()));
        assert_eq!(stage.allocated_bytes(), program.bytes());
        let after = stage.counters();
        Counters { submits: after.submits - before.submits, recordings: after.recordings - before.recordings }
    };
    for position in 0..70 {
        assert_eq!(pass(&[5], position), Counters { submits: 2, recordings: 0 });
    }
    assert!(pass(&[5; 40], 70).submits > 20, "a prefill is cut up to stay under the watchdog");
}

fn a_matrix_streams_in_several_pieces(card: &Card) {
    let (file, model) = Shape { hidden: 1020, feed_forward: 4500, ..Shape::awkward(Format::F32) }.build(1).unwrap();
    let blueprint = Blueprint { streams: true, ..Blueprint::new(&model, CAPACITY, card.target()) };
    let mut stage = open(card, &file, &blueprint.program(&[]).unwrap(), Tuning::for_card(card, None).unwrap());
    let (up, tokens) = (&model.layers[0].feed_forward.up.weight, 3);
    let (weights, input) = (file.decode(up), &file.decode(&model.embedding)[..tokens * 1020]);
    let mut runs = Vec::new();
    let mut check = |run: std::ops::Range<usize>, sums: &[f32]| {
        assert_eq!(sums.len(), tokens * run.len());
        for (index, sum) in sums.iter().enumerate() {
            let (row, input) =
                (&weights[(run.start + index % run.len()) * 1020..][..1020], &input[index / run.len() * 1020..]);
            assert!((sum - row.iter().zip(input).map(|(a, b)| a * b).sum::<f32>()).abs() < 1e-5, "{run:?}");
        }
        runs.push(run);
    };
    stage
        .multiply(&file, &Matrix { sources: vec![up.clone()], paired: false, rows: 0..4500 }, input, &mut check)
        .unwrap();
    assert_eq!(runs, [0..2048, 2048..4096, 4096..4500]);
}

fn steps_beyond_the_plan_are_refused(card: &Card) {
    let (file, model) = Shape::awkward(Format::F16).build(1).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&[0..1, 1..2]).unwrap();
    let mut stage = open(card, &file, &program, Tuning::for_card(card, None).unwrap());
    let mut step = Step::default();
    step.push(&[0], 0, &[CAPACITY.pages() as u32], 0);
    assert!(stage.run(0, &step, &mut vec![0.0; model.hidden]).is_err());
}

type Case = (String, Family, Arc<dyn Fn(&Card) + Send + Sync>);

fn cases() -> Vec<Case> {
    let mut cases: Vec<Case> = Vec::new();
    let mut add = |name: String, shape: Shape, tuning: Tuning, passes: &'static [[usize; 2]]| {
        let family = tuning.family;
        cases.push((
            name,
            family,
            Arc::new(move |card| drop(check(card, &shape, tuning.clone(), card.target(), passes))),
        ));
    };
    for format in Format::ALL {
        for family in
            [Family::Fp32, Family::Int8].into_iter().filter(|&family| family == Family::Fp32 || !format.is_float())
        {
            add(format!("format::{format}::{family}"), Shape::awkward(format), Tuning::amd(family), &FEW_PASSES);
        }
    }
    for family in [Family::Fp32, Family::Int8] {
        let tunings = [
            ("amd", Tuning::amd(family)),
            ("generic", Tuning::generic(family)),
            ("software", Tuning::software(family)),
        ];
        for (name, tuning) in tunings {
            add(format!("every_batch_size::{name}::{family}"), Shape::awkward(Format::Q4_1), tuning, &PASSES);
        }
        let mixed = Shape { second_format: Format::Q8_0, ..Shape::awkward(Format::Q4_0) };
        add(format!("mixed_formats::{family}"), mixed, Tuning::amd(family), &FEW_PASSES);
    }
    let cut_up = Tuning { submit_work: 1, ..Tuning::amd(Family::Fp32) };
    add("a_submit_for_each_dispatch".into(), Shape::awkward(Format::F16), cut_up, &FEW_PASSES);
    let mixed = Shape { second_format: Format::F16, ..Shape::awkward(Format::Q8_0) };
    add("a_float_matrix_beside_int8".into(), mixed, Tuning::amd(Family::Int8), &FEW_PASSES);
    let qwen = Shape { architecture: "qwen3", biases: true, rope_dimensions: 10, ..Shape::awkward(Format::F16) };
    add("biases_head_norms_and_partial_rotation".into(), qwen, Tuning::amd(Family::Fp32), &FEW_PASSES);
    for (query, kv, size) in [(2, 2, 8), (7, 1, 80), (8, 2, 128), (17, 1, 64), (4, 1, 256), (10, 1, 512)] {
        let shape = Shape { heads: Heads { query, kv, size }, rope_dimensions: size, ..Shape::awkward(Format::F16) };
        let tuning = if size % 128 == 0 { Tuning::generic(Family::Fp32) } else { Tuning::amd(Family::Fp32) };
        add(format!("heads::{query}_over_{kv}_of_{size}"), shape, tuning, &[[1, 0], [70, 0], [21, 46], [1, 0]]);
    }
    let others = [
        ("matrices_larger_than_a_binding", matrices_larger_than_a_binding as fn(&Card)),
        ("head_of_more_than_128_mib", head_of_more_than_128_mib),
        ("a_matrix_streams_in_several_pieces", a_matrix_streams_in_several_pieces),
        ("decoding_only_replays", decoding_only_replays),
        ("steps_beyond_the_plan_are_refused", steps_beyond_the_plan_are_refused),
    ];
    cases.extend(others.map(|(name, test)| -> Case { (name.into(), Family::Fp32, Arc::new(test)) }));
    cases
}

fn main() {
    let cards = Instance::new().and_then(|instance| instance.cards()).unwrap_or_default();
    let validating = Instance::validating().is_ok();
    let mut trials = Vec::new();
    for index in 0..cards.len().max(1) {
        let card = cards.get(index).filter(|card| card.unusable.is_none());
        for (name, family, test) in cases() {
            let runnable = card.is_some_and(|card| Tuning::for_card(card, Some(family)).is_ok());
            let run = move || {
                let instance = if validating { Instance::validating() } else { Instance::new() }?;
                test(&instance.cards()?[index]);
                assert_eq!(instance.take_messages(), Vec::<String>::new());
                Ok(())
            };
            trials.push(Trial::test(format!("vk{index}::{name}"), run).with_ignored_flag(!runnable));
        }
    }
    // Without the layer the tests above still check values, and this one shows what they left out.
    let layer = Trial::test("the_validation_layer_is_on", || Ok(Instance::validating().map(drop)?));
    trials.push(layer.with_ignored_flag(!validating));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
