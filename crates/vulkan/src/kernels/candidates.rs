//! The variants that are timed for each job on a device.

use super::{
    Attention, Family, Features, Job, LaneMatvec, Matmul, Matvec, Recurrence, Tile, Tuning, Variant, fallback,
};

/// Each job's list is never empty. It starts with the best guess, and what differs most from that comes next, since a
/// slow compiler may leave no time for the rest.
#[derive(Clone, Debug)]
pub struct Candidates([Vec<Variant>; Job::ALL.len()]);

pub(super) const fn tile(lanes: usize, rows: usize, threads: usize) -> Tile {
    Tile { lanes, rows, threads }
}

/// The first of each list, then the second of each, and so on.
fn interleaved<T: Copy>(lists: &[Vec<T>]) -> Vec<T> {
    let longest = lists.iter().map(Vec::len).max().unwrap_or(0);
    (0..longest).flat_map(|index| lists.iter().filter_map(move |list| list.get(index).copied())).collect()
}

impl Features {
    /// More lanes read longer runs, and with 64 an AMD card's activations are scalar; more rows share each read of the
    /// activations; more threads or steps ahead keep more loads in flight, though four steps leave room for only three
    /// subgroups on a GCN SIMD.
    fn decoding_matvecs(&self, family: Family, may_split: bool) -> Vec<Matvec> {
        let plain = |(tiles, ahead)| LaneMatvec { family, tiles, ahead, preloads: false, splits: false };
        if self.software {
            let tiles = [tile(16, 2, 16), tile(8, 8, 8), tile(16, 4, 16)];
            return tiles.map(|tile| Matvec::Lanes(plain(([tile; 2], 1)))).into();
        }
        let threads = self.threads_within(256);
        let mut shapes = vec![
            ([tile(32, 1, threads), tile(64, 1, threads)], 2),
            ([tile(16, 2, threads), tile(32, 2, threads)], 2),
            ([tile(32, 1, threads), tile(64, 1, threads)], 4),
        ];
        if self.max_threads >= 512 {
            shapes.extend([([tile(32, 1, 512), tile(64, 1, 512)], 2), ([tile(64, 1, 512), tile(64, 2, 256)], 2)]);
        }
        let plain: Vec<_> = shapes.into_iter().map(plain).collect();
        let preloading: Vec<_> = plain.iter().map(|&matvec| LaneMatvec { preloads: true, ..matvec }).collect();
        let splitting = preloading.iter().take(2).filter(|_| may_split && self.single_pass);
        let splitting = splitting.map(|&matvec| LaneMatvec { splits: true, ..matvec }).collect();
        interleaved(&[splitting, preloading]).into_iter().chain(plain).map(Matvec::Lanes).collect()
    }

    /// Several tokens have several times the activations to read, so they always share or avoid those reads.
    pub(super) fn batch_matvecs(&self, family: Family) -> Vec<LaneMatvec> {
        let threads = self.threads_within(256);
        let (narrow, scalar, shared) = (tile(16, 2, threads), tile(64, 1, threads), tile(32, 2, threads));
        let tiles: &[_] = match self {
            Features { software: true, .. } => &[[tile(16, 2, 16); 2]],
            Features { scalar_loads: true, .. } => &[[narrow, scalar], [scalar; 2]],
            _ => &[[narrow, shared], [shared; 2]],
        };
        tiles.iter().map(|&tiles| LaneMatvec { family, tiles, ahead: 1, preloads: false, splits: false }).collect()
    }

    fn fragment_matvecs(&self) -> Vec<Matvec> {
        let all = [(32, 8), (64, 4), (32, 4)].map(|(rows, subgroups)| Matvec::Fragments { rows, subgroups });
        all.into_iter().filter(|&matvec| self.fits_matvec(matvec)).collect()
    }

    pub(super) fn lane_matmuls(&self, family: Family) -> Vec<Matmul> {
        // Where a shared value costs a load, each is used for more rows.
        let shapes: &[_] = match self {
            Features { software: true, .. } => &[(64, 2, 8, false), (64, 4, 8, false), (64, 8, 8, false)],
            Features { scalar_loads: true, .. } => &[(128, 2, 16, false), (128, 4, 8, false), (128, 2, 8, false)],
            _ => &[(128, 4, 16, true), (128, 2, 32, true), (64, 2, 16, true)],
        };
        let matmuls = |ahead| {
            let matmul =
                |&(threads, rows, tokens, staged)| Matmul::Lanes { family, threads, rows, tokens, staged, ahead };
            shapes.iter().map(matmul).filter(|&matmul| self.fits_matmul(matmul)).collect()
        };
        if family == Family::Int8 && !self.software {
            interleaved(&[matmuls(true), matmuls(false)])
        } else {
            matmuls(false)
        }
    }

    pub(super) fn cooperative_matmuls(&self) -> Vec<Matmul> {
        let shapes = [true, false].into_iter().flat_map(|double_buffered| {
            let matmul = |(row_groups, tokens)| Matmul::Cooperative { row_groups, tokens, double_buffered };
            [(2, 64), (4, 128), (2, 128)].map(matmul)
        });
        shapes.filter(|&matmul| self.fits_matmul(matmul)).collect()
    }

    /// All that it can run, the likeliest to be fastest first.
    pub(super) fn matmuls(&self) -> Vec<Matmul> {
        let fragments =
            [(4, 64), (8, 64), (8, 128), (4, 32)].map(|(subgroups, tokens)| Matmul::Fragments { subgroups, tokens });
        let fragments = fragments.into_iter().filter(|&matmul| self.fits_matmul(matmul)).collect();
        let lanes = |family, is_offered| if is_offered { self.lane_matmuls(family) } else { Vec::new() };
        let (integers, matrix_units) = (lanes(Family::Int8, self.integer_dot), [fragments, self.cooperative_matmuls()]);
        let floats = interleaved(&[lanes(Family::Fp32, true), lanes(Family::Fp16, self.fp16)]);
        match self.software {
            // A CPU only imitates matrix units.
            true => [interleaved(&[integers, floats]), interleaved(&matrix_units)].concat(),
            false => [interleaved(&[&matrix_units[..], &[integers]].concat()), floats].concat(),
        }
    }

    pub(super) fn lane_attention(&self) -> Attention {
        Attention::Lanes { slots: 16, staged: !self.scalar_loads && !self.software }
    }

    fn lane_attentions(&self) -> Vec<Attention> {
        let staged = !self.scalar_loads && !self.software;
        [(16, staged), (16, !staged), (32, staged)].map(|(slots, staged)| Attention::Lanes { slots, staged }).into()
    }

    /// Fewer heads in a workgroup give a short context more workgroups, and read a deep one more often.
    fn decoding_attentions(&self, job: Job) -> Vec<Attention> {
        let separate = self.lane_attentions().into_iter().take(2);
        if !self.single_pass {
            return separate.collect();
        }
        let (wide, offered) = (self.threads_within(256), self.subgroup_operations || self.emulated.is_some());
        let shapes: &[_] = match job {
            _ if self.software => &[(64, 8, 1, offered), (64, 8, 1, false), (32, 8, 1, offered)],
            Job::ShortAttention => {
                &[(wide, 4, 1, offered), (wide, 4, 1, false), (wide, 1, 1, offered), (128, 2, 2, offered)]
            }
            _ => &[(wide, 8, 1, offered), (wide, 8, 1, false), (wide, 8, 2, offered), (128, 4, 4, offered)],
        };
        let fused = |&(threads, heads, spread, subgroup_operations)| Attention::Fused {
            threads,
            heads,
            spread,
            subgroup_operations,
        };
        let mut all: Vec<_> = shapes.iter().map(fused).collect();
        all.dedup();
        // A CPU gains nothing from separate dispatches that timing could tell from noise.
        all.extend(separate.filter(|_| !self.software));
        if job == Job::BatchAttention && self.fits_fragments(1, 0) {
            all.insert(1, Attention::Fragments { subgroups: 1 });
        }
        all
    }

    fn prefill_attentions(&self) -> Vec<Attention> {
        let fragments = [4, 2].into_iter().filter(|&subgroups| self.fits_fragments(subgroups, 0));
        let fragments = fragments.map(|subgroups| Attention::Fragments { subgroups }).collect();
        let matrix_units = interleaved(&[fragments, Vec::from_iter(self.matrices.map(|_| Attention::Cooperative))]);
        if self.software { [self.lane_attentions(), matrix_units] } else { [matrix_units, self.lane_attentions()] }
            .concat()
    }

    fn recurrences(&self) -> Vec<Recurrence> {
        let chunks = |threads| Recurrence::Chunks { threads };
        let mut all = match self.software {
            true => vec![Recurrence::TokenByToken, chunks(64)],
            false => vec![chunks(self.threads_within(256)), chunks(128), Recurrence::TokenByToken],
        };
        all.dedup();
        all
    }

    /// All that it can run for a job.
    fn variants(&self, job: Job) -> Vec<Variant> {
        let families = || [Family::Int8, Family::Fp32].into_iter().filter(|&family| self.lacks(family).is_none());
        let matvecs = |all: Vec<Matvec>| all.into_iter().map(Variant::Matvec).collect();
        let attentions = |all: Vec<Attention>| all.into_iter().map(Variant::Attention).collect();
        match job {
            Job::Decode | Job::ExpertDecode => {
                let lists = Vec::from_iter(families().map(|family| self.decoding_matvecs(family, job == Job::Decode)));
                // Only a CPU makes it hard to guess which family is faster.
                matvecs(if self.software { interleaved(&lists) } else { lists.concat() })
            }
            Job::SmallBatch | Job::LargeBatch | Job::ExpertBatch => {
                let lanes = families().flat_map(|family| self.batch_matvecs(family)).map(Matvec::Lanes).collect();
                let mut lists = [lanes, self.fragment_matvecs()];
                lists.rotate_left((job == Job::LargeBatch && !self.software).into());
                matvecs(interleaved(&lists))
            }
            Job::Prefill | Job::FloatPrefill | Job::ExpertPrefill => {
                let takes_floats = |matmul: &Matmul| matches!(matmul.family(), Family::Fp32 | Family::Coopmat);
                let matmuls =
                    self.matmuls().into_iter().filter(|matmul| job != Job::FloatPrefill || takes_floats(matmul));
                matmuls.map(Variant::Matmul).collect()
            }
            Job::ShortAttention | Job::DeepAttention | Job::BatchAttention => attentions(self.decoding_attentions(job)),
            Job::PrefillAttention => attentions(self.prefill_attentions()),
            Job::DeltaNetPrefill => self.recurrences().into_iter().map(Variant::Recurrence).collect(),
        }
    }
}

impl Candidates {
    /// A `forced` family is used wherever it has a kernel. Otherwise all that might be fastest are listed: that a
    /// feature is offered does not make it fast.
    pub fn of(features: &Features, forced: Option<Family>) -> Result<Candidates, String> {
        if let Some((family, lack)) = forced.and_then(|family| Some((family, features.lacks(family)?))) {
            return Err(format!("it cannot run {family} kernels, because its driver lacks {lack}"));
        }
        // On a card, an emulated integer dot cannot beat the multiply-adds that it is made of.
        let is_plausible = |family| match family {
            Family::Int8 => features.fast_integer_dot || features.software,
            Family::Coopmat => forced.is_none(),
            Family::Fp32 | Family::Fp16 => true,
        };
        Ok(Candidates(Job::ALL.map(|job| {
            let mut variants = features.variants(job);
            let is_forced = |variant: &Variant| Some(variant.family()) == forced;
            let has_forced = variants.iter().any(is_forced);
            variants.retain(|variant| if has_forced { is_forced(variant) } else { is_plausible(variant.family()) });
            variants
        })))
    }

    /// Those of [`Candidates::of`] for a forced family, and for `Fp32` the plainer variants that replace wrong ones.
    pub fn with_last_resorts(features: &Features, family: Family) -> Result<Candidates, String> {
        let mut candidates = Candidates::of(features, Some(family))?;
        for variants in candidates.0.iter_mut().filter(|_| family == Family::Fp32) {
            let mut plainer = Vec::from(fallback::levels(features, variants[0]));
            plainer.dedup();
            plainer.retain(|variant| !variants.contains(variant));
            variants.extend(plainer);
        }
        Ok(candidates)
    }

    /// Tunings that between them use every candidate.
    pub fn cover(&self, base: &Tuning) -> Vec<Tuning> {
        let count = self.0.iter().map(Vec::len).max().unwrap_or(0);
        let variants = |index: usize| self.0.each_ref().map(|variants| variants[index % variants.len()]);
        (0..count).map(|index| Tuning { variants: variants(index), ..base.clone() }).collect()
    }
}

impl std::ops::Index<Job> for Candidates {
    type Output = [Variant];

    fn index(&self, job: Job) -> &[Variant] {
        &self.0[job as usize]
    }
}
