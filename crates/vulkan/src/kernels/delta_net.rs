use vkinfer_model::program::Recur;

use super::{Bucket, Dispatch, Job, Kernel, Recurrence, pushed};

const THREADS: usize = 64;
/// Tokens that prefill takes at a time.
const CHUNK: usize = 8;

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
        let dispatch = |kernel, own: &[_], groups, work: usize| {
            let buffers = [&[scratch.step, scratch.wide, op.history], own].concat();
            Dispatch::new(kernel, buffers, pushed(shape, [op.epsilon]), groups, self.rows * work)
        };
        let head_groups = (2 * heads.key + heads.value).div_ceil(THREADS / vectors);
        let (kernel, group_columns) = match self.chunk_threads(vectors) {
            Some(threads) => (Kernel::new("recur.chunks", [vectors, threads]), threads / CHUNK),
            None => (Kernel::new("recur", [vectors]), THREADS),
        };
        let columns = [heads.size.div_ceil(group_columns), heads.value, self.program.capacity.runs().min(self.rows)];
        [
            dispatch(
                Kernel::new("convolve", [vectors]),
                &[op.constants, scratch.queries],
                [head_groups, self.rows, 1],
                heads.channels() * heads.taps,
            ),
            Dispatch {
                job: (!self.is_small()).then_some(Job::DeltaNetPrefill),
                ..dispatch(kernel, &[op.state, scratch.queries, scratch.side], columns, 4 * heads.state_floats()[0])
            },
        ]
    }

    /// The size of the workgroups, if the recurrence is to take chunks and has room for heads of this many vectors.
    fn chunk_threads(self, vectors: usize) -> Option<usize> {
        let Recurrence::Chunks { threads } = self.tuning.recurrence() else { return None };
        // The chunk's keys and queries, each thread's products with them, and their products with one another.
        let bytes = 2 * CHUNK * (16 * (vectors.next_multiple_of(CHUNK) + 1) + 4 * threads + 4 * CHUNK)
            + 4 * threads
            + 8 * CHUNK;
        (!self.is_small() && bytes <= self.tuning.features.shared_memory).then_some(threads)
    }
}
