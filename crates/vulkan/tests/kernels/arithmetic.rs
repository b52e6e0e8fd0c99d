//! Checks of what kernels compute that go beyond one random model.

use vkinfer_cpu::conformance::{self, CAPACITY, Comparison, EXACT_TOLERANCE, Pass};
use vkinfer_gguf::Format;
use vkinfer_model::program::{Blueprint, Matrix, Op, Target};
use vkinfer_model::synthetic::{Shape, Style};
use vkinfer_model::{Batch, Capacity, Heads, Stage};
use vkinfer_vulkan::Card;
use vkinfer_vulkan::kernels::{self, Candidates, Exercise, Family, Features, Job, Tuning, Variant};

use crate::setup::{FEW_PASSES, check, open, run_checks, tolerance, variant, without_stray_integers};

/// In the tiles that compile fastest, since the other cases try the rest. Every other format shares its codebook.
pub fn a_format_matches(card: &Card, format: Format, family: Family, passes: &[(usize, Pass)]) {
    let mut tuning = Tuning::untimed(Features { software: true, ..card.features }, Some(family)).unwrap();
    tuning.features.software = (format as usize + family as usize).is_multiple_of(2);
    let tuning = without_stray_integers(tuning, family);
    let (file, model) = Shape::awkward(format).build(7).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&conformance::ranges(&model)).unwrap();
    run_checks(
        &mut open(card, &file, &program, tuning),
        Comparison::new(&file, &model, CAPACITY),
        passes.iter().copied(),
    );
}

/// Those of an AMD card, of another card and of a software driver.
pub fn every_candidate_matches(card: &Card, job: Job, family: Family) {
    let mut tried: Vec<Variant> = Vec::new();
    for (software, scalar_loads) in [(false, true), (false, false), (true, false)] {
        let features = Features { software, scalar_loads, ..card.features };
        // The rest of the layer has the kernels that compile fastest.
        let base = Tuning {
            features,
            ..Tuning::untimed(Features { software: true, ..features }, Some(Family::Fp32)).unwrap()
        };
        for &variant in &Candidates::with_last_resorts(&features, family).unwrap()[job] {
            if variant.family() != family || tried.contains(&variant) {
                continue;
            }
            tried.push(variant);
            let Exercise { shape, capacity, block, passes, tunings } = Exercise::new(&base, job, variant);
            let (file, model) = shape.build(7).unwrap();
            let program =
                Blueprint::new(&model, capacity, card.target()).program(&conformance::ranges(&model)).unwrap();
            for tuning in tunings {
                let checks = passes.iter().map(|&pass| (block, pass));
                run_checks(&mut open(card, &file, &program, tuning), Comparison::new(&file, &model, capacity), checks);
            }
        }
    }
    assert!(!tried.is_empty());
}

/// One job quantizes the input of the next, in the form that the next one's variant reads.
pub fn jobs_of_different_families_follow_one_another(card: &Card) {
    let [bytes, floats] = [Family::Int8, Family::Fp32]
        .map(|family| Tuning::untimed(Features { software: true, ..card.features }, Some(family)).unwrap());
    let shape = Shape { style: Style::Qwen35, layers: 2, experts: Some((5, 2)), ..Shape::awkward(Format::Q8_0) };
    for (dense, experts) in [(&bytes, &floats), (&floats, &bytes)] {
        let jobs = [Job::ExpertDecode, Job::ExpertBatch, Job::ExpertPrefill];
        let tuning = jobs.into_iter().fold(dense.clone(), |tuning, job| tuning.with(job, experts[job]));
        check(card, &shape, tuning, (CAPACITY, card.target()), &FEW_PASSES);
    }
}

/// A sum's order must not depend on which workgroup finishes last.
pub fn split_sums_repeat_exactly(card: &Card) {
    let (file, model) = Shape { feed_forward: 2240, ..Shape::awkward(Format::Q4_0) }.build(1).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&[0..2, 2..3]).unwrap();
    let features = Features { software: false, ..card.features };
    let tuning = Tuning::untimed(features, Some(Family::Fp32)).unwrap().as_if_narrow(true);
    let dispatches = kernels::Bucket::holding(&program, &tuning, 1, false).dispatches(&program.segments[0].layers);
    assert_eq!(dispatches.last().unwrap().groups[2], if features.single_pass { 8 } else { 1 });
    let mut stage = open(card, &file, &program, tuning);
    let mut pass = |tokens: &[u32], position| {
        let mut batch = Batch::default();
        batch.push(tokens, position, &[0, 1]);
        let mut values = model.embed(&file, &mut batch);
        stage.run(0, &batch, &mut values).unwrap();
        values
    };
    pass(&Vec::from_iter(0..70), 0);
    let first = pass(&[5], 70);
    assert!((0..20).all(|_| pass(&[5], 70) == first));
}

/// Past [`kernels::DEEP_TOKENS`] a lone token gets the other variant.
pub fn a_deep_token_has_its_variant(card: &Card) {
    let (file, model) = Shape::awkward(Format::F16).build(1).unwrap();
    let capacity = Capacity::new(2047, 2100, 2);
    let program = Blueprint::new(&model, capacity, card.target()).program(&conformance::ranges(&model)).unwrap();
    let tuning = variant(card, Family::Fp32, 0);
    let mut stage =
        open(card, &file, &program, tuning.with(Job::ShortAttention, tuning.plainest()[Job::ShortAttention]));
    let mut comparison = Comparison::new(&file, &model, capacity);
    for (rows, is_fused) in [(2047, false), (1, false), (1, card.features.single_pass)] {
        assert!(comparison.error(&mut stage, 0, [rows, 0]).unwrap() < EXACT_TOLERANCE);
        assert_eq!(stage.take_spans().iter().any(|span| span.name.starts_with("attend.fused")), is_fused);
    }
}

pub fn matrices_larger_than_a_binding(card: &Card) {
    let heads = Heads { query: 5, kv: 5, size: 32 };
    let shape = Shape {
        layers: 2,
        hidden: 512,
        heads,
        rope_dimensions: 32,
        vocabulary: 900,
        biases: true,
        ..Shape::awkward(Format::F32)
    };
    let small = (CAPACITY, Target::device(300_000));
    let program = check(card, &shape, variant(card, Family::Fp32, 0), small, &FEW_PASSES);
    let matmuls = |ops: &[Op]| ops.iter().filter(|op| matches!(op, Op::Matmul(_))).count();
    assert!(matmuls(&program.segments[0].layers) > 4 && matmuls(&program.segments[2].output.as_ref().unwrap().ops) > 4);
}

/// Each term of a sum has the largest size and the same sign, and the inputs are far beyond 65,504.
pub fn sums_do_not_overflow(card: &Card, family: Family) {
    let (file, model) = Shape::awkward(Format::Q8_0).build(1).unwrap();
    let blueprint = Blueprint { streams: true, ..Blueprint::new(&model, CAPACITY, card.target()) };
    let mut stage = open(card, &file, &blueprint.program(&[]).unwrap(), variant(card, family, 0));
    let up = &model.layers[0].feed_forward.dense.as_ref().unwrap().up;
    let weights = &file.decode(&up.weight)[..64 * model.hidden];
    let input: Vec<f32> = weights.iter().map(|weight| 1e9 * weight.signum()).collect();
    let mut checked = 0;
    let mut check = |_, sums: &[f32]| {
        for (token, row) in weights.chunks(model.hidden).enumerate() {
            let expected = 1e9 * row.iter().map(|weight| weight.abs()).sum::<f32>();
            assert!(f64::from(sums[token * 64 + token] / expected - 1.0).abs() < tolerance(family), "{token}");
            checked += 1;
        }
    };
    stage
        .multiply(&file, &Matrix { sources: [up.clone()].into(), paired: false, rows: 0..64 }, &input, &mut check)
        .unwrap();
    assert_eq!(checked, 64);
}
