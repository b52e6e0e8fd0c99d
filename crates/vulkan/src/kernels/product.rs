//! What all products share: their buffers and their arguments.

use vkinfer_model::Activation;
use vkinfer_model::layout::codebook_start;
use vkinfer_model::program::{Finish, Product};

use super::prepare::{Input, Multiplier};
use super::{Bucket, Dispatch, Kernel, pushed, words};
use crate::repack::spans;

/// A product's kernel, with the constants that come before the shared ones.
pub(super) struct Multiplying {
    pub kernel: Kernel,
    pub groups: [usize; 3],
    /// Without a codebook.
    pub shared_bytes: usize,
    /// Whether it binds the workspace in place of the count of tokens.
    pub uses_workspace: bool,
}

impl Bucket<'_> {
    /// One dispatch, unless that would outlast a slow card's watchdog.
    pub(super) fn product(self, op: &Product, input: Input, emitted: Option<Input>) -> Vec<Dispatch> {
        let (matrix, scratch, format, features) =
            (&op.matrix, self.program.scratch, op.matrix.format(), self.tuning.features);
        let (finish, output, activation, added_share) = match op.finish {
            Finish::Store => (0, scratch.wide, Activation::Silu, 1.0),
            Finish::Aside => (0, scratch.side, Activation::Silu, 1.0),
            Finish::Replace => (0, scratch.residual, Activation::Silu, 1.0),
            Finish::Add(share) => (1, scratch.residual, Activation::Silu, share),
            Finish::Gate(activation) => (2, scratch.wide, activation, 1.0),
            Finish::GatePair(activation) => (3, scratch.wide, activation, 1.0),
        };
        let Multiplying { mut kernel, groups: [x, y, z], shared_bytes, uses_workspace } = match input.multiplier {
            Multiplier::Matvec(matvec) => self.matvec(matvec, op, input),
            Multiplier::Matmul(matmul) => self.matmul(matmul, op),
        };
        let codebook_bytes = size_of_val(format.codebook());
        let shares_codebook =
            codebook_bytes > 0 && !features.software && shared_bytes + codebook_bytes < features.shared_memory;
        kernel.constants.extend(words([activation as usize, self.route.is_some().into(), shares_codebook.into()]));

        let next_norm = emitted.and_then(|next| next.deferred_norm).map(|(weights, _)| weights);
        let [bias, codebooks, next_norm] =
            [op.bias, scratch.codebooks, next_norm].map(|buffer| buffer.unwrap_or(self.count()));
        let first = if uses_workspace { scratch.queries } else { self.count() };
        let next_input = emitted.map_or(scratch.queries, |next| next.buffer);
        let buffers = vec![first, op.weights, input.buffer, bias, output, codebooks, next_norm, next_input];
        let shape = words([matrix.rows.len(), matrix.tiles(), spans(matrix), self.pitch(), op.stride, op.column]);
        let for_matvec = pushed(
            [emitted.map_or(0, |next| next.family.form()), spans(matrix).div_ceil(z)],
            [input.deferred_norm.map_or(0.0, |(_, epsilon)| epsilon), 1.0 / matrix.columns() as f32],
        );
        let work = matrix.weights() as usize * self.tokens();
        let at_once =
            if let Multiplier::Matmul(_) = input.multiplier { self.parts_at_once(work.div_ceil(y)) } else { y };
        let dispatch = |first_group: usize| {
            let count = at_once.min(y - first_group);
            let finishing =
                pushed([finish, op.bias.is_some().into(), codebook_start(format), first_group], [added_share]);
            let push = [&shape[..], &finishing, &for_matvec].concat();
            Dispatch {
                matrix_name: matrix.sources[0].weight.name.rsplit('.').nth(1).map(Into::into),
                weight_bytes: (format.bytes(matrix.weights() as usize) * self.tokens() / self.rows) as u64,
                job: Some(input.job),
                ..Dispatch::new(kernel.clone(), buffers.clone(), push, [x, count, z], work * count / y)
            }
        };
        (0..y).step_by(at_once).map(dispatch).collect()
    }

    /// Tokens that share one read of the weights. For experts, about as many as one of them gets.
    pub(super) fn tile_tokens(self, multiplier: Multiplier) -> usize {
        match multiplier {
            Multiplier::Matvec(matvec) => self.matvec_tokens(matvec),
            Multiplier::Matmul(matmul) => self.matmul_tokens(matmul),
        }
    }
}

/// The start of a product's module name, as in `matvec.q4_k`.
pub(super) fn module_stem(kind: &str, op: &Product) -> String {
    format!("{kind}.{}", op.matrix.format().to_string().to_lowercase())
}
