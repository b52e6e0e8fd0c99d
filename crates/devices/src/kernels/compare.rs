//! Runs a random model on a card beside the reference.

use std::collections::BTreeSet;

use vkinfer_cpu::conformance::{self, Comparison, EXACT_TOLERANCE, HALF_TOLERANCE, INT8_TOLERANCE, Pass, SEGMENTS};
use vkinfer_gguf::Gguf;
use vkinfer_model::program::{Blueprint, Program, Target};
use vkinfer_model::{Capacity, Fault, Model};
use vkinfer_vulkan::kernels::{Bucket, Family, Kernel, Tuning};
use vkinfer_vulkan::{CacheData, Card, Options, VulkanStage};

use super::unbuildable;

/// One pass through one of the segments of [`conformance::ranges`].
#[derive(Clone, Copy)]
pub(super) struct Check {
    pub segment: usize,
    pub pass: Pass,
}

pub(super) struct Outcome {
    /// Infinite if a kernel did not compile.
    pub error: f64,
    pub tolerance: f64,
    /// Which segment and batch size were checked, or the driver's error.
    pub place: String,
    pub kernels: BTreeSet<Kernel>,
}

impl Outcome {
    pub fn is_right(&self) -> bool {
        self.error <= self.tolerance
    }
}

pub(super) fn program(target: Target, model: &Model, capacity: Capacity) -> Result<Program, Fault> {
    Blueprint::new(model, capacity, target).program(&conformance::ranges(model)).map_err(unbuildable)
}

/// Every segment with every pass that fits it.
pub(super) fn checks(capacity: Capacity, passes: &[Pass]) -> Vec<Check> {
    let all = passes.iter().flat_map(|&pass| (0..SEGMENTS.len()).map(move |segment| Check { segment, pass }));
    all.filter(|check| check.rows() <= if check.is_output_layer() { capacity.output_rows() } else { capacity.rows })
        .collect()
}

impl Check {
    pub fn rows(self) -> usize {
        self.pass.iter().sum()
    }

    fn is_output_layer(self) -> bool {
        self.segment == SEGMENTS.len() - 1
    }

    pub fn kernels(self, program: &Program, tuning: &Tuning) -> BTreeSet<Kernel> {
        Bucket::holding(program, tuning, self.rows(), self.is_output_layer()).kernels(&program.segments[self.segment])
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

/// Stops after the first wrong outcome, since that may have spoiled the KV cache for the rest.
pub(super) fn run_checks(
    stage: &mut VulkanStage,
    file: &Gguf,
    model: &Model,
    checks: &[Check],
) -> Result<Vec<Outcome>, Fault> {
    let capacity = stage.program().capacity;
    let (mut comparison, mut outcomes) = (Comparison::new(file, model, capacity), Vec::<Outcome>::new());
    // Keys and values keep the rounding of the pass that made them.
    let mut tolerances = [conformance::cache_tolerance(capacity.cache); SEGMENTS.len()];
    for &check in checks {
        let kernels = check.kernels(stage.program(), stage.tuning());
        let tolerance = &mut tolerances[check.segment];
        *tolerance = kernels.iter().map(tolerance_of).fold(*tolerance, f64::max);
        let (error, place) = match comparison.error(stage, check.segment, check.pass) {
            Ok(error) => (error, format!("{}, in a batch of {}", SEGMENTS[check.segment], check.rows())),
            Err(fault @ Fault::Compile(_)) => (f64::INFINITY, fault.to_string()),
            Err(fault) => return Err(fault),
        };
        outcomes.push(Outcome { error, tolerance: *tolerance, place, kernels });
        if !outcomes.iter().all(Outcome::is_right) {
            break;
        }
    }
    Ok(outcomes)
}

fn tolerance_of(kernel: &Kernel) -> f64 {
    match kernel.rounding() {
        Family::Int8 => INT8_TOLERANCE,
        Family::Fp16 | Family::Coopmat => HALF_TOLERANCE,
        Family::Fp32 => EXACT_TOLERANCE,
    }
}
