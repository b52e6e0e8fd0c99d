//! Chooses the kernel, its constants and its grid for each operation. Pure: it needs no device.

mod attention;
pub(crate) mod ceilings;
mod delta_net;
mod experts;
mod prepare;
mod product;
mod tuning;
mod variants;

use std::collections::BTreeSet;

pub use tuning::{Attention, Family, Features, Matmul, Matvec, Tile, Tuning};
pub use variants::Variants;
use vkinfer_model::layout::{MATVEC_ROWS, SHORTLIST_PARTS, SHORTLIST_ROOM, TOKEN_TILE};
use vkinfer_model::program::{BufferId, Op, Program, Route, Segment};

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
    /// For a product, as in `ffn_down`.
    pub matrix_name: Option<String>,
}

impl Dispatch {
    fn new(kernel: Kernel, buffers: Vec<BufferId>, push: Vec<u32>, groups: [usize; 3], work: usize) -> Dispatch {
        Dispatch {
            kernel,
            buffers,
            push,
            groups: groups.map(|count| count as u32),
            work: work as u64,
            matrix_name: None,
        }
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
        Bucket { program, tuning, rows: rows.next_power_of_two().min(most), picked, route: None, tile_slots: 1 }
    }

    /// Each product reads what the last operation before it prepared.
    pub fn dispatches(mut self, ops: &[Op]) -> Vec<Dispatch> {
        let (mut dispatches, mut input) = (Vec::new(), None);
        for (index, op) in ops.iter().enumerate() {
            let (rest, emitted) = (&ops[index + 1..], self.emitted(&ops[index..]));
            match op {
                Op::Normalize(_) | Op::Prepare { .. } => {
                    let own = *input.insert(self.input(op, rest));
                    let is_emitted = index > 0 && self.emitted(&ops[index - 1..]).is_some();
                    dispatches.extend((!is_emitted).then(|| self.prepare(op, own)));
                }
                Op::Product(product) => dispatches.extend(input.map(|input| self.product(product, input, emitted))),
                Op::Rotate(op) => dispatches.push(self.rotate(op)),
                Op::Attend(attend) => dispatches.extend(self.attend(attend, *input.insert(self.input(op, rest)))),
                Op::Recur(op) => dispatches.extend(self.recur(op)),
                Op::Modulate(modulate) => dispatches.push(self.modulate(modulate, *input.insert(self.input(op, rest)))),
                Op::Route(op) => dispatches.extend(self.route(*op, rest)),
                Op::Absorb(op) => {
                    let used = self.route.take().map_or(0, |route| route.used);
                    dispatches.push(self.absorb(op, used, emitted));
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

    fn is_small(self) -> bool {
        self.rows <= MATVEC_ROWS
    }
}

/// Every kernel that a program can come to run.
pub fn needed(program: &Program, tuning: &Tuning) -> BTreeSet<Kernel> {
    let sizes = (0..=program.capacity.rows.next_power_of_two().ilog2()).map(|power| 1 << power);
    let buckets = sizes.flat_map(|rows| [false, true].map(|picked| Bucket::holding(program, tuning, rows, picked)));
    buckets.flat_map(|bucket| program.segments.iter().flat_map(move |segment| bucket.kernels(segment))).collect()
}
