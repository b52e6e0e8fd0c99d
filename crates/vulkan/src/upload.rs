//! Fills device memory through the two halves of the transfer buffer: one is written while the other is copied.

use std::sync::Arc;

use vkinfer_gguf::Gguf;
use vkinfer_model::Fault;
use vkinfer_model::layout::Span;
use vkinfer_model::program::{BufferId, Content, Program};

use crate::commands::Recorder;
use crate::device::Device;
use crate::memory::{Memory, Region};
use crate::queue::Queue;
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
            Content::Cache | Content::Scratch => continue,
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

/// Calls `progress` with the bytes of each batch as it arrives.
pub(crate) fn upload(
    device: &Arc<Device>,
    queue: &mut Queue,
    memory: &mut Memory,
    (file, program): (&Gguf, &Program),
    progress: &dyn Fn(u64),
) -> Result<(), Fault> {
    let half = memory.transfer().bytes as usize / 2;
    let batches = batches(program, half);
    let write = |memory: &mut Memory, index: usize| {
        let mut at = index % 2 * half;
        for chunk in batches.get(index).into_iter().flatten() {
            // SAFETY: the only submit that can be running reads the other half.
            chunk.write(file, unsafe { memory.transfer().host(at..at + chunk.bytes()) });
            at += chunk.bytes();
        }
        file.release();
    };
    write(memory, 0);
    for (index, batch) in batches.iter().enumerate() {
        let (mut copies, mut at) = (Vec::new(), index % 2 * half);
        for chunk in batch {
            let (whole, skipped) = (memory.region(chunk.id), (chunk.pieces.start * chunk.piece_bytes) as u64);
            let to = Region { offset: whole.offset + skipped, range: whole.range - skipped, ..whole };
            copies.push((memory.transfer_region(at), to, chunk.bytes() as u64));
            at += chunk.bytes();
        }
        let mut recorder = Recorder::new(device)?;
        recorder.copy(&copies);
        queue.run(&[&recorder.finish()?], None, || write(memory, index + 1))?;
        progress(copies.iter().map(|(_, _, bytes)| bytes).sum());
    }
    Ok(())
}
