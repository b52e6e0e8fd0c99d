//! Interprets a segment's operations for one step.

use std::time::Instant;

use vkinfer_gguf::Gguf;
use vkinfer_model::program::{
    Absorb, Attend, Finish, Modulate, Normalize, Op, Origin, Product, Program, Recur, Rotate,
};
use vkinfer_model::{Activity, Fault, Multiplier, Span, Step};

use crate::attention::Attention;
use crate::cache::Tile;
use crate::columns::Columns;
use crate::delta_net::DeltaNet;
use crate::experts::Routes;
use crate::memory::Memory;
use crate::pool::Pool;
use crate::product::{Cutter, finish, multiply, prepare, prepared_words};
use crate::rotation::{self, Rotation};
use crate::simd::{Isa, Simd, activate, normalize, with_simd};

#[derive(Clone, Copy)]
pub(crate) struct Pass<'a, S> {
    pub simd: S,
    pub isa: Isa,
    pub pool: &'a Pool,
    pub file: &'a Gguf,
    pub program: &'a Program,
    pub step: &'a Step,
    /// With one, products' inputs stay floats, and the card rounds them as it sees fit.
    pub helper: Option<&'a dyn Multiplier>,
}

impl<S: Simd> Pass<'_, S> {
    pub fn run(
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
        if segment.head.is_empty() || self.step.keeps_states {
            values.extend(&memory.get(scratch.residual)[..len]);
        }
        for picks in self.step.picks.chunks(capacity.picks()).filter(|_| !segment.head.is_empty()) {
            Pass { helper: None, ..self }.ops(memory, spans, &segment.head, picks)?;
            values.extend(&memory.get(scratch.wide)[..picks.len() * vocabulary]);
        }
        Ok(())
    }

    /// `rows` are the rows of the residual that the operations work on.
    fn ops(&self, memory: &mut Memory, spans: &mut Option<Vec<Span>>, ops: &[Op], rows: &[u32]) -> Result<(), Fault> {
        let mut routes: Option<Routes> = None;
        // Consecutive products read the same input, so they are one job.
        for job in ops.chunk_by(|first, second| matches!((first, second), (Op::Product(_), Op::Product(_)))) {
            let (start, rows) = (Instant::now(), routes.as_ref().map_or(rows, |routes| &routes.tokens));
            match &job[0] {
                Op::Normalize(op) => self.normalize(memory, op, rows),
                Op::Prepare { from, width, exact } => self.prepare(memory, *from, rows.len(), *width, *exact),
                Op::Product(_) => self.products(memory, job, rows.len(), routes.as_ref())?,
                Op::Rotate(op) => self.rotate(memory, op),
                Op::Attend(op) => self.attend(memory, op),
                Op::Recur(op) => self.recur(memory, op),
                Op::Modulate(op) => self.modulate(memory, op),
                Op::Route(op) => {
                    let logits = &memory.get(self.program.scratch.wide)[..rows.len() * op.width()];
                    routes = Some(Routes::choose(*op, logits, op.scales.map(|scales| memory.get(scales))));
                }
                Op::Absorb(op) => self.absorb(memory, op, routes.take().as_ref()),
            }
            if let Some(spans) = spans {
                spans.push(Span::since(start, Activity::Kernel, job[0].name()));
            }
        }
        Ok(())
    }

    /// Prepares the rows that `make` gives. It must be inlined.
    fn preparing<R: AsRef<[f32]>>(
        &self,
        prepared: &mut [u32],
        rows: usize,
        width: usize,
        exact: bool,
        make: impl Fn(usize) -> R + Sync,
    ) {
        let (simd, exact) = (self.simd, exact || self.helper.is_some());
        let words = prepared_words(width, exact);
        self.pool.for_rows(&mut prepared[..rows * words], words, |row, prepared| {
            simd.enter(
                #[inline(always)]
                || prepare(simd, make(row).as_ref(), exact, prepared),
            );
        });
    }

    fn normalize(&self, memory: &mut Memory, op: &Normalize, rows: &[u32]) {
        let Program { scratch, hidden, .. } = *self.program;
        memory.write(scratch.prepared, |prepared, memory| {
            self.preparing(
                prepared,
                rows.len(),
                hidden,
                op.exact,
                #[inline(always)]
                |row| {
                    let mut values = memory.get(scratch.residual)[rows[row] as usize * hidden..][..hidden].to_vec();
                    normalize(&mut values, memory.get(op.weight), op.epsilon);
                    values
                },
            );
        });
    }

    fn prepare(&self, memory: &mut Memory, from: Origin, rows: usize, width: usize, exact: bool) {
        let scratch = self.program.scratch;
        memory.write(scratch.prepared, |prepared, memory| {
            let (source, stride) = match from {
                Origin::Wide => (memory.get(scratch.wide), width),
                Origin::Residual => (memory.get(scratch.residual), width),
                Origin::Embedding => (&self.step.extras[..], self.program.extras_width),
            };
            self.preparing(prepared, rows, width, exact, |row| &source[row * stride..][..width]);
        });
    }

    fn modulate(&self, memory: &mut Memory, op: &Modulate) {
        let (Program { scratch, extras_width, .. }, step) = (self.program, self.step);
        memory.write(scratch.prepared, |prepared, memory| {
            self.preparing(
                prepared,
                step.rows.len(),
                op.width,
                op.exact,
                #[inline(always)]
                |row| {
                    let mut values = memory.get(scratch.side)[row * op.width..][..op.width].to_vec();
                    for run in values.chunks_mut(op.size) {
                        normalize(run, memory.get(op.weight), op.epsilon);
                    }
                    if let Some(column) = op.extras {
                        for (value, extra) in values.iter_mut().zip(&step.extras[row * extras_width + column..]) {
                            *value = (*value + extra) * std::f32::consts::FRAC_1_SQRT_2;
                        }
                    }
                    let mut gates = memory.get(scratch.wide)[row * op.stride + op.column..][..op.width].to_vec();
                    activate::<S>(op.activation, &mut gates, &values);
                    gates
                },
            );
        });
    }

    /// `job` has products whose outputs lie side by side from a column on. One that gates follows the one that it gates.
    fn products(&self, memory: &mut Memory, job: &[Op], rows: usize, routes: Option<&Routes>) -> Result<(), Fault> {
        let ops = Vec::from_iter(job.iter().filter_map(|op| if let Op::Product(op) = op { Some(op) } else { None }));
        let (Pass { simd, file, .. }, scratch, all, first) = (*self, self.program.scratch, [(0, 0..rows)], ops[0]);
        let groups = routes.map_or(&all[..], |routes| &routes.groups);
        let words = prepared_words(first.matrix.columns(), first.exact || self.helper.is_some());
        let output = match first.finish {
            Finish::Add(_) | Finish::Replace => scratch.residual,
            Finish::Aside => scratch.side,
            _ => scratch.wide,
        };
        memory.write(output, |mut output: &mut [f32], memory| {
            let bias =
                |op: &Product, expert: usize| op.bias.map(|id| &memory.get::<f32>(id)[expert * op.matrix.rows.len()..]);
            let chains = Vec::from_iter(ops.chunk_by(|_, second| matches!(second.finish, Finish::Gate(_))));
            let width: usize = chains.iter().map(|chain| chain[0].matrix.rows.len()).sum();
            let (mut cutter, mut bands) = (Cutter::new(width * groups.len(), self.pool.threads()), Vec::new());
            for &(expert, ref slots) in groups {
                let input = &memory.get::<u32>(scratch.prepared)[slots.start * words..slots.end * words];
                let mut columns =
                    Columns::new(output.split_off_mut(..slots.len() * first.stride).unwrap_or_default(), first.stride);
                columns.split_off(first.column);
                for &chain in &chains {
                    let (len, mut start) = (chain[0].matrix.rows.len(), 0);
                    while start < len {
                        let rows =
                            if self.helper.is_some() { len } else { cutter.cut(chain[0], len - start, slots.len()) };
                        bands.push((chain, expert, start, input, columns.split_off(rows)));
                        start += rows;
                    }
                }
            }
            let Some(helper) = self.helper else {
                self.pool.for_each(bands, |(chain, expert, start, input, mut output)| {
                    for op in chain {
                        let weights = memory.rows(file, op, expert, start..start + output.len());
                        multiply(simd, op, weights, bias(op, expert).map(|bias| &bias[start..]), input, &mut output);
                    }
                });
                return Ok(());
            };
            for (chain, expert, _, input, mut output) in bands {
                for op in chain {
                    helper.multiply(&op.matrix.expert(expert), bytemuck::cast_slice(input), &mut |run, sums| {
                        let bias = bias(op, expert).map(|bias| &bias[run.start..]);
                        for (token, sums) in sums.chunks(run.len()).take(output.rows()).enumerate() {
                            finish(simd, op.finish, &mut sums.to_vec(), bias, &mut output.row(token)[run.start..]);
                        }
                    })?;
                }
            }
            Ok(())
        })
    }

    fn absorb(&self, memory: &mut Memory, op: &Absorb, routes: Option<&Routes>) {
        let (Program { scratch, hidden, .. }, simd) = (self.program, self.simd);
        memory.write(scratch.residual, |residual: &mut [f32], memory| {
            let constants = op.constants.map_or(&[][..], |id| memory.get(id));
            let (wide, side) = (memory.get(scratch.wide), memory.get(scratch.side));
            self.pool.for_rows(&mut residual[..self.step.rows.len() * hidden], *hidden, |row, residual| {
                simd.enter(
                    #[inline(always)]
                    || absorb_row(op, constants, routes, row, [wide, side], residual),
                );
            });
        });
    }

    fn rotate(&self, memory: &mut Memory, op: &Rotate) {
        let (Pass { simd, pool, step, .. }, scratch) = (*self, self.program.scratch);
        let angles = &rotation::angles(pool, op, memory.get(op.turns), step);
        let rotating = |memory: &Memory, work: &mut dyn FnMut(Rotation<S>)| {
            let norms = op.head_norms.map(|(weights, epsilon)| (memory.get(weights), epsilon));
            work(Rotation { simd, op, step, norms, projected: memory.get(scratch.wide), angles });
        };
        memory.write(scratch.queries, |queries, memory| {
            rotating(memory, &mut |rotation| rotation.queries(pool, queries))
        });
        if op.sources > 0 {
            let tile = Tile { format: self.program.capacity.cache, size: op.heads.size };
            memory.write(op.cache.keys, |keys, memory| {
                memory.write(op.cache.values, |values, memory| {
                    rotating(memory, &mut |rotation| rotation.store(pool, tile, keys, values));
                });
            });
        }
    }

    fn attend(&self, memory: &mut Memory, op: &Attend) {
        let (Pass { pool, step, .. }, scratch, width) = (*self, self.program.scratch, op.heads.query_width());
        let tile = Tile { format: self.program.capacity.cache, size: op.heads.size };
        memory.write(scratch.wide, |mixed, memory| {
            let (keys, values, queries) =
                (memory.get(op.cache.keys), memory.get(op.cache.values), memory.get(scratch.queries));
            let sinks = op.sinks.map(|sinks| memory.get(sinks));
            with_simd!(self.isa.for_heads(tile.size), simd => {
                Attention { simd, op, step, tile, keys, values, sinks, queries }.run(pool, mixed);
            });
        });
        self.prepare(memory, Origin::Wide, step.rows.len(), width, op.exact);
    }

    fn recur(&self, memory: &mut Memory, op: &Recur) {
        let (Pass { simd, pool, step, .. }, scratch) = (*self, self.program.scratch);
        memory.write(scratch.queries, |convolved, memory| {
            memory.write(op.history, |history, memory| {
                let (constants, projected) = (memory.get(op.constants), memory.get(scratch.wide));
                DeltaNet { simd, pool, op, step }.convolve(constants, projected, history, convolved);
            });
            memory.write(op.state, |states, memory| {
                memory.write(scratch.side, |results, _| {
                    with_simd!(self.isa.for_heads(op.heads.size), simd => {
                        DeltaNet { simd, pool, op, step }.recur(convolved, states, results);
                    });
                });
            });
        });
    }
}

#[inline(always)]
fn absorb_row(
    op: &Absorb,
    constants: &[f32],
    routes: Option<&Routes>,
    row: usize,
    [wide, side]: [&[f32]; 2],
    residual: &mut [f32],
) {
    #[inline(always)]
    fn norm(op: &Absorb, constants: &[f32], which: usize, values: &mut [f32]) {
        if let Some(start) = op.norms[which] {
            normalize(values, &constants[start..], op.epsilon);
        }
    }
    let (hidden, factor) = (residual.len(), op.factor.map_or(1.0, |place| constants[place]));
    let mut sum = match routes {
        Some(routes) => routes.gather(row, wide, hidden),
        None => wide[row * hidden..][..hidden].to_vec(),
    };
    norm(op, constants, 0, &mut sum);
    if let Some(routes) = routes.filter(|_| op.has_side) {
        let mut side =
            Vec::from_iter(side[row * hidden..][..hidden].iter().map(|value| value * routes.side_weights[row]));
        norm(op, constants, 1, &mut side);
        sum.iter_mut().zip(side).for_each(|(sum, side)| *sum += side);
    }
    norm(op, constants, 2, &mut sum);
    if op.replaces {
        residual.fill(0.0);
    }
    residual.iter_mut().zip(sum).for_each(|(value, sum)| *value = factor * (*value + op.scale * sum));
}
