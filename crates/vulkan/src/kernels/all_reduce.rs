//! A rank's kernels around an all-reduce.

use vkinfer_model::Encoding;
use vkinfer_model::program::PeerBuffers;

use super::{Bucket, Dispatch, Kernel, arguments};

/// One round's part of an inbox: a slot of `rows` for each rank, from slot `first` on.
pub(crate) struct InboxSlots {
    pub first: usize,
    pub ranks: usize,
    pub rows: usize,
}

impl Bucket<'_> {
    /// Between the residual and its [halves](Encoding::Halves), which lie in the buffer for normalised inputs.
    pub fn halves(self, packs: bool) -> Dispatch {
        let (scratch, hidden) = (self.program.scratch, self.program.hidden);
        Dispatch::new(
            Kernel::new("halves", [self.tuning.small_threads(), packs.into()]),
            self.bind(&[scratch.batch, scratch.residual, scratch.normalized]),
            arguments::Halves { vectors: hidden as u32 / 4, largest_half: Encoding::LARGEST_HALF },
            [self.rows, 1, 1],
            self.rows * hidden,
        )
    }

    pub(crate) fn sum_ranks(self, buffers: PeerBuffers, slots: InboxSlots) -> Dispatch {
        let (threads, row_vectors) = (self.tuning.small_threads(), self.program.hidden / 4);
        let (vectors, slot_stride) = (self.rows.min(slots.rows) * row_vectors, slots.rows * row_vectors);
        Dispatch::new(
            Kernel::new("sum_ranks", [threads]),
            self.bind(&[buffers.inbox, buffers.residual, self.program.scratch.residual]),
            arguments::SumRanks {
                vectors: vectors as u32,
                first_slot: (slots.first * slot_stride) as u32,
                slot_stride: slot_stride as u32,
                ranks: slots.ranks as u32,
                scale: buffers.residual_scale,
            },
            [vectors.div_ceil(threads), 1, 1],
            4 * vectors * slots.ranks,
        )
    }
}
