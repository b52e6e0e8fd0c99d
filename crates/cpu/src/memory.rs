use bytemuck::Pod;
use vkinfer_gguf::Gguf;
use vkinfer_model::Fault;
use vkinfer_model::program::{BufferId, Content, Program};

/// A program's buffers in host memory. Matrices are absent: they are read from the mapped file.
pub(crate) struct Memory {
    buffers: Vec<Vec<u32>>,
    mapped_bytes: u64,
}

impl Memory {
    pub fn new(program: &Program, file: &Gguf) -> Result<Memory, Fault> {
        let mut memory = Memory { buffers: Vec::new(), mapped_bytes: 0 };
        for buffer in &program.buffers {
            let words = if let Content::Matrix(matrix) = &buffer.content {
                memory.mapped_bytes += (0..matrix.experts())
                    .map(|expert| matrix.sources[0].stored(file, expert, matrix.rows.clone()).len() as u64)
                    .sum::<u64>();
                Vec::new()
            } else if let Some(words) = buffer.content.words(file) {
                words
            } else {
                // Zeroed pages are not resident until written, so a long context costs only as it fills.
                bytemuck::try_zeroed_vec(buffer.bytes as usize / 4)
                    .map_err(|()| Fault::OutOfMemory { doing: "allocating" })?
            };
            memory.buffers.push(words);
        }
        Ok(memory)
    }

    pub fn bytes(&self) -> u64 {
        self.mapped_bytes + self.buffers.iter().map(|words| 4 * words.len() as u64).sum::<u64>()
    }

    pub fn get<T: Pod>(&self, id: BufferId) -> &[T] {
        bytemuck::cast_slice(&self.buffers[id.0])
    }

    /// Lends one buffer for writing, beside the others for reading.
    pub fn write<T: Pod, R>(&mut self, id: BufferId, work: impl FnOnce(&mut [T], &mut Memory) -> R) -> R {
        let mut words = std::mem::take(&mut self.buffers[id.0]);
        let result = work(bytemuck::cast_slice_mut(&mut words), self);
        self.buffers[id.0] = words;
        result
    }
}
