use std::sync::Arc;
use std::time::Instant;

use rayon::prelude::*;
use vkinfer_gguf::Gguf;
use vkinfer_model::program::{Attend, Finish, Normalize, Op, Product, Program, Rotate};
use vkinfer_model::{Activity, Fault, Multiplier, Shortlist, Span, Stage, Step};

use crate::attention::{self, Attention};
use crate::cache;
use crate::memory::Memory;
use crate::product::{finish, multiply, prepare, prepared_words};
use crate::simd::{Isa, Simd};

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

pub(crate) fn normalize(values: &mut [f32], weights: &[f32], epsilon: f32) {
    let squares: f64 = values.iter().map(|&value| f64::from(value) * f64::from(value)).sum();
    let inverse = (squares / values.len() as f64 + f64::from(epsilon)).sqrt().recip() as f32;
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value *= inverse * weight);
}

#[derive(Clone, Copy)]
struct Pass<'a, S> {
    simd: S,
    file: &'a Gguf,
    program: &'a Program,
    step: &'a Step,
    /// With one, products' inputs stay floats, and the card rounds them as it sees fit.
    helper: Option<&'a dyn Multiplier>,
}

impl<S: Simd> Pass<'_, S> {
    fn run(
        self,
        memory: &mut Memory,
        spans: &mut Option<Vec<Span>>,
        segment: usize,
        values: &mut Vec<f32>,
    ) -> Result<(), Fault> {
        let Program { segments, scratch, capacity, vocabulary, .. } = self.program;
        let (segment, len) = (&segments[segment], values.len());
        memory.write(scratch.residual, |residual, _| residual[..len].copy_from_slice(values));
        self.ops(memory, spans, &segment.layers, &(0..self.step.rows.len() as u32).collect::<Vec<_>>())?;
        values.clear();
        if segment.head.is_empty() {
            values.extend(&memory.get(scratch.residual)[..len]);
            return Ok(());
        }
        for picks in self.step.picks.chunks(capacity.picks()) {
            Pass { helper: None, ..self }.ops(memory, spans, &segment.head, picks)?;
            values.extend(&memory.get(scratch.wide)[..picks.len() * vocabulary]);
        }
        Ok(())
    }

    /// `rows` are the rows of the residual that the operations work on.
    fn ops(&self, memory: &mut Memory, spans: &mut Option<Vec<Span>>, ops: &[Op], rows: &[u32]) -> Result<(), Fault> {
        for op in ops {
            let start = Instant::now();
            match op {
                Op::Normalize(op) => self.normalize(memory, op, rows),
                Op::Prepare { width, exact } => self.prepare(memory, rows.len(), *width, *exact),
                Op::Product(op) => self.product(memory, op, rows.len())?,
                Op::Rotate(op) => self.rotate(memory, op),
                Op::Attend(op) => self.attend(memory, op),
            }
            if let Some(spans) = spans {
                spans.push(Span::since(start, Activity::Kernel, op.name()));
            }
        }
        Ok(())
    }

    fn normalize(&self, memory: &mut Memory, op: &Normalize, rows: &[u32]) {
        let (Program { scratch, hidden, .. }, exact) = (self.program, op.exact || self.helper.is_some());
        let hidden = *hidden;
        memory.write(scratch.prepared, |prepared, memory| {
            let (residual, weights) = (memory.get::<f32>(scratch.residual), memory.get(op.weight));
            prepared.par_chunks_mut(prepared_words(hidden, exact)).zip(rows).for_each(|(prepared, &row)| {
                let mut values = residual[row as usize * hidden..][..hidden].to_vec();
                normalize(&mut values, weights, op.epsilon);
                self.simd.enter(
                    #[inline(always)]
                    || prepare(&values, exact, prepared),
                );
            });
        });
    }

    fn prepare(&self, memory: &mut Memory, rows: usize, width: usize, exact: bool) {
        let exact = exact || self.helper.is_some();
        memory.write(self.program.scratch.prepared, |prepared, memory| {
            let wide = memory.get(self.program.scratch.wide)[..rows * width].par_chunks(width);
            prepared.par_chunks_mut(prepared_words(width, exact)).zip(wide).for_each(|(prepared, values)| {
                self.simd.enter(
                    #[inline(always)]
                    || prepare(values, exact, prepared),
                );
            });
        });
    }

    fn product(&self, memory: &mut Memory, op: &Product, rows: usize) -> Result<(), Fault> {
        let (scratch, columns) = (self.program.scratch, op.matrix.columns());
        memory.write(if op.finish == Finish::Add { scratch.residual } else { scratch.wide }, |output, memory| {
            let (bias, output) = (op.bias.map(|bias| memory.get::<f32>(bias)), &mut output[..rows * op.stride]);
            let Some(helper) = self.helper else {
                let input = &memory.get(scratch.prepared)[..rows * prepared_words(columns, op.exact)];
                multiply(self.simd, self.file, op, bias, input, output);
                return Ok(());
            };
            helper.multiply(&op.matrix, &memory.get(scratch.prepared)[..rows * columns], &mut |run, sums| {
                for (output, sums) in output.chunks_mut(op.stride).zip(sums.chunks(run.len())) {
                    finish(op.finish, sums, bias.map(|bias| &bias[run.start..]), &mut output[op.column + run.start..]);
                }
            })
        })
    }

    fn rotate(&self, memory: &mut Memory, op: &Rotate) {
        let (heads, step) = (op.heads, self.step);
        memory.write(self.program.scratch.wide, |wide, memory| {
            let projected = &mut wide[..step.rows.len() * heads.projected_width()];
            let norms = op.head_norms.map(|(weights, epsilon)| (memory.get(weights), epsilon));
            attention::rotate(op, memory.get(op.turns), norms, step, projected);
            for (cache, column) in [(op.keys, heads.query_width()), (op.values, heads.query_width() + heads.kv_width())]
            {
                memory.write(cache, |cache, _| {
                    cache::store(self.program.capacity.cache, heads, step, projected, column, cache)
                });
            }
            memory.write::<f32, _>(self.program.scratch.queries, |queries, _| {
                for (query, row) in
                    queries.chunks_mut(heads.query_width()).zip(projected.chunks(heads.projected_width()))
                {
                    query.copy_from_slice(&row[..heads.query_width()]);
                }
            });
        });
    }

    fn attend(&self, memory: &mut Memory, op: &Attend) {
        let (rows, width) = (self.step.rows.len(), op.heads.query_width());
        memory.write(self.program.scratch.wide, |mixed, memory| {
            let (keys, values) = (memory.get(op.keys), memory.get(op.values));
            let attention = Attention {
                simd: self.simd,
                heads: op.heads,
                step: self.step,
                format: self.program.capacity.cache,
                keys,
                values,
            };
            attention.run(&memory.get(self.program.scratch.queries)[..rows * width], &mut mixed[..rows * width]);
        });
        self.prepare(memory, rows, width, op.exact);
    }
}
