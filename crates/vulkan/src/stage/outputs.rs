//! The output layer. Only the rows that want all their logits send them over the link; the others send a top-k list.

use vkinfer_model::layout::{MAX_TOP_K, TOP_K_ROOM, TOP_K_WORDS, float_bytes};
use vkinfer_model::{Batch, Fault, Logits, OutputRow, TopK, Wanted};

use super::VulkanStage;
use super::recording::Part;
use crate::Region;
use crate::kernels::Bucket;

/// As many output rows as the output layer takes at once.
pub(super) struct Turn {
    pub part: Part,
    /// Indices among those rows, in the order in which the card has them.
    order: Vec<usize>,
    /// So many of the first send all their logits.
    whole_rows: usize,
}

impl VulkanStage {
    /// Writes a turn's rows to a frame.
    pub(super) fn load_turn(
        &mut self,
        segment: usize,
        frame: usize,
        outputs: &[OutputRow],
        may_list: bool,
    ) -> Result<Turn, Fault> {
        let has_kernel = self.program.segments[segment].output.as_ref().is_some_and(|output| output.top_k.is_some());
        let can_list = may_list && has_kernel && self.tuning.top_k;
        let listed = |index: &usize| match outputs[*index].wanted {
            Wanted::TopK(count @ 1..=MAX_TOP_K) if can_list => Some(count as u32),
            _ => None,
        };
        let mut order = Vec::from_iter(0..outputs.len());
        order.sort_by_key(|index| listed(index).is_some());
        let whole_rows = order.partition_point(|index| listed(index).is_none());
        let header = [outputs.len() as u32, order.iter().filter_map(listed).max().unwrap_or(0)];
        let words = Vec::from_iter(header.into_iter().chain(order.iter().map(|&index| outputs[index].row)));
        self.queue
            .write(self.transfer_part(self.transfer.frames[frame].output_rows, float_bytes(1, words.len())), &words)?;
        let rows = Bucket::holding(&self.program, &self.tuning, outputs.len(), true).rows;
        let part = Part::Output { segment, frame, rows, whole_rows, has_lists: whole_rows < outputs.len() };
        Ok(Turn { part, order, whole_rows })
    }

    /// Where a turn's whole rows arrive, and where the lists of its other rows do.
    pub(super) fn results(&self, whole_rows: usize, lists: usize) -> [Region; 2] {
        let whole = self.transfer_part(self.transfer.logits, float_bytes(whole_rows, self.program.vocabulary));
        [whole, self.transfer_part(self.transfer.logits + whole.bytes, float_bytes(lists, TOP_K_WORDS))]
    }

    /// Reads the first turn, which has finished, and runs the others.
    pub(super) fn collect(
        &mut self,
        segment: usize,
        frame: usize,
        first: Turn,
        batch: &Batch,
    ) -> Result<Vec<Logits>, Fault> {
        let (mut logits, mut finished) = (Vec::new(), Some(first));
        for outputs in batch.outputs.chunks(self.program.capacity.output_rows()) {
            for may_list in [true, false] {
                let turn = finished.take().map_or_else(|| self.run_turn(segment, frame, outputs, may_list), Ok)?;
                if let Some(read) = self.read_turn(&turn, outputs)? {
                    logits.extend(read);
                    break;
                }
            }
        }
        Ok(logits)
    }

    fn run_turn(&mut self, segment: usize, frame: usize, outputs: &[OutputRow], may_list: bool) -> Result<Turn, Fault> {
        let turn = self.load_turn(segment, frame, outputs, may_list)?;
        self.run_parts(vec![turn.part.clone()]).map(|()| turn)
    }

    /// Gives `None` if a list cannot be used.
    fn read_turn(&mut self, turn: &Turn, outputs: &[OutputRow]) -> Result<Option<Vec<Logits>>, Fault> {
        let [whole, lists] = self.results(turn.whole_rows, outputs.len() - turn.whole_rows);
        let words = self.queue.mapped::<u32>(Region { bytes: whole.bytes + lists.bytes, ..whole })?;
        let vocabulary = self.program.vocabulary;
        let (whole, lists) = words.split_at(turn.whole_rows * vocabulary);
        let mut logits = vec![None; outputs.len()];
        for (&index, row) in turn.order.iter().zip(whole.chunks(vocabulary)) {
            logits[index] = Some(Logits::select(bytemuck::cast_slice(row), outputs[index].wanted));
        }
        for (&index, words) in turn.order[turn.whole_rows..].iter().zip(lists.chunks(TOP_K_WORDS)) {
            logits[index] = read_list(words, vocabulary).map(Logits::Top);
        }
        Ok(logits.into_iter().collect())
    }
}

/// Reads what `shaders/ops/top_k.comp` wrote for one row. Gives `None` if a part overflowed, as when most logits are equal.
fn read_list(words: &[u32], vocabulary: usize) -> Option<TopK> {
    let mut list = TopK::new();
    for part in words.as_chunks::<2>().0.chunks(TOP_K_ROOM) {
        list.extend(part[1..].get(..part[0][0] as usize)?.iter().map(|&[token, bits]| (token, f32::from_bits(bits))));
    }
    // Only a faulty card fails this, but its tokens would go on to index the embeddings.
    (!list.is_empty() && list.iter().all(|&(token, _)| (token as usize) < vocabulary)).then_some(list)
}
