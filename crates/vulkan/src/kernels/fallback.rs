//! The plainer variants that replace a wrong one.

use vkinfer_model::program::Program;

use super::candidates::tile;
use super::{Attention, Family, Features, Job, LaneMatvec, Matmul, Matvec, Recurrence, Tuning, Variant, needed};

const LEVELS: usize = 4;

/// Jobs that share kernels, and so fall back together.
const KINDS: [(&str, &[Job]); 6] = [
    ("decoding", &[Job::Decode, Job::SmallBatch, Job::LargeBatch, Job::ExpertDecode, Job::ExpertBatch]),
    ("prefill", &[Job::Prefill, Job::ExpertPrefill]),
    ("prefill of float weights", &[Job::FloatPrefill]),
    ("decoding attention", &[Job::ShortAttention, Job::DeepAttention, Job::BatchAttention]),
    ("attention", &[Job::PrefillAttention]),
    ("the delta net", &[Job::DeltaNetPrefill]),
];

const PLAIN_MATVEC: LaneMatvec =
    LaneMatvec { family: Family::Fp32, tiles: [tile(64, 1, 64); 2], ahead: 1, preloads: false, splits: false };

/// The variant itself; then without what leans hardest on the driver; in plain single precision; and the plainest.
pub(super) fn levels(features: &Features, variant: Variant) -> [Variant; LEVELS] {
    match variant {
        Variant::Matvec(matvec) => {
            let lanes = match matvec {
                Matvec::Lanes(lanes) => LaneMatvec { preloads: false, splits: false, ..lanes },
                Matvec::Fragments { .. } => features.lanes_for_fragments(false),
            };
            let [portable, exact, plain] =
                [lanes, LaneMatvec { family: Family::Fp32, ..lanes }, PLAIN_MATVEC].map(Matvec::Lanes);
            [matvec, portable, exact, plain].map(Variant::Matvec)
        }
        Variant::Matmul(matmul) => {
            let exact = features.fp32_matmul();
            let portable = match matmul {
                Matmul::Fragments { .. } => features.cooperative_matmuls().first().copied().unwrap_or(exact),
                other => other,
            };
            [matmul, portable, exact, Matmul::Matvec].map(Variant::Matmul)
        }
        Variant::Attention(attention) => {
            let portable = match attention {
                Attention::Fused { threads, heads, spread, .. } => {
                    Attention::Fused { threads, heads, spread, subgroup_operations: false }
                }
                Attention::Fragments { .. } if features.matrices.is_some() => Attention::Cooperative,
                other => other,
            };
            [attention, portable, features.lane_attention(), Attention::Lanes { slots: 1, staged: false }]
                .map(Variant::Attention)
        }
        Variant::Recurrence(_) => {
            std::array::from_fn(
                |level| if level == 0 { variant } else { Variant::Recurrence(Recurrence::TokenByToken) },
            )
        }
    }
}

impl Features {
    pub(super) fn fp32_matmul(&self) -> Matmul {
        self.lane_matmuls(Family::Fp32)[0]
    }

    /// What takes a small batch where fragments cannot.
    pub(super) fn lanes_for_fragments(&self, has_floats: bool) -> LaneMatvec {
        self.batch_matvecs(if self.fast_integer_dot && !has_floats { Family::Int8 } else { Family::Fp32 })[0]
    }
}

impl Tuning {
    fn at_level(&self, jobs: &[Job], level: usize) -> Tuning {
        let fuses_norms = self.fuses_norms && !(level == LEVELS - 1 && jobs.contains(&Job::Decode));
        let base = Tuning { fuses_norms, ..self.clone() };
        jobs.iter().fold(base, |tuning, &job| tuning.with(job, levels(&self.features, self[job])[level]))
    }

    /// With the last resort for every job.
    pub fn plainest(&self) -> Tuning {
        Tuning { top_k: false, ..self.at_level(&Job::ALL, LEVELS - 1) }
    }

    /// This tuning, then every way to make the program's kernels plainer, those that give up least first.
    pub fn and_plainer<'a>(&'a self, program: &'a Program) -> impl Iterator<Item = Tuning> + 'a {
        // Lazily, since nearly every card needs only the first.
        std::iter::once(self.clone()).chain(std::iter::once_with(|| self.plainer(program)).flatten())
    }

    fn plainer(&self, program: &Program) -> Vec<Tuning> {
        let mut all = vec![(0, self.clone()), (1, Tuning { top_k: false, ..self.clone() })];
        for (_, jobs) in KINDS {
            let mut levels: Vec<_> = (0..LEVELS).collect();
            levels.dedup_by_key(|level| needed(program, &self.at_level(jobs, *level)));
            let lowered = |(distance, tuning): &(usize, Tuning)| {
                Vec::from_iter((*distance..).zip(levels.iter().map(|&level| tuning.at_level(jobs, level))))
            };
            all = all.iter().flat_map(lowered).collect();
        }
        all.sort_by_key(|(distance, _)| *distance);
        all.into_iter().skip(1).map(|(_, tuning)| tuning).collect()
    }

    /// In words, what another does differently.
    pub fn changes(&self, other: &Tuning) -> Vec<String> {
        let changed = KINDS.into_iter().filter_map(|(kind, jobs)| {
            let job = *jobs.iter().find(|&&job| self[job] != other[job])?;
            Some(format!("{kind} uses \"{}\" instead of \"{}\"", other[job], self[job]))
        });
        let picker = (self.top_k != other.top_k).then(|| "top-k uses the host instead of the device".into());
        changed.chain(picker).collect()
    }
}
