use std::ops::Range;

use bytemuck::Pod;
use memmap2::MmapMut;
use vkinfer_gguf::Gguf;
use vkinfer_model::Fault;
use vkinfer_model::program::{BufferId, Content, Matrix, Product, Program};

/// A program's buffers in host memory. Matrices of whole rows are absent: they are read from the mapped file.
pub(crate) struct Memory {
    buffers: Vec<Buffer>,
    mapped_bytes: u64,
}

enum Buffer {
    Constant(Vec<u32>),
    /// Aligned, and not resident until written, so a long context costs only as it fills.
    Pages(MmapMut),
}

impl Buffer {
    fn bytes(&self) -> &[u8] {
        match self {
            Buffer::Constant(words) => bytemuck::cast_slice(words),
            Buffer::Pages(pages) => pages,
        }
    }
}

/// Copies a member's columns of every row, and lets go of the pages that they came from.
fn gather(file: &Gguf, matrix: &Matrix, mut rest: &mut [u8]) {
    let rows = (0..matrix.experts()).flat_map(|expert| matrix.rows.clone().map(move |row| (expert, row)));
    for run in rows.flat_map(|(expert, row)| matrix.sources[0].runs(file, expert, row)) {
        rest.split_off_mut(..run.len()).unwrap_or_default().copy_from_slice(run);
    }
    file.release();
}

impl Memory {
    pub fn new(program: &Program, file: &Gguf) -> Result<Memory, Fault> {
        let mut memory = Memory { buffers: Vec::new(), mapped_bytes: 0 };
        for buffer in &program.buffers {
            memory.buffers.push(match (&buffer.content, buffer.content.words(file)) {
                (Content::Matrix(matrix), _) if matrix.sources[0].has_whole_rows() => {
                    memory.mapped_bytes += (0..matrix.experts())
                        .map(|expert| matrix.sources[0].stored(file, expert, matrix.rows.clone()).len() as u64)
                        .sum::<u64>();
                    Buffer::Constant(Vec::new())
                }
                (_, Some(words)) => Buffer::Constant(words),
                (content, None) => {
                    let pages = MmapMut::map_anon(buffer.bytes as usize);
                    let mut pages = pages.map_err(|_| Fault::OutOfMemory { doing: "allocating" })?;
                    // Prefill writes a little to each row in turn. Where this fails it is only slower.
                    #[cfg(target_os = "linux")]
                    if !matches!(content, Content::Cache) {
                        let _ = pages.advise(memmap2::Advice::HugePage);
                    }
                    if let Content::Matrix(matrix) = content {
                        gather(file, matrix, &mut pages);
                    }
                    Buffer::Pages(pages)
                }
            });
        }
        Ok(memory)
    }

    pub fn bytes(&self) -> u64 {
        self.mapped_bytes + self.buffers.iter().map(|buffer| buffer.bytes().len() as u64).sum::<u64>()
    }

    pub fn get<T: Pod>(&self, id: BufferId) -> &[T] {
        bytemuck::cast_slice(self.buffers[id.0].bytes())
    }

    /// Some rows of an expert's matrix, counted from the product's first.
    pub fn rows<'a>(&'a self, file: &'a Gguf, op: &Product, expert: usize, rows: Range<usize>) -> &'a [u8] {
        let (Matrix { sources, rows: own, .. }, row_bytes) =
            (&op.matrix, op.matrix.format().bytes(op.matrix.columns()));
        match self.get(op.weights) {
            [] => sources[0].stored(file, expert, own.start + rows.start..own.start + rows.end),
            copy => &copy[(expert * own.len() + rows.start) * row_bytes..][..rows.len() * row_bytes],
        }
    }

    /// Lends scratch or cache for writing, beside the other buffers for reading.
    pub fn write<T: Pod, R>(&mut self, id: BufferId, work: impl FnOnce(&mut [T], &mut Memory) -> R) -> R {
        let Buffer::Pages(mut pages) = std::mem::replace(&mut self.buffers[id.0], Buffer::Constant(Vec::new())) else {
            unreachable!("lowering writes no constant, and no buffer twice at once")
        };
        let result = work(bytemuck::cast_slice_mut(&mut pages), self);
        self.buffers[id.0] = Buffer::Pages(pages);
        result
    }
}
