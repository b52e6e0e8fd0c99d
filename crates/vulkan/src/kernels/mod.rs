//! Chooses the kernel, its constants and its grid for each operation. Pure: it needs no device.

mod attention;
mod candidates;
pub(crate) mod ceilings;
mod delta_net;
mod exercise;
mod experts;
mod fallback;
mod features;
mod fused_attention;
mod matmul;
mod matvec;
mod prepare;
mod product;
mod tuning;
mod variants;

use std::collections::BTreeSet;

pub use candidates::Candidates;
pub use exercise::Exercise;
pub use features::{Features, FragmentOrder};
pub use tuning::{DEEP_TOKENS, Job, Tuning};
pub use variants::{Attention, Family, LaneMatvec, Matmul, Matvec, Recurrence, Tile, Variant};
use vkinfer_model::layout::{ARRIVAL_COUNTERS, MATVEC_ROWS, SHORTLIST_PARTS, SHORTLIST_ROOM, TOKEN_TILE};
use vkinfer_model::program::{BufferId, Op, Program, Route, Segment};

/// One dispatch does at most this many submits' work, where it can be cut. Cutting finer would leave a card half idle.
const MAX_SUBMITS_WORTH: u64 = 5;

/// A shader module with its specialisation constants, by id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kernel {
    pub module: String,
    pub constants: Vec<u32>,
    pub full_subgroups: bool,
}

impl Kernel {
    fn new(module: impl Into<String>, constants: impl IntoIterator<Item = usize>) -> Kernel {
        Kernel { module: module.into(), constants: words(constants), full_subgroups: false }
    }

    /// The family whose rounding its results show.
    pub fn rounding(&self) -> Family {
        match self.module.rsplit('.').next() {
            Some("int8") => Family::Int8,
            // Their input comes as bytes.
            Some("fragments" | "emulated") if self.module.starts_with("matvec") => Family::Int8,
            Some("fp16") => Family::Fp16,
            Some("coopmat" | "fragments" | "emulated") => Family::Coopmat,
            _ => Family::Fp32,
        }
    }
}

impl std::fmt::Display for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let constants: Vec<_> = self.constants.iter().map(u32::to_string).collect();
        write!(f, "{}({})", self.module, constants.join(","))
    }
}

#[derive(Clone, Debug)]
pub struct Dispatch {
    pub kernel: Kernel,
    /// By binding.
    pub buffers: Vec<BufferId>,
    pub push: Vec<u32>,
    pub groups: [u32; 3],
    /// At most this many multiply-adds.
    pub work: u64,
    /// The weights that a product reads for one token.
    pub weight_bytes: u64,
    /// For a product, as in `ffn_down`.
    pub matrix_name: Option<String>,
    /// The job whose variant decided it.
    pub job: Option<Job>,
}

impl Dispatch {
    fn new(kernel: Kernel, buffers: Vec<BufferId>, push: Vec<u32>, groups: [usize; 3], work: usize) -> Dispatch {
        Dispatch {
            kernel,
            buffers,
            push,
            groups: groups.map(|count| count as u32),
            work: work as u64,
            weight_bytes: 0,
            matrix_name: None,
            job: None,
        }
    }

    /// One product of the matrices in `buffer`, in the order that `features` names.
    pub(crate) fn probe(features: &Features, buffer: BufferId) -> Dispatch {
        Dispatch::new(features.fragment_kernel("probe", 1, &[]), vec![buffer], vec![0], [1; 3], 0)
    }

    /// For traces.
    pub fn name(&self) -> String {
        [Some(self.kernel.module.as_str()), self.matrix_name.as_deref()]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" ")
    }
}

/// A batch size for which commands are recorded. Kernels skip the rows that a step does not have.
#[derive(Clone, Copy)]
pub struct Bucket<'a> {
    pub program: &'a Program,
    pub tuning: &'a Tuning,
    pub rows: usize,
    /// Whether the rows are the step's picks.
    pub picked: bool,
    /// Whether a lone row is at least [`DEEP_TOKENS`] into its sequence.
    pub deep: bool,
    /// Set for the operations that work on slots.
    route: Option<Route>,
    tile_slots: usize,
}

fn words(values: impl IntoIterator<Item = usize>) -> Vec<u32> {
    values.into_iter().map(|value| value as u32).collect()
}

/// Push constants: whole numbers, then floats.
fn pushed<const N: usize, const M: usize>(numbers: [usize; N], floats: [f32; M]) -> Vec<u32> {
    [&words(numbers)[..], &floats.map(f32::to_bits)].concat()
}

impl<'a> Bucket<'a> {
    /// The smallest that holds this many rows.
    pub fn holding(program: &'a Program, tuning: &'a Tuning, rows: usize, picked: bool) -> Bucket<'a> {
        let most = if picked { program.capacity.picks() } else { program.capacity.rows };
        Bucket {
            program,
            tuning,
            rows: rows.next_power_of_two().min(most),
            picked,
            deep: false,
            route: None,
            tile_slots: 1,
        }
    }

    /// Each product reads what the last operation before it prepared.
    pub fn dispatches(mut self, ops: &[Op]) -> Vec<Dispatch> {
        let (mut dispatches, mut input, mut rotation) = (Vec::new(), None, None);
        for (index, op) in ops.iter().enumerate() {
            let (rest, emitted) = (&ops[index + 1..], self.emitted(&ops[index..]));
            match op {
                Op::Normalize(_) | Op::Prepare { .. } => {
                    let own = *input.insert(self.input(op, rest));
                    let is_emitted = index > 0 && self.emitted(&ops[index - 1..]).is_some();
                    dispatches.extend((!is_emitted).then(|| self.prepare(op, own)));
                }
                Op::Product(product) => {
                    dispatches.extend(input.into_iter().flat_map(|input| self.product(product, input, emitted)))
                }
                Op::Rotate(op) => rotation = Some(op),
                Op::Attend(attend) => {
                    let output = *input.insert(self.input(op, rest));
                    dispatches
                        .extend(rotation.take().into_iter().flat_map(|rotate| self.attention(rotate, attend, output)));
                }
                Op::Recur(op) => dispatches.extend(self.recur(op)),
                Op::Modulate(modulate) => dispatches.push(self.modulate(modulate, *input.insert(self.input(op, rest)))),
                Op::Route(op) => dispatches.extend(self.route(*op, &ops[index..])),
                Op::Absorb(op) => {
                    let used = self.route.take().map_or(0, |route| route.used);
                    // What it prepares is for the next layer's job, and no longer for the experts'.
                    dispatches.push(self.absorb(op, used, self.emitted(&ops[index..])));
                }
            }
        }
        dispatches
    }

    /// Those of a segment's layers, or of its head.
    pub fn kernels(self, segment: &Segment) -> BTreeSet<Kernel> {
        let ops = if self.picked { &segment.head } else { &segment.layers };
        let shortlist = self.shortlist().filter(|_| self.picked && !ops.is_empty());
        self.dispatches(ops).into_iter().chain(shortlist).map(|dispatch| dispatch.kernel).collect()
    }

    /// From the logits in `wide`, if the program has shortlists.
    pub fn shortlist(self) -> Option<Dispatch> {
        let (scratch, vocabulary) = (self.program.scratch, self.program.vocabulary);
        Some(Dispatch::new(
            Kernel::new("shortlist", [SHORTLIST_ROOM.min(self.tuning.features.max_threads)]),
            vec![scratch.picks, scratch.wide, scratch.shortlists.filter(|_| self.tuning.shortlists)?],
            words([vocabulary, SHORTLIST_ROOM]),
            [SHORTLIST_PARTS, self.rows, 1],
            self.rows * vocabulary,
        ))
    }

    /// Rows, or slots.
    fn tokens(self) -> usize {
        self.rows * self.route.map_or(1, |route| route.used)
    }

    /// The buffer whose first word is the number of tokens. It also stands in for any binding that is not read.
    fn count(self) -> BufferId {
        let scratch = self.program.scratch;
        self.route.and(scratch.routes).unwrap_or(if self.picked { scratch.picks } else { scratch.step })
    }

    /// Tokens in the prepared buffer: a whole number of any kernel's tiles, unless those start wherever experts do.
    fn pitch(self) -> usize {
        let whole_tiles = self.rows.next_power_of_two().min(self.rows.next_multiple_of(TOKEN_TILE));
        if self.route.is_some() { self.tokens() } else { whole_tiles }
    }

    /// How many parts of `part_work` multiply-adds each may share a dispatch.
    fn parts_at_once(self, part_work: usize) -> usize {
        (MAX_SUBMITS_WORTH.saturating_mul(self.tuning.submit_work) / part_work as u64).clamp(1, u32::MAX.into())
            as usize
    }

    /// What `queries` holds before its arrival counters.
    fn workspace_bytes(self) -> usize {
        self.program.buffer(self.program.scratch.queries).bytes as usize - 4 * ARRIVAL_COUNTERS
    }

    fn is_small(self) -> bool {
        self.rows <= MATVEC_ROWS
    }
}

/// Every kernel that a program can come to run.
pub fn needed(program: &Program, tuning: &Tuning) -> BTreeSet<Kernel> {
    let sizes = (0..=program.capacity.rows.next_power_of_two().ilog2()).map(|power| 1 << power);
    let buckets = sizes.flat_map(|rows| [false, true].map(|picked| Bucket::holding(program, tuning, rows, picked)));
    let buckets = buckets
        .chain([Bucket { deep: program.capacity.context > DEEP_TOKENS, ..Bucket::holding(program, tuning, 1, false) }]);
    buckets.flat_map(|bucket| program.segments.iter().flat_map(move |segment| bucket.kernels(segment))).collect()
}
