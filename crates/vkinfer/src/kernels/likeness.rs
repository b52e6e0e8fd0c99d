//! Small random models that need the same kernels as a real one.

use std::collections::BTreeSet;

use vkinfer_gguf::Format;
use vkinfer_model::layout::SHORTLIST_WORDS;
use vkinfer_model::program::{Blueprint, Program};
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Capacity, Fault, Heads, Layer, Model};
use vkinfer_vulkan::kernels::{Kernel, Tuning};

use super::exam::{self, Question};
use super::unbuildable;

/// In the order of [`Layer::matrices`].
const MATRIX_NAMES: [&str; 7] = ["attn_q.", "attn_k.", "attn_v.", "attn_output.", "ffn_gate.", "ffn_up.", "ffn_down."];
/// Larger batches have the kernels of a smaller one with the same remainder.
const LARGEST_TILE: usize = 128;

/// Two layers with the formats and the heads of a real one, and so with its kernels.
pub(super) struct Likeness {
    pub shape: Shape,
    formats: [Format; 7],
}

impl Likeness {
    fn of(model: &Model, layer: &Layer, software: bool) -> Likeness {
        let (heads, formats) = (layer.mixer.heads, layer.matrices().map(|matrix| matrix.format));
        let with_kv = |kv| Heads { query: kv * heads.group(), kv, size: heads.size };
        let fills_blocks =
            |heads: &Heads| heads.query_width().is_multiple_of(layer.mixer.output.weight.format.block_len());
        let heads = (2..heads.kv).map(with_kv).find(fills_blocks).unwrap_or(heads);
        // On a card, rows are long enough to give a slice a second span.
        let (hidden, feed_forward) = if software { (256, 512) } else { (768, 4352) };
        let shape = Shape {
            architecture: if layer.mixer.head_norms.is_some() { "qwen3" } else { "llama" },
            layers: 2,
            hidden,
            feed_forward,
            heads,
            rope_dimensions: layer.mixer.rope.dimensions,
            vocabulary: model.vocabulary.min(SHORTLIST_WORDS + 55),
            biases: layer.feed_forward.gate.bias.is_some(),
            ..Shape::awkward(model.head.output.weight.format)
        };
        Likeness { shape, formats }
    }

    pub fn format_of(&self, name: &str) -> Format {
        MATRIX_NAMES.iter().position(|own| name.contains(own)).map_or(self.shape.format, |index| self.formats[index])
    }
}

/// The fewest rows of each bucket, largest first, so that later passes find pages in the cache.
fn passes(capacity: Capacity) -> Vec<[usize; 2]> {
    (0..=capacity.rows.next_power_of_two().ilog2()).rev().map(|power| [(1 << power) / 2 + 1, 0]).collect()
}

/// Those that bring a kernel from `unproven`, which loses what they bring.
fn useful_questions(program: &Program, tuning: &Tuning, unproven: &mut BTreeSet<Kernel>) -> Vec<Question> {
    let mut questions = exam::questions(program.capacity, &passes(program.capacity));
    questions.retain(|question| {
        question.kernels(program, tuning).iter().filter(|kernel| unproven.remove(kernel)).count() > 0
    });
    questions
}

/// One round of the check.
pub(super) struct Sitting {
    pub likeness: Likeness,
    pub capacity: Capacity,
    pub tuning: Tuning,
    pub questions: Vec<Question>,
}

/// What to run so as to meet every kernel of `unproven`, which is left with any that cannot be met.
pub(super) fn sittings(
    blueprint: Blueprint,
    tuning: &Tuning,
    unproven: &mut BTreeSet<Kernel>,
) -> Result<Vec<Sitting>, Fault> {
    let (model, rows) = (blueprint.model, blueprint.capacity.rows);
    let rows = rows.min(LARGEST_TILE + rows % LARGEST_TILE);
    let capacity = Capacity { rows, context: 2 * rows + 16, sequences: 1, ..blueprint.capacity };
    let mut sittings = Vec::new();
    // These make every matrix of the likeness narrow, and then wide.
    for (layer, busy_groups) in model.layers.iter().flat_map(|layer| [(layer, 1 << 20), (layer, 1)]) {
        if unproven.is_empty() {
            break;
        }
        let (likeness, tuning) =
            (Likeness::of(model, layer, tuning.features.software), Tuning { busy_groups, ..tuning.clone() });
        let outline = likeness.shape.outline(|name| likeness.format_of(name)).map_err(unbuildable)?;
        let questions = useful_questions(&exam::program(blueprint.target, &outline, capacity)?, &tuning, unproven);
        sittings.extend((!questions.is_empty()).then_some(Sitting { likeness, capacity, tuning, questions }));
    }
    Ok(sittings)
}

#[cfg(test)]
mod tests {
    use vkinfer_model::CacheFormat;
    use vkinfer_model::program::Target;
    use vkinfer_vulkan::kernels::{self, Features, Variants};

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
            matrices: Some([16; 3]),
            ..Features::LEAST
        };
        let tunings = Variants::of(&features, None).unwrap().cover(&Tuning::untimed(features, None).unwrap());
        for seed in 0..60 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let heads = rng.choice([(32, 8, 128), (28, 4, 128), (32, 32, 96), (8, 1, 256)]).unwrap();
            let shape = Shape {
                architecture: rng.choice(["llama", "qwen3"]).unwrap(),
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
            let cache = rng.choice([CacheFormat::F16, CacheFormat::Q8_0]).unwrap();
            let capacity =
                Capacity { cache, ..Capacity::new(rng.usize(1..1 << (1 + seed % 10)), 4096, rng.usize(1..40)) };
            let blueprint = Blueprint::new(&model, capacity, Target::Device { max_binding: 1 << 32 });
            let (program, tuning) = (blueprint.program(&[0..3, 3..11]).unwrap(), rng.choice(&tunings).unwrap());
            let mut unmet = kernels::needed(&program, tuning);
            assert!(!sittings(blueprint, tuning, &mut unmet).unwrap().is_empty());
            assert_eq!(unmet, BTreeSet::new(), "{seed}");
        }
    }
}
