use vkinfer_model::layout::TILE_ROWS;
use vkinfer_model::program::{Finish, Product};

use super::{Bucket, Dispatch, Kernel, grid, words};
use crate::repack::spans;

/// Up to this many rows, a matrix product would have too few workgroups, since it does not split rows lengthwise.
const MATVEC_ROWS: usize = 32;
const MATVEC_TOKENS: usize = 8;
/// The fewest adjacent rows in a workgroup: 256 contiguous bytes a load.
const MIN_LANES: usize = 16;

impl Bucket<'_> {
    pub(super) fn product(self, op: &Product) -> Dispatch {
        let (matrix, scratch) = (&op.matrix, self.program.scratch);
        let (name, constants, groups) = if self.rows <= MATVEC_ROWS { self.matvec(op) } else { self.matmul(op) };
        let format = matrix.format().to_string().to_lowercase();
        let output = if op.finish == Finish::Add { scratch.residual } else { scratch.wide };
        let shape = [matrix.rows.len(), matrix.tiles(), spans(matrix), self.pitch(), op.stride, op.column];
        Dispatch {
            kernel: Kernel { module: format!("{name}.{format}.{}", self.family(op.exact)), constants },
            // A binding must be valid even when it is not read.
            buffers: vec![self.count(), op.weights, scratch.prepared, op.bias.unwrap_or(self.count()), output],
            push: [words(shape), vec![op.finish as u32, op.bias.is_some().into()]].concat(),
            groups: grid(groups),
            work: matrix.weights() * self.rows as u64,
        }
    }

    fn matvec(self, op: &Product) -> (&'static str, Vec<u32>, [usize; 3]) {
        let (depth, tokens) = (op.matrix.depth(), self.pitch().min(MATVEC_TOKENS));
        let rows = op.matrix.tiles() / depth * TILE_ROWS;
        let mut lanes = TILE_ROWS;
        while lanes > MIN_LANES && rows / lanes < self.tuning.busy_groups {
            lanes /= 2;
        }
        // Evened out, so that no slice has a round more to do than it must.
        let spans = spans(&op.matrix);
        let slices = spans.div_ceil(spans.div_ceil(self.tuning.matvec_threads / lanes));
        let constants = words([lanes * slices, depth, tokens, lanes, slices]);
        ("matvec", constants, [rows / lanes, self.rows.div_ceil(tokens), 1])
    }

    fn matmul(self, op: &Product) -> (&'static str, Vec<u32>, [usize; 3]) {
        let (threads, (rows, tokens)) = (self.tuning.matmul_threads, self.tuning.matmul_tile);
        let groups = [self.rows.div_ceil(tokens), op.matrix.tiles().div_ceil(threads / TILE_ROWS * rows), 1];
        ("matmul", words([threads, rows, tokens, self.tuning.staged.into()]), groups)
    }
}
