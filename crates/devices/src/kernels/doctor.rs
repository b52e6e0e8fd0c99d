//! What `doctor` tries: every format in every family, every variant at every batch size, attention for every kind of
//! head and KV cache, and every family of model's features.

use std::sync::Arc;

use vkinfer_cpu::conformance::{self, CAPACITY, Comparison, EXACT_TOLERANCE, FORMAT_PASSES, INT8_TOLERANCE, Pass};
use vkinfer_cpu::{CpuStage, Isa};
use vkinfer_gguf::Format;
use vkinfer_model::layout::TOP_K_WORDS;
use vkinfer_model::program::{Blueprint, Target};
use vkinfer_model::synthetic::{Shape, Style};
use vkinfer_model::{CacheFormat, Capacity, Fault, Heads};
use vkinfer_vulkan::kernels::{Candidates, Exercise, Family, Job, Tuning};

use super::compare::Check;
use super::{TunedCard, compare, unbuildable};

/// A software driver takes seconds to compile some kernels, so only the variants get every batch size.
const FEW_PASSES: [Pass; 3] = [[21, 46], [1, 1], [1, 0]];
const ATTENTION_PASSES: [Pass; 4] = [[1, 0], [70, 0], [21, 46], [1, 0]];
const HEADS: [(Heads, CacheFormat); 6] = [
    (Heads { query: 4, kv: 4, size: 64 }, CacheFormat::Q8_0),
    (Heads { query: 7, kv: 1, size: 80 }, CacheFormat::F16),
    (Heads { query: 6, kv: 2, size: 96 }, CacheFormat::Q4_0),
    (Heads { query: 8, kv: 2, size: 128 }, CacheFormat::F16),
    (Heads { query: 4, kv: 2, size: 256 }, CacheFormat::Q8_0),
    (Heads { query: 8, kv: 1, size: 512 }, CacheFormat::F16),
];

/// The worst pass of one case.
#[derive(Debug, serde::Serialize)]
pub(crate) struct Finding {
    pub family: String,
    pub case: String,
    pub right: bool,
    /// Infinite, which JSON shows as null, where a result was no number at all.
    pub error: f64,
    pub tolerance: f64,
    pub place: String,
    pub kernels: Vec<String>,
}

struct Case {
    name: String,
    shape: Shape,
    capacity: Capacity,
    passes: &'static [Pass],
    reach: Reach,
}

/// Which segments a case's passes go through on a card.
enum Reach {
    Every,
    /// As in [`FORMAT_PASSES`].
    Brief,
    Segment(usize),
}

fn format_case(format: Format) -> Case {
    Case {
        name: format.to_string(),
        shape: Shape::awkward(format),
        capacity: CAPACITY,
        passes: &FEW_PASSES,
        reach: Reach::Brief,
    }
}

fn attention_case((heads, cache): (Heads, CacheFormat)) -> Case {
    let (style, rope_dimensions) =
        if heads.kv == 2 { (Style::Qwen3, heads.size / 2) } else { (Style::Llama, heads.size) };
    Case {
        name: format!("{} heads over {} of {}, {cache:?} cache", heads.query, heads.kv, heads.size),
        shape: Shape { style, heads, rope_dimensions, biases: true, ..Shape::awkward(Format::F16) },
        capacity: Capacity { cache, ..CAPACITY },
        passes: &ATTENTION_PASSES,
        reach: Reach::Every,
    }
}

fn feature_cases(format: Format) -> impl Iterator<Item = Case> {
    Shape::features(format).into_iter().map(|(name, shape)| Case {
        name: name.into(),
        shape,
        capacity: CAPACITY,
        passes: &FEW_PASSES,
        reach: Reach::Every,
    })
}

/// Each case with its tuning. Formats and heads take the variants in turn.
fn card_cases(base: &Tuning, family: Family) -> Result<Vec<(Case, Tuning)>, String> {
    let has_floats = |format: Format| family == Family::Fp32 || (family, format) == (Family::Coopmat, Format::F16);
    let formats = Format::ALL.into_iter().filter(|&format| !format.is_float() || has_floats(format));
    // The last resort for prefill would leave a format's matrix kernel out.
    let usual = Candidates::of(&base.features, Some(family))?.cover(base);
    let passes = match family {
        Family::Fp32 | Family::Int8 => &FEW_PASSES[..],
        Family::Coopmat if base.features.fragments.is_some() => &FEW_PASSES[..2],
        Family::Coopmat | Family::Fp16 => &FEW_PASSES[..1],
    };
    let formats = formats.map(|format| Case { passes, ..format_case(format) });
    let features = feature_cases(Format::Q8_0).map(|case| (Case { passes, ..case }, usual[0].clone()));
    let mut cases: Vec<_> = formats
        .zip(usual.iter().take(if base.features.software { 1 } else { usual.len() }).cycle().cloned())
        .chain(features)
        .collect();

    let candidates = Candidates::with_last_resorts(&base.features, family)?;
    // The rest of an exercise's layer must not round, or it would loosen the tolerance.
    let exact = Tuning::untimed(base.features, Some(Family::Fp32))?;
    for job in Job::ALL {
        for &variant in candidates[job].iter().filter(|variant| variant.family() == family) {
            let Exercise { shape, capacity, block, passes, tunings } = Exercise::new(&exact, job, variant);
            cases.extend(tunings.into_iter().zip(["", ", wide"]).map(|(tuning, class)| {
                let name = format!("{job}: {variant}{class}");
                (Case { name, shape: shape.clone(), capacity, passes, reach: Reach::Segment(block) }, tuning)
            }));
        }
    }
    if matches!(family, Family::Fp32 | Family::Coopmat) {
        cases.extend(HEADS.map(attention_case).into_iter().zip(usual.iter().cycle().cloned()));
    }
    if family == Family::Fp32 {
        let shape = Shape { vocabulary: TOP_K_WORDS + 55, ..Shape::awkward(Format::F16) };
        let case =
            Case { name: "top-k".into(), shape, capacity: CAPACITY, passes: &[[2, 1]], reach: Reach::Segment(2) };
        cases.push((case, exact));
    }
    Ok(cases)
}

impl TunedCard {
    /// Stops early only if the device fails.
    pub(crate) fn check_kernels(&self, findings: &mut Vec<Finding>) -> Result<(), Fault> {
        let runs = |&family: &Family| {
            self.forced.map_or(self.card.features.lacks(family).is_none(), |forced| forced == family)
        };
        for family in Family::ALL.into_iter().filter(runs) {
            for (Case { name, shape, capacity, passes, reach }, tuning) in
                card_cases(&self.tuning, family).map_err(Fault::Device)?
            {
                let (file, model) = shape.build(7).map_err(unbuildable)?;
                let mut stage = compare::open(
                    &self.card,
                    &file,
                    compare::program(self.card.target(), &model, capacity)?,
                    &tuning,
                    None,
                )?;
                let brief = FORMAT_PASSES.iter().take(passes.len()).map(|&(segment, pass)| Check { segment, pass });
                let checks = match reach {
                    Reach::Every => compare::checks(capacity, passes),
                    Reach::Brief => brief.collect(),
                    Reach::Segment(segment) => passes.iter().map(|&pass| Check { segment, pass }).collect(),
                };
                let outcomes = compare::run_checks(&mut stage, &file, &model, &checks)?;
                let worst =
                    outcomes.into_iter().max_by(|a, b| (a.error / a.tolerance).total_cmp(&(b.error / b.tolerance)));
                findings.extend(worst.map(|outcome| Finding {
                    family: family.to_string(),
                    case: name,
                    right: outcome.is_right(),
                    error: outcome.error,
                    tolerance: outcome.tolerance,
                    place: outcome.place,
                    kernels: outcome.kernels.iter().map(ToString::to_string).collect(),
                }));
            }
        }
        Ok(())
    }
}

/// With every instruction set that the CPU has.
pub(crate) fn check_cpu(threads: usize, findings: &mut Vec<Finding>) -> Result<(), Fault> {
    Isa::chosen()?;
    for isa in Isa::available() {
        for Case { name, shape, capacity, passes, .. } in
            Format::ALL.map(format_case).into_iter().chain(HEADS.map(attention_case)).chain(feature_cases(Format::F16))
        {
            let (file, model) = shape.build(7).map_err(unbuildable)?;
            let (file, blueprint) = (Arc::new(file), Blueprint::new(&model, capacity, Target::Host));
            let program = blueprint.program(&conformance::ranges(&model)).map_err(unbuildable)?;
            let mut stage = CpuStage::new(file.clone(), program, threads, isa)?;
            let worst = conformance::worst_error(&mut stage, Comparison::new(&file, &model, capacity), passes)?;
            let of_weights = if shape.format.is_float() { EXACT_TOLERANCE } else { INT8_TOLERANCE };
            let (error, tolerance) = (worst.error, of_weights.max(conformance::cache_tolerance(capacity.cache)));
            let (family, place, kernels) = (isa.name().into(), worst.place, Vec::new());
            findings.push(Finding { family, case: name, right: error <= tolerance, error, tolerance, place, kernels });
        }
    }
    Ok(())
}
