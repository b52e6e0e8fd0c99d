use vkinfer_model::program::{Op, Route};

use super::prepare::Input;
use super::{Bucket, Dispatch, Kernel, pushed, words};

impl Bucket<'_> {
    /// From here on the tokens are slots. `ops` start with this one, and the kernels of the rest decide the tiles' size.
    pub(super) fn route(&mut self, op: Route, ops: &[Op]) -> Vec<Dispatch> {
        (self.route, self.tile_slots) = (Some(op), Bucket { route: Some(op), ..*self }.fewest_tokens(&ops[1..]));
        let (scratch, threads, alone) = (self.program.scratch, self.tuning.small_threads(), self.rows == 1);
        let buffers = [scratch.wide, op.scales.unwrap_or(scratch.step), self.count()];
        let push = pushed([op.count, op.used, op.width(), op.scales.is_some().into()], [op.sharpness]);
        if let Some(input @ Input { deferred_norm: Some((norm, _)), .. }) = self.emitted(ops) {
            let (hidden, buffers) = (self.program.hidden, [&[scratch.residual, norm], &buffers[..]].concat());
            let preparing = self.preparing("route.prepare", &[], hidden, input.form(), &buffers, &[]);
            let (push, [x, slots, _]) = ([push, words([hidden / 4])].concat(), preparing.groups);
            return vec![Dispatch { push, groups: [x, slots + 1, 1], ..preparing }];
        }
        let mut dispatches = vec![Dispatch::new(
            Kernel::new("route", [threads]),
            [&[scratch.step], &buffers[..]].concat(),
            [push, words([alone.into()])].concat(),
            [self.rows, 1, 1],
            self.rows * op.count * op.count,
        )];
        if !alone {
            let push = words([op.count, op.used, self.tile_slots.ilog2() as usize]);
            let (kernel, buffers) = (Kernel::new("group", [threads]), vec![scratch.step, self.count()]);
            dispatches.push(Dispatch::new(kernel, buffers, push, [1; 3], self.tokens() + op.count * op.count));
        }
        dispatches
    }

    /// The fewest tokens that any of the products before the next `Absorb` takes at once.
    fn fewest_tokens(self, ops: &[Op]) -> usize {
        let ops = ops.split(|op| matches!(op, Op::Absorb(_))).next().unwrap_or_default();
        let producers = (0..ops.len()).filter(|&index| !matches!(ops[index], Op::Product(_)));
        producers
            .map(|index| self.tile_tokens(self.input(&ops[index], &ops[index + 1..]).multiplier))
            .min()
            .unwrap_or(1)
    }

    /// The most tiles that the tokens can come to. Each expert may end with one that is not full.
    pub(super) fn token_tiles(self, tile_tokens: usize) -> usize {
        match self.route {
            Some(route) => self.tokens().min(self.tokens() / self.tile_slots + route.count),
            None => self.rows.div_ceil(tile_tokens),
        }
    }
}
