//! The variants that a device may be given: those that are timed, and the plainer ones that replace a wrong one.

use super::{Attention, Family, Features, Matmul, Matvec, Tile, Tuning};

/// Each list starts with the best guess, and is never empty.
#[derive(Clone, Debug)]
pub struct Variants {
    pub matvec: Vec<Matvec>,
    pub matmul: Vec<Matmul>,
    pub float_matmul: Vec<Matmul>,
    pub attention: Vec<Attention>,
}

const fn tile(lanes: usize, rows: usize, threads: usize) -> Tile {
    Tile { lanes, rows, threads }
}

const PLAIN_MATVEC: Matvec =
    Matvec { family: Family::Fp32, one: [tile(64, 1, 64); 2], several: [tile(64, 1, 64); 2], ahead: 1, fused: false };
const PLAIN_ATTENTION: Attention = Attention { slots: 1, staged: false, cooperative: false };

impl Features {
    /// Narrow and wide tiles, and the steps loaded ahead. More lanes read longer runs, and with 64 an AMD card's
    /// activations are scalar; more rows share each read of the activations; more threads or steps keep more loads in
    /// flight, though four steps leave room for only three subgroups on a GCN SIMD.
    fn tiles(&self) -> Vec<([Tile; 2], usize)> {
        if self.software {
            return [tile(16, 2, 16), tile(8, 8, 8), tile(16, 4, 16)].map(|own| ([own; 2], 1)).into();
        }
        let threads = self.threads_within(256);
        let mut tiles = vec![
            ([tile(32, 1, threads), tile(64, 1, threads)], 2),
            ([tile(16, 2, threads), tile(32, 2, threads)], 2),
            ([tile(32, 1, threads), tile(64, 1, threads)], 4),
        ];
        if self.max_threads >= 512 {
            tiles.extend([([tile(32, 1, 512), tile(64, 1, 512)], 2), ([tile(64, 1, 512), tile(64, 2, 256)], 2)]);
        }
        tiles
    }

    pub(super) fn threads_within(&self, wanted: usize) -> usize {
        wanted.min(1 << self.max_threads.ilog2())
    }

    fn matvecs(&self, family: Family) -> impl Iterator<Item = Matvec> {
        // Several tokens have several times the activations to read, so they always share or avoid those reads.
        let threads = self.threads_within(256);
        let several = match self {
            Features { software: true, .. } => [tile(16, 2, 16); 2],
            Features { scalar_loads: true, .. } => [tile(16, 2, threads), tile(64, 1, threads)],
            _ => [tile(16, 2, threads), tile(32, 2, threads)],
        };
        self.tiles().into_iter().map(move |(one, ahead)| Matvec { family, one, several, ahead, fused: true })
    }

    fn lane_matmuls(&self, family: Family) -> Vec<Matmul> {
        // Where a shared value costs a load, each is used for more rows.
        let shapes: &[_] = match self {
            Features { software: true, .. } => &[(64, 2, 8, false), (64, 4, 8, false), (64, 8, 8, false)],
            Features { scalar_loads: true, .. } => &[(128, 2, 16, false), (128, 4, 8, false), (128, 2, 8, false)],
            _ => &[(128, 4, 16, true), (128, 2, 32, true), (64, 2, 16, true)],
        };
        let matmuls = shapes.iter().map(|&(threads, rows, tokens, staged)| Matmul::Lanes {
            family,
            threads,
            rows,
            tokens,
            staged,
        });
        matmuls.filter(|matmul| self.fits(*matmul)).collect()
    }

    fn fits(&self, matmul: Matmul) -> bool {
        let has_threads = match matmul {
            Matmul::Cooperative { row_groups, .. } => {
                self.full_subgroups.is_some_and(|size| 2 * row_groups * size <= self.max_threads)
            }
            Matmul::Lanes { .. } | Matmul::Matvec => true,
        };
        has_threads && matmul.shared_bytes() <= self.shared_memory
    }

    /// All that it can run, the likeliest to be fastest first.
    pub(super) fn matmuls(&self) -> Vec<Matmul> {
        let shapes =
            [(2, 64), (4, 128), (2, 128)].map(|(row_groups, tokens)| Matmul::Cooperative { row_groups, tokens });
        let mut matmuls: Vec<_> =
            shapes.into_iter().filter(|&matmul| self.matrices.is_some() && self.fits(matmul)).collect();
        for (family, offered) in [(Family::Int8, self.integer_dot), (Family::Fp32, true), (Family::Fp16, self.fp16)] {
            matmuls.extend(self.lane_matmuls(family).into_iter().filter(|_| offered));
        }
        // A processor only imitates matrix units.
        matmuls.sort_by_key(|matmul| self.software && matmul.family() == Family::Coopmat);
        matmuls
    }

    pub(super) fn fp32_matmul(&self) -> Matmul {
        self.lane_matmuls(Family::Fp32)[0]
    }

    fn attentions(&self) -> Vec<Attention> {
        let staged = !self.scalar_loads && !self.software;
        let first = Attention { slots: 16, staged, cooperative: false };
        let mut all = vec![first, Attention { staged: !staged, ..first }, Attention { slots: 32, ..first }];
        if self.matrices.is_some() {
            all.insert(if self.software { all.len() } else { 0 }, Attention { cooperative: true, ..first });
        }
        all
    }
}

impl Variants {
    /// A `forced` family is used wherever it has a kernel. Otherwise all that might be fastest are listed: that a
    /// feature is offered does not make it fast.
    pub fn of(features: &Features, forced: Option<Family>) -> Result<Variants, String> {
        if let Some((family, lack)) = forced.and_then(|family| Some((family, features.lacks(family)?))) {
            return Err(format!("it cannot run {family} kernels, because its driver lacks {lack}"));
        }
        // On a card, an emulated integer dot cannot beat the multiply-adds that it is made of.
        let is_plausible =
            |family| family != Family::Int8 || features.fast_integer_dot || features.software && features.integer_dot;
        let choose = |families: &[Family]| match forced {
            Some(family) if families.contains(&family) => vec![family],
            _ => families.iter().copied().filter(|&family| is_plausible(family)).collect(),
        };
        let matmuls = |families: Vec<Family>| {
            Vec::from_iter(features.matmuls().into_iter().filter(|matmul| families.contains(&matmul.family())))
        };
        let cooperates = |cooperative: bool| forced.is_none_or(|family| cooperative == (family == Family::Coopmat));
        let floats =
            [Family::Fp32, Family::Coopmat].into_iter().filter(|&family| cooperates(family == Family::Coopmat));
        Ok(Variants {
            matvec: choose(&[Family::Int8, Family::Fp32])
                .into_iter()
                .flat_map(|family| features.matvecs(family))
                .collect(),
            matmul: matmuls(choose(&Family::ALL)),
            float_matmul: matmuls(floats.collect()),
            attention: features
                .attentions()
                .into_iter()
                .filter(|attention| cooperates(attention.cooperative))
                .collect(),
        })
    }

    /// Those of [`Variants::of`] for a forced family, with the last resorts for `Fp32`.
    pub fn with_last_resorts(features: &Features, family: Family) -> Result<Variants, String> {
        let mut variants = Variants::of(features, Some(family))?;
        if family == Family::Fp32 {
            variants.matvec.push(PLAIN_MATVEC);
            variants.matmul.push(Matmul::Matvec);
            variants.float_matmul.push(Matmul::Matvec);
            variants.attention.push(PLAIN_ATTENTION);
        }
        Ok(variants)
    }

    /// Tunings that between them use every variant.
    pub fn cover(&self, base: &Tuning) -> Vec<Tuning> {
        fn nth<T: Copy>(list: &[T], index: usize) -> T {
            list[index % list.len()]
        }
        let count = self.matvec.len().max(self.matmul.len()).max(self.float_matmul.len()).max(self.attention.len());
        let tuning = |index| Tuning {
            matvec: nth(&self.matvec, index),
            matmul: nth(&self.matmul, index),
            float_matmul: nth(&self.float_matmul, index),
            attention: nth(&self.attention, index),
            ..base.clone()
        };
        (0..count).map(tuning).collect()
    }
}

impl Tuning {
    /// In words, what another does differently.
    pub fn changes(&self, other: &Tuning) -> Vec<String> {
        let parts = |tuning: &Tuning| {
            let picker = if tuning.shortlists { "the device" } else { "the host" };
            [
                tuning.matvec.to_string(),
                tuning.matmul.to_string(),
                tuning.float_matmul.to_string(),
                tuning.attention.to_string(),
                picker.into(),
            ]
        };
        let jobs = ["decoding", "prefill", "prefill of float weights", "attention", "top-k"];
        let changed = jobs.into_iter().zip(parts(self)).zip(parts(other)).filter(|((_, old), new)| old != new);
        changed.map(|((job, old), new)| format!("{job} uses \"{new}\" instead of \"{old}\"")).collect()
    }

    /// This tuning, then every way to make its parts plainer, those that give up least first.
    pub fn and_plainer(&self) -> Vec<Tuning> {
        fn steps<T: PartialEq>(all: [T; 3]) -> Vec<T> {
            let mut all = Vec::from(all);
            all.dedup();
            all
        }
        let matmul_steps = |own| steps([own, self.features.fp32_matmul(), Matmul::Matvec]);
        let matvecs = steps([self.matvec, Matvec { family: Family::Fp32, ..self.matvec }, PLAIN_MATVEC]);
        let attentions = steps([self.attention, Attention { cooperative: false, ..self.attention }, PLAIN_ATTENTION]);
        let mut all = Vec::new();
        for (a, &matvec) in matvecs.iter().enumerate() {
            for (b, matmul) in matmul_steps(self.matmul).into_iter().enumerate() {
                for (c, float_matmul) in matmul_steps(self.float_matmul).into_iter().enumerate() {
                    for (d, &attention) in attentions.iter().enumerate() {
                        all.push((a + b + c + d, Tuning { matvec, matmul, float_matmul, attention, ..self.clone() }));
                    }
                }
            }
        }
        all.extend(
            all.clone().into_iter().map(|(distance, tuning)| (distance + 1, Tuning { shortlists: false, ..tuning })),
        );
        all.sort_by_key(|(distance, _)| *distance);
        all.into_iter().map(|(_, tuning)| tuning).collect()
    }
}
