//! Runs a random model on a card beside the reference.

use std::collections::BTreeSet;

use vkinfer_cpu::conformance::{self, Comparison, EXACT_TOLERANCE, HALF_TOLERANCE, INT8_TOLERANCE, Pass, SEGMENTS};
use vkinfer_gguf::Gguf;
use vkinfer_model::program::{Blueprint, Program, Target};
use vkinfer_model::{CacheFormat, Capacity, Fault, Model};
use vkinfer_vulkan::kernels::{Bucket, Family, Kernel, Tuning};
use vkinfer_vulkan::{CacheData, Card, Options, VulkanStage};

use super::unbuildable;

/// One pass through one of the segments of [`conformance::ranges`].
#[derive(Clone, Copy)]
pub(super) struct Question {
    pub segment: usize,
    pub pass: Pass,
}

pub(super) struct Answer {
    /// Infinite if a kernel did not compile.
    pub error: f64,
    pub tolerance: f64,
    /// What was asked, or what the driver said.
    pub place: String,
    pub kernels: BTreeSet<Kernel>,
}

impl Answer {
    pub fn is_right(&self) -> bool {
        self.error <= self.tolerance
    }
}

pub(super) fn program(target: Target, model: &Model, capacity: Capacity) -> Result<Program, Fault> {
    Blueprint::new(model, capacity, target).program(&conformance::ranges(model)).map_err(unbuildable)
}

/// Every segment with every pass that fits it.
pub(super) fn questions(capacity: Capacity, passes: &[Pass]) -> Vec<Question> {
    let all = passes.iter().flat_map(|&pass| (0..SEGMENTS.len()).map(move |segment| Question { segment, pass }));
    all.filter(|question| question.rows() <= if question.is_head() { capacity.output_rows() } else { capacity.rows })
        .collect()
}

impl Question {
    pub fn rows(self) -> usize {
        self.pass.iter().sum()
    }

    fn is_head(self) -> bool {
        self.segment == SEGMENTS.len() - 1
    }

    pub fn kernels(self, program: &Program, tuning: &Tuning) -> BTreeSet<Kernel> {
        Bucket::holding(program, tuning, self.rows(), self.is_head()).kernels(&program.segments[self.segment])
    }
}

/// A stage in memory that starts as NaNs, so that reading anything unwritten shows.
pub(super) fn open(
    card: &Card,
    file: &Gguf,
    program: Program,
    tuning: &Tuning,
    pipeline_cache: Option<&CacheData>,
) -> Result<VulkanStage, Fault> {
    VulkanStage::new(card, file, program, Options { poison: true, pipeline_cache, ..Options::new(tuning.clone()) })
}

/// Stops after the first wrong answer, since that may have spoiled the cache for the rest.
pub(super) fn ask(
    stage: &mut VulkanStage,
    file: &Gguf,
    model: &Model,
    questions: &[Question],
) -> Result<Vec<Answer>, Fault> {
    let capacity = stage.program().capacity;
    let (mut exam, mut answers) = (Comparison::new(file, model, capacity), Vec::<Answer>::new());
    // Keys and values keep the rounding of the pass that made them.
    let mut tolerances =
        [if capacity.cache == CacheFormat::Q8_0 { INT8_TOLERANCE } else { EXACT_TOLERANCE }; SEGMENTS.len()];
    for &question in questions {
        let kernels = question.kernels(stage.program(), stage.tuning());
        let tolerance = &mut tolerances[question.segment];
        *tolerance = kernels.iter().map(tolerance_of).fold(*tolerance, f64::max);
        let (error, place) = match exam.error(stage, question.segment, question.pass) {
            Ok(error) => (error, format!("{}, in a batch of {}", SEGMENTS[question.segment], question.rows())),
            Err(fault @ Fault::Compile(_)) => (f64::INFINITY, fault.to_string()),
            Err(fault) => return Err(fault),
        };
        answers.push(Answer { error, tolerance: *tolerance, place, kernels });
        if !answers.iter().all(Answer::is_right) {
            break;
        }
    }
    Ok(answers)
}

fn tolerance_of(kernel: &Kernel) -> f64 {
    match kernel.rounding() {
        Family::Int8 => INT8_TOLERANCE,
        Family::Fp16 | Family::Coopmat => HALF_TOLERANCE,
        Family::Fp32 => EXACT_TOLERANCE,
    }
}
