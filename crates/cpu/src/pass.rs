//! Interprets a segment's operations for one step.

use std::time::Instant;

use rayon::prelude::*;
use vkinfer_gguf::Gguf;
use vkinfer_model::program::{
    Absorb, Attend, Finish, Modulate, Normalize, Op, Origin, Product, Program, Recur, Rotate,
};
use vkinfer_model::{Activity, Fault, Multiplier, Span, Step};

use crate::attention::{self, Attention};
use crate::cache;
use crate::delta_net;
use crate::experts::Routes;
use crate::memory::Memory;
use crate::product::{finish, multiply, prepare, prepared_words};
use crate::simd::{Simd, exp};

/// Divides by the root mean square, and multiplies by as many weights as there are.
pub(crate) fn normalize(values: &mut [f32], weights: &[f32], epsilon: f32) {
    let squares: f64 = values.iter().map(|&value| f64::from(value) * f64::from(value)).sum();
    let inverse = (squares / values.len() as f64 + f64::from(epsilon)).sqrt().recip() as f32;
    values.iter_mut().for_each(|value| *value *= inverse);
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value *= weight);
}

#[derive(Clone, Copy)]
pub(crate) struct Pass<'a, S> {
    pub simd: S,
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
        let mut routes: Option<Routes> = None;
        for op in ops {
            let (start, rows) = (Instant::now(), routes.as_ref().map_or(rows, |routes| &routes.tokens));
            match op {
                Op::Normalize(op) => self.normalize(memory, op, rows),
                Op::Prepare { from, width, exact } => self.prepare(memory, *from, rows.len(), *width, *exact),
                Op::Product(op) => self.product(memory, op, rows.len(), routes.as_ref())?,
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
                spans.push(Span::since(start, Activity::Kernel, op.name()));
            }
        }
        Ok(())
    }

    /// Prepares the rows that `make` gives.
    fn preparing<R: AsRef<[f32]>>(
        &self,
        prepared: &mut [u32],
        rows: usize,
        width: usize,
        exact: bool,
        make: impl Fn(usize) -> R + Sync,
    ) {
        let exact = exact || self.helper.is_some();
        prepared.par_chunks_mut(prepared_words(width, exact)).take(rows).enumerate().for_each(|(row, prepared)| {
            self.simd.enter(
                #[inline(always)]
                || prepare(make(row).as_ref(), exact, prepared),
            );
        });
    }

    fn normalize(&self, memory: &mut Memory, op: &Normalize, rows: &[u32]) {
        let Program { scratch, hidden, .. } = *self.program;
        memory.write(scratch.prepared, |prepared, memory| {
            self.preparing(prepared, rows.len(), hidden, op.exact, |row| {
                let mut values = memory.get(scratch.residual)[rows[row] as usize * hidden..][..hidden].to_vec();
                normalize(&mut values, memory.get(op.weight), op.epsilon);
                values
            });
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
        let Program { scratch, extras_width, .. } = *self.program;
        memory.write(scratch.prepared, |prepared, memory| {
            self.preparing(prepared, self.step.rows.len(), op.width, op.exact, |row| {
                let mut values = memory.get(scratch.side)[row * op.width..][..op.width].to_vec();
                values.chunks_mut(op.size).for_each(|run| normalize(run, memory.get(op.weight), op.epsilon));
                if let Some(column) = op.extras {
                    for (value, extra) in values.iter_mut().zip(&self.step.extras[row * extras_width + column..]) {
                        *value = (*value + extra) * std::f32::consts::FRAC_1_SQRT_2;
                    }
                }
                for (value, &gate) in values.iter_mut().zip(&memory.get(scratch.wide)[row * op.stride + op.column..]) {
                    *value = op.activation.apply(gate, *value, exp);
                }
                values
            });
        });
    }

    fn product(&self, memory: &mut Memory, op: &Product, rows: usize, routes: Option<&Routes>) -> Result<(), Fault> {
        let (scratch, all) = (self.program.scratch, [(0, 0..rows)]);
        let words = prepared_words(op.matrix.columns(), op.exact || self.helper.is_some());
        let output = match op.finish {
            Finish::Add(_) => scratch.residual,
            Finish::Aside => scratch.side,
            _ => scratch.wide,
        };
        memory.write(output, |mut output: &mut [f32], memory| {
            let groups = routes.map_or(&all[..], |routes| &routes.groups).iter().map(|(expert, slots)| {
                let bias = op.bias.map(|bias| &memory.get::<f32>(bias)[expert * op.matrix.rows.len()..]);
                let input = &memory.get::<u32>(scratch.prepared)[slots.start * words..slots.end * words];
                (*expert, bias, input, output.split_off_mut(..slots.len() * op.stride).unwrap_or_default())
            });
            let groups: Vec<_> = groups.collect();
            let Some(helper) = self.helper else {
                groups.into_par_iter().for_each(|(expert, bias, input, output)| {
                    multiply(self.simd, self.file, (op, expert), bias, input, output)
                });
                return Ok(());
            };
            groups.into_iter().try_for_each(|(expert, bias, input, output)| {
                helper.multiply(&op.matrix.expert(expert), bytemuck::cast_slice(input), &mut |run, sums| {
                    for (output, sums) in output.chunks_mut(op.stride).zip(sums.chunks(run.len())) {
                        finish(
                            op.finish,
                            sums,
                            bias.map(|bias| &bias[run.start..]),
                            &mut output[op.column + run.start..],
                        );
                    }
                })
            })
        })
    }

    fn absorb(&self, memory: &mut Memory, op: &Absorb, routes: Option<&Routes>) {
        let Program { scratch, hidden, .. } = *self.program;
        memory.write(scratch.residual, |residual: &mut [f32], memory| {
            let (wide, constants) =
                (memory.get::<f32>(scratch.wide), op.constants.map_or(&[][..], |id| memory.get(id)));
            let norm = |which: usize, values: &mut [f32]| {
                op.norms[which].into_iter().for_each(|start| normalize(values, &constants[start..], op.epsilon))
            };
            let factor = op.factor.map_or(1.0, |place| constants[place]);
            residual.par_chunks_mut(hidden).take(self.step.rows.len()).enumerate().for_each(|(row, residual)| {
                let mut sum = routes
                    .map_or_else(|| wide[row * hidden..][..hidden].to_vec(), |routes| routes.gather(row, wide, hidden));
                norm(0, &mut sum);
                if let Some(routes) = routes.filter(|_| op.has_side) {
                    let side = &memory.get::<f32>(scratch.side)[row * hidden..][..hidden];
                    let mut side: Vec<_> = side.iter().map(|value| value * routes.side_weights[row]).collect();
                    norm(1, &mut side);
                    sum.iter_mut().zip(side).for_each(|(sum, side)| *sum += side);
                }
                norm(2, &mut sum);
                residual.iter_mut().zip(sum).for_each(|(value, sum)| *value = factor * (*value + op.scale * sum));
            });
        });
    }

    fn rotate(&self, memory: &mut Memory, op: &Rotate) {
        let (scratch, step) = (self.program.scratch, self.step);
        let entries = memory.write(scratch.queries, |queries, memory| {
            let norms = op.head_norms.map(|(weights, epsilon)| (memory.get(weights), epsilon));
            attention::rotate(op, memory.get(op.turns), norms, step, memory.get(scratch.wide), queries)
        });
        for (side, cache) in [op.cache.keys, op.cache.values].into_iter().enumerate().filter(|_| op.sources > 0) {
            memory.write(cache, |cache, _| {
                for (entry, &row) in entries.iter().zip(&step.rows) {
                    let slot = step.slot(row, row.position as usize, op.cache.window);
                    cache::store(self.program.capacity.cache, op.heads, slot, &entry[side], cache);
                }
            });
        }
    }

    fn attend(&self, memory: &mut Memory, op: &Attend) {
        let (scratch, rows, width) = (self.program.scratch, self.step.rows.len(), op.heads.query_width());
        memory.write(scratch.wide, |mixed, memory| {
            let attention = Attention {
                simd: self.simd,
                op,
                step: self.step,
                format: self.program.capacity.cache,
                keys: memory.get(op.cache.keys),
                values: memory.get(op.cache.values),
                sinks: op.sinks.map(|sinks| memory.get(sinks)),
            };
            attention.run(memory.get(scratch.queries), &mut mixed[..rows * width]);
        });
        self.prepare(memory, Origin::Wide, rows, width, op.exact);
    }

    fn recur(&self, memory: &mut Memory, op: &Recur) {
        let scratch = self.program.scratch;
        memory.write(scratch.queries, |convolved, memory| {
            memory.write(op.history, |history, memory| {
                delta_net::convolve(
                    self.simd,
                    op,
                    self.step,
                    memory.get(op.constants),
                    memory.get(scratch.wide),
                    history,
                    convolved,
                );
            });
            memory.write(op.state, |states, memory| {
                memory.write(scratch.side, |results, _| {
                    delta_net::recur(self.simd, op.heads, self.step, convolved, states, results)
                });
            });
        });
    }
}
