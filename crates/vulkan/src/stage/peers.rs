//! The peer-to-peer all-reduce, for decoding on cards that can write to one another's memory.
//!
//! Each rank copies its partial sums to its slot in every rank's inbox, and pauses. Once all have, the host opens their
//! gates, and each adds up its own inbox. An inbox is `[2][rank][row][hidden]`: rounds take turns with its halves, because
//! a quick rank sends its next sums while a slow one still reads the last.

use vkinfer_model::Fault;
use vkinfer_model::layout::{INBOX_ROWS, float_bytes};
use vkinfer_model::program::{Op, PeerBuffers};

use super::VulkanStage;
use super::recording::{Item, Layers, Reason, Step};
use crate::Region;
use crate::commands::Ownership;
use crate::kernels::InboxSlots;

pub(super) struct Peers {
    rank: usize,
    buffers: PeerBuffers,
    /// By rank, with this one's own among them.
    inboxes: Vec<Region>,
}

impl Peers {
    /// The most rows that a batch may have. Each rank sends to all, so with more the host's two copies are less traffic.
    pub fn rows(&self) -> usize {
        INBOX_ROWS / self.inboxes.len()
    }
}

impl VulkanStage {
    /// Gives a group's ranks one another's inboxes. If it fails, the stages must not be used.
    pub fn connect(ranks: &mut [&mut VulkanStage]) -> Result<(), Fault> {
        let card = &ranks[0].queue.device.card;
        let are_peers = ranks.len() > 1 && ranks.iter().all(|stage| stage.queue.device.card.is_peer_of(card));
        let buffers: Option<Vec<_>> = ranks.iter().map(|stage| stage.program.scratch.peers).collect();
        let buffers = buffers.filter(|_| are_peers).ok_or_else(|| Fault::Internal("the ranks are no peers".into()))?;
        let inboxes = Vec::from_iter(ranks.iter().zip(&buffers).map(|(stage, own)| stage.region(own.inbox)));
        for rank in 0..ranks.len() {
            let others = (0..ranks.len()).filter(|&other| other != rank);
            let others = others.map(|other| (ranks[other].queue.memory(), inboxes[other]));
            let mut imported = ranks[rank].queue.memory().import(&ranks[rank].queue.device, others)?;
            imported.insert(rank, inboxes[rank]);
            ranks[rank].peers = Some(Peers { rank, buffers: buffers[rank], inboxes: imported });
        }
        Ok(())
    }

    /// A rank's branches. The first takes its input from the frame, and the residual goes back there at the end.
    pub(super) fn peer_branches(&self, layers: &Layers, peers: &Peers) -> Vec<Item> {
        let (ops, bucket) = (&self.program.segments[layers.segment].layers, self.bucket(layers));
        let (rows, ranks) = (layers.rows.min(peers.rows()), peers.inboxes.len());
        let (frame, slot_bytes) =
            (self.frame_plane(layers.frame, 0, rows), float_bytes(peers.rows(), self.program.hidden));
        let [sums, residual] =
            [self.program.scratch.residual, peers.buffers.residual].map(|id| self.region(id).part(0, frame.bytes));
        let mut items = vec![Item::Copy([vec![(frame, sums), (frame, residual)], self.fetch_batch(layers)].concat())];
        let (mut branch, mut first_slots) = (Vec::new(), [0, ranks]);
        for (op, dispatches) in ops.iter().zip(bucket.dispatches_by_op(ops)) {
            branch.extend(dispatches.into_iter().map(Item::Dispatch));
            let Op::AllReduce { has_share } = *op else { continue };
            let first = first_slots[0];
            let slot = |to: usize, from: usize| peers.inboxes[to].part((first + from) as u64 * slot_bytes, frame.bytes);
            let others = || (0..ranks).filter(|&other| other != peers.rank);
            if has_share {
                items.append(&mut branch);
            } else {
                items.push(Item::Zero(sums));
            }
            items.extend([
                Item::Copy((0..ranks).map(|to| (sums, slot(to, peers.rank))).collect()),
                Item::Ownership(Ownership::Release, others().map(|to| slot(to, peers.rank)).collect()),
                Item::Break(Step::Pause(Reason::Peers)),
                Item::Break(Step::Gate),
                Item::Ownership(Ownership::Acquire, others().map(|from| slot(peers.rank, from)).collect()),
                Item::Dispatch(bucket.sum_ranks(peers.buffers, InboxSlots { first, ranks, rows: peers.rows() })),
            ]);
            first_slots.reverse();
        }
        items.push(Item::Copy(vec![(residual, frame)]));
        items
    }
}
