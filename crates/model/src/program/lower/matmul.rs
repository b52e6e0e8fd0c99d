//! Turns matrices into matmuls: joins those that can share a dispatch, and cuts those that exceed a binding.

use super::{Lowering, is_exact};
use crate::error::Result;
use crate::layout::{TILE_ROWS, float_bytes, tile_bytes};
use crate::program::{Content, Epilogue, Home, Matmul, MatmulInput, Matrix, Op, RowFunction, Rows, Target, View};
use crate::{Linear, Norm};

/// Larger matrices are cut into several buffers, which keeps each allocation modest.
const MAX_MATRIX_BYTES: u64 = 1 << 30;

pub(super) fn outputs(linears: &[&Linear]) -> usize {
    linears.iter().map(|linear| linear.outputs()).sum()
}

impl Lowering<'_> {
    /// Puts the outputs of `linears` side by side, in a new value.
    pub(super) fn project(&mut self, norm: &Norm, linears: &[&Linear]) -> Result<View> {
        let output = self.floats(outputs(linears))?;
        self.project_into(norm, linears, output).map(|()| output)
    }

    /// Float matrices get an input of their own, or a few small ones would keep the others from their integer kernels.
    pub(super) fn project_into(&mut self, norm: &Norm, linears: &[&Linear], mut output: View) -> Result<()> {
        let form = |linear: &Linear| (is_exact(linear), linear.input_limits);
        for alike in linears.chunk_by(|first, second| form(first) == form(second)) {
            let input = self.normalize(norm, alike)?;
            self.apply(input, alike, Epilogue::Store, output)?;
            output = output.skip(outputs(alike));
        }
        Ok(())
    }

    /// Joining matrices saves dispatches, but only repacking makes them adjacent.
    pub(super) fn can_join(&self, first: &Linear, second: &Linear) -> bool {
        self.blueprint.target != Target::Host && first.format() == second.format()
    }

    /// One matrix, into a new value.
    pub(super) fn multiply(&mut self, input: MatmulInput, linear: &Linear) -> Result<View> {
        let output = self.floats(linear.outputs())?;
        self.apply(input, &[linear], Epilogue::Store, output).map(|()| output)
    }

    /// Stores or adds the outputs of `linears` side by side, with what their adapters add and within their limits. All
    /// matmuls that read an input come together, because backends choose its form for them.
    pub(super) fn apply(
        &mut self,
        input: MatmulInput,
        linears: &[&Linear],
        epilogue: Epilogue,
        output: View,
    ) -> Result<()> {
        let mut next = output;
        for joined in linears.chunk_by(|first, second| self.can_join(first, second)).collect::<Vec<_>>() {
            self.matmul(input, joined, epilogue, next)?;
            next = next.skip(outputs(joined));
        }
        let low_ranks = linears.iter().map(|linear| linear.low_rank.as_ref());
        let narrow =
            low_ranks.map(|low_rank| low_rank.map(|low_rank| self.multiply(input, &low_rank.down)).transpose());
        next = output;
        for (linear, narrow) in linears.iter().zip(narrow.collect::<Result<Vec<_>>>()?) {
            if let Some((low_rank, narrow)) = linear.low_rank.as_ref().zip(narrow) {
                let scales = self.extras().skip(self.blueprint.model.extras().adapter_scales);
                let shape = [narrow.stride / low_rank.rank, low_rank.rank];
                self.rowwise(RowFunction::ScaleGroups, &[narrow, scales], narrow, shape);
                let input = self.quantize(narrow, Rows::InOrder, &[&low_rank.up])?;
                let share = if let Epilogue::Add(share) = epilogue { share } else { 1.0 };
                self.matmul(input, &[&low_rank.up], Epilogue::Add(share), next)?;
            }
            if let Some(limits) = linear.output_limits {
                self.rowwise(RowFunction::Clamp(limits), &[next], next, [1, linear.outputs()]);
            }
            next = next.skip(linear.outputs());
        }
        Ok(())
    }

    /// One matrix made of `linears`, cut by rows into as many matmuls as the binding limit requires.
    pub(super) fn matmul(
        &mut self,
        input: MatmulInput,
        linears: &[&Linear],
        epilogue: Epilogue,
        View { buffer: output, stride, column: first_column }: View,
    ) -> Result<()> {
        let (target, paired) = (self.blueprint.target, matches!(epilogue, Epilogue::GatePair(_)));
        let rows = if paired { linears[0].outputs() } else { outputs(linears) };
        let whole = Matrix { sources: linears.iter().copied().cloned().collect(), paired, rows: 0..rows };
        let held = self.expert_cache.map_or(usize::MAX, |(_, size)| size).min(whole.experts());
        let part_rows = match target {
            Target::Host => rows,
            Target::Device { max_binding, .. } => {
                let tile_bytes = tile_bytes(whole.format(), whole.columns()) * (whole.depth() * held) as u64;
                let most_tiles = (max_binding.min(MAX_MATRIX_BYTES) / tile_bytes).max(1) as usize;
                let tiles = rows.div_ceil(TILE_ROWS);
                tiles.div_ceil(tiles.div_ceil(most_tiles)) * TILE_ROWS
            }
        };
        // Parts of rows would break the streams in which the CPU reads, so they are copied together.
        let home = if target == Target::Host && linears[0].has_whole_rows() { Home::File } else { Home::Local };
        for start in (0..rows).step_by(part_rows) {
            let matrix = Matrix { rows: start..rows.min(start + part_rows), ..whole.clone() };
            let bytes = matrix.bytes(target) / whole.experts() as u64 * held as u64;
            let bytes = self.table.bounded(bytes, "64 rows of a matrix", "use a smaller quantisation")?;
            let weights = self.table.add(home, Content::Matrix(matrix.clone()), bytes);
            let bias_bytes = float_bytes(held * matrix.bias_terms() * matrix.depth(), matrix.rows.len());
            let bias =
                (bias_bytes > 0).then(|| self.table.add(Home::Local, Content::Biases(matrix.clone()), bias_bytes));
            let column = first_column + start;
            self.ops.push(Op::Matmul(Matmul { input, output, matrix, weights, bias, epilogue, stride, column }));
        }
        Ok(())
    }
}
