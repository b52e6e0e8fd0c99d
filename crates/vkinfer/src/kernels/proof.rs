//! The check at first use: every kernel that a model can come to run is tried on a small likeness of its layers.

use vkinfer_model::Fault;
use vkinfer_model::program::{Blueprint, Program};
use vkinfer_vulkan::kernels::{self, Kernel, Tuning};

use super::exam::{self, Answer};
use super::likeness::{Sitting, sittings};
use super::record::{Record, RecordFile};
use super::{TunedCard, unbuildable};
use crate::progress::Reporter;

/// Submits were sized for the kernels that proved wrong, and the plainest can be this many times slower.
const FALLBACK_SLOWDOWN: u64 = 32;

impl TunedCard {
    /// Checks what the cache does not list as proven. Wrong kernels are replaced by plainer ones, with a note.
    /// `blueprint` is of the whole model, even if the program is a member's.
    pub fn prove(&mut self, blueprint: Blueprint, program: &Program, reporter: &Reporter) -> Result<(), Fault> {
        // A card that streams multiplies for other layers too.
        let layers = 0..program.segments.last().map_or(0, |last| last.units.end).max(2 * blueprint.model.layers.len());
        let wider = blueprint.streams.then(|| blueprint.program(&[layers])).transpose().map_err(unbuildable)?;
        let program = wider.as_ref().unwrap_or(program);
        let file = RecordFile::of_card(&self.card);
        let (mut record, mut wrong) = (file.read(), Vec::<Answer>::new());
        let known = record.proven.len();
        let mut right = None;
        for tuning in self.tuning.and_plainer(program) {
            let mut unproven = kernels::needed(program, &tuning);
            if wrong.iter().any(|answer| answer.kernels.iter().all(|kernel| unproven.contains(kernel))) {
                continue;
            }
            unproven.retain(|kernel| !record.proven.contains(&kernel.to_string()));
            if !unproven.is_empty() && wrong.is_empty() {
                reporter.note(format!("checking {} kernels on {}; the result is kept", unproven.len(), self.name()));
            }
            let sittings = sittings(blueprint, &tuning, &mut unproven)?;
            match sittings.iter().find_map(|sitting| self.sit(sitting, &mut record).transpose()).transpose()? {
                None => {
                    right = Some(tuning);
                    break;
                }
                Some(mut answer) => {
                    // What is left are the suspects. The likeness may also have run kernels that the model does not.
                    let needed = kernels::needed(program, &tuning);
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
        self.tuning = Tuning { submit_work: (tuning.submit_work / FALLBACK_SLOWDOWN).max(1), ..tuning };
        Ok(())
    }

    /// Records what proves right, and returns the first answer that does not.
    fn sit(
        &self,
        Sitting { likeness, capacity, tuning, questions }: &Sitting,
        record: &mut Record,
    ) -> Result<Option<Answer>, Fault> {
        let (file, model) = likeness.build().map_err(unbuildable)?;
        let program = exam::program(self.card.target(), &model, *capacity)?;
        let mut stage = exam::open(&self.card, &file, program, tuning, &record.pipelines)?;
        let mut answers = exam::ask(&mut stage, &file, &model, questions)?;
        let wrong = answers.pop_if(|answer| !answer.is_right());
        record.proven.extend(answers.iter().flat_map(|answer| &answer.kernels).map(Kernel::to_string));
        record.pipelines = stage.pipeline_cache();
        Ok(wrong)
    }
}
