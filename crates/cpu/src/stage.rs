use std::sync::Arc;

use vkinfer_gguf::Gguf;
use vkinfer_model::program::Program;
use vkinfer_model::{Fault, Multiplier, Shortlist, Span, Stage, Step};

use crate::memory::Memory;
use crate::pass::Pass;
use crate::pool::Pool;
use crate::simd::{Isa, with_simd};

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
    pool: Pool,
    isa: Isa,
    helper: Option<Helper>,
    spans: Option<Vec<Span>>,
}

impl CpuStage {
    pub fn new(file: Arc<Gguf>, program: Program, threads: usize, isa: Isa) -> Result<CpuStage, Fault> {
        let pool =
            Pool::new(threads).map_err(|error| Fault::Device(format!("cannot start {threads} threads: {error}")))?;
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
        let isa = *isa;
        with_simd!(isa, simd => Pass { simd, isa, pool, file, program, step, helper }.run(memory, spans, segment, values))?;
        Ok(Vec::new())
    }

    fn allocated_bytes(&self) -> u64 {
        self.memory.bytes()
    }

    fn take_spans(&mut self) -> Vec<Span> {
        self.spans.as_mut().map(std::mem::take).unwrap_or_default()
    }
}
