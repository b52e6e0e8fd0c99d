//! Turns matrices into matmuls: joins those that can share a dispatch, and cuts those that exceed a binding.

use super::{Lowering, is_exact};
use crate::error::Result;
use crate::layout::{TILE_ROWS, float_bytes, tile_bytes};
use crate::program::{BufferId, Content, Epilogue, Home, Matmul, MatmulInput, Matrix, Op, Target};
use crate::{Linear, Norm};

/// Larger matrices are cut into several buffers, which keeps each allocation modest.
const MAX_MATRIX_BYTES: u64 = 1 << 30;

/// A buffer, the width of its rows, and the column where a matmul's outputs start.
type Destination = (BufferId, usize, usize);

fn outputs(linears: &[&Linear]) -> usize {
    linears.iter().map(|linear| linear.outputs()).sum()
}

impl Lowering<'_> {
    /// Puts the outputs of `linears` side by side. Float matrices get an input of their own, or a few small ones would
    /// keep the others from their integer kernels.
    pub(super) fn project(&mut self, norm: &Norm, linears: &[&Linear]) -> Result<BufferId> {
        let (width, mut column) = (outputs(linears), 0);
        let output = self.floats(width)?;
        for alike in linears.chunk_by(|first, second| is_exact(first) == is_exact(second)) {
            let input = self.normalize(norm, is_exact(alike[0]))?;
            for joined in alike.chunk_by(|first, second| self.can_join(first, second)).collect::<Vec<_>>() {
                self.matmul(input, joined, Epilogue::Store, (output, width, column))?;
                column += outputs(joined);
            }
        }
        Ok(output)
    }

    /// Joining matrices saves dispatches, but only repacking makes them adjacent.
    pub(super) fn can_join(&self, first: &Linear, second: &Linear) -> bool {
        self.blueprint.target != Target::Host && first.format() == second.format()
    }

    /// One matrix, into a new value.
    pub(super) fn multiply(&mut self, input: MatmulInput, linear: &Linear) -> Result<BufferId> {
        let output = self.floats(linear.outputs())?;
        self.matmul(input, &[linear], Epilogue::Store, (output, linear.outputs(), 0)).map(|()| output)
    }

    /// One matrix made of `linears`, cut by rows into as many matmuls as the binding limit requires.
    pub(super) fn matmul(
        &mut self,
        input: MatmulInput,
        linears: &[&Linear],
        epilogue: Epilogue,
        (output, stride, first_column): Destination,
    ) -> Result<()> {
        let (target, paired) = (self.blueprint.target, matches!(epilogue, Epilogue::GatePair(_)));
        let rows = if paired { linears[0].outputs() } else { outputs(linears) };
        let whole = Matrix { sources: linears.iter().copied().cloned().collect(), paired, rows: 0..rows };
        let part_rows = match target {
            Target::Host => rows,
            Target::Device { max_binding } => {
                let tile_bytes = tile_bytes(whole.format(), whole.columns()) * (whole.depth() * whole.experts()) as u64;
                let most_tiles = (max_binding.min(MAX_MATRIX_BYTES) / tile_bytes).max(1) as usize;
                let tiles = rows.div_ceil(TILE_ROWS);
                tiles.div_ceil(tiles.div_ceil(most_tiles)) * TILE_ROWS
            }
        };
        // Parts of rows would break the streams in which the CPU reads, so they are copied together.
        let home = if target == Target::Host && linears[0].has_whole_rows() { Home::File } else { Home::Local };
        for start in (0..rows).step_by(part_rows) {
            let matrix = Matrix { rows: start..rows.min(start + part_rows), ..whole.clone() };
            let bytes =
                self.table.bounded(matrix.bytes(target), "64 rows of a matrix", "use a smaller quantisation")?;
            let weights = self.table.add(home, Content::Matrix(matrix.clone()), bytes);
            let bias_bytes = float_bytes(matrix.experts() * matrix.depth(), matrix.rows.len());
            let has_bias = linears.iter().any(|linear| linear.bias.is_some());
            let bias = has_bias.then(|| self.table.add(Home::Local, Content::Biases(matrix.clone()), bias_bytes));
            let column = first_column + start;
            self.ops.push(Op::Matmul(Matmul { input, output, matrix, weights, bias, epilogue, stride, column }));
        }
        Ok(())
    }
}
