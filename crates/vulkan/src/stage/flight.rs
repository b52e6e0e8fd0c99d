//! One batch on its way through a card: into a free frame, submitted, and waited for.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use vkinfer_model::layout::float_bytes;
use vkinfer_model::{Batch, Fault, Logits, Output, Stage, Wanted};

use super::VulkanStage;
use super::outputs::Turn;
use super::pauses::{Awaited, Lane};
use super::recording::{Layers, Part, Step};
use crate::Region;
use crate::kernels::{Bucket, DEEP_TOKENS};
use crate::queue::Serial;

pub(super) struct Flight {
    segment: usize,
    batch: Arc<Batch>,
    frame: usize,
    /// Of the activations that it leaves in the frame.
    result_floats: usize,
    /// What is submitted together: the layers, and the first turn of the output layer.
    parts: Vec<Part>,
    pub pauses: VecDeque<Awaited>,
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
                self.load_frame(segment, &Arc::new(batch), None)?;
            }
        }
        Ok(())
    }

    /// Writes all of a batch but its activations to the first free frame, and records any commands that are new.
    /// Each `half` of a batch has the frame of its number.
    pub(super) fn load_frame(
        &mut self,
        segment: usize,
        batch: &Arc<Batch>,
        half: Option<usize>,
    ) -> Result<Flight, Fault> {
        self.program.check(segment, batch)?;
        let frame =
            (half.unwrap_or(0)..self.frames()).find(|&frame| self.in_flight.iter().all(|flight| flight.frame != frame));
        let frame = frame.ok_or_else(|| Fault::Internal("every frame is in flight".into()))?;
        let (offsets, words) = (self.transfer.frames[frame], batch.words());
        self.queue.write(self.transfer_part(offsets.batch, float_bytes(1, words.len())), &words)?;
        self.queue.write(self.transfer_part(offsets.extras, float_bytes(1, batch.extras.len())), &batch.extras)?;

        let Bucket { rows, deep, .. } = Bucket::of(&self.program, &self.tuning, batch);
        let has_output = self.program.segments[segment].output.is_some();
        let first_outputs = batch.outputs.chunks(self.program.capacity.output_rows()).next().filter(|_| has_output);
        let first_turn = first_outputs.map(|outputs| self.load_turn(segment, frame, outputs, true)).transpose()?;
        let is_peer_to_peer =
            half.is_none() && self.peers.as_ref().is_some_and(|peers| batch.rows.len() <= peers.rows());
        let result_floats = match is_peer_to_peer {
            true => batch.rows.len() * self.program.hidden,
            false => self.program.activation_floats(segment, batch)[1],
        };
        let layers = Layers {
            segment,
            frame,
            rows,
            deep,
            is_half: half.is_some(),
            has_output: self.program.is_shard && first_turn.is_some(),
            returns_activations: result_floats > 0,
            is_peer_to_peer,
        };
        let parts =
            Vec::from_iter([Part::Layers(layers)].into_iter().chain(first_turn.as_ref().map(|turn| turn.part.clone())));
        parts.iter().try_for_each(|part| self.record(part))?;
        Ok(Flight {
            segment,
            batch: batch.clone(),
            frame,
            result_floats,
            parts,
            pauses: VecDeque::new(),
            first_turn,
            submitted: None,
            logits: None,
        })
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
        if self.recordings[&flight.parts[0]].iter().any(|step| matches!(step, Step::Gate)) {
            let lane = self.lane(&flight, 0);
            return self.launch_lanes(flight, &[lane]);
        }
        flight.submitted = Some(self.submit_parts(std::mem::take(&mut flight.parts))?);
        self.in_flight.push_back(flight);
        Ok(())
    }

    /// The second half stands for both, since only it has results.
    pub(super) fn launch_halves(&mut self, halves: &[Arc<Batch>; 2], activations: &[f32]) -> Result<(), Fault> {
        let (first, second) = (self.load_frame(0, &halves[0], Some(0))?, self.load_frame(0, &halves[1], Some(1))?);
        let lanes = [self.lane(&first, 0), self.lane(&second, halves[0].rows.len())];
        for Lane { frame, rows, .. } in &lanes {
            let hidden = self.program.hidden;
            self.queue
                .write(self.frame_plane(*frame, 0, rows.len()), &activations[rows.start * hidden..rows.end * hidden])?;
        }
        self.launch_lanes(second, &lanes)
    }

    fn lane(&self, flight: &Flight, first_row: usize) -> Lane {
        let steps = flight.parts.iter().flat_map(|part| &self.recordings[part]).cloned().collect();
        Lane { steps, frame: flight.frame, rows: first_row..first_row + flight.batch.rows.len() }
    }

    fn launch_lanes(&mut self, flight: Flight, lanes: &[Lane]) -> Result<(), Fault> {
        let (start, (serial, pauses)) = (Instant::now(), self.submit_lanes(lanes)?);
        let submitted = Some(Submitted { serial, parts: flight.parts.clone(), start, found_queue_idle: true });
        self.in_flight.push_back(Flight { pauses, submitted, ..flight });
        Ok(())
    }

    pub(super) fn land(&mut self, mut flight: Flight) -> Result<Output<'_>, Fault> {
        self.finish(&mut flight)?;
        let (logits, rows) = (flight.logits.unwrap_or_default(), flight.batch.rows.len());
        let (floats, plane) = (flight.result_floats, rows * self.program.hidden);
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
        flight.submitted.take().map_or(Ok(()), |submitted| self.wait_for(submitted))?;
        let logits =
            flight.first_turn.take().map(|turn| self.collect(flight.segment, flight.frame, turn, &flight.batch));
        flight.logits = Some(logits.transpose()?.unwrap_or_default());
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
            for (index, step) in self.recordings[part].iter().cloned().enumerate() {
                let Step::Run(commands) = step else { continue };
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
