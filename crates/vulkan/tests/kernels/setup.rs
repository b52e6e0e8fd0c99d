//! Opens stages with chosen kernels, and compares them with the reference.

use vkinfer_cpu::conformance::{self, CAPACITY, Comparison, EXACT_TOLERANCE, HALF_TOLERANCE, INT8_TOLERANCE, Pass};
use vkinfer_gguf::{Format, Gguf};
use vkinfer_model::program::{Blueprint, Program, Target};
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{CacheFormat, Capacity, Stage};
use vkinfer_vulkan::kernels::{self, Candidates, Family, Features, Job, Tuning};
use vkinfer_vulkan::{Card, Options, VulkanStage};

/// Software drivers take seconds to compile some kernels, so most cases leave out the middle batch sizes.
pub const FEW_PASSES: [Pass; 3] = [[21, 46], [1, 1], [1, 0]];

/// The variants of a real card, whatever the driver: an AMD card's for even numbers, and another's for odd ones.
pub fn variant(card: &Card, family: Family, number: usize) -> Tuning {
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
pub fn without_stray_integers(tuning: Tuning, family: Family) -> Tuning {
    let exact = Tuning::untimed(tuning.features, Some(Family::Fp32)).unwrap();
    Tuning {
        variants: Job::ALL.map(|job| if tuning[job].family() == family { tuning[job] } else { exact[job] }),
        ..tuning
    }
}

/// With the order of elements that the probe finds.
pub fn probed(mut card: Card) -> Card {
    let (file, model) = Shape::awkward(Format::F16).build(1).unwrap();
    let program = Blueprint::new(&model, CAPACITY, card.target()).program(&[]).unwrap();
    card.features.fragments = open(&card, &file, &program, usual(&card)).probe_fragments().unwrap();
    assert!(card.features.emulated.is_none() || card.features.fragments == card.features.emulated);
    card
}

pub fn usual(card: &Card) -> Tuning {
    Tuning::untimed(card.features, None).unwrap()
}

pub fn tolerance(family: Family) -> f64 {
    match family {
        Family::Fp32 => EXACT_TOLERANCE,
        Family::Fp16 | Family::Coopmat => HALF_TOLERANCE,
        Family::Int8 => INT8_TOLERANCE,
    }
}

fn tolerance_of(program: &Program, tuning: &Tuning, segment: usize, rows: usize) -> f64 {
    let bucket = kernels::Bucket::holding(program, tuning, rows, program.segments[segment].output.is_some());
    let cache = if program.capacity.cache == CacheFormat::Q8_0 { Family::Int8 } else { Family::Fp32 };
    let families = bucket.kernels(&program.segments[segment]).into_iter().map(|kernel| kernel.rounding());
    families.chain([cache]).map(tolerance).fold(0.0, f64::max)
}

/// Each result must be within what its kernels round to, or those before it did, whose keys and values it reads.
pub fn run_checks(
    stage: &mut VulkanStage,
    mut comparison: Comparison,
    checks: impl IntoIterator<Item = (usize, Pass)>,
) {
    let mut tolerances = [0f64; 3];
    for (segment, pass) in checks {
        let allowed = &mut tolerances[segment];
        *allowed = allowed.max(tolerance_of(stage.program(), stage.tuning(), segment, pass.iter().sum()));
        let error = comparison.error(stage, segment, pass).unwrap();
        let variants = stage.tuning().variants.map(|variant| variant.to_string());
        assert!(error < *allowed, "segment {segment}, {pass:?}: {error} with {variants:?}");
    }
}

pub fn open(card: &Card, file: &Gguf, program: &Program, tuning: Tuning) -> VulkanStage {
    let options = Options { poison: true, trace: true, ..Options::new(tuning) };
    let stage = VulkanStage::new(card, file, program.clone(), options).unwrap();
    assert_eq!(stage.allocated_bytes(), program.bytes());
    stage
}

pub fn check(
    card: &Card,
    shape: &Shape,
    tuning: Tuning,
    (capacity, target): (Capacity, Target),
    passes: &[Pass],
) -> Program {
    let (file, model) = shape.build(7).unwrap();
    let program = Blueprint::new(&model, capacity, target).program(&conformance::ranges(&model)).unwrap();
    let checks = passes.iter().flat_map(|&pass| [0, 1, 2].map(|segment| (segment, pass)));
    run_checks(&mut open(card, &file, &program, tuning), Comparison::new(&file, &model, capacity), checks);
    program
}
