use vkinfer_model::Activation;
use vkinfer_model::layout::{Span, TILE_ROWS, codebook_start};
use vkinfer_model::program::{Finish, Product};

use super::prepare::Input;
use super::{Bucket, Dispatch, Kernel, Matmul, Tile, pushed, words};
use crate::repack::spans;

/// Tokens that share one read of the weights.
const MATVEC_TOKENS: usize = 8;
/// The most quants that a lane loads ahead: 32 registers.
const IN_FLIGHT_BYTES: usize = 128;
/// With more, few workgroups would fit a compute unit.
const MAX_MATVEC_SHARED_BYTES: usize = 16 << 10;

/// A kernel with its own constants, its grid, and the shared memory that it takes without a codebook.
type Multiplying = (Kernel, [usize; 3], usize);

impl Bucket<'_> {
    pub(super) fn product(self, op: &Product, input: Input, emitted: Option<Input>) -> Dispatch {
        let (matrix, scratch, format, features) =
            (&op.matrix, self.program.scratch, op.matrix.format(), self.tuning.features);
        let module = |op: &str| format!("{op}.{}.{}", format.to_string().to_lowercase(), input.family);
        let (finish, output, activation, added_share) = match op.finish {
            Finish::Store => (0, scratch.wide, Activation::Silu, 1.0),
            Finish::Aside => (0, scratch.side, Activation::Silu, 1.0),
            Finish::Replace => (0, scratch.residual, Activation::Silu, 1.0),
            Finish::Add(share) => (1, scratch.residual, Activation::Silu, share),
            Finish::Gate(activation) => (2, scratch.wide, activation, 1.0),
            Finish::GatePair(activation) => (3, scratch.wide, activation, 1.0),
        };
        let [bias, codebooks] = [op.bias, scratch.codebooks].map(|buffer| buffer.unwrap_or(self.count()));
        let mut buffers = vec![self.count(), op.weights, input.buffer, bias, output, codebooks];
        let shape = words([matrix.rows.len(), matrix.tiles(), spans(matrix), self.pitch(), op.stride, op.column]);
        let mut push =
            [shape, pushed([finish, op.bias.is_some().into(), codebook_start(format)], [added_share])].concat();
        let tokens = self.tile_tokens(input.matmul);
        let (mut kernel, groups, shared_bytes) = match input.matmul {
            Matmul::Matvec => {
                let next_norm =
                    emitted.and_then(|next| next.deferred_norm).map_or(self.count(), |(weights, _)| weights);
                buffers.extend([next_norm, emitted.map_or(scratch.queries, |next| next.buffer)]);
                let epsilon = input.deferred_norm.map_or(0.0, |(_, epsilon)| epsilon);
                push.extend(pushed(
                    [emitted.map_or(0, |next| next.family.form())],
                    [epsilon, 1.0 / matrix.columns() as f32],
                ));
                self.matvec(module("matvec"), op, tokens, input.deferred_norm.is_some())
            }
            Matmul::Lanes { threads, rows, staged, .. } => (
                Kernel::new(module("matmul"), [threads, rows, tokens, staged.into()]),
                [self.token_tiles(tokens), matrix.tiles().div_ceil(threads / TILE_ROWS * rows), 1],
                input.matmul.shared_bytes(),
            ),
            Matmul::Cooperative { row_groups, .. } => self.cooperative(module("matmul"), op, row_groups, tokens),
        };
        let codebook_bytes = size_of_val(format.codebook());
        let shares_codebook =
            codebook_bytes > 0 && !features.software && shared_bytes + codebook_bytes < features.shared_memory;
        kernel.constants.extend(words([activation as usize, self.route.is_some().into(), shares_codebook.into()]));
        let matrix_name = matrix.sources[0].weight.name.rsplit('.').nth(1).map(Into::into);
        Dispatch {
            matrix_name,
            ..Dispatch::new(kernel, buffers, push, groups, matrix.weights() as usize * self.tokens())
        }
    }

    /// Tokens that share one read of the weights. For experts, about as many as one of them gets.
    pub(super) fn tile_tokens(self, matmul: Matmul) -> usize {
        match (matmul, self.route) {
            (Matmul::Matvec, Some(route)) if self.is_small() => {
                (self.tokens() / route.count).next_power_of_two().min(MATVEC_TOKENS)
            }
            (Matmul::Matvec, _) => self.pitch().min(MATVEC_TOKENS),
            (Matmul::Lanes { tokens, .. }, _) => tokens,
            (Matmul::Cooperative { .. }, Some(route)) => {
                if route.count >= 8 * route.used {
                    32
                } else {
                    64
                }
            }
            (Matmul::Cooperative { tokens, .. }, None) => tokens.min(1 << self.pitch().trailing_zeros()),
        }
    }

    fn matvec(self, module: String, op: &Product, tokens: usize, normalizes: bool) -> Multiplying {
        let (tuning, depth) = (self.tuning, op.matrix.depth());
        let (matvec, features, padded_rows) = (tuning.matvec, tuning.features, op.matrix.tiles() / depth * TILE_ROWS);
        let [narrow, wide] = if tokens == 1 { matvec.one } else { matvec.several };
        let is_wide = self.route.map_or(1, |route| route.used) * padded_rows.div_ceil(wide.lanes * wide.rows)
            >= tuning.busy_groups;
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
        // Its sums and its squares, and what preparing the output takes.
        let shared_bytes = lanes * depth * slices * (4 * rows * tokens + 16);
        (kernel, [padded_rows.div_ceil(lanes * rows), self.token_tiles(tokens), 1], shared_bytes)
    }

    fn cooperative(self, module: String, op: &Product, row_groups: usize, tokens: usize) -> Multiplying {
        let features = self.tuning.features;
        let ([m, n, k], subgroup) = features.matrices.zip(features.full_subgroups).unwrap_or_default();
        let kernel = Kernel::new(module, [2 * row_groups * subgroup, m, n, k, tokens, row_groups]);
        let groups = [self.token_tiles(tokens), op.matrix.tiles().div_ceil(2), 1];
        (Kernel { full_subgroups: true, ..kernel }, groups, Matmul::Cooperative { row_groups, tokens }.shared_bytes())
    }
}
