use vkinfer_model::layout::ATTENTION_PARTS;
use vkinfer_model::program::{Attend, Rotate};
use vkinfer_model::{CacheFormat, Heads, PAGE_TOKENS, Pairing};

use super::prepare::Input;
use super::{Bucket, Dispatch, Kernel, pushed, words};

const THREADS: usize = 64;
/// Each slot that a thread sums for takes eight registers.
const MAX_OWN_SLOTS: usize = 8;
/// Smaller batches are taken for decoding, where each row has a sequence of its own.
const MIN_PREFILL_ROWS: usize = 32;
/// A subgroup's sums for a larger head would not fit its registers.
const MAX_COOPERATIVE_HEAD: usize = 256;
/// At a full context one dispatch does at most this many submits' work. Cutting finer would leave a card half idle.
const MAX_SUBMITS_WORTH: u64 = 5;

/// A kernel, and the query heads and the rows of its workgroups.
type Attending = (Kernel, usize, usize);

/// The most heads of a group that fit, and divide it.
fn heads_within(heads: Heads, slots: usize) -> usize {
    (1..=slots).rfind(|&count| heads.group().is_multiple_of(count)).unwrap_or(1)
}

impl Bucket<'_> {
    fn is_q8(self) -> usize {
        (self.program.capacity.cache == CacheFormat::Q8_0).into()
    }

    /// Where the gates lie in `queries`, in vectors, or 0.
    fn gates_start(self, heads: Heads, gated: bool) -> usize {
        usize::from(gated) * self.program.capacity.rows * heads.query_width() / 4
    }

    pub(super) fn rotate(self, op: &Rotate) -> Dispatch {
        let (heads, rope, scratch, chunks) = (op.heads, &op.rope, self.program.scratch, op.heads.size / 8);
        let (norms, epsilon) = op.head_norms.unwrap_or((op.turns, 0.0));
        let (all_heads, stride) =
            (heads.query + if op.sources > 0 { 2 * heads.kv } else { 0 }, op.width() / heads.size);
        let (period, growth) = op.temperature.map_or((1, 0.0), |temperature| (temperature.period, temperature.growth));
        let shape = [
            heads.query,
            heads.kv,
            rope.dimensions / 2,
            (rope.pairing == Pairing::Halves).into(),
            all_heads,
            stride,
            stride - heads.kv,
            self.gates_start(heads, op.gated),
            if op.normalizes_values { all_heads } else { heads.query + heads.kv },
            op.cache.window.map_or(0, |window| window.pages),
            period as usize,
        ];
        Dispatch::new(
            Kernel::new("rotate", [chunks, self.is_q8(), op.head_norms.is_some().into()]),
            vec![scratch.step, scratch.wide, op.turns, norms, scratch.queries, op.cache.keys, op.cache.values],
            pushed(shape, [growth, epsilon, rope.magnitude, op.scale]),
            [all_heads.div_ceil(THREADS / chunks), self.rows, 1],
            self.rows * op.width(),
        )
    }

    pub(super) fn attend(self, op: &Attend, output: Input) -> Vec<Dispatch> {
        let (heads, scratch) = (op.heads, self.program.scratch);
        let (window, ring_pages) = op.cache.window.map_or((1 << 31, 0), |window| (window.tokens, window.pages));
        let context = self.program.capacity.context.min(window + PAGE_TOKENS);
        let (kernel, own_heads, rows) = self.cooperative_attention(heads).unwrap_or_else(|| self.lane_attention(heads));
        let (head_groups, row_groups) = (heads.query / own_heads, self.rows.div_ceil(rows));
        let most_parts = if rows > 1 { 1 } else { (ATTENTION_PARTS / self.rows).min(context.div_ceil(PAGE_TOKENS)) };
        // A workgroup here is a quarter the size of the others.
        let parts = (4 * self.tuning.busy_groups).div_ceil(head_groups * row_groups).min(most_parts).max(1);
        let group_work = 2 * (rows * heads.query_width()) as u64 * context as u64;
        let groups_at_once = (MAX_SUBMITS_WORTH * self.tuning.submit_work / group_work).max(1) as usize;
        let attend = (0..row_groups).step_by(groups_at_once).map(|first| {
            let count = groups_at_once.min(row_groups - first);
            Dispatch::new(
                kernel.clone(),
                vec![scratch.step, scratch.queries, op.cache.keys, op.cache.values, scratch.wide],
                words([heads.query, heads.kv, first, window, ring_pages]),
                [parts, head_groups, count],
                group_work as usize * count,
            )
        });
        let together = if self.rows < MIN_PREFILL_ROWS && !self.tuning.features.software { 8 } else { 1 };
        let merge = self.preparing(
            "merge",
            &[together, heads.size / 4],
            heads.query_width(),
            output,
            &[scratch.wide, op.sinks.unwrap_or(scratch.step), scratch.queries],
            &words([parts, window, op.sinks.is_some().into(), self.gates_start(heads, op.gated)]),
        );
        attend.chain([merge]).collect()
    }

    fn lane_attention(self, heads: Heads) -> Attending {
        let (attention, chunks) = (self.tuning.attention, heads.size / 8);
        let thread_groups: usize = 1 << (THREADS / chunks).ilog2();
        // Each slot has a line of weights, and perhaps its query; the rest takes under 3 KiB.
        let slot_bytes = 4 * (PAGE_TOKENS + 2) + if attention.staged { 4 * heads.size } else { 0 };
        let room = (self.tuning.features.shared_memory.min(32 << 10) - (3 << 10)) / slot_bytes;
        let most_slots = attention.slots.min(thread_groups * MAX_OWN_SLOTS).min(room);
        let own_heads = heads_within(heads, most_slots);
        let rows = if self.rows < MIN_PREFILL_ROWS { 1 } else { most_slots / own_heads };
        let slots = own_heads * rows;
        // Threads that take different keys read different values, so slots are shared out only as registers require.
        let slot_groups = slots.div_ceil(MAX_OWN_SLOTS).next_power_of_two();
        let key_groups = (thread_groups / slot_groups).min(8);
        let shares = (THREADS / slots.next_power_of_two()).min(8);
        let constants =
            [THREADS, slot_groups, key_groups, shares, chunks, self.is_q8(), own_heads, rows, attention.staged.into()];
        (Kernel::new("attend.fp32", constants), own_heads, rows)
    }

    fn cooperative_attention(self, heads: Heads) -> Option<Attending> {
        let features = self.tuning.features;
        let applies =
            self.tuning.attention.cooperative && self.rows >= MIN_PREFILL_ROWS && heads.size <= MAX_COOPERATIVE_HEAD;
        let ([m, n, k], subgroup) = features.matrices.zip(features.full_subgroups).filter(|_| applies)?;
        let shares = (subgroup / m).clamp(1, 8);
        // A band of the page, and for each slot its scores, weights, shrinking and softmaxes.
        let bytes = |slots: usize| 144 * PAGE_TOKENS + slots * (272 + 144 + 4 * n + 8 * shares);
        let fits =
            |count: &usize| bytes(count * m) <= features.shared_memory && count * subgroup <= features.max_threads;
        let subgroups = [4, 2, 1].into_iter().find(fits)?;
        let slots = subgroups * m;
        let own_heads = heads_within(heads, slots);
        let rows = slots / own_heads;
        let constants = [subgroups * subgroup, m, n, k, heads.size / 8, self.is_q8(), own_heads, rows, slots, shares];
        Some((Kernel { full_subgroups: true, ..Kernel::new("attend.coopmat", constants) }, own_heads, rows))
    }
}
