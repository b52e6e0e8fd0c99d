//! Chooses the kernel, its constants and its grid for each operation. Pure: it needs no device.

mod attention;
mod product;
mod tuning;

pub use tuning::{Family, Tuning};
use vkinfer_model::layout::TOKEN_TILE;
use vkinfer_model::program::{BufferId, Normalize, Op, Program};

/// A shader module with its specialisation constants, by id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kernel {
    pub module: String,
    pub constants: Vec<u32>,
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

fn words<const N: usize>(values: [usize; N]) -> Vec<u32> {
    values.map(|value| value as u32).to_vec()
}

fn grid(groups: [usize; 3]) -> [u32; 3] {
    groups.map(|count| count as u32)
}

impl Bucket<'_> {
    pub fn dispatches(self, op: &Op) -> Vec<Dispatch> {
        match op {
            Op::Normalize(op) => vec![self.normalize(op)],
            Op::Prepare { width, exact } => {
                vec![self.prepare("prepare", *width, *exact, &[self.program.scratch.wide], &[])]
            }
            Op::Product(op) => vec![self.product(op)],
            Op::Rotate(op) => vec![self.rotate(op)],
            Op::Attend(op) => self.attend(op),
        }
    }

    /// The buffer whose first word is the number of rows.
    fn count(self) -> BufferId {
        if self.picked { self.program.scratch.picks } else { self.program.scratch.step }
    }

    /// Tokens in the prepared buffer: a whole number of any kernel's tiles.
    fn pitch(self) -> usize {
        self.rows.next_power_of_two().min(self.rows.next_multiple_of(TOKEN_TILE))
    }

    fn family(self, exact: bool) -> Family {
        if exact { Family::Fp32 } else { self.tuning.family }
    }

    fn normalize(self, op: &Normalize) -> Dispatch {
        let (buffers, push) = ([self.program.scratch.residual, op.weight], [op.picked.into(), op.epsilon.to_bits()]);
        self.prepare("normalize", self.program.hidden, op.exact, &buffers, &push)
    }

    /// Any kernel built on `lib/prepare.glsl`.
    fn prepare(self, name: &str, width: usize, exact: bool, buffers: &[BufferId], push: &[u32]) -> Dispatch {
        let threads = self.tuning.prepare_threads;
        let groups_per_row = (self.tuning.busy_groups / self.rows).clamp(1, (width / 4).div_ceil(threads));
        Dispatch {
            kernel: Kernel { module: format!("{name}.{}", self.family(exact)), constants: words([threads]) },
            buffers: [&[self.count(), self.program.scratch.prepared], buffers].concat(),
            push: [&words([width / 4, self.pitch()]), push].concat(),
            groups: grid([groups_per_row, self.rows, 1]),
            work: (self.rows * width) as u64,
        }
    }
}
