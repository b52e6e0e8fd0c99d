//! Products' inputs: their form, and who prepares them.

use vkinfer_gguf::Format;
use vkinfer_model::program::{BufferId, Finish, Op};

use super::{Bucket, Dispatch, Family, Kernel, Matmul, grid, words};

/// Prepared activations, and how the products that read them work.
#[derive(Clone, Copy)]
pub(super) struct Input {
    pub buffer: BufferId,
    pub family: Family,
    pub matmul: Matmul,
    /// The weights and the epsilon of a norm that the readers must finish.
    pub deferred_norm: Option<(BufferId, f32)>,
}

impl Bucket<'_> {
    fn is_fused(self) -> bool {
        self.is_small() && self.tuning.matvec.fused
    }

    /// What `producer` must make for the products at the start of `rest`.
    pub(super) fn input(self, producer: &Op, rest: &[Op]) -> Input {
        let (tuning, scratch) = (self.tuning, self.program.scratch);
        let formats =
            || rest.iter().map_while(|op| if let Op::Product(op) = op { Some(op.matrix.format()) } else { None });
        let (any_float, any_wide) =
            (formats().any(Format::is_float), formats().any(|format| matches!(format, Format::F32 | Format::BF16)));
        let matmul = match tuning.float_matmul {
            _ if self.is_small() => Matmul::Matvec,
            _ if !any_float => tuning.matmul,
            Matmul::Cooperative { .. } if any_wide => tuning.features.fp32_matmul(),
            matmul => matmul,
        };
        let family = if self.is_small() && !any_float { tuning.matvec.family } else { matmul.family() };
        match (producer, scratch.normalized) {
            (Op::Normalize(op), Some(buffer)) if self.is_fused() => {
                Input { buffer, family, matmul, deferred_norm: Some((op.weight, op.epsilon)) }
            }
            _ => Input { buffer: scratch.prepared, family, matmul, deferred_norm: None },
        }
    }

    /// The next input, if `ops` start with a product that prepares its share of that itself.
    pub(super) fn emitted(self, ops: &[Op]) -> Option<Input> {
        let Some(Op::Product(first)) = ops.first().filter(|_| self.is_fused()) else { return None };
        let next = ops.iter().position(|op| !matches!(op, Op::Product(_)))?;
        let makes_it = match ops[next] {
            Op::Normalize(_) => first.finish == Finish::Add,
            _ => matches!(first.finish, Finish::Gate | Finish::GatePair),
        };
        makes_it.then(|| self.input(&ops[next], &ops[next + 1..]))
    }

    /// For `Normalize` and `Prepare`.
    pub(super) fn prepare(self, op: &Op, input: Input) -> Dispatch {
        let scratch = self.program.scratch;
        match *op {
            Op::Normalize(ref op) => {
                let norm = if input.deferred_norm.is_some() { 1 } else { 2 };
                let (buffers, push) = ([scratch.residual, op.weight], [op.picked.into(), op.epsilon.to_bits()]);
                self.preparing("prepare", &[norm], self.program.hidden, input, &buffers, &push)
            }
            // A binding must be valid even when it is not read.
            Op::Prepare { width, .. } => {
                self.preparing("prepare", &[0], width, input, &[scratch.wide, self.count()], &[0, 0])
            }
            _ => unreachable!("{} prepares nothing by itself", op.name()),
        }
    }

    /// Any kernel built on `lib/prepare.glsl`. `own` are its further constants.
    pub(super) fn preparing(
        self,
        module: &str,
        own: &[usize],
        width: usize,
        input: Input,
        buffers: &[BufferId],
        push: &[u32],
    ) -> Dispatch {
        let threads = self.tuning.small_threads();
        let groups_per_row = (self.tuning.busy_groups / self.rows).clamp(1, (width / 4).div_ceil(threads));
        Dispatch {
            kernel: Kernel::new(module, [&[threads, input.family.form()], own].concat()),
            buffers: [&[self.count(), input.buffer], buffers].concat(),
            push: [&words([width / 4, self.pitch()]), push].concat(),
            groups: grid([groups_per_row, self.rows, 1]),
            work: (self.rows * width) as u64,
            matrix_name: None,
        }
    }
}
