//! Every kernel and format against the scalar reference, on every Vulkan device of this machine, in NaN-filled memory
//! and under the validation layer. A test that the machine cannot run is reported as ignored.

use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};
use vkinfer_cpu::Reference;
use vkinfer_cpu::conformance::{
    self, CAPACITY, EXACT_TOLERANCE, Exam, FORMAT_PASSES, HALF_TOLERANCE, INT8_TOLERANCE, PASSES, Pass,
};
use vkinfer_gguf::{Format, Gguf};
use vkinfer_model::program::{Blueprint, Matrix, Op, Program, Target};
use vkinfer_model::synthetic::{Shape, Style};
use vkinfer_model::{CacheFormat, Capacity, Heads, Stage, Step};
use vkinfer_vulkan::kernels::{self, Candidates, Exercise, Family, Features, Job, Tuning, Variant};
use vkinfer_vulkan::{Card, Counters, Instance, Options, VulkanStage};

/// Software drivers take seconds to compile some kernels, so most cases leave out the middle batch sizes.
const FEW_PASSES: [Pass; 3] = [[21, 46], [1, 1], [1, 0]];

/// The variants of a real card, whatever the driver: an AMD card's for even numbers, and another's for odd ones.
fn variant(card: &Card, family: Family, number: usize) -> Tuning {
    let features = Features { software: false, scalar_loads: number.is_multiple_of(2), ..card.features };
    let all = Candidates::of(&features, Some(family)).unwrap().cover(&Tuning::untimed(features, None).unwrap());
    let tuning = without_stray_integers(all[number % all.len()].clone(), family);
    match number % 3 {
        0 => tuning.as_if_narrow(false),
        1 => tuning.as_if_narrow(true),
        _ => tuning,
    }
}

/// Where a family has no kernel, `fp32` stands in, which is exact enough for any family's tolerance.
fn without_stray_integers(tuning: Tuning, family: Family) -> Tuning {
    let exact = Tuning::untimed(tuning.features, Some(Family::Fp32)).unwrap();
    Tuning {
        variants: Job::ALL.map(|job| if tuning[job].family() == family { tuning[job] } else { exact[job] }),
        ..tuning
    }
}

/// With the order of elements that the probe finds.
fn probed(mut card: Card) -> Card {
    let (file, model) = Shape::awkward(Format::F16).build(1).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&[]).unwrap();
    card.features.fragments = open(&card, &file, &program, usual(&card)).probe_fragments().unwrap();
    assert!(card.features.emulated.is_none() || card.features.fragments == card.features.emulated);
    card
}

fn usual(card: &Card) -> Tuning {
    Tuning::untimed(card.features, None).unwrap()
}

fn tolerance(family: Family) -> f64 {
    match family {
        Family::Fp32 => EXACT_TOLERANCE,
        Family::Fp16 | Family::Coopmat => HALF_TOLERANCE,
        Family::Int8 => INT8_TOLERANCE,
    }
}

fn tolerance_of(program: &Program, tuning: &Tuning, segment: usize, rows: usize) -> f64 {
    let bucket = kernels::Bucket::holding(program, tuning, rows, !program.segments[segment].head.is_empty());
    let cache = if program.capacity.cache == CacheFormat::Q8_0 { Family::Int8 } else { Family::Fp32 };
    let families = bucket.kernels(&program.segments[segment]).into_iter().map(|kernel| kernel.rounding());
    families.chain([cache]).map(tolerance).fold(0.0, f64::max)
}

/// Each answer must be within what its kernels round to, or those before it did, whose keys and values it reads.
fn ask(stage: &mut VulkanStage, mut exam: Exam, questions: impl IntoIterator<Item = (usize, Pass)>) {
    let mut tolerances = [0f64; 3];
    for (segment, pass) in questions {
        let allowed = &mut tolerances[segment];
        *allowed = allowed.max(tolerance_of(stage.program(), stage.tuning(), segment, pass.iter().sum()));
        let error = exam.error(stage, segment, pass).unwrap();
        let variants = stage.tuning().variants.map(|variant| variant.to_string());
        assert!(error < *allowed, "segment {segment}, {pass:?}: {error} with {variants:?}");
    }
}

fn open(card: &Card, file: &Gguf, program: &Program, tuning: Tuning) -> VulkanStage {
    let options = Options { poison: true, trace: true, ..Options::new(tuning) };
    let stage = VulkanStage::new(card, file, program.clone(), options).unwrap();
    assert_eq!(stage.allocated_bytes(), program.bytes());
    stage
}

fn check(
    card: &Card,
    shape: &Shape,
    tuning: Tuning,
    (capacity, target): (Capacity, Target),
    passes: &[Pass],
) -> Program {
    let (file, model) = shape.build(7).unwrap();
    let program = Blueprint::new(&model, capacity, target).program(&conformance::ranges(&model)).unwrap();
    let questions = passes.iter().flat_map(|&pass| [0, 1, 2].map(|segment| (segment, pass)));
    ask(&mut open(card, &file, &program, tuning), Exam::new(&file, &model, capacity), questions);
    program
}

/// In the tiles that compile fastest, since the other cases try the rest. Every other format shares its codebook.
fn a_format_matches(card: &Card, format: Format, family: Family, passes: &[(usize, Pass)]) {
    let mut tuning = Tuning::untimed(Features { software: true, ..card.features }, Some(family)).unwrap();
    tuning.features.software = (format as usize + family as usize).is_multiple_of(2);
    let tuning = without_stray_integers(tuning, family);
    let (file, model) = Shape::awkward(format).build(7).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&conformance::ranges(&model)).unwrap();
    ask(&mut open(card, &file, &program, tuning), Exam::new(&file, &model, CAPACITY), passes.iter().copied());
}

/// Those of an AMD card, of another card and of a software driver.
fn every_candidate_matches(card: &Card, job: Job, family: Family) {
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
            let Exercise { shape, capacity, unit, passes, tunings } = Exercise::new(&base, job, variant);
            let (file, model) = shape.build(7).unwrap();
            let program =
                Blueprint::new(&model, capacity, card.target()).program(&conformance::ranges(&model)).unwrap();
            for tuning in tunings {
                let questions = passes.iter().map(|&pass| (unit, pass));
                ask(&mut open(card, &file, &program, tuning), Exam::new(&file, &model, capacity), questions);
            }
        }
    }
    assert!(!tried.is_empty());
}

/// One job prepares the input of the next, in the form that the next one's variant reads.
fn jobs_of_different_families_follow_one_another(card: &Card) {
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
fn split_sums_repeat_exactly(card: &Card) {
    let (file, model) = Shape { feed_forward: 2240, ..Shape::awkward(Format::Q4_0) }.build(1).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&[0..2, 2..3]).unwrap();
    let features = Features { software: false, ..card.features };
    let tuning = Tuning::untimed(features, Some(Family::Fp32)).unwrap().as_if_narrow(true);
    let dispatches = kernels::Bucket::holding(&program, &tuning, 1, false).dispatches(&program.segments[0].layers);
    assert_eq!(dispatches.last().unwrap().groups[2], if features.single_pass { 8 } else { 1 });
    let mut stage = open(card, &file, &program, tuning);
    let mut pass = |tokens: &[u32], position| {
        let mut step = Step::default();
        step.push(tokens, position, &[0, 1], 0);
        let mut values = model.embed(&file, &mut step);
        stage.run(0, &step, &mut values).unwrap();
        values
    };
    pass(&Vec::from_iter(0..70), 0);
    let first = pass(&[5], 70);
    assert!((0..20).all(|_| pass(&[5], 70) == first));
}

/// Past [`kernels::DEEP_TOKENS`] a lone token gets the other variant.
fn a_deep_token_has_its_variant(card: &Card) {
    let (file, model) = Shape::awkward(Format::F16).build(1).unwrap();
    let capacity = Capacity::new(2047, 2100, 2);
    let program = Blueprint::new(&model, capacity, card.target()).program(&conformance::ranges(&model)).unwrap();
    let tuning = variant(card, Family::Fp32, 0);
    let mut stage =
        open(card, &file, &program, tuning.with(Job::ShortAttention, tuning.plainest()[Job::ShortAttention]));
    let mut exam = Exam::new(&file, &model, capacity);
    for (rows, is_fused) in [(2047, false), (1, false), (1, card.features.single_pass)] {
        assert!(exam.error(&mut stage, 0, [rows, 0]).unwrap() < EXACT_TOLERANCE);
        assert_eq!(stage.take_spans().iter().any(|span| span.name.starts_with("attend.fused")), is_fused);
    }
}

fn matrices_larger_than_a_binding(card: &Card) {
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
    let small = (CAPACITY, Target::Device { max_binding: 300_000 });
    let program = check(card, &shape, variant(card, Family::Fp32, 0), small, &FEW_PASSES);
    let products = |ops: &[Op]| ops.iter().filter(|op| matches!(op, Op::Product(_))).count();
    assert!(products(&program.segments[0].layers) > 4 && products(&program.segments[2].head) > 4);
}

/// Every product has the largest size and the same sign, and the inputs are far beyond 65,504.
fn sums_do_not_overflow(card: &Card, family: Family) {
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
        .multiply(&file, &Matrix { sources: vec![up.clone()], paired: false, rows: 0..64 }, &input, &mut check)
        .unwrap();
    assert_eq!(checked, 64);
}

fn only_a_shortlist_comes_back(card: &Card) {
    let (file, model) = Shape { vocabulary: 30_001, ..Shape::awkward(Format::F16) }.build(1).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&conformance::ranges(&model)).unwrap();
    let mut stage = open(card, &file, &program, usual(card));
    assert!(Exam::new(&file, &model, CAPACITY).error(&mut stage, 2, [2, 1]).unwrap() < EXACT_TOLERANCE);
    let mut run = |top, input: &[f32]| {
        let (mut step, mut values) = (Step { top, ..Step::default() }, input.to_vec());
        step.push(&[0], 0, &[0], 1);
        (stage.run(2, &step, &mut values).unwrap().concat(), values)
    };
    let input = &file.decode(&model.embedding)[..model.hidden];
    let mut sorted: Vec<_> = (0..).zip(run(None, input).1).collect();
    sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
    for top in [1, 40, 128] {
        let (list, values) = run(Some(top), input);
        assert!(
            values.is_empty() && list.len() < 7 * top && sorted[..top].iter().all(|best| list.contains(best)),
            "{top}"
        );
    }
    // Too many are asked for; all tie; none is a number.
    for (top, input) in [(129, input), (1, &[0.0; 100]), (1, &[f32::NAN; 100])] {
        let (list, values) = run(Some(top), input);
        assert!(list.is_empty() && values.len() == model.vocabulary);
    }
}

fn head_of_more_than_128_mib(card: &Card) {
    let (file, model) = Shape { hidden: 256, vocabulary: 140_000, ..Shape::awkward(Format::F32) }.build(1).unwrap();
    assert!(model.head.output.weight.bytes > 128 << 20);
    let capacity = Capacity::new(2, 64, 1);
    let program = Blueprint::new(&model, capacity, card.target()).program(std::slice::from_ref(&(0..3))).unwrap();
    let mut step = Step::default();
    step.push(&[139_999], 0, &[0], 1);
    let mut values = model.embed(&file, &mut step);
    let expected = Reference::new(&file, &model).run(0..3, &step, &values);
    open(card, &file, &program, usual(card)).run(0, &step, &mut values).unwrap();
    assert_eq!(values.len(), 140_000);
    assert!(values.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-2));
}

fn decoding_only_replays(card: &Card) {
    let (file, model) = Shape { layers: 3, ..Shape::awkward(Format::F16) }.build(1).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&[0..3, 3..7]).unwrap();
    let mut stage = open(card, &file, &program, Tuning { submit_work: 1, ..usual(card) });
    stage.get_ready().unwrap();
    let mut pass = |tokens: &[u32], position| {
        let (mut step, before) = (Step::default(), stage.counters());
        step.push(tokens, position, &[0, 1, 2], 1);
        let mut values = model.embed(&file, &mut step);
        (0..2).for_each(|segment| drop(stage.run(segment, &step, &mut values).unwrap()));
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
    let mut stage = open(card, &file, &blueprint.program(&[]).unwrap(), usual(card));
    let (up, tokens) = (&model.layers[0].feed_forward.dense.as_ref().unwrap().up, 3);
    let (weights, input) = (file.decode(&up.weight), &file.decode(&model.embedding)[..tokens * 1020]);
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
    let mut stage = open(card, &file, &program, usual(card));
    let mut step = Step::default();
    step.push(&[0], 0, &[CAPACITY.pages() as u32], 0);
    assert!(stage.run(0, &step, &mut vec![0.0; model.hidden]).is_err());
}

/// The orders of elements that are emulated, with their subgroups of 32 and 64.
const EMULATED: [&str; 4] = ["nvidia", "rdna3-64", "nvidia-7", "rdna3-32"];

#[derive(Clone)]
struct Case {
    name: String,
    family: Family,
    emulated: Option<&'static str>,
    test: Arc<dyn Fn(&Card) + Send + Sync>,
}

#[derive(Default)]
struct Cases {
    all: Vec<Case>,
    /// The orders that the cases from here on take in turn. With none they run on the card as it is.
    emulated: &'static [&'static str],
}

impl Cases {
    fn add(&mut self, name: String, family: Family, test: impl Fn(&Card) + Send + Sync + 'static) {
        let emulated = self.emulated.iter().cycle().nth(self.all.len()).copied();
        let kind = emulated.map_or(family.to_string(), |order| format!("emulated::{order}"));
        self.all.push(Case { name: format!("{name}::{kind}"), family, emulated, test: Arc::new(test) });
    }

    /// Takes the variants in turn.
    fn conform(&mut self, name: &str, family: Family, shape: Shape, capacity: Capacity, passes: &'static [Pass]) {
        let number = self.all.iter().filter(|case| case.family == family).count();
        self.add(name.into(), family, move |card| {
            drop(check(card, &shape, variant(card, family, number), (capacity, card.target()), passes))
        });
    }

    fn candidates(&mut self, family: Family, jobs: &[Job]) {
        for &job in jobs {
            self.add(format!("candidates::{job:?}"), family, move |card| every_candidate_matches(card, job, family));
        }
    }

    fn products(&mut self, family: Family) {
        let decodes = matches!(family, Family::Fp32 | Family::Int8);
        let has_floats = |format| family == Family::Fp32 || (family, format) == (Family::Coopmat, Format::F16);
        let passes = &FEW_PASSES[..if decodes { 3 } else { 1 + usize::from(family == Family::Coopmat) }];
        for format in Format::ALL.into_iter().filter(|&format| !format.is_float() || has_floats(format)) {
            let passes = &FORMAT_PASSES[..passes.len()];
            self.add(format!("format::{format}"), family, move |card| a_format_matches(card, format, family, passes));
        }
        // Only `fp32` has every feature. The others have what their own products do for experts.
        for (name, shape) in
            Shape::features(Format::Q8_0).into_iter().filter(|(_, shape)| family == Family::Fp32 || shape.biases)
        {
            self.conform(&name.replace(',', "").replace(' ', "_"), family, shape, CAPACITY, passes);
        }
        self.conform("a_large_codebook", family, Shape::awkward(Format::IQ1_S), CAPACITY, &FEW_PASSES[..1]);
        // Long enough to give each slice several spans.
        let long = Shape { layers: 2, hidden: 1120, ..Shape::awkward(Format::Q4_1) };
        let sizes: &[Pass] = if decodes { &PASSES } else { &[[100, 28], [21, 30]] };
        self.conform("every_batch_size", family, long, Capacity { rows: 128, ..CAPACITY }, sizes);
        for (name, second_format) in [("mixed_formats", Format::Q8_0), ("floats_beside_quants", Format::BF16)] {
            self.conform(
                name,
                family,
                Shape { layers: 2, second_format, ..Shape::awkward(Format::Q4_0) },
                CAPACITY,
                passes,
            );
        }
        self.add("sums_do_not_overflow".into(), family, move |card| sums_do_not_overflow(card, family));
    }

    fn attention(&mut self, family: Family) {
        let qwen = Shape { style: Style::Qwen3, biases: true, rope_dimensions: 10, ..Shape::awkward(Format::F16) };
        self.conform("biases_head_norms_and_partial_rotation", family, qwen, CAPACITY, &FEW_PASSES);
        for (query, kv, size) in
            [(2, 2, 8), (7, 1, 80), (3, 1, 96), (8, 2, 128), (17, 1, 64), (4, 1, 256), (10, 1, 512)]
        {
            let shape =
                Shape { heads: Heads { query, kv, size }, rope_dimensions: size, ..Shape::awkward(Format::F16) };
            for cache in [CacheFormat::F16, CacheFormat::Q8_0].into_iter().take(1 + usize::from(size % 32 == 0)) {
                let name = format!("heads::{query}_over_{kv}_of_{size}::{cache:?}");
                self.conform(
                    &name,
                    family,
                    shape.clone(),
                    Capacity { cache, ..CAPACITY },
                    &[[1, 0], [70, 0], [21, 46], [1, 0], [11, 2]],
                );
            }
        }
        let windowed = Shape { style: Style::GptOss, ..Shape::awkward(Format::F16) };
        self.conform(
            "round_a_ring",
            family,
            windowed,
            Capacity::new(70, 900, 2),
            &[[67, 3], [70, 0], [69, 1], [1, 1], [50, 20], [70, 0], [1, 0], [70, 0], [1, 1], [15, 1]],
        );
        let deep = Capacity::new(1100, 1200, 2);
        self.conform("many_parts", family, Shape::awkward(Format::F16), deep, &[[1090, 10], [1, 0], [1, 1], [8, 8]]);
    }
}

fn cases() -> Vec<Case> {
    let mut cases = Cases::default();
    Family::ALL.into_iter().for_each(|family| cases.products(family));
    [Family::Fp32, Family::Coopmat].into_iter().for_each(|family| cases.attention(family));
    let (batches, prefills) =
        ([Job::SmallBatch, Job::LargeBatch, Job::ExpertBatch], [Job::Prefill, Job::ExpertPrefill]);
    cases.candidates(Family::Fp32, &Job::ALL);
    cases.candidates(Family::Int8, &[&[Job::Decode, Job::ExpertDecode], &batches[..], &prefills].concat());
    cases.candidates(Family::Fp16, &prefills);
    let prefills = [&prefills[..], &[Job::FloatPrefill, Job::PrefillAttention]].concat();
    cases.candidates(Family::Coopmat, &prefills);
    cases.emulated = &EMULATED;
    cases.products(Family::Coopmat);
    cases.attention(Family::Coopmat);
    for order in EMULATED[..2].chunks(1) {
        cases.emulated = order;
        cases.candidates(Family::Coopmat, &[&batches[..], &prefills, &[Job::BatchAttention]].concat());
        cases.candidates(Family::Fp32, &[Job::ShortAttention, Job::DeepAttention]);
    }
    cases.emulated = &[];
    cases.add("the_probe_finds_every_order".into(), Family::Fp16, |card| {
        for order in [32, 64].into_iter().flat_map(kernels::FragmentOrder::known) {
            assert_eq!(probed(card.clone().emulating(&order.to_string()).unwrap()).features.fragments, Some(order));
        }
    });
    cases.add("mixed_jobs".into(), Family::Int8, jobs_of_different_families_follow_one_another);
    let plain = |tuning: fn(&Card) -> Tuning| {
        move |card: &Card| {
            drop(check(card, &Shape::awkward(Format::Q5_0), tuning(card), (CAPACITY, card.target()), &FEW_PASSES))
        }
    };
    cases.add(
        "a_submit_for_each_dispatch".into(),
        Family::Fp32,
        plain(|card| Tuning { submit_work: 1, ..variant(card, Family::Fp32, 0) }),
    );
    cases.add("the_last_resort".into(), Family::Fp32, plain(|card| usual(card).plainest()));
    cases.add("the_least_device".into(), Family::Fp32, plain(|_| Tuning::untimed(Features::LEAST, None).unwrap()));
    for size in [8, 72, 128] {
        let shape = Shape {
            style: Style::Qwen35,
            heads: Heads { query: 6, kv: 2, size },
            rope_dimensions: 8,
            ..Shape::awkward(Format::F16)
        };
        cases.conform(
            &format!("delta_net_of_{size}"),
            Family::Fp32,
            shape,
            CAPACITY,
            &[[1, 0], [2, 1], [21, 46], [1, 1]],
        );
    }
    let many = Shape { style: Style::Qwen3, experts: Some((300, 9)), feed_forward: 20, ..Shape::awkward(Format::F16) };
    cases.conform("more_experts_than_threads", Family::Fp32, many, CAPACITY, &[[1, 0], [30, 0], [21, 46]]);
    let others = [
        ("matrices_larger_than_a_binding", matrices_larger_than_a_binding as fn(&Card)),
        ("head_of_more_than_128_mib", head_of_more_than_128_mib),
        ("only_a_shortlist_comes_back", only_a_shortlist_comes_back),
        ("a_matrix_streams_in_several_pieces", a_matrix_streams_in_several_pieces),
        ("split_sums_repeat_exactly", split_sums_repeat_exactly),
        ("a_deep_token_has_its_variant", a_deep_token_has_its_variant),
        ("decoding_only_replays", decoding_only_replays),
        ("steps_beyond_the_plan_are_refused", steps_beyond_the_plan_are_refused),
    ];
    others.into_iter().for_each(|(name, test)| cases.add(name.into(), Family::Fp32, test));
    cases.all
}

fn main() {
    let cards = Instance::new().and_then(|instance| instance.cards()).unwrap_or_default();
    let validating = Instance::validating().is_ok();
    let validating_matrices = Instance::new().is_ok_and(|instance| instance.can_validate_matrices());
    let mut trials = Vec::new();
    for index in 0..cards.len().max(1) {
        let card = cards.get(index).filter(|card| card.unusable.is_none());
        for Case { name, family, emulated, test } in cases() {
            let runnable =
                card.is_some_and(|card| card.features.lacks(emulated.map_or(family, |_| Family::Fp16)).is_none());
            let run = move || {
                let cooperates = family == Family::Coopmat && emulated.is_none();
                let validate = if cooperates { validating_matrices } else { validating };
                let instance = if validate { Instance::validating() } else { Instance::new() }?;
                let card = instance.cards()?.swap_remove(index);
                let card = if cooperates { card } else { card.without("coopmat")? };
                // An old layer complains of the question whether there are cooperative matrices.
                instance.take_messages();
                let card = emulated.into_iter().try_fold(card, Card::emulating)?;
                test(&if family == Family::Coopmat { probed(card) } else { card });
                assert_eq!(instance.take_messages(), Vec::<String>::new());
                Ok(())
            };
            trials.push(Trial::test(format!("vk{index}::{name}"), run).with_ignored_flag(!runnable));
        }
    }
    // Without the layer the tests above still check values, and these show what they left out.
    for (name, on) in
        [("the_validation_layer_is_on", validating), ("the_validation_layer_knows_coopmat", validating_matrices)]
    {
        trials.push(Trial::test(name, || Ok(Instance::validating().map(drop)?)).with_ignored_flag(!on));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
