//! The choices that suit a device: a variant for each job, and the sizes of grids and submits.

use super::{Attention, Candidates, Family, Features, Matmul, Matvec, Recurrence, Variant};

/// For a card whose driver does not count them. It is the middle of what people run.
const USUAL_COMPUTE_UNITS: usize = 64;

/// Work that is timed apart, because what is fastest for one need not be for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Job {
    /// Matmuls for one token.
    Decode,
    /// Matmuls for 2 to 4 tokens.
    SmallBatch,
    /// Matmuls for 5 to 32 tokens.
    LargeBatch,
    ExpertDecode,
    ExpertBatch,
    /// Matmuls of quantised weights for more than 32 tokens.
    Prefill,
    /// The same where a float matrix reads the input. F32 and BF16 matrices decline matrix units.
    FloatPrefill,
    ExpertPrefill,
    /// For one token that sees fewer than [`DEEP_TOKENS`].
    ShortAttention,
    DeepAttention,
    /// For 2 to 16 tokens.
    BatchAttention,
    PrefillAttention,
    DeltaNetPrefill,
}

pub const DEEP_TOKENS: usize = 2048;

impl Job {
    pub const ALL: [Job; 13] = [
        Job::Decode,
        Job::SmallBatch,
        Job::LargeBatch,
        Job::ExpertDecode,
        Job::ExpertBatch,
        Job::Prefill,
        Job::FloatPrefill,
        Job::ExpertPrefill,
        Job::ShortAttention,
        Job::DeepAttention,
        Job::BatchAttention,
        Job::PrefillAttention,
        Job::DeltaNetPrefill,
    ];
}

impl std::fmt::Display for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Job::Decode => "decoding",
            Job::SmallBatch => "batch of 4",
            Job::LargeBatch => "batch of 16",
            Job::ExpertDecode => "experts, decoding",
            Job::ExpertBatch => "experts, batch of 16",
            Job::Prefill => "prefill",
            Job::FloatPrefill => "prefill of float weights",
            Job::ExpertPrefill => "experts, prefill",
            Job::ShortAttention => "attention, short",
            Job::DeepAttention => "attention, deep",
            Job::BatchAttention => "attention, batch of 16",
            Job::PrefillAttention => "attention, prefill",
            Job::DeltaNetPrefill => "delta net, prefill",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tuning {
    pub features: Features,
    /// In the order of [`Job::ALL`].
    pub variants: [Variant; Job::ALL.len()],
    /// Whether a small batch's matmuls quantize the next one's input, and complete their input's norm.
    pub fuses_norms: bool,
    /// Whether the device computes the top-k of the logits.
    pub top_k: bool,
    /// Workgroups that keep the device busy.
    pub busy_groups: usize,
    /// Splits even rows that are too short to gain by it, so that a small model can check the split.
    pub splits_short_rows: bool,
    /// Multiply-adds in one submit of a prefill.
    pub submit_work: u64,
}

impl Tuning {
    /// The first candidate for each job, which is the best guess without timing.
    pub fn untimed(features: Features, forced: Option<Family>) -> Result<Tuning, String> {
        let candidates = Candidates::of(&features, forced)?;
        let is_fast = features.fast_integer_dot || features.matrices.is_some() && !features.software;
        Ok(Tuning {
            features,
            variants: Job::ALL.map(|job| candidates[job][0]),
            fuses_norms: true,
            top_k: true,
            busy_groups: if features.software { 4 } else { 2 * features.compute_units.unwrap_or(USUAL_COMPUTE_UNITS) },
            splits_short_rows: false,
            // A 2012 card does the smaller number in a fraction of its watchdog's limit.
            submit_work: if is_fast { 100_000_000_000 } else { 10_000_000_000 },
        })
    }

    /// `variant` is one of the job's candidates, or a plainer form of one.
    pub fn with(&self, job: Job, variant: Variant) -> Tuning {
        let mut tuning = self.clone();
        tuning.variants[job as usize] = variant;
        tuning
    }

    /// Treats every matrix as one with too few rows to fill the device, or else as one with plenty.
    pub fn as_if_narrow(&self, is_narrow: bool) -> Tuning {
        Tuning { busy_groups: if is_narrow { 1 << 20 } else { 1 }, splits_short_rows: is_narrow, ..self.clone() }
    }

    pub(super) fn matvec(&self, job: Job) -> Matvec {
        let Variant::Matvec(matvec) = self[job] else { unreachable!("{job} takes no matvec") };
        matvec
    }

    pub(super) fn matmul(&self, job: Job) -> Matmul {
        let Variant::Matmul(matmul) = self[job] else { unreachable!("{job} takes no matmul") };
        matmul
    }

    pub(super) fn attention(&self, job: Job) -> Attention {
        let Variant::Attention(attention) = self[job] else { unreachable!("{job} takes no attention") };
        attention
    }

    pub(super) fn recurrence(&self) -> Recurrence {
        let Variant::Recurrence(recurrence) = self[Job::DeltaNetPrefill] else { unreachable!("it is no recurrence") };
        recurrence
    }

    /// Threads in a workgroup of the small kernels. A CPU pays heavily for each barrier.
    pub(super) fn small_threads(&self) -> usize {
        if self.features.software { 16 } else { self.features.threads_within(256) }
    }
}

impl std::ops::Index<Job> for Tuning {
    type Output = Variant;

    fn index(&self, job: Job) -> &Variant {
        &self.variants[job as usize]
    }
}
