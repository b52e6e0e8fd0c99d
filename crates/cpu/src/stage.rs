use std::sync::Arc;

use vkinfer_gguf::Gguf;
use vkinfer_model::program::Program;
use vkinfer_model::{Fault, Multiplier, Shortlist, Span, Stage, Step};

use crate::memory::Memory;
use crate::pass::Pass;
use crate::simd::Isa;

/// A card that does the layers' products for batches of at least `from_rows`.
pub struct Helper {
    pub multiplier: Arc<dyn Multiplier>,
    pub from_rows: usize,
}

/// Interprets a program for [`Target::Host`](vkinfer_model::program::Target::Host) on its own threads.
pub struct CpuStage {
    file: Arc<Gguf>,
    program: Program,
    memory: Memory,
    pool: rayon::ThreadPool,
    isa: Isa,
    helper: Option<Helper>,
    spans: Option<Vec<Span>>,
}

impl CpuStage {
    pub fn new(file: Arc<Gguf>, program: Program, threads: usize, isa: Isa) -> Result<CpuStage, Fault> {
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|index| format!("vkinfer-cpu{index}"));
        let pool = pool.build().map_err(|error| Fault::Device(format!("cannot start {threads} threads: {error}")))?;
        Ok(CpuStage { memory: Memory::new(&program, &file)?, file, program, pool, isa, helper: None, spans: None })
    }

    pub fn with_helper(self, helper: Option<Helper>) -> CpuStage {
        CpuStage { helper, ..self }
    }

    pub fn with_trace(self, trace: bool) -> CpuStage {
        CpuStage { spans: trace.then(Vec::new), ..self }
    }
}

impl Stage for CpuStage {
    fn run(&mut self, segment: usize, step: &Step, values: &mut Vec<f32>) -> Result<Vec<Shortlist>, Fault> {
        let CpuStage { file, program, memory, pool, isa, helper, spans } = self;
        let helper =
            helper.as_ref().filter(|helper| step.rows.len() >= helper.from_rows).map(|helper| &*helper.multiplier);
        // Entering the pool is slow, so it happens once for the whole pass.
        pool.install(|| match *isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(simd) => Pass { simd, file, program, step, helper }.run(memory, spans, segment, values),
            Isa::Portable(simd) => Pass { simd, file, program, step, helper }.run(memory, spans, segment, values),
        })?;
        Ok(Vec::new())
    }

    fn allocated_bytes(&self) -> u64 {
        self.memory.bytes()
    }

    fn take_spans(&mut self) -> Vec<Span> {
        self.spans.as_mut().map(std::mem::take).unwrap_or_default()
    }
}
