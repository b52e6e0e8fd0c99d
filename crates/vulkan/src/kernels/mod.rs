//! Chooses the kernel, its constants and its grid for each operation. Pure: it needs no device.

mod all_reduce;
mod arguments;
mod attention;
mod candidates;
pub(crate) mod ceilings;
mod dispatch;
mod exercise;
mod experts;
mod fallback;
mod features;
mod fused_attention;
mod matmul;
mod matvec;
mod multiply;
mod quantize;
mod recurrent;
mod rope;
mod rowwise;
mod tuning;
mod variants;

use std::collections::BTreeSet;

pub(crate) use all_reduce::InboxSlots;
pub use candidates::Candidates;
pub use dispatch::{Dispatch, Kernel};
use dispatch::{regions, workspaces};
pub use exercise::Exercise;
pub use features::{Features, FragmentOrder};
pub use tuning::{DEEP_TOKENS, Job, Tuning};
pub use variants::{Attention, Family, LaneMatvec, Matmul, Matvec, Recurrence, Tile, Variant};
use vkinfer_model::Batch;
use vkinfer_model::layout::{MATVEC_ROWS, TOKEN_TILE, TOP_K_PARTS, TOP_K_ROOM};
use vkinfer_model::program::{BufferId, Op, OutputOps, Program, Segment, fusions};

use crate::Region;

/// One dispatch does at most this many submits' work, where it can be cut. Cutting finer would leave a card half idle.
const MAX_SUBMITS_WORTH: u64 = 5;

/// A batch size for which commands are recorded. Kernels skip the rows that a batch does not have.
#[derive(Clone, Copy)]
pub struct Bucket<'a> {
    pub program: &'a Program,
    pub tuning: &'a Tuning,
    pub rows: usize,
    /// Whether the rows are the batch's output rows.
    pub is_output: bool,
    /// Whether a lone row is at least [`DEEP_TOKENS`] into its sequence.
    pub deep: bool,
    /// Set for the operations that work on slots.
    slots: Option<Slots>,
    tile_slots: usize,
}

/// Each row has a slot for `used` of `count` matrices: its experts, or all heads.
#[derive(Clone, Copy)]
struct Slots {
    count: usize,
    used: usize,
}

impl<'a> Bucket<'a> {
    /// The smallest that holds this many rows.
    pub fn holding(program: &'a Program, tuning: &'a Tuning, rows: usize, is_output: bool) -> Bucket<'a> {
        let most = if is_output { program.capacity.output_rows() } else { program.capacity.rows };
        Bucket {
            program,
            tuning,
            rows: rows.next_power_of_two().min(most),
            is_output,
            deep: false,
            slots: None,
            tile_slots: 1,
        }
    }

    /// The one for a batch's layers.
    pub fn of(program: &'a Program, tuning: &'a Tuning, batch: &Batch) -> Bucket<'a> {
        // A decoder's kernels for a few rows do not look ahead.
        let has_picture = !program.states.is_empty() && batch.rows.iter().any(|row| row.ahead > 0);
        let rows = batch.rows.len().max(if has_picture { attention::MIN_PREFILL_ROWS } else { 1 });
        let is_deep = matches!(&batch.rows[..], [row] if row.position as usize >= DEEP_TOKENS);
        let deep = is_deep && tuning[Job::DeepAttention] != tuning[Job::ShortAttention];
        Bucket { deep, ..Bucket::holding(program, tuning, rows, false) }
    }

    pub fn dispatches(self, ops: &[Op]) -> Vec<Dispatch> {
        self.dispatches_by_op(ops).into_iter().flatten().collect()
    }

    /// A list for each operation. It is empty where another's dispatch does the work.
    pub fn dispatches_by_op(mut self, ops: &[Op]) -> Vec<Vec<Dispatch>> {
        let (fusions, mut all, mut cache) = (fusions(ops), Vec::new(), None);
        // The form of the latest matmul input, and the operation whose work an earlier dispatch has taken on.
        let (mut input, mut done_early) = (None, None);
        for (index, op) in ops.iter().enumerate() {
            let mut dispatches = Vec::new();
            let experts_used = self.slots.map_or(0, |slots| slots.used);
            match op {
                Op::Route(route) => self.enter_slots(Slots { count: route.count, used: route.used }, &ops[index + 1..]),
                &Op::SplitHeads(heads) => self.enter_slots(Slots { count: heads, used: heads }, &ops[index + 1..]),
                _ if op.leaves_slots() => self.slots = None,
                _ => {}
            }
            input = self.input(&ops[index..]).or(input);
            let fused = fusions[index].filter(|_| self.fuses(op));
            let next_input = fused.and_then(|next| self.input(&ops[next..]));
            match (op, input) {
                _ if done_early == Some(index) => {}
                (Op::Normalize(op), Some(output)) => dispatches.push(self.normalize(op, output)),
                (Op::Quantize(op), Some(output)) => dispatches.push(self.quantize(op, output)),
                (Op::GatedNorm(op), Some(output)) => dispatches.push(self.gated_norm(op, output)),
                (Op::Matmul(op), Some(input)) => dispatches.extend(self.multiply(op, index, input, next_input)),
                (Op::Attend(attend), Some(output)) => {
                    let rope = if let Op::Rope(rope) = &ops[index - 1] { Some(&**rope) } else { None };
                    dispatches.extend(self.attention(rope, attend, output));
                }
                // Attention's variant decides whether it does the RoPE before it.
                (Op::Rope(op), _) if fusions[index].is_none() => dispatches.push(self.rope(op)),
                (Op::Scan(op), _) => dispatches.extend(self.scan(op)),
                (Op::Convolve(op), _) => dispatches.push(self.convolve(op)),
                (Op::Rowwise(op), _) => dispatches.push(self.rowwise(op)),
                (&Op::SplitHeads(heads), _) => dispatches.push(self.split_heads(heads)),
                (Op::Route(route), _) => {
                    dispatches.extend(self.route(*route, fused.map(|next| &ops[next]).zip(next_input)));
                    cache = route.cache;
                    dispatches.extend(cache.map(|cache| self.keep_hits(cache)));
                }
                (Op::Combine(op), _) => {
                    dispatches.extend(cache.take().map(|cache| self.fill_misses(cache, op, experts_used)));
                    dispatches.push(self.combine(op, experts_used, next_input));
                }
                (&Op::Copy { input, output }, _) => dispatches.push(self.copy(input, output)),
                (Op::Rope(_) | Op::AllReduce { .. }, _) => {}
                (_, None) => unreachable!("{} has no matmul input", op.name()),
            }
            done_early = fused.or(done_early);
            all.push(dispatches);
        }
        all
    }

    /// Those of a segment's layers, or of its output layer.
    pub fn kernels(self, segment: &Segment) -> BTreeSet<Kernel> {
        let dispatches = match (self.is_output, &segment.output) {
            (false, _) => self.dispatches(&segment.layers),
            (true, Some(output)) => self.dispatches(&output.ops).into_iter().chain(self.top_k(output)).collect(),
            (true, None) => Vec::new(),
        };
        dispatches.into_iter().map(|dispatch| dispatch.kernel).collect()
    }

    /// The top-k of each row's logits, if the card is to compute that.
    pub fn top_k(self, output: &OutputOps) -> Option<Dispatch> {
        let (lists, vocabulary) = (output.top_k.filter(|_| self.tuning.top_k)?, self.program.vocabulary);
        Some(Dispatch::new(
            Kernel::new("top_k", [TOP_K_ROOM.min(self.tuning.features.max_threads)]),
            self.bind(&[self.count(), output.logits, lists]),
            arguments::TopK { vocabulary: vocabulary as u32, room: TOP_K_ROOM as u32 },
            [TOP_K_PARTS, self.rows, 1],
            self.rows * vocabulary,
        ))
    }

    fn bind(self, buffers: &[BufferId]) -> Vec<Region> {
        regions(self.program, buffers)
    }

    /// Rows, or slots.
    fn tokens(self) -> usize {
        self.rows * self.slots.map_or(1, |slots| slots.used)
    }

    /// The buffer whose first word is the number of tokens. It also stands in for any binding that is not read.
    fn count(self) -> BufferId {
        let scratch = self.program.scratch;
        self.slots.and(scratch.routes).unwrap_or(if self.is_output { scratch.output_rows } else { scratch.batch })
    }

    /// Tokens in the quantized buffer: a whole number of any kernel's tiles, unless those start wherever experts do.
    fn pitch(self) -> usize {
        let whole_tiles = self.rows.next_power_of_two().min(self.rows.next_multiple_of(TOKEN_TILE));
        if self.slots.is_some() { self.tokens() } else { whole_tiles }
    }

    /// How many parts of `part_work` multiply-adds each may share a dispatch.
    fn parts_at_once(self, part_work: usize) -> usize {
        (MAX_SUBMITS_WORTH.saturating_mul(self.tuning.submit_work) / part_work as u64).clamp(1, u32::MAX.into())
            as usize
    }

    fn is_small(self) -> bool {
        self.rows <= MATVEC_ROWS
    }
}

/// Every kernel on which a program's results depend. A draft head's are left out: the model checks its guesses.
/// So are those that work with the host within a pass, which the runtime tests together with it.
pub fn needed(program: &Program, tuning: &Tuning) -> BTreeSet<Kernel> {
    let sizes = (0..=program.capacity.rows.next_power_of_two().ilog2()).map(|power| 1 << power);
    let buckets =
        sizes.flat_map(|rows| [false, true].map(|is_output| Bucket::holding(program, tuning, rows, is_output)));
    let buckets = buckets
        .chain([Bucket { deep: program.capacity.context > DEEP_TOKENS, ..Bucket::holding(program, tuning, 1, false) }]);
    let segments = || program.segments.iter().filter(|segment| !segment.is_draft_head() && !segment.caches_experts());
    buckets.flat_map(|bucket| segments().flat_map(move |segment| bucket.kernels(segment))).collect()
}
