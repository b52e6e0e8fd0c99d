use vkinfer_model::layout::{Span, TILE_ROWS};
use vkinfer_model::program::{Finish, Product};

use super::prepare::Input;
use super::{Bucket, Dispatch, Kernel, Matmul, Tile, grid, words};
use crate::repack::spans;

/// Tokens that share one read of the weights.
const MATVEC_TOKENS: usize = 8;
/// The most quants that a lane loads ahead: 32 registers.
const IN_FLIGHT_BYTES: usize = 128;
/// With more, few workgroups would fit a compute unit.
const MAX_MATVEC_SHARED_BYTES: usize = 16 << 10;

impl Bucket<'_> {
    pub(super) fn product(self, op: &Product, input: Input, emitted: Option<Input>) -> Dispatch {
        let (matrix, scratch) = (&op.matrix, self.program.scratch);
        let module = |op: &str| format!("{op}.{}.{}", matrix.format().to_string().to_lowercase(), input.family);
        let output = if op.finish == Finish::Add { scratch.residual } else { scratch.wide };
        // A binding must be valid even when it is not used.
        let mut buffers = vec![self.count(), op.weights, input.buffer, op.bias.unwrap_or(self.count()), output];
        let shape = [matrix.rows.len(), matrix.tiles(), spans(matrix), self.pitch(), op.stride, op.column];
        let mut push = [words(shape), vec![op.finish as u32, op.bias.is_some().into()]].concat();
        let (kernel, groups) = match input.matmul {
            Matmul::Matvec => {
                let next_norm =
                    emitted.and_then(|next| next.deferred_norm).map_or(self.count(), |(weights, _)| weights);
                buffers.extend([next_norm, emitted.map_or(scratch.queries, |next| next.buffer)]);
                let epsilon = input.deferred_norm.map_or(0.0, |(_, epsilon)| epsilon);
                push.push(emitted.map_or(0, |next| next.family.form() as u32));
                push.extend([epsilon, 1.0 / matrix.columns() as f32].map(f32::to_bits));
                self.matvec(module("matvec"), op, input.deferred_norm.is_some())
            }
            Matmul::Lanes { threads, rows, tokens, staged, .. } => (
                Kernel::new(module("matmul"), [threads, rows, tokens, staged.into()]),
                [self.rows.div_ceil(tokens), matrix.tiles().div_ceil(threads / TILE_ROWS * rows), 1],
            ),
            Matmul::Cooperative { row_groups, tokens } => self.cooperative(module("matmul"), op, row_groups, tokens),
        };
        let matrix_name = matrix.sources[0].name.rsplit('.').nth(1).map(Into::into);
        Dispatch { kernel, buffers, push, groups: grid(groups), work: matrix.weights() * self.rows as u64, matrix_name }
    }

    fn matvec(self, module: String, op: &Product, normalizes: bool) -> (Kernel, [usize; 3]) {
        let (tuning, depth, tokens) = (self.tuning, op.matrix.depth(), self.pitch().min(MATVEC_TOKENS));
        let (matvec, features, padded_rows) = (tuning.matvec, tuning.features, op.matrix.tiles() / depth * TILE_ROWS);
        let [narrow, wide] = if tokens == 1 { matvec.one } else { matvec.several };
        let is_wide = padded_rows / (wide.lanes * wide.rows) >= tuning.busy_groups;
        let Tile { lanes, rows, threads } = if is_wide { wide } else { narrow };
        // Each thread passes its sums through shared memory.
        let room = MAX_MATVEC_SHARED_BYTES.min(features.shared_memory / 2) / (4 * rows * tokens);
        let slices = (threads.min(room) / (lanes * depth)).max(1);
        let subgroup =
            features.full_subgroups.filter(|&size| features.scalar_loads && slices > 1 && lanes.is_multiple_of(size));
        // Several tokens have work to hide their loads behind.
        let step_bytes = rows * Span::of(op.matrix.format()).step_bytes();
        let together = if tokens > 1 { 1 } else { 1 << (IN_FLIGHT_BYTES / step_bytes).clamp(1, matvec.ahead).ilog2() };
        let constants = [
            lanes * depth * slices,
            rows,
            tokens,
            lanes,
            slices,
            depth,
            normalizes.into(),
            subgroup.unwrap_or(0),
            together,
        ];
        let kernel = Kernel { full_subgroups: subgroup.is_some(), ..Kernel::new(module, constants) };
        (kernel, [padded_rows.div_ceil(lanes * rows), self.rows.div_ceil(tokens), 1])
    }

    fn cooperative(self, module: String, op: &Product, row_groups: usize, tokens: usize) -> (Kernel, [usize; 3]) {
        let features = self.tuning.features;
        let ([m, n, k], subgroup) = features.matrices.zip(features.full_subgroups).unwrap_or_default();
        let tokens = tokens.min(1 << self.pitch().trailing_zeros());
        let kernel = Kernel::new(module, [2 * row_groups * subgroup, m, n, k, tokens, row_groups]);
        (Kernel { full_subgroups: true, ..kernel }, [self.rows.div_ceil(tokens), op.matrix.tiles().div_ceil(2), 1])
    }
}
