//! Chooses the kernel, its constants and its grid for each operation. Pure: it needs no device.

mod attention;
pub(crate) mod ceilings;
mod prepare;
mod product;
mod tuning;
mod variants;

use std::collections::BTreeSet;

pub use tuning::{Attention, Family, Features, Matmul, Matvec, Tile, Tuning};
pub use variants::Variants;
use vkinfer_model::layout::{MATVEC_ROWS, SHORTLIST_PARTS, SHORTLIST_ROOM, TOKEN_TILE};
use vkinfer_model::program::{BufferId, Op, Program, Segment};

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
}

fn words(values: impl IntoIterator<Item = usize>) -> Vec<u32> {
    values.into_iter().map(|value| value as u32).collect()
}

fn grid(groups: [usize; 3]) -> [u32; 3] {
    groups.map(|count| count as u32)
}

impl<'a> Bucket<'a> {
    /// The smallest that holds this many rows.
    pub fn holding(program: &'a Program, tuning: &'a Tuning, rows: usize, picked: bool) -> Bucket<'a> {
        let most = if picked { program.capacity.picks() } else { program.capacity.rows };
        Bucket { program, tuning, rows: rows.next_power_of_two().min(most), picked }
    }

    /// `ops` alternate between one that prepares an input and the products that read it, with `Rotate` in between.
    pub fn dispatches(self, ops: &[Op]) -> Vec<Dispatch> {
        let (mut dispatches, mut input) = (Vec::new(), None);
        for (index, op) in ops.iter().enumerate() {
            let rest = &ops[index + 1..];
            match op {
                Op::Normalize(_) | Op::Prepare { .. } => {
                    let own = *input.insert(self.input(op, rest));
                    let is_emitted = index > 0 && self.emitted(&ops[index - 1..]).is_some();
                    dispatches.extend((!is_emitted).then(|| self.prepare(op, own)));
                }
                Op::Rotate(op) => dispatches.push(self.rotate(op)),
                Op::Attend(attend) => dispatches.extend(self.attend(attend, *input.insert(self.input(op, rest)))),
                Op::Product(product) => {
                    dispatches.extend(input.map(|input| self.product(product, input, self.emitted(&ops[index..]))));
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
        Some(Dispatch {
            kernel: Kernel::new("shortlist", [SHORTLIST_ROOM.min(self.tuning.features.max_threads)]),
            buffers: vec![scratch.picks, scratch.wide, scratch.shortlists.filter(|_| self.tuning.shortlists)?],
            push: words([vocabulary, SHORTLIST_ROOM]),
            groups: grid([SHORTLIST_PARTS, self.rows, 1]),
            work: (self.rows * vocabulary) as u64,
            matrix_name: None,
        })
    }

    /// The buffer whose first word is the number of rows.
    fn count(self) -> BufferId {
        if self.picked { self.program.scratch.picks } else { self.program.scratch.step }
    }

    /// Tokens in the prepared buffer: a whole number of any kernel's tiles.
    fn pitch(self) -> usize {
        self.rows.next_power_of_two().min(self.rows.next_multiple_of(TOKEN_TILE))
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
