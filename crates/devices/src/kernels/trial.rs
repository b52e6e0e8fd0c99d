//! Passes that are run only to be timed.

use std::time::Instant;

use vkinfer_model::{Activity, Batch, Fault, PAGE_TOKENS, STATE_SLOTS, Stage, Wanted};
use vkinfer_vulkan::VulkanStage;

/// Each of some sequences adds `tokens` after `depth` cached ones. The KV cache's content does not change the time, so
/// it need not have been filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Trial {
    pub sequences: usize,
    pub tokens: usize,
    pub depth: usize,
}

pub(crate) struct Timed {
    /// By the host's clock.
    pub seconds: f64,
    /// Of each dispatch, by the device's clock. Empty unless the stage traces and the device has one.
    pub kernels: Vec<f64>,
}

impl Trial {
    pub fn rows(self) -> usize {
        self.sequences * self.tokens
    }

    /// Every token is 0. With `top`, each sequence's last row is an output row.
    pub fn batch(self, stage: &VulkanStage, top: Option<usize>) -> Batch {
        let (mut batch, pages) = (Batch::default(), stage.program().capacity.context.div_ceil(PAGE_TOKENS) as u32);
        for sequence in 0..self.sequences as u32 {
            let table = Vec::from_iter(sequence * pages..(sequence + 1) * pages);
            let run = batch.push(&vec![0; self.tokens], self.depth, &table);
            (run.ring, run.states) = (sequence, [sequence * STATE_SLOTS as u32; 2]);
            top.into_iter().for_each(|count| batch.request(1, Wanted::TopK(count)));
        }
        batch
    }

    /// The activations are new each time, so that routers choose other experts, which the card has not cached.
    pub fn run(
        self,
        stage: &mut VulkanStage,
        segment: usize,
        top: Option<usize>,
        rng: &mut fastrand::Rng,
    ) -> Result<Timed, Fault> {
        let batch = self.batch(stage, top);
        let mut values = (0..self.rows() * stage.program().hidden).map(|_| rng.f32() - 0.5).collect();
        let start = Instant::now();
        stage.run(segment, &batch, &mut values)?;
        let (seconds, spans) = (start.elapsed().as_secs_f64(), stage.take_spans().into_iter());
        let kernels = spans.filter(|span| span.activity == Activity::Kernel).map(|span| span.duration.as_secs_f64());
        Ok(Timed { seconds, kernels: kernels.collect() })
    }
}
