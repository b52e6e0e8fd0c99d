//! Which test models, and which passes through them, cover the kernels of a real model.

use std::collections::BTreeSet;

use vkinfer_model::program::{Blueprint, Program};
use vkinfer_model::synthetic::TestModel;
use vkinfer_model::{Capacity, Fault, PAGE_TOKENS};
use vkinfer_vulkan::kernels::{Job, Kernel, Tuning};

use super::compare::{self, Check};
use super::unbuildable;

/// Larger batches have the kernels of a smaller one with the same remainder.
const LARGEST_TILE: usize = 128;

/// The fewest rows of each bucket, largest first, so that later passes find pages in the KV cache.
fn passes(capacity: Capacity) -> Vec<[usize; 2]> {
    (0..=capacity.rows.next_power_of_two().ilog2()).rev().map(|power| [(1 << power) / 2 + 1, 0]).collect()
}

/// The checks that run a kernel in `unproven`. Those kernels are removed from it.
fn useful_checks(program: &Program, tuning: &Tuning, unproven: &mut BTreeSet<Kernel>) -> Vec<Check> {
    let mut checks = compare::checks(program.capacity, &passes(program.capacity));
    checks.retain(|check| check.kernels(program, tuning).iter().filter(|kernel| unproven.remove(kernel)).count() > 0);
    with_cached_pages(checks, program, tuning)
}

/// Adds passes before any check of attention that would otherwise find less than a page in the KV cache.
fn with_cached_pages(checks: Vec<Check>, program: &Program, tuning: &Tuning) -> Vec<Check> {
    let (mut all, filling) = (Vec::<Check>::new(), passes(program.capacity)[0]);
    for check in checks {
        let attends = check.kernels(program, tuning).iter().any(|kernel| kernel.module.starts_with("attend"));
        let cached = |all: &[Check]| {
            all.iter().filter(|other| other.segment == check.segment).map(|other| other.rows()).sum::<usize>()
        };
        while attends && cached(&all) <= PAGE_TOKENS {
            all.push(Check { pass: filling, ..check });
        }
        all.push(check);
    }
    all
}

/// One round of the check.
pub(super) struct Round<'a> {
    pub test_model: TestModel<'a>,
    pub capacity: Capacity,
    pub tuning: Tuning,
    pub checks: Vec<Check>,
}

/// The rounds that cover the kernels in `unproven`. Those that no round can reach stay in it.
pub(super) fn rounds<'a>(
    blueprint: Blueprint<'a>,
    tuning: &Tuning,
    unproven: &mut BTreeSet<Kernel>,
) -> Result<Vec<Round<'a>>, Fault> {
    let (model, rows) = (blueprint.model, blueprint.capacity.rows);
    let rows = rows.min(LARGEST_TILE + rows % LARGEST_TILE);
    let capacity = Capacity { rows, context: 3 * rows + PAGE_TOKENS + 16, sequences: 1, ..blueprint.capacity };
    let mut rounds = Vec::new();
    // No sequence of a test model is deep, so the variant for that stands in for the short one. The wide tunings come
    // first, since they have one workgroup of attention go through several pages.
    let wide = tuning.as_if_narrow(false);
    let tunings = [wide.with(Job::ShortAttention, tuning[Job::DeepAttention]), wide, tuning.as_if_narrow(true)];
    for (layer, tuning) in (0..model.layers.len()).flat_map(|layer| tunings.iter().map(move |tuning| (layer, tuning))) {
        if unproven.is_empty() {
            break;
        }
        // On a card, rows are long enough to give a slice a second span.
        let (hidden, feed_forward) = if tuning.features.software { (256, 512) } else { (768, 4352) };
        let (test_model, tuning) = (TestModel { model, layer, hidden, feed_forward }, tuning.clone());
        let outline = test_model.outline().map_err(unbuildable)?;
        let checks = useful_checks(&compare::program(blueprint.target, &outline, capacity)?, &tuning, unproven);
        rounds.extend((!checks.is_empty()).then_some(Round { test_model, capacity, tuning, checks }));
    }
    Ok(rounds)
}

#[cfg(test)]
mod tests {
    use vkinfer_gguf::Format;
    use vkinfer_model::program::Target;
    use vkinfer_model::synthetic::{Shape, Style};
    use vkinfer_model::{CacheFormat, Heads};
    use vkinfer_vulkan::kernels::{self, Candidates, Features, FragmentOrder};

    use super::*;

    #[test]
    fn every_kernel_of_a_model_is_met() {
        let features = Features {
            shared_memory: 48 << 10,
            max_threads: 1024,
            integer_dot: true,
            fast_integer_dot: true,
            fp16: true,
            full_subgroups: Some(32),
            subgroup_operations: true,
            matrices: Some([16; 3]),
            fragments: Some(FragmentOrder::NVIDIA),
            ..Features::LEAST
        };
        let tunings = Candidates::of(&features, None).unwrap().cover(&Tuning::untimed(features, None).unwrap());
        let styles = [Style::Llama, Style::Qwen3, Style::Qwen35, Style::Gemma4, Style::GptOss, Style::Parallel];
        for seed in 0..150 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let heads = rng.choice([(32, 8, 128), (28, 4, 128), (32, 32, 96), (8, 1, 256)]).unwrap();
            let shape = Shape {
                style: rng.choice(styles).unwrap(),
                experts: rng.choice([None, None, Some((8, 2)), Some((128, 8)), Some((60, 4))]).unwrap(),
                layers: 5,
                hidden: 256 * rng.usize(1..40),
                feed_forward: 256 * rng.usize(1..100),
                heads: Heads { query: heads.0, kv: heads.1, size: heads.2 },
                vocabulary: rng.choice([300, 150_000]).unwrap(),
                biases: rng.bool(),
                ..Shape::awkward(Format::Q4_K)
            };
            let formats = [(); 3].map(|()| rng.choice(Format::ALL).unwrap());
            let format_of = |name: &str| formats[name.bytes().map(usize::from).sum::<usize>() % 3];
            let model = shape.outline(format_of).unwrap();
            let cache = rng.choice([CacheFormat::F16, CacheFormat::Q8_0, CacheFormat::Q4_0]).unwrap();
            let capacity =
                Capacity { cache, ..Capacity::new(rng.usize(1..1 << (1 + seed % 10)), 4096, rng.usize(1..40)) };
            let blueprint = Blueprint::new(&model, capacity, Target::device(1 << 32));
            let (program, tuning) = (blueprint.program(&[0..3, 3..11]).unwrap(), rng.choice(&tunings).unwrap());
            let mut unmet = kernels::needed(&program, tuning);
            assert!(!rounds(blueprint, tuning, &mut unmet).unwrap().is_empty());
            assert_eq!(unmet, BTreeSet::new(), "{seed}");
        }
    }
}
