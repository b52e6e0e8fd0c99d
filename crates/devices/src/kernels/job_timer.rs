//! Times one job's candidates against one another, within a deadline.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use vkinfer_model::Fault;
use vkinfer_vulkan::VulkanStage;
use vkinfer_vulkan::kernels::{Dispatch, Job, Kernel, Tuning, Variant};

use super::Trial;
use super::record::{NEVER, Times};

/// Candidates take turns, so that a clock that is still rising or a busy neighbour favours none.
const TURN: Duration = Duration::from_millis(4);
const ROUNDS: usize = 6;
/// Further rounds stop once they have taken this long.
const ENOUGH: Duration = Duration::from_secs(1);

pub(super) struct JobTimer<'a> {
    stage: &'a mut VulkanStage,
    base: &'a Tuning,
    job: Job,
    trial: Trial,
    /// The segments in which the job is done.
    segments: Vec<usize>,
    rng: fastrand::Rng,
}

impl<'a> JobTimer<'a> {
    /// Gives `None` if the stage's layers never do the job.
    pub fn new(stage: &'a mut VulkanStage, base: &'a Tuning, job: Job, trial: Trial) -> Option<JobTimer<'a>> {
        let (batch, all) = (trial.batch(stage, None), 0..stage.program().segments.len());
        let work = |&segment: &usize| job_work(&stage.dispatches(base, segment, &batch), job);
        let mut segments: Vec<_> = all.filter(|segment| work(segment) > 0).collect();
        // Prefill is bound by arithmetic, so it need not outgrow the card's cache.
        if trial.tokens > 1 {
            segments = segments.into_iter().max_by_key(work).into_iter().collect();
        }
        (!segments.is_empty()).then(|| JobTimer { stage, base, job, trial, segments, rng: fastrand::Rng::with_seed(0) })
    }

    /// The variant's dispatches in each segment.
    fn dispatches(&self, variant: Variant) -> Vec<Vec<Dispatch>> {
        let (tuning, batch) = (self.base.with(self.job, variant), self.trial.batch(self.stage, None));
        self.segments.iter().map(|&segment| self.stage.dispatches(&tuning, segment, &batch)).collect()
    }

    /// The variant's kernels, with their grids.
    fn kernels(&self, variant: Variant) -> BTreeSet<(Kernel, [u32; 3])> {
        self.dispatches(variant).into_iter().flatten().map(|dispatch| (dispatch.kernel, dispatch.groups)).collect()
    }

    /// The least seconds of a few passes, leaving out other jobs' kernels where the device has a clock.
    fn turn(&mut self, variant: Variant) -> Result<f64, Fault> {
        self.stage.retune(self.base.with(self.job, variant));
        let (dispatches, mut least, start) = (self.dispatches(variant), f64::INFINITY, Instant::now());
        for pass in 0.. {
            let (mut total, mut has_clock) = (0.0, true);
            for (&segment, dispatches) in self.segments.iter().zip(&dispatches) {
                let timed = self.trial.run(self.stage, segment, None, &mut self.rng)?;
                let counted = dispatches
                    .iter()
                    .zip(&timed.kernels)
                    .filter(|(dispatch, _)| dispatch.job.is_none_or(|job| job == self.job));
                has_clock = !timed.kernels.is_empty();
                total += if has_clock { counted.map(|(_, seconds)| seconds).sum() } else { timed.seconds };
            }
            least = least.min(total);
            // The host's clock also sees the first pass being recorded.
            if (has_clock || pass > 0) && start.elapsed() >= TURN {
                break;
            }
        }
        Ok(least)
    }

    /// Takes the candidates in order until `deadline`, but always the first two.
    pub fn run(mut self, candidates: &[Variant], deadline: Option<Instant>) -> Result<Times, Fault> {
        let has_time = |more: Duration| deadline.is_none_or(|deadline| Instant::now() + more < deadline);
        let mut seen = BTreeSet::new();
        let (distinct, mut useless): (Vec<Variant>, Vec<_>) =
            candidates.iter().partition(|&&variant| seen.insert(self.kernels(variant)));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (mut times, mut last_batch) = (Vec::new(), Duration::ZERO);
        for batch in distinct.chunks(cores.clamp(2, 4)) {
            if !times.is_empty() && !has_time(last_batch) {
                break;
            }
            let start = Instant::now();
            let kernels = batch.iter().flat_map(|&variant| self.kernels(variant)).map(|(kernel, _)| kernel).collect();
            self.stage.compile(&kernels);
            for &variant in batch {
                match self.turn(variant) {
                    Ok(seconds) => times.push((variant, seconds)),
                    Err(Fault::Compile(_)) => useless.push(variant),
                    Err(fault) => return Err(fault),
                }
            }
            last_batch = start.elapsed();
        }
        // A second round always follows, since a driver may finish compiling during the first.
        let start = Instant::now();
        for round in 1..ROUNDS {
            if round > 1 && (start.elapsed() > ENOUGH || !has_time(start.elapsed() / round as u32)) {
                break;
            }
            for (variant, least) in &mut times {
                *least = least.min(self.turn(*variant)?);
            }
        }
        let mut work = job_work(&self.dispatches(self.base[self.job]).concat(), self.job) as f64;
        if self.job == Job::PrefillAttention {
            // Its dispatches count on a full context.
            work *= (self.trial.depth + self.trial.tokens) as f64 / self.stage.program().capacity.context as f64;
        }
        let times = times.into_iter().map(|(variant, seconds)| (variant.to_string(), seconds / work));
        Ok(times.chain(useless.iter().map(|variant| (variant.to_string(), NEVER))).collect())
    }
}

fn job_work(dispatches: &[Dispatch], job: Job) -> u64 {
    dispatches.iter().filter(|dispatch| dispatch.job == Some(job)).map(|dispatch| dispatch.work).sum()
}
