//! Fills device memory through the two halves of the transfer buffer: one is written while the other is copied.

use vkinfer_gguf::Gguf;
use vkinfer_model::Fault;
use vkinfer_model::layout::Span;
use vkinfer_model::program::{BufferId, Content, Program};

use super::VulkanStage;
use crate::repack::repack;

/// Whole pieces of one buffer: repacked ones for a matrix, otherwise words.
struct Chunk<'a> {
    id: BufferId,
    content: &'a Content,
    pieces: std::ops::Range<usize>,
    piece_bytes: usize,
}

impl Chunk<'_> {
    fn bytes(&self) -> usize {
        self.pieces.len() * self.piece_bytes
    }

    fn write(&self, file: &Gguf, out: &mut [u8]) {
        if let Content::Matrix(matrix) = self.content {
            repack(file, matrix, self.pieces.clone(), out);
        } else if let Some(words) = self.content.words(file) {
            out.copy_from_slice(bytemuck::cast_slice(&words[self.pieces.clone()]));
        }
    }
}

/// Cuts the constant buffers into batches of at most `room` bytes.
fn batches(program: &Program, room: usize) -> Vec<Vec<Chunk<'_>>> {
    let (mut batches, mut batch, mut used) = (Vec::new(), Vec::new(), 0);
    for (index, buffer) in program.buffers.iter().enumerate() {
        let piece_bytes = match &buffer.content {
            Content::Matrix(matrix) => Span::of(matrix.format()).piece_bytes(),
            Content::Biases(_) | Content::Floats(_) | Content::Turns(..) | Content::Codebooks => 4,
            Content::State | Content::Scratch | Content::Value => continue,
        };
        let mut rest = 0..buffer.bytes as usize / piece_bytes;
        while !rest.is_empty() {
            if used + piece_bytes > room {
                batches.push(std::mem::take(&mut batch));
                used = 0;
            }
            let end = rest.end.min(rest.start + (room - used) / piece_bytes);
            batch.push(Chunk { id: BufferId(index), content: &buffer.content, pieces: rest.start..end, piece_bytes });
            used += (end - rest.start) * piece_bytes;
            rest.start = end;
        }
    }
    batches.push(batch);
    batches
}

impl VulkanStage {
    /// Calls `progress` with the bytes of each batch as it arrives.
    pub(super) fn upload(&mut self, file: &Gguf, progress: &dyn Fn(u64)) -> Result<(), Fault> {
        let transfer = self.take_transfer_buffer()?;
        let (half, mut copying) = (transfer.bytes / 2, None);
        for (index, batch) in batches(&self.program, half as usize).iter().enumerate() {
            let (mut copies, mut at) = (Vec::new(), index as u64 % 2 * half);
            for chunk in batch {
                let (staged, start) = (transfer.part(at, chunk.bytes() as u64), chunk.pieces.start * chunk.piece_bytes);
                chunk.write(file, self.queue.mapped(staged)?);
                copies.push((staged, self.region(chunk.id).part(start as u64, staged.bytes)));
                at += staged.bytes;
            }
            file.release();
            let mut recorder = self.queue.recorder(0)?;
            recorder.copy(&copies);
            let serial = self.queue.submit(vec![recorder.finish()?])?;
            if let Some((earlier, bytes)) = copying.replace((serial, at - index as u64 % 2 * half)) {
                self.queue.wait(earlier, None)?;
                progress(bytes);
            }
        }
        copying.map_or(Ok(()), |(last, bytes)| self.queue.wait(last, None).map(|()| progress(bytes)))
    }
}
