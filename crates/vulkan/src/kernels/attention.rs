use vkinfer_model::layout::ATTENTION_PARTS;
use vkinfer_model::program::{ApplyRope, Attend, BufferId};
use vkinfer_model::{CacheFormat, Heads, PAGE_TOKENS, Pairing};

use super::quantize::{Input, Quantizing};
use super::{Attention, Bucket, DEEP_TOKENS, Dispatch, Job, Kernel, arguments};

const THREADS: usize = 64;
/// Each slot that a thread sums for takes eight registers.
const MAX_THREAD_SLOTS: usize = 8;
/// Smaller batches are taken for decoding, where each row has a sequence of its own.
const MIN_PREFILL_ROWS: usize = 32;
/// A subgroup's sums for a larger head would not fit its registers.
const MAX_COOPERATIVE_HEAD: usize = 256;

/// A kernel, and the query heads and the rows of its workgroups.
type Attending = (Kernel, usize, usize);

/// The most heads of a group that fit, and divide it.
pub(super) fn heads_within(heads: Heads, slots: usize) -> usize {
    (1..=slots).rfind(|&count| heads.group().is_multiple_of(count)).unwrap_or(1)
}

impl Bucket<'_> {
    /// As `lib/cache.glsl` takes them.
    pub(super) fn kv_types(self) -> usize {
        let CacheFormat { keys, values } = self.program.capacity.cache;
        keys as usize + 3 * values as usize
    }

    /// Where the gates lie in `queries`, in vectors, or 0.
    fn gates_start(self, heads: Heads, gated: bool) -> u32 {
        u32::from(gated) * (self.program.capacity.rows * heads.query_width() / 4) as u32
    }

    /// The arguments of `lib/rope.glsl`, and its buffers from the keys on.
    pub(super) fn rope_shape(self, op: &ApplyRope, sinks: Option<BufferId>) -> (arguments::RopeShape, [BufferId; 5]) {
        let (heads, rope, stride) = (op.heads, &op.rope, op.width() / op.heads.size);
        let (norms, epsilon) = op.head_norms.unwrap_or((sinks.unwrap_or(op.turns), 0.0));
        let (period, growth) = op.temperature.map_or((1, 0.0), |temperature| (temperature.period, temperature.growth));
        let shape = arguments::RopeShape {
            query_heads: heads.query as u32,
            kv_heads: heads.kv as u32,
            turning_pairs: rope.dimensions as u32 / 2,
            halves: (rope.pairing == Pairing::Halves).into(),
            stride: stride as u32,
            values_start: (stride - heads.kv) as u32,
            query_stride: 1 + u32::from(op.gated),
            normalizes_values: op.normalizes_values.into(),
            ring_pages: op.cache.window.map_or(0, |window| window.pages as u32),
            position_offset: op.position_offset,
            period,
            growth,
            epsilon,
            magnitude: rope.magnitude,
            query_scale: op.scale,
        };
        (shape, [op.cache.keys, op.cache.values, op.input, op.turns, norms])
    }

    /// The tokens that a row can see at most, and the most that it reads.
    pub(super) fn window_and_context(self, op: &Attend) -> (usize, usize) {
        let window = op.cache.window.map_or(1 << 31, |window| window.tokens);
        (window, self.program.capacity.context.min(window + PAGE_TOKENS))
    }

    /// From the projections to the input of the output projection.
    pub(super) fn attention(self, rope: &ApplyRope, op: &Attend, output: Input) -> Vec<Dispatch> {
        let job = match self.rows {
            MIN_PREFILL_ROWS.. => Job::PrefillAttention,
            2.. => Job::BatchAttention,
            _ if self.deep && self.window_and_context(op).0 > DEEP_TOKENS => Job::DeepAttention,
            _ => Job::ShortAttention,
        };
        let attention = self.tuning.attention(job);
        let dispatches = match self.fused_attention(attention, rope, op, output) {
            Some(dispatch) => vec![dispatch],
            None => [vec![self.rope(rope)], self.attend(attention, op, output)].concat(),
        };
        dispatches.into_iter().map(|dispatch| Dispatch { job: Some(job), ..dispatch }).collect()
    }

    fn rope(self, op: &ApplyRope) -> Dispatch {
        let (heads, chunks) = (op.heads, op.heads.size / 8);
        let ((shape, buffers), all_heads) =
            (self.rope_shape(op, None), heads.query + if op.sources > 0 { 2 * heads.kv } else { 0 });
        Dispatch::new(
            Kernel::new("rope", [chunks, self.kv_types(), op.head_norms.is_some().into()]),
            self.bind(&[&[self.count(), op.queries], &buffers[..]].concat()),
            arguments::Rope { shape, all_heads: all_heads as u32, gates_start: self.gates_start(heads, op.gated) },
            [all_heads.div_ceil(THREADS / chunks), self.rows, 1],
            self.rows * op.width(),
        )
    }

    fn attend(self, attention: Attention, op: &Attend, output: Input) -> Vec<Dispatch> {
        let (heads, (window, context)) = (op.heads, self.window_and_context(op));
        let ring_pages = op.cache.window.map_or(0, |window| window.pages);
        let (kernel, workgroup_heads, rows) = self.attending(attention, heads);
        let (head_groups, row_groups) = (heads.query / workgroup_heads, self.rows.div_ceil(rows));
        let most_parts = if rows > 1 { 1 } else { (ATTENTION_PARTS / self.rows).min(context.div_ceil(PAGE_TOKENS)) };
        // A workgroup here is a quarter the size of the others.
        let parts = (4 * self.tuning.busy_groups).div_ceil(head_groups * row_groups).min(most_parts).max(1);
        let group_work = 2 * rows * heads.query_width() * context;
        let groups_at_once = self.parts_at_once(group_work);
        let attend = (0..row_groups).step_by(groups_at_once).map(|first| {
            let count = groups_at_once.min(row_groups - first);
            Dispatch::new(
                kernel.clone(),
                self.bind(&[self.count(), op.queries, op.cache.keys, op.cache.values, op.parts]),
                arguments::Attention {
                    query_heads: heads.query as u32,
                    kv_heads: heads.kv as u32,
                    first_row_group: first as u32,
                    window: window as u32,
                    ring_pages: ring_pages as u32,
                },
                [parts, head_groups, count],
                group_work * count,
            )
        });
        let merge = Quantizing {
            module: "merge",
            constants: &[self.parts_together(), heads.size / 4],
            width: heads.query_width(),
            buffers: &[op.parts, op.sinks.unwrap_or(self.count()), op.queries],
        };
        let merge = self.quantizing(merge, output.form(), |vectors, pitch| arguments::Merge {
            vectors,
            pitch,
            most_parts: parts as u32,
            window: window as u32,
            has_sinks: op.sinks.is_some().into(),
            gates_start: self.gates_start(heads, op.gated),
        });
        attend.chain([merge]).collect()
    }

    /// Parts whose loads go out together when they are merged.
    pub(super) fn parts_together(self) -> usize {
        if self.rows < MIN_PREFILL_ROWS && !self.tuning.features.software { 8 } else { 1 }
    }

    /// The variant's kernel, or where that cannot take these heads, the next best.
    fn attending(self, attention: Attention, heads: Heads) -> Attending {
        let chosen = match attention {
            Attention::Lanes { slots, staged } => Some(self.lane_attention(heads, slots, staged)),
            Attention::Fragments { subgroups } => {
                self.fragment_attention(heads, subgroups).or_else(|| self.cooperative_attention(heads))
            }
            Attention::Cooperative => self.cooperative_attention(heads),
            Attention::Fused { .. } => None,
        };
        chosen.unwrap_or_else(|| self.attending(self.tuning.features.lane_attention(), heads))
    }

    fn fragment_attention(self, heads: Heads, subgroups: usize) -> Option<Attending> {
        let features = self.tuning.features;
        // RDNA 3 holds each query in twice the registers.
        let largest = if features.fragments?.is_nvidia() { MAX_COOPERATIVE_HEAD } else { MAX_COOPERATIVE_HEAD / 2 };
        let workgroup_heads = heads_within(heads, 16 * subgroups);
        let rows = if self.rows < MIN_PREFILL_ROWS { 1 } else { 16 * subgroups / workgroup_heads };
        let kernel =
            features.fragment_kernel("attend", subgroups, &[heads.size / 8, self.kv_types(), workgroup_heads, rows]);
        (heads.size <= largest).then_some((kernel, workgroup_heads, rows))
    }

    fn lane_attention(self, heads: Heads, slots: usize, staged: bool) -> Attending {
        let chunks = heads.size / 8;
        let thread_groups: usize = 1 << (THREADS / chunks).ilog2();
        // Each slot has a line of weights, and perhaps its query; the rest takes under 3 KiB.
        let slot_bytes = 4 * (PAGE_TOKENS + 2) + if staged { 4 * heads.size } else { 0 };
        let room = (self.tuning.features.shared_memory.min(32 << 10) - (3 << 10)) / slot_bytes;
        let most_slots = slots.min(thread_groups * MAX_THREAD_SLOTS).min(room);
        let workgroup_heads = heads_within(heads, most_slots);
        let rows = if self.rows < MIN_PREFILL_ROWS { 1 } else { most_slots / workgroup_heads };
        let slots = workgroup_heads * rows;
        // Threads that take different keys read different values, so slots are shared out only as registers require.
        let slot_groups = slots.div_ceil(MAX_THREAD_SLOTS).next_power_of_two();
        let key_groups = (thread_groups / slot_groups).min(8);
        let shares = (THREADS / slots.next_power_of_two()).min(8);
        let constants =
            [THREADS, slot_groups, key_groups, shares, chunks, self.kv_types(), workgroup_heads, rows, staged.into()];
        (Kernel::new("attend.fp32", constants), workgroup_heads, rows)
    }

    fn cooperative_attention(self, heads: Heads) -> Option<Attending> {
        let features = self.tuning.features;
        let applies = self.rows >= MIN_PREFILL_ROWS && heads.size <= MAX_COOPERATIVE_HEAD;
        let ([m, n, k], subgroup) = features.matrices.zip(features.full_subgroups).filter(|_| applies)?;
        let shares = (subgroup / m).clamp(1, 8);
        // A band of the page, and for each slot its scores, weights, shrinking and softmaxes.
        let bytes = |slots: usize| 144 * PAGE_TOKENS + slots * (272 + 144 + 4 * n + 8 * shares);
        let fits =
            |count: &usize| bytes(count * m) <= features.shared_memory && count * subgroup <= features.max_threads;
        let subgroups = [4, 2, 1].into_iter().find(fits)?;
        let slots = subgroups * m;
        let workgroup_heads = heads_within(heads, slots);
        let rows = slots / workgroup_heads;
        let constants =
            [subgroups * subgroup, m, n, k, heads.size / 8, self.kv_types(), workgroup_heads, rows, slots, shares];
        Some((Kernel { full_subgroups: true, ..Kernel::new("attend.coopmat", constants) }, workgroup_heads, rows))
    }
}
