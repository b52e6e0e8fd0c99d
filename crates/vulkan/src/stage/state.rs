//! Copies a sequence's state off the card and back, through the transfer buffer.

use vkinfer_model::{Fault, StateLocation};

use super::VulkanStage;
use crate::Region;

/// Regions of the card, each with its place in the transfer buffer, in rounds that fill that buffer.
fn rounds(regions: impl Iterator<Item = Region>, transfer: Region) -> Vec<Vec<(Region, Region)>> {
    let (mut rounds, mut used) = (Vec::<Vec<_>>::new(), transfer.bytes);
    for mut rest in regions {
        while rest.bytes > 0 {
            if used == transfer.bytes {
                rounds.push(Vec::new());
                used = 0;
            }
            let (bytes, last) = (rest.bytes.min(transfer.bytes - used), rounds.len() - 1);
            rounds[last].push((rest.part(0, bytes), transfer.part(used, bytes)));
            (rest, used) = (rest.part(bytes, rest.bytes - bytes), used + bytes);
        }
    }
    rounds
}

impl VulkanStage {
    pub(super) fn download_state(&mut self, location: &StateLocation) -> Result<Vec<u8>, Fault> {
        let (transfer, ranges) = (self.take_transfer_buffer()?, self.program.state_ranges(location)?);
        let regions = ranges.into_iter().map(|(id, range)| self.region(id).part(range.start, range.end - range.start));
        let mut saved = Vec::new();
        for copies in rounds(regions, transfer) {
            self.run_copies(&copies)?;
            saved.extend_from_slice(
                self.queue.mapped(transfer.part(0, copies.iter().map(|(card, _)| card.bytes).sum()))?,
            );
        }
        Ok(saved)
    }

    pub(super) fn upload_state(&mut self, location: &StateLocation, saved: &[u8]) -> Result<(), Fault> {
        let (transfer, runs) = (self.take_transfer_buffer()?, self.program.saved_ranges(location, saved)?);
        let regions = runs.into_iter().map(|(id, start, bytes)| self.region(id).part(start, bytes.len() as u64));
        for (copies, bytes) in rounds(regions, transfer).into_iter().zip(saved.chunks(transfer.bytes as usize)) {
            self.queue.write(transfer, bytes)?;
            self.run_copies(&Vec::from_iter(copies.into_iter().map(|(card, host)| (host, card))))?;
        }
        Ok(())
    }

    fn run_copies(&mut self, copies: &[(Region, Region)]) -> Result<(), Fault> {
        let mut recorder = self.recorder(0)?;
        recorder.copy(copies);
        self.queue.run(recorder.finish()?)
    }
}
