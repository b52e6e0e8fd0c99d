use bytemuck::Pod;
use memmap2::MmapMut;
use vkinfer_gguf::Gguf;
use vkinfer_model::Fault;
use vkinfer_model::program::{BufferId, Content, Program};

/// A program's buffers in host memory. Matrices are absent: they are read from the mapped file.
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

impl Memory {
    pub fn new(program: &Program, file: &Gguf) -> Result<Memory, Fault> {
        let mut memory = Memory { buffers: Vec::new(), mapped_bytes: 0 };
        for buffer in &program.buffers {
            memory.buffers.push(if let Content::Matrix(matrix) = &buffer.content {
                memory.mapped_bytes += (0..matrix.experts())
                    .map(|expert| matrix.sources[0].stored(file, expert, matrix.rows.clone()).len() as u64)
                    .sum::<u64>();
                Buffer::Constant(Vec::new())
            } else if let Some(words) = buffer.content.words(file) {
                Buffer::Constant(words)
            } else {
                let pages = MmapMut::map_anon(buffer.bytes as usize);
                let pages = pages.map_err(|_| Fault::OutOfMemory { doing: "allocating" })?;
                // Prefill writes a little to each row in turn. Where this fails it is only slower.
                #[cfg(target_os = "linux")]
                if matches!(buffer.content, Content::Scratch) {
                    let _ = pages.advise(memmap2::Advice::HugePage);
                }
                Buffer::Pages(pages)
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
