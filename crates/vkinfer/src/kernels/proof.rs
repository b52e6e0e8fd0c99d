//! The check at first use: every kernel that a model can come to run is tried on a small likeness of its layers.

use std::collections::BTreeSet;
use std::ops::Range;

use vkinfer_gguf::Format;
use vkinfer_model::layout::SHORTLIST_WORDS;
use vkinfer_model::program::{Blueprint, Program};
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Capacity, Fault, Heads, Layer, Model};
use vkinfer_vulkan::kernels::{self, Kernel, Tuning};

use super::exam::{self, Answer, Question};
use super::record::{Record, RecordFile};
use super::{TunedCard, unbuildable};
use crate::progress::Reporter;

/// In the order of [`Layer::matrices`].
const MATRIX_NAMES: [&str; 7] = ["attn_q.", "attn_k.", "attn_v.", "attn_output.", "ffn_gate.", "ffn_up.", "ffn_down."];
/// Larger batches have the kernels of a smaller one with the same remainder.
const LARGEST_TILE: usize = 128;

/// Two layers with the formats and the heads of a real one, and so with its kernels.
struct Likeness {
    shape: Shape,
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

    fn format_of(&self, name: &str) -> Format {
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
struct Sitting {
    likeness: Likeness,
    capacity: Capacity,
    tuning: Tuning,
    questions: Vec<Question>,
}

impl TunedCard {
    /// Checks what the cache does not list as proven. Wrong kernels are replaced by plainer ones, with a note.
    pub fn prove(&mut self, blueprint: Blueprint, units: Range<usize>, reporter: &Reporter) -> Result<(), Fault> {
        // A card that streams multiplies for other layers too.
        let units = if blueprint.streams { 0..units.end.max(2 * blueprint.model.layers.len()) } else { units };
        let program = blueprint.program(&[units]).map_err(unbuildable)?;
        let file = RecordFile::open(&self.card);
        let (mut record, mut wrong) = (file.read(), Vec::<Answer>::new());
        let known = record.proven.len();
        let mut right = None;
        for tuning in self.tuning.and_plainer() {
            let mut unproven = kernels::needed(&program, &tuning);
            if wrong.iter().any(|answer| answer.kernels.iter().all(|kernel| unproven.contains(kernel))) {
                continue;
            }
            unproven.retain(|kernel| !record.proven.contains(&kernel.to_string()));
            if !unproven.is_empty() && wrong.is_empty() {
                reporter.note(format!("checking {} kernels on {}; the result is kept", unproven.len(), self.name()));
            }
            let sittings = self.sittings(blueprint, &tuning, &mut unproven)?;
            match sittings.iter().find_map(|sitting| self.sit(sitting, &mut record).transpose()).transpose()? {
                None => {
                    right = Some(tuning);
                    break;
                }
                Some(mut answer) => {
                    // What is left are the suspects. The likeness may also have run kernels that the model does not.
                    let needed = kernels::needed(&program, &tuning);
                    answer
                        .kernels
                        .retain(|kernel| needed.contains(kernel) && !record.proven.contains(&kernel.to_string()));
                    wrong.push(answer);
                }
            }
        }
        if record.proven.len() > known {
            file.write(&record, reporter);
        }
        self.pipelines = record.pipelines;
        let Some(first) = wrong.first() else { return Ok(()) };
        let report = format!("`vkinfer doctor --device vk{}` writes a report for a bug", self.card.index);
        let Some(tuning) = right else {
            return Err(Fault::Device(format!(
                "it computes wrong results ({}), even with the plainest kernels; try another driver; {report}",
                first.place
            )));
        };
        let changes = self.tuning.changes(&tuning).join(", and ");
        reporter.note(format!("{} computed wrong results ({}), so {changes}; {report}", self.name(), first.place));
        self.tuning = tuning;
        Ok(())
    }

    /// What to run so as to meet every kernel of `unproven`, which is left with any that cannot be met.
    fn sittings(
        &self,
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
            let questions = useful_questions(&exam::program(&self.card, &outline, capacity)?, &tuning, unproven);
            sittings.extend((!questions.is_empty()).then_some(Sitting { likeness, capacity, tuning, questions }));
        }
        Ok(sittings)
    }

    /// Records what proves right, and returns the first answer that does not.
    fn sit(
        &self,
        Sitting { likeness, capacity, tuning, questions }: &Sitting,
        record: &mut Record,
    ) -> Result<Option<Answer>, Fault> {
        let (file, model) = likeness.shape.build_mixed(1, |name| likeness.format_of(name)).map_err(unbuildable)?;
        let program = exam::program(&self.card, &model, *capacity)?;
        let mut stage = exam::open(&self.card, &file, program, tuning, &record.pipelines)?;
        let mut answers = exam::ask(&mut stage, &file, &model, questions)?;
        let wrong = answers.pop_if(|answer| !answer.is_right());
        record.proven.extend(answers.iter().flat_map(|answer| &answer.kernels).map(Kernel::to_string));
        record.pipelines = stage.pipeline_cache();
        Ok(wrong)
    }
}
