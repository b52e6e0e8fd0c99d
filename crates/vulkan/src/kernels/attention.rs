use vkinfer_model::layout::ATTENTION_PARTS;
use vkinfer_model::program::{Attend, Rotate};
use vkinfer_model::{PAGE_TOKENS, Pairing};

use super::{Bucket, Dispatch, Kernel, grid, words};

const THREADS: usize = 64;
/// Each slot that a thread sums for takes eight registers.
const MAX_OWN_SLOTS: usize = 8;
/// Keeps staged queries within 8 KiB, so that a workgroup fits the 16 KiB of shared memory that Vulkan guarantees.
const MAX_STAGED_VALUES: usize = 2048;
/// Smaller batches are taken for decoding, where each row has a sequence of its own.
const MIN_PREFILL_ROWS: usize = 32;
/// At a full context one dispatch does at most this many submits' work. Cutting finer would leave a card half idle.
const MAX_SUBMITS_WORTH: u64 = 5;

impl Bucket<'_> {
    pub(super) fn rotate(self, op: &Rotate) -> Dispatch {
        let (heads, rope, scratch) = (op.heads, &op.rope, self.program.scratch);
        let (norms, epsilon) = op.head_norms.unwrap_or((op.turns, 0.0));
        let (halves, has_norms) = (rope.pairing == Pairing::Halves, op.head_norms.is_some());
        let shape =
            words([heads.query, heads.kv, heads.size / 2, rope.dimensions / 2, halves.into(), has_norms.into()]);
        Dispatch {
            kernel: Kernel { module: "rotate".into(), constants: Vec::new() },
            buffers: vec![scratch.step, scratch.wide, op.turns, norms, scratch.queries, op.keys, op.values],
            push: [shape, [epsilon, rope.magnitude, op.scale].map(f32::to_bits).to_vec()].concat(),
            groups: grid([(heads.projected_width() / 2).div_ceil(THREADS), self.rows, 1]),
            work: (self.rows * heads.projected_width()) as u64,
        }
    }

    pub(super) fn attend(self, op: &Attend) -> Vec<Dispatch> {
        let (heads, scratch, context) = (op.heads, self.program.scratch, self.program.capacity.context);
        let chunks = heads.size / 8;
        let thread_groups: usize = 1 << (THREADS / chunks).ilog2();
        let mut most_slots = self.tuning.attention_slots.min(thread_groups * MAX_OWN_SLOTS);
        if self.tuning.staged {
            most_slots = most_slots.min(MAX_STAGED_VALUES / heads.size);
        }
        let own_heads = (1..=most_slots).rfind(|&count| heads.group().is_multiple_of(count)).unwrap_or(1);
        let rows = if self.rows < MIN_PREFILL_ROWS { 1 } else { most_slots / own_heads };
        let slots = own_heads * rows;
        // Threads that take different keys read different values, so slots are shared out only as registers require.
        let slot_groups = slots.div_ceil(MAX_OWN_SLOTS).next_power_of_two();
        let key_groups = (thread_groups / slot_groups).min(8);
        let shares = (THREADS / slots.next_power_of_two()).min(8);

        let (head_groups, row_groups) = (heads.query / own_heads, self.rows.div_ceil(rows));
        let most_parts = if rows > 1 { 1 } else { (ATTENTION_PARTS / self.rows).min(context.div_ceil(PAGE_TOKENS)) };
        // A workgroup here is a quarter the size of the others.
        let parts = (4 * self.tuning.busy_groups).div_ceil(head_groups * row_groups).min(most_parts).max(1);
        let constants = words([chunks, own_heads, rows, slot_groups, key_groups, shares, self.tuning.staged.into()]);
        let group_work = 2 * (rows * heads.query_width()) as u64 * context as u64;
        let groups_at_once = (MAX_SUBMITS_WORTH * self.tuning.submit_work / group_work).max(1) as usize;
        let attend = (0..row_groups).step_by(groups_at_once).map(|first| {
            let count = groups_at_once.min(row_groups - first);
            Dispatch {
                kernel: Kernel { module: "attend".into(), constants: constants.clone() },
                buffers: vec![scratch.step, scratch.queries, op.keys, op.values, scratch.wide],
                push: words([heads.query, heads.kv, first]),
                groups: grid([parts, head_groups, count]),
                work: group_work * count as u64,
            }
        });
        let merge =
            self.prepare("merge", heads.query_width(), op.exact, &[scratch.wide], &words([heads.size / 4, parts]));
        attend.chain([merge]).collect()
    }
}
