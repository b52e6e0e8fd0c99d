//! One batch on its way through a card: into a free frame, submitted, and waited for.

use std::sync::Arc;
use std::time::Instant;

use vkinfer_model::layout::float_bytes;
use vkinfer_model::program::Op;
use vkinfer_model::tensor_parallel::Transport;
use vkinfer_model::{Batch, Fault, Logits, Output, Stage, Wanted};

use super::VulkanStage;
use super::outputs::Turn;
use super::recording::{Layers, Part};
use crate::Region;
use crate::kernels::{Bucket, DEEP_TOKENS};
use crate::queue::Serial;

pub(super) struct Flight {
    segment: usize,
    batch: Arc<Batch>,
    frame: usize,
    /// What is submitted together: the layers, and the first turn of the output layer. A rank's branches come before.
    parts: Vec<Part>,
    /// A rank's parts, one for each all-reduce. It has none for a branch of which it has no share.
    branches: Vec<Option<Part>>,
    first_turn: Option<Turn>,
    submitted: Option<Submitted>,
    /// Set once all its work has finished.
    logits: Option<Vec<Logits>>,
}

pub(super) struct Submitted {
    serial: Serial,
    parts: Vec<Part>,
    start: Instant,
    /// Otherwise the time until it ends includes another batch's.
    found_queue_idle: bool,
}

impl Flight {
    pub fn is_for(&self, segment: usize, batch: &Arc<Batch>) -> bool {
        self.segment == segment && Arc::ptr_eq(&self.batch, batch)
    }
}

impl VulkanStage {
    /// Records what one token needs, so that the first does not wait for it.
    pub fn get_ready(&mut self) -> Result<(), Fault> {
        let deepest = DEEP_TOKENS.min(self.program.capacity.context - 1);
        for segment in 0..self.program.segments.len() {
            for (position, wanted) in [(0, Wanted::AllLogits), (deepest, Wanted::TopK(1))] {
                let mut batch =
                    Batch { extras: vec![0.0; self.program.segments[segment].extras_width], ..Batch::default() };
                batch.push(&[0], position, &vec![0; self.program.capacity.pages()]);
                batch.request(1, wanted);
                self.load_frame(segment, &Arc::new(batch))?;
            }
        }
        Ok(())
    }

    /// Writes all of a batch but its activations to the first free frame, and records any commands that are new.
    pub(super) fn load_frame(&mut self, segment: usize, batch: &Arc<Batch>) -> Result<Flight, Fault> {
        self.program.check(segment, batch)?;
        let frame = (0..self.frames()).find(|&frame| self.in_flight.iter().all(|flight| flight.frame != frame));
        let frame = frame.ok_or_else(|| Fault::Internal("every frame is in flight".into()))?;
        let (offsets, words) = (self.transfer.frames[frame], batch.words());
        self.queue.write(self.transfer_part(offsets.batch, float_bytes(1, words.len())), &words)?;
        self.queue.write(self.transfer_part(offsets.extras, float_bytes(1, batch.extras.len())), &batch.extras)?;

        let Bucket { rows, deep, .. } = Bucket::of(&self.program, &self.tuning, batch);
        let (ops, has_output) =
            (&self.program.segments[segment].layers, self.program.segments[segment].output.is_some());
        let mut layers = Layers { segment, ops: 0..0, frame, rows, deep, loads_batch: true, returns_activations: true };
        let mut branches = Vec::new();
        for (index, op) in ops.iter().enumerate() {
            if let Op::AllReduce { has_share } = *op {
                branches.push(has_share.then_some(Part::Layers(Layers { ops: layers.ops.start..index, ..layers })));
                layers = Layers { ops: index + 1..index + 1, loads_batch: layers.loads_batch && !has_share, ..layers };
            }
        }
        layers.ops.end = ops.len();
        layers.returns_activations = self.program.activation_floats(segment, batch)[1] > 0;

        let first_outputs = batch.outputs.chunks(self.program.capacity.output_rows()).next().filter(|_| has_output);
        let first_turn = first_outputs.map(|outputs| self.load_turn(segment, frame, outputs, true)).transpose()?;
        // After its last all-reduce, a rank has nothing to do but the output layer.
        let layers = (self.transport.is_none() || first_turn.is_some()).then_some(Part::Layers(layers));
        let parts = Vec::from_iter(layers.into_iter().chain(first_turn.as_ref().map(|turn| turn.part.clone())));
        branches.iter().flatten().chain(&parts).try_for_each(|part| self.record(part))?;
        Ok(Flight { segment, batch: batch.clone(), frame, parts, branches, first_turn, submitted: None, logits: None })
    }

    /// Where one plane of a frame's activations lies.
    pub(super) fn frame_plane(&self, frame: usize, plane: usize, rows: usize) -> Region {
        let (start, hidden) = (self.transfer.frames[frame].activations, self.program.hidden);
        self.transfer_part(start + float_bytes(plane * self.program.capacity.rows, hidden), float_bytes(rows, hidden))
    }

    pub(super) fn launch(&mut self, mut flight: Flight, activations: &[f32]) -> Result<(), Fault> {
        if activations.len() != self.program.activation_floats(flight.segment, &flight.batch)[0] {
            return Err(Fault::Internal("a batch came with activations of another size".into()));
        }
        // Further turns of the output layer read the residual, which this batch is about to overwrite.
        if self.in_flight.back().is_some_and(|earlier| earlier.first_turn.is_some())
            && let Some(mut earlier) = self.in_flight.pop_back()
        {
            let finished = self.finish(&mut earlier);
            self.in_flight.push_back(earlier);
            finished?;
        }
        let rows = flight.batch.rows.len();
        for (plane, values) in activations.chunks(rows * self.program.hidden).enumerate() {
            self.queue.write(self.frame_plane(flight.frame, plane, rows), values)?;
        }
        if self.transport.is_none() {
            flight.submitted = Some(self.submit_parts(std::mem::take(&mut flight.parts))?);
        }
        self.in_flight.push_back(flight);
        Ok(())
    }

    pub(super) fn land(&mut self, mut flight: Flight) -> Result<Output<'_>, Fault> {
        self.finish(&mut flight)?;
        let (logits, rows) = (flight.logits.unwrap_or_default(), flight.batch.rows.len());
        let (floats, plane) =
            (self.program.activation_floats(flight.segment, &flight.batch)[1], rows * self.program.hidden);
        if floats == 0 {
            return Ok(Output { activations: &[], logits });
        }
        let (first, last) =
            (self.frame_plane(flight.frame, 0, rows), self.frame_plane(flight.frame, floats / plane - 1, rows));
        let all = self.queue.mapped::<f32>(Region { bytes: last.offset + last.bytes - first.offset, ..first })?;
        if floats > plane {
            all.copy_within(all.len() - plane.., plane);
        }
        Ok(Output { activations: &all[..floats], logits })
    }

    /// Waits for a batch's work, runs any further turns of the output layer, and keeps the logits.
    fn finish(&mut self, flight: &mut Flight) -> Result<(), Fault> {
        if flight.logits.is_some() {
            return Ok(());
        }
        if let Some(transport) = self.transport.clone() {
            self.run_rank(&*transport, flight)?;
        }
        flight.submitted.take().map_or(Ok(()), |submitted| self.wait_for(submitted))?;
        let logits =
            flight.first_turn.take().map(|turn| self.collect(flight.segment, flight.frame, turn, &flight.batch));
        flight.logits = Some(logits.transpose()?.unwrap_or_default());
        Ok(())
    }

    /// Each branch is one submit, with an all-reduce on the host after it.
    fn run_rank(&mut self, transport: &dyn Transport, flight: &mut Flight) -> Result<(), Fault> {
        let bytes = float_bytes(flight.batch.rows.len(), self.program.hidden);
        for branch in std::mem::take(&mut flight.branches) {
            let has_share = branch.is_some();
            self.run_on_exchange(transport, Vec::from_iter(branch), bytes)?;
            transport.all_reduce(has_share)?;
        }
        self.run_on_exchange(transport, std::mem::take(&mut flight.parts), bytes)
    }

    /// Where an exchange buffer was not imported, the host copies between it and the card's own.
    fn run_on_exchange(&mut self, transport: &dyn Transport, parts: Vec<Part>, bytes: u64) -> Result<(), Fault> {
        let Some(buffers) = self.program.scratch.exchange.filter(|_| !parts.is_empty()) else { return Ok(()) };
        let [input, sums] = buffers.map(|id| self.region(id).part(0, bytes));
        // Held until the submit has ended, since the card may be using both.
        let (shared_input, mut shared_sums) =
            (transport.buffers().input.read(), transport.buffers().partial_sums.write());
        if !self.queue.memory().is_imported(input) {
            self.queue.write(input, &shared_input[..bytes as usize])?;
        }
        self.run_parts(parts)?;
        if !self.queue.memory().is_imported(sums) {
            shared_sums[..bytes as usize].copy_from_slice(self.queue.mapped(sums)?);
        }
        Ok(())
    }

    pub(super) fn run_parts(&mut self, parts: Vec<Part>) -> Result<(), Fault> {
        let submitted = self.submit_parts(parts)?;
        self.wait_for(submitted)
    }

    /// Where one part ends and the next begins, they share a submit.
    fn submit_parts(&mut self, parts: Vec<Part>) -> Result<Submitted, Fault> {
        let mut submits = vec![Vec::new()];
        for part in &parts {
            self.record(part)?;
            for (index, commands) in self.recordings[part].iter().cloned().enumerate() {
                match submits.last_mut().filter(|_| index == 0) {
                    Some(last) => last.push(commands),
                    None => submits.push(vec![commands]),
                }
            }
        }
        let found_queue_idle = self.in_flight.iter().all(|flight| flight.submitted.is_none());
        let start = Instant::now();
        let serial = submits.into_iter().try_fold(0, |_, commands| self.queue.submit(commands))?;
        Ok(Submitted { serial, parts, start, found_queue_idle })
    }

    fn wait_for(&mut self, Submitted { serial, parts, start, found_queue_idle }: Submitted) -> Result<(), Fault> {
        let expected = self.durations.get(&parts).filter(|_| found_queue_idle);
        self.queue.wait(serial, expected.map(|&duration| start + duration))?;
        if found_queue_idle {
            self.durations.insert(parts, start.elapsed());
        }
        Ok(())
    }
}
