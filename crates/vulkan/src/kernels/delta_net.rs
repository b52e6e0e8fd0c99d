use vkinfer_model::program::DeltaRule;

use super::{Bucket, Dispatch, Job, Kernel, Recurrence, arguments};

const THREADS: usize = 64;
/// Tokens that prefill takes at a time.
const CHUNK: usize = 8;

impl Bucket<'_> {
    pub(super) fn delta_rule(self, op: &DeltaRule) -> [Dispatch; 2] {
        let (heads, vectors) = (op.heads, op.heads.size / 4);
        let arguments = arguments::DeltaNet {
            key_heads: heads.key as u32,
            value_heads: heads.value as u32,
            taps: heads.taps as u32,
            channels: heads.channels() as u32,
            projected_stride: heads.projected_width() as u32,
            convolved_vectors: heads.convolved_width() as u32 / 4,
            epsilon: op.epsilon,
        };
        let dispatch = |kernel, further: &[_], groups, work: usize| {
            let buffers = [&[self.count(), op.input, op.history], further].concat();
            Dispatch::new(kernel, self.bind(&buffers), arguments, groups, self.rows * work)
        };
        let head_groups = (2 * heads.key + heads.value).div_ceil(THREADS / vectors);
        let (kernel, group_columns) = match self.chunk_threads(vectors) {
            Some(threads) => (Kernel::new("delta_rule.chunks", [vectors, threads]), threads / CHUNK),
            None => (Kernel::new("delta_rule", [vectors]), THREADS),
        };
        let columns =
            [heads.size.div_ceil(group_columns), heads.value, self.program.capacity.batch_runs().min(self.rows)];
        [
            dispatch(
                Kernel::new("convolve", [vectors]),
                &[op.constants, op.convolved],
                [head_groups, self.rows, 1],
                heads.channels() * heads.taps,
            ),
            Dispatch {
                job: (!self.is_small()).then_some(Job::DeltaNetPrefill),
                ..dispatch(kernel, &[op.state, op.convolved, op.output], columns, 4 * heads.state_floats()[0])
            },
        ]
    }

    /// The size of the workgroups, if the delta rule is to take chunks and has room for heads of this many vectors.
    fn chunk_threads(self, vectors: usize) -> Option<usize> {
        let Recurrence::Chunks { threads } = self.tuning.recurrence() else { return None };
        // The chunk's keys and queries, each thread's dot products with them, and their dot products with one another.
        let bytes = 2 * CHUNK * (16 * (vectors.next_multiple_of(CHUNK) + 1) + 4 * threads + 4 * CHUNK)
            + 4 * threads
            + 8 * CHUNK;
        (!self.is_small() && bytes <= self.tuning.features.shared_memory).then_some(threads)
    }
}
