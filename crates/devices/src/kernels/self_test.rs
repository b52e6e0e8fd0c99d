//! The self-test at first use: every kernel that a model can come to run is compared with the reference, on a small
//! random model with the features of its layers.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use vkinfer_common::Reporter;
use vkinfer_model::Fault;
use vkinfer_model::program::{Blueprint, Program};
use vkinfer_vulkan::kernels::{self, Kernel, Tuning};

use super::compare::{self, Outcome};
use super::coverage::{Round, rounds};
use super::record::{Record, RecordFile};
use super::{TunedCard, unbuildable};

const NOTE_INTERVAL: Duration = Duration::from_secs(3);

/// Submits were sized for the kernels that proved wrong, and the plainest can be this many times slower.
const FALLBACK_SLOWDOWN: u64 = 32;

/// The first tuning of which no kernel proved wrong.
struct Passed {
    tuning: Tuning,
    /// Its kernels that no test model reaches. They are neither proven nor known to be wrong.
    unreached: BTreeSet<Kernel>,
}

impl TunedCard {
    /// Checks what the cache does not list as proven. Wrong kernels are replaced by plainer ones, with a note.
    /// `blueprint` is of the whole model, even if the program is a tensor-parallel rank's.
    pub fn self_test(&mut self, blueprint: Blueprint, program: &Program, reporter: &Reporter) -> Result<(), Fault> {
        // A card that streams, or caches experts, also runs matmuls for other layers.
        let layers = 0..program.segments.last().map_or(0, |last| last.blocks.end).max(2 * blueprint.model.layers.len());
        let wider = (blueprint.streams || blueprint.cached_experts > 0).then(|| blueprint.program(&[layers]));
        let wider = wider.transpose().map_err(unbuildable)?;
        let program = wider.as_ref().unwrap_or(program);
        let _turn = RecordFile::turn_to_check(&self.card, &kernels::needed(program, &self.tuning));
        let (mut record, mut wrong) = (RecordFile::of_card(&self.card).read(), Vec::new());
        let known = record.proven.len();
        let (start, mut last_note) = (Instant::now(), None::<Instant>);
        let run = |round: &Round, unproven: usize, record: &mut Record| {
            let done = record.proven.len() - known;
            match last_note {
                None => reporter.note(format!("checking {unproven} kernels on {}; the result is kept", self.name())),
                Some(last) if last.elapsed() < NOTE_INTERVAL || !(1..unproven).contains(&done) => {
                    return self.run_round(round, record);
                }
                Some(_) => {
                    let left = start.elapsed().as_secs_f64() * (unproven - done) as f64 / done as f64;
                    reporter.note(format!("{done} of {unproven} kernels are checked, about {left:.0} s left"));
                }
            }
            last_note = Some(Instant::now());
            self.run_round(round, record)
        };
        let passed = search(&self.tuning, blueprint, program, &mut record, &mut wrong, run)?;
        if record.proven.len() > known {
            // Another opening may have proven others meanwhile.
            let file = RecordFile::of_card(&self.card);
            record.proven.extend(file.read().proven);
            file.write(&record, reporter);
        }
        self.pipelines = record.pipelines;

        let (name, place) = (self.name(), wrong.first().map_or("", |outcome: &Outcome| &outcome.place));
        let report = format!("`vkinfer doctor --device vk{}` writes a report for a bug", self.card.index);
        let Some(Passed { tuning, unreached }) = passed else {
            return Err(Fault::Device(format!(
                "it computes wrong results ({place}), even with the plainest kernels; try another driver; {report}"
            )));
        };
        if !unreached.is_empty() {
            let kernels = Vec::from_iter(unreached.iter().map(Kernel::to_string)).join(", ");
            reporter
                .note(format!("the self-test cannot reach these kernels, which run unchecked on {name}: {kernels}"));
        }
        if tuning != self.tuning {
            let changes = self.tuning.changes(&tuning).join(", and ");
            reporter.note(match wrong.is_empty() {
                true => format!("the self-test cannot reach some kernels on {name}, so {changes}"),
                false => format!("{name} computed wrong results ({place}), so {changes}; {report}"),
            });
            self.tuning = Tuning { submit_work: (tuning.submit_work / FALLBACK_SLOWDOWN).max(1), ..tuning };
        }
        Ok(())
    }

    /// Records the kernels that prove right, and returns the first wrong outcome.
    fn run_round(&self, round: &Round, record: &mut Record) -> Result<Option<Outcome>, Fault> {
        let (file, model) = round.test_model.build().map_err(unbuildable)?;
        let program = compare::program(self.card.target(), &model, round.capacity)?;
        let mut stage = compare::open(&self.card, &file, program, &round.tuning, Some(&record.pipelines))?;
        let mut outcomes = compare::run_checks(&mut stage, &file, &model, &round.checks)?;
        let wrong = outcomes.pop_if(|outcome| !outcome.is_right());
        record.proven.extend(outcomes.iter().flat_map(|outcome| &outcome.kernels).map(Kernel::to_string));
        record.pipelines = stage.pipeline_cache();
        Ok(wrong)
    }
}

/// Tries the card's tuning, then plainer ones. It takes the first whose kernels all prove right. Only if every
/// tuning has a kernel that is wrong or out of reach does it settle for one of the second kind.
/// `run` is given each round, with the number of kernels that its tuning has yet to prove.
fn search(
    first: &Tuning,
    blueprint: Blueprint,
    program: &Program,
    record: &mut Record,
    wrong: &mut Vec<Outcome>,
    mut run: impl FnMut(&Round, usize, &mut Record) -> Result<Option<Outcome>, Fault>,
) -> Result<Option<Passed>, Fault> {
    let mut out_of_reach = BTreeSet::new();
    for must_reach_all in [true, false] {
        for tuning in first.and_plainer(program) {
            let needed = kernels::needed(program, &tuning);
            let is_suspect = wrong.iter().any(|outcome| outcome.kernels.is_subset(&needed));
            if is_suspect || must_reach_all && !needed.is_disjoint(&out_of_reach) {
                continue;
            }
            let is_unproven = |kernel: &Kernel, record: &Record| !record.proven.contains(&kernel.to_string());
            let mut unreached =
                BTreeSet::from_iter(needed.iter().filter(|kernel| is_unproven(kernel, record)).cloned());
            let (count, rounds) = (unreached.len(), rounds(blueprint, &tuning, &mut unreached)?);
            if must_reach_all && !unreached.is_empty() {
                out_of_reach.extend(unreached);
                continue;
            }
            let failed = rounds.iter().find_map(|round| run(round, count, record).transpose()).transpose()?;
            let Some(mut outcome) = failed else { return Ok(Some(Passed { tuning, unreached })) };
            // What is left are the suspects. The test model may also have run kernels that the real one does not.
            outcome.kernels.retain(|kernel| needed.contains(kernel) && is_unproven(kernel, record));
            wrong.push(outcome);
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use vkinfer_gguf::Format;
    use vkinfer_model::Capacity;
    use vkinfer_model::program::Target;
    use vkinfer_model::synthetic::Shape;
    use vkinfer_vulkan::kernels::Features;

    use super::*;

    /// The test models are made from Q4_0 layers, so they cannot reach the kernels of another format.
    #[test]
    fn a_kernel_that_no_test_model_reaches_is_reported_and_not_recorded() {
        let [tested, other] =
            [Format::Q4_0, Format::Q6_K].map(|format| Shape::awkward(format).outline(|_| format).unwrap());
        let blueprint = |model| Blueprint::new(model, Capacity::new(1, 256, 1), Target::device(1 << 32));
        let tuning = Tuning::untimed(Features::LEAST, None).unwrap();
        let unreached = |model| {
            let (program, mut record) = (blueprint(model).program(&[0..2, 2..3]).unwrap(), Record::default());
            let all_right = |_: &Round, _, _: &mut Record| Ok(None);
            let passed = search(&tuning, blueprint(&tested), &program, &mut record, &mut Vec::new(), all_right);
            assert!(record.proven.is_empty());
            passed.unwrap().unwrap().unreached
        };
        assert_eq!(unreached(&tested), BTreeSet::new());
        assert!(unreached(&other).iter().any(|kernel| kernel.module.to_lowercase().contains("q6_k")));
    }
}
