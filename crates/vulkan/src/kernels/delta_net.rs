use vkinfer_model::program::Recur;

use super::{Bucket, Dispatch, Kernel, pushed};

const THREADS: usize = 64;

impl Bucket<'_> {
    pub(super) fn recur(self, op: &Recur) -> [Dispatch; 2] {
        let (heads, scratch, vectors) = (op.heads, self.program.scratch, op.heads.size / 4);
        let shape = [
            heads.key,
            heads.value,
            heads.taps,
            heads.channels(),
            heads.projected_width(),
            heads.convolved_width() / 4,
        ];
        let dispatch = |module, own: &[_], groups, work: usize| {
            let buffers = [&[scratch.step, scratch.wide, op.history], own].concat();
            Dispatch::new(
                Kernel::new(module, [vectors]),
                buffers,
                pushed(shape, [op.epsilon]),
                groups,
                self.rows * work,
            )
        };
        let head_groups = (2 * heads.key + heads.value).div_ceil(THREADS / vectors);
        let columns = [heads.size.div_ceil(THREADS), heads.value, self.program.capacity.runs().min(self.rows)];
        [
            dispatch(
                "convolve",
                &[op.constants, scratch.queries],
                [head_groups, self.rows, 1],
                heads.channels() * heads.taps,
            ),
            dispatch("recur", &[op.state, scratch.queries, scratch.side], columns, 4 * heads.state_floats()[0]),
        ]
    }
}
