//! Products with a matrix that stays in host memory. Three things overlap: the host repacks one piece, the link
//! carries the piece before it, and the card multiplies the piece before that.

use std::ops::Range;

use vkinfer_gguf::Gguf;
use vkinfer_model::Fault;
use vkinfer_model::layout::{TILE_ROWS, tile_bytes};
use vkinfer_model::program::{Finish, Matrix, Op, Origin, Product};

use crate::VulkanStage;
use crate::kernels::{Bucket, Tuning};
use crate::memory::Memory;
use crate::recording::Mailbox;
use crate::repack::{repack, spans};

impl VulkanStage {
    /// As [`vkinfer_model::Multiplier::multiply`], for a layer's matrix in the file that this stage's model is from.
    pub fn multiply(
        &mut self,
        file: &Gguf,
        matrix: &Matrix,
        input: &[f32],
        output: &mut dyn FnMut(Range<usize>, &[f32]),
    ) -> Result<(), Fault> {
        let (scratch, mailbox, width) = (self.program.scratch, Mailbox::of(&self.program), matrix.columns());
        let (tokens, exact) = (input.len() / width, matrix.format().is_float());
        let buffers = scratch.streamed.filter(|_| (1..=self.program.capacity.rows).contains(&tokens));
        let buffers = buffers.ok_or_else(|| Fault::Device("this product was not planned".into()))?;
        let (room, tile_bytes) =
            (self.program.buffer(buffers[0]).bytes as usize, tile_bytes(matrix.format(), width) as usize);
        let piece_rows = room / tile_bytes * TILE_ROWS;
        let piece = |start: usize| Matrix { rows: start..matrix.rows.end.min(start + piece_rows), ..matrix.clone() };
        let pieces: Vec<_> = matrix.rows.clone().step_by(piece_rows).map(piece).collect();
        let first_half = self.bench.memory.transfer().bytes as usize - 2 * room;
        let half = |index: usize| first_half + index % 2 * room;
        let write = |memory: &mut Memory, index: usize| {
            if let Some(piece) = pieces.get(index) {
                // SAFETY: the only submit that can be running uses the other half, and what lies before both.
                let out = unsafe { memory.transfer().host(half(index)..half(index) + piece.tiles() * tile_bytes) };
                repack(file, piece, 0..piece.tiles() * spans(piece), out);
            }
        };

        self.post(0, &[tokens as u32]);
        self.post(mailbox.values, input);
        write(&mut self.bench.memory, 0);
        let product = |(index, piece): (usize, &Matrix)| {
            let (matrix, weights, stride) = (piece.clone(), buffers[index % 2], piece.rows.len());
            Op::Product(Product { matrix, weights, bias: None, finish: Finish::Store, stride, column: 0, exact })
        };
        let ops: Vec<_> = [Op::Prepare { from: Origin::Wide, width, exact }]
            .into_iter()
            .chain(pieces.iter().enumerate().map(product))
            .collect();
        // A piece is a small part of a submit already, and the rounds below take one dispatch for each.
        let tuning = Tuning { submit_work: u64::MAX, ..self.tuning.clone() };
        let dispatches = Bucket::holding(&self.program, &tuning, tokens, false).dispatches(&ops);
        for (round, dispatch) in dispatches.iter().enumerate() {
            let (mut recorder, memory) = (self.bench.recorder(1)?, &self.bench.memory);
            let (values, wide) = (memory.transfer_region(mailbox.values), memory.region(scratch.wide));
            let multiplied = round.checked_sub(1).map(|index| &pieces[index]);
            if multiplied.is_none() {
                let count = (memory.transfer_region(0), memory.region(scratch.step), 4);
                recorder.copy(&[count, (values, wide, size_of_val(input) as u64)]);
            } else {
                // Orders the copy below after the last round's reads of its buffer.
                recorder.copy(&[]);
            }
            recorder.dispatch(&mut self.bench.pipelines, memory, dispatch)?;
            if let Some(next) = pieces.get(round) {
                let bytes = (next.tiles() * tile_bytes) as u64;
                recorder.copy_alongside(&[(
                    memory.transfer_region(half(round)),
                    memory.region(buffers[round % 2]),
                    bytes,
                )]);
            }
            if let Some(piece) = multiplied {
                recorder.copy(&[(wide, values, (tokens * piece.rows.len() * 4) as u64)]);
            }
            self.queue.run(&[&recorder.finish()?], None, || write(&mut self.bench.memory, round + 1))?;
            if let Some(piece) = multiplied {
                let first = piece.rows.start - matrix.rows.start;
                output(first..first + piece.rows.len(), self.mail(mailbox.values, tokens * piece.rows.len()));
            }
        }
        Ok(())
    }
}
