//! What `doctor` tries: every format in every family, every variant at every batch size, attention for every kind of
//! head and cache, and every family of model's features.

use std::sync::Arc;

use vkinfer_cpu::conformance::{self, CAPACITY, EXACT_TOLERANCE, Exam, FORMAT_PASSES, INT8_TOLERANCE, Pass};
use vkinfer_cpu::{CpuStage, Isa};
use vkinfer_gguf::Format;
use vkinfer_model::layout::SHORTLIST_WORDS;
use vkinfer_model::program::{Blueprint, Target};
use vkinfer_model::synthetic::{Shape, Style};
use vkinfer_model::{CacheFormat, Capacity, Fault, Heads};
use vkinfer_vulkan::kernels::{Family, Tuning, Variants};

use super::checkup::Finding;
use super::exam::Question;
use super::{TunedCard, exam, unbuildable};

/// A software driver takes seconds to compile some kernels, so only the variants get every batch size.
const FEW_PASSES: [Pass; 3] = [[21, 46], [1, 1], [1, 0]];
const SMALL_PASSES: [Pass; 5] = [[1, 0], [2, 0], [0, 3], [6, 1], [20, 10]];
const LARGE_PASSES: [Pass; 2] = [[100, 28], [21, 30]];
const ATTENTION_PASSES: [Pass; 4] = [[1, 0], [70, 0], [21, 46], [1, 0]];
const HEADS: [(Heads, CacheFormat); 6] = [
    (Heads { query: 4, kv: 4, size: 64 }, CacheFormat::Q8_0),
    (Heads { query: 7, kv: 1, size: 80 }, CacheFormat::F16),
    (Heads { query: 6, kv: 2, size: 96 }, CacheFormat::Q8_0),
    (Heads { query: 8, kv: 2, size: 128 }, CacheFormat::F16),
    (Heads { query: 4, kv: 2, size: 256 }, CacheFormat::Q8_0),
    (Heads { query: 8, kv: 1, size: 512 }, CacheFormat::F16),
];

struct Case {
    name: String,
    shape: Shape,
    capacity: Capacity,
    passes: &'static [Pass],
    /// Whether a card meets it only as in [`FORMAT_PASSES`].
    is_brief: bool,
}

fn format_case(format: Format) -> Case {
    Case {
        name: format.to_string(),
        shape: Shape::awkward(format),
        capacity: CAPACITY,
        passes: &FEW_PASSES,
        is_brief: true,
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
        is_brief: false,
    }
}

fn feature_cases(format: Format) -> impl Iterator<Item = Case> {
    Shape::features(format).into_iter().map(|(name, shape)| Case {
        name: name.into(),
        shape,
        capacity: CAPACITY,
        passes: &FEW_PASSES,
        is_brief: false,
    })
}

/// Each case with its tuning. Formats and heads take the variants in turn.
fn card_cases(base: &Tuning, family: Family) -> Result<Vec<(Case, Tuning)>, String> {
    let variants = Variants::with_last_resorts(&base.features, family)?;
    let has_floats = |format: Format| family == Family::Fp32 || (family, format) == (Family::Coopmat, Format::F16);
    let formats = Format::ALL.into_iter().filter(|&format| !format.is_float() || has_floats(format));
    // The last resort for prefill would leave a format's matrix kernel out.
    let usual = Variants::of(&base.features, Some(family))?.cover(base);
    let decodes = matches!(family, Family::Fp32 | Family::Int8);
    let formats =
        formats.map(|format| Case { passes: &FEW_PASSES[..if decodes { 3 } else { 1 }], ..format_case(format) });
    let features = feature_cases(Format::Q8_0)
        .map(|case| (Case { passes: &FEW_PASSES[..if decodes { 3 } else { 1 }], ..case }, usual[0].clone()));
    let mut cases: Vec<_> = formats
        .zip(usual.iter().take(if base.features.software { 1 } else { usual.len() }).cycle().cloned())
        .chain(features)
        .collect();

    let shape = Shape { layers: 2, vocabulary: SHORTLIST_WORDS + 55, ..Shape::awkward(Format::Q4_1) };
    let case = |name, passes| Case {
        name,
        shape: shape.clone(),
        capacity: Capacity { rows: 128, ..CAPACITY },
        passes,
        is_brief: false,
    };
    for &matmul in &variants.matmul {
        cases.push((case(format!("matmul {matmul}"), &LARGE_PASSES[..]), Tuning { matmul, ..usual[0].clone() }));
    }
    for &matvec in variants.matvec.iter().filter(|_| decodes) {
        let classes =
            [("narrow", 1 << 20), ("wide", 1)].into_iter().take(1 + usize::from(matvec.one[0] != matvec.one[1]));
        cases.extend(classes.map(|(class, busy_groups)| {
            (
                case(format!("matvec {matvec}, {class}"), &SMALL_PASSES),
                Tuning { matvec, busy_groups, ..usual[0].clone() },
            )
        }));
    }
    if matches!(family, Family::Fp32 | Family::Coopmat) {
        for (heads, &attention) in HEADS.into_iter().zip(variants.attention.iter().cycle()) {
            let case = attention_case(heads);
            cases.push((
                Case { name: format!("attention {attention}: {}", case.name), ..case },
                Tuning { attention, ..usual[0].clone() },
            ));
        }
    }
    Ok(cases)
}

impl TunedCard {
    /// Stops early only if the device fails.
    pub(super) fn examine(&self, findings: &mut Vec<Finding>) -> Result<(), Fault> {
        let runs = |&family: &Family| {
            self.forced.map_or(self.card.features.lacks(family).is_none(), |forced| forced == family)
        };
        for family in Family::ALL.into_iter().filter(runs) {
            for (Case { name, shape, capacity, passes, is_brief }, tuning) in
                card_cases(&self.tuning, family).map_err(Fault::Device)?
            {
                let (file, model) = shape.build(7).map_err(unbuildable)?;
                let mut stage =
                    exam::open(&self.card, &file, exam::program(self.card.target(), &model, capacity)?, &tuning, &[])?;
                let brief = FORMAT_PASSES.iter().take(passes.len()).map(|&(segment, pass)| Question { segment, pass });
                let questions = if is_brief { brief.collect() } else { exam::questions(capacity, passes) };
                let answers = exam::ask(&mut stage, &file, &model, &questions)?;
                let worst =
                    answers.into_iter().max_by(|a, b| (a.error / a.tolerance).total_cmp(&(b.error / b.tolerance)));
                findings.extend(worst.map(|answer| Finding {
                    family: family.to_string(),
                    case: name,
                    right: answer.is_right(),
                    error: answer.error,
                    tolerance: answer.tolerance,
                    place: answer.place,
                    kernels: answer.kernels.iter().map(ToString::to_string).collect(),
                }));
            }
        }
        Ok(())
    }
}

/// With every instruction set that the processor has.
pub(super) fn examine_processor(threads: usize, findings: &mut Vec<Finding>) -> Result<(), Fault> {
    Isa::chosen()?;
    for isa in Isa::available() {
        for Case { name, shape, capacity, passes, .. } in
            Format::ALL.map(format_case).into_iter().chain(HEADS.map(attention_case)).chain(feature_cases(Format::F16))
        {
            let (file, model) = shape.build(7).map_err(unbuildable)?;
            let (file, blueprint) = (Arc::new(file), Blueprint::new(&model, capacity, Target::Host));
            let program = blueprint.program(&conformance::ranges(&model)).map_err(unbuildable)?;
            let mut stage = CpuStage::new(file.clone(), program, threads, isa)?;
            let worst = conformance::worst_error(&mut stage, Exam::new(&file, &model, capacity), passes)?;
            let is_exact = shape.format.is_float() && capacity.cache == CacheFormat::F16;
            let (error, tolerance) = (worst.error, if is_exact { EXACT_TOLERANCE } else { INT8_TOLERANCE });
            let (family, place, kernels) = (isa.name().into(), worst.place, Vec::new());
            findings.push(Finding { family, case: name, right: error <= tolerance, error, tolerance, place, kernels });
        }
    }
    Ok(())
}
