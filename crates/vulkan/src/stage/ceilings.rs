//! The most that a device can read and compute, which kernels are measured against.

use std::time::{Duration, Instant};

use vkinfer_model::{Activity, Fault};

use super::VulkanStage;
use crate::kernels::{Dispatch, Family, Features, ceilings};

const REPEAT_FOR: Duration = Duration::from_millis(300);

impl VulkanStage {
    /// Bytes a second, over the stage's matrices, with the best of a few shapes of workgroup.
    pub fn streaming_ceiling(&mut self) -> Result<f64, Fault> {
        let shapes = [(8, 8), (64, 4), (128, 8), (256, 4)]
            .into_iter()
            .filter(|&(threads, _)| threads <= self.tuning.features.max_threads);
        let all: Vec<_> =
            shapes.map(|(threads, together)| ceilings::stream(&self.program, threads, together)).collect();
        all.iter().try_fold(0.0, |best, dispatches| Ok(self.best_rate(dispatches)?.max(best)))
    }

    /// Multiply-adds a second.
    pub fn computing_ceiling(&mut self, family: Family) -> Result<f64, Fault> {
        if let Some(lack) = (Features { fragments: None, ..self.tuning.features }).lacks(family) {
            return Err(Fault::Device(format!("it lacks {lack}")));
        }
        self.best_rate(&[ceilings::peak(&self.program, &self.tuning.features, family)])
    }

    fn best_rate(&mut self, dispatches: &[Dispatch]) -> Result<f64, Fault> {
        let mut recorder = self.queue.recorder(dispatches.len())?;
        dispatches.iter().try_for_each(|dispatch| recorder.dispatch(&mut self.pipelines, dispatch))?;
        let (commands, mut least, start) = (recorder.finish()?, Duration::MAX, Instant::now());
        while start.elapsed() < REPEAT_FOR {
            let submitted = Instant::now();
            self.queue.run(commands.clone())?;
            let kernels = self.queue.spans.drain(..).filter(|span| span.activity == Activity::Kernel);
            least = least.min(kernels.map(|span| span.duration).reduce(|a, b| a + b).unwrap_or(submitted.elapsed()));
        }
        Ok(dispatches.iter().map(|dispatch| dispatch.work).sum::<u64>() as f64 / least.as_secs_f64())
    }
}
