//! The least work that shows whether a job's variant is right.

use vkinfer_gguf::Format;
use vkinfer_model::synthetic::{Shape, Style};
use vkinfer_model::{Capacity, Heads};

use super::{Job, Matvec, Tuning, Variant};

pub struct Exercise {
    /// Of one layer.
    pub shape: Shape,
    pub capacity: Capacity,
    /// The block that does the job: 0 for the mixer, 1 for the feed-forward.
    pub block: usize,
    /// The tokens that each of two sequences adds, pass by pass.
    pub passes: &'static [[usize; 2]],
    /// Each is to be tried.
    pub tunings: Vec<Tuning>,
}

impl Exercise {
    pub fn new(base: &Tuning, job: Job, variant: Variant) -> Exercise {
        // Long enough to give a slice a second span, and with a last group of steps that is not full.
        let dense = Shape { hidden: 224, feed_forward: 1120, biases: true, ..Shape::awkward(Format::Q4_1) };
        let experts = Shape { experts: Some((5, 2)), feed_forward: 288, ..dense.clone() };
        let floats = Shape::awkward(Format::F16);
        let heads = Shape { style: Style::Qwen3, heads: Heads { query: 8, kv: 2, size: 64 }, ..floats.clone() };
        let (shape, block, passes): (_, _, &[_]) = match job {
            Job::Decode => (dense, 1, &[[1, 0], [0, 1]]),
            Job::SmallBatch => (dense, 1, &[[0, 3]]),
            Job::LargeBatch => (dense, 1, &[[6, 7], [20, 3]]),
            Job::ExpertDecode => (experts, 1, &[[1, 0]]),
            Job::ExpertBatch => (experts, 1, &[[6, 7]]),
            Job::Prefill => (dense, 1, &[[100, 27]]),
            Job::FloatPrefill => (floats, 1, &[[100, 27]]),
            Job::ExpertPrefill => (experts, 1, &[[100, 27]]),
            Job::ShortAttention => (heads, 0, &[[1, 0], [126, 0], [1, 0], [1, 0], [1, 0]]),
            // Enough for more parts than are merged at once.
            Job::DeepAttention => (heads, 0, &[[128, 0], [128, 0], [128, 0], [128, 0], [100, 0], [1, 0]]),
            Job::BatchAttention => (heads, 0, &[[6, 7], [100, 27], [15, 1]]),
            Job::PrefillAttention => (heads, 0, &[[70, 0], [21, 46]]),
            Job::DeltaNetPrefill => (Shape { style: Style::Qwen35, ..heads }, 0, &[[70, 0], [21, 46]]),
        };
        // No sequence here is deep, so the variant has to stand in for the short one.
        let tuning = base.with(if job == Job::DeepAttention { Job::ShortAttention } else { job }, variant);
        let has_two_tiles =
            matches!(variant, Variant::Matvec(Matvec::Lanes(lanes)) if lanes.tiles[0] != lanes.tiles[1]);
        // Attention then has a part for each page, and one for them all.
        let is_split = job == Job::DeepAttention;
        let tunings = [true, false].into_iter().take(1 + usize::from(has_two_tiles || is_split));
        let tunings = tunings.map(|is_narrow| tuning.as_if_narrow(is_narrow)).collect();
        Exercise { shape, capacity: Capacity::new(128, 640, 2), block, passes, tunings }
    }
}
