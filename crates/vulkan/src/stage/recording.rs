//! Records the commands for a part of a batch's work: copies in, dispatches, and copies out.

use std::ops::Range;
use std::sync::Arc;

use vkinfer_model::Fault;
use vkinfer_model::layout::{TOP_K_WORDS, float_bytes};
use vkinfer_model::program::BufferId;

use super::VulkanStage;
use crate::Region;
use crate::commands::{Commands, Recorder};
use crate::kernels::{Bucket, Dispatch};

/// Up to here a batch is decoding, where a further submit would show. So it is cut only where it is this many times
/// as much work as a submit of prefill.
const MAX_DECODING_ROWS: usize = 8;
const DECODING_SUBMITS_WORTH: u64 = 10;

/// All that a recording depends on. `rows` are those of a bucket.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Part {
    Layers(Layers),
    /// One turn of the output layer. The first `whole_rows` send all their logits.
    Output {
        segment: usize,
        frame: usize,
        rows: usize,
        whole_rows: usize,
        has_lists: bool,
    },
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Layers {
    pub segment: usize,
    /// All of the segment's, or one branch of a tensor-parallel rank.
    pub ops: Range<usize>,
    pub frame: usize,
    pub rows: usize,
    pub deep: bool,
    /// Of a rank's branches, only the first copies the batch to the card.
    pub loads_batch: bool,
    pub returns_activations: bool,
}

#[derive(Default)]
struct Work {
    rows: usize,
    copies_in: Vec<(Region, Region)>,
    dispatches: Vec<Dispatch>,
    copies_out: Vec<(Region, Region)>,
}

impl VulkanStage {
    /// For at most this many dispatches, and a few copies.
    pub(super) fn recorder(&self, dispatches: usize) -> Result<Recorder, Fault> {
        self.queue.recorder(if self.trace { dispatches + 3 } else { 0 })
    }

    /// Does nothing if the part has been recorded.
    pub(super) fn record(&mut self, part: &Part) -> Result<(), Fault> {
        if !self.recordings.contains_key(part) {
            let work = match *part {
                Part::Layers(ref layers) => self.layers(layers),
                Part::Output { segment, frame, rows, whole_rows, has_lists } => {
                    self.output_layer(segment, frame, rows, whole_rows, has_lists)
                }
            };
            let commands = self.cut_into_submits(work)?;
            self.recordings.insert(part.clone(), commands);
            self.queue.counters.recordings += 1;
        }
        Ok(())
    }

    /// The copy that fills a buffer from this offset of the transfer buffer.
    fn fetch(&self, offset: u64, buffer: BufferId) -> (Region, Region) {
        (self.transfer_part(offset, self.region(buffer).bytes), self.region(buffer))
    }

    fn layers(&self, layers: &Layers) -> Work {
        let (program, scratch) = (&self.program, self.program.scratch);
        let (segment, frame, rows) =
            (&program.segments[layers.segment], self.transfer.frames[layers.frame], layers.rows);
        let mut bucket = Bucket::holding(program, &self.tuning, rows, false);
        bucket.deep = layers.deep;
        let plane = |id| self.region(id).part(0, float_bytes(rows, program.hidden));
        // Host memory and the card's, for the way in and for the way out.
        let [mut copies_in, results] = [0, 1].map(|side| match scratch.exchange {
            Some(exchange) => vec![(plane(exchange[side]), plane(scratch.residual))],
            None => ([&segment.inputs, &segment.results][side].iter().enumerate())
                .map(|(index, &id)| (self.frame_plane(layers.frame, index, rows), plane(id)))
                .collect(),
        });
        if layers.loads_batch {
            let extras = self.transfer_part(frame.extras, float_bytes(rows, segment.extras_width));
            copies_in.push(self.fetch(frame.batch, scratch.batch));
            copies_in.extend(scratch.extras.filter(|_| extras.bytes > 0).map(|id| (extras, self.region(id))));
        }
        let copies_out = results.into_iter().filter(|_| layers.returns_activations).map(|(host, card)| (card, host));
        let dispatches = bucket.dispatches(&segment.layers[layers.ops.clone()]);
        Work { rows, copies_in, dispatches, copies_out: copies_out.collect() }
    }

    fn output_layer(&self, segment: usize, frame: usize, rows: usize, whole_rows: usize, has_lists: bool) -> Work {
        let Some(output) = &self.program.segments[segment].output else { return Work::default() };
        let bucket = Bucket::holding(&self.program, &self.tuning, rows, true);
        let [whole, lists] = self.results(whole_rows, if has_lists { rows - whole_rows } else { 0 });
        let mut work = Work {
            rows,
            copies_in: vec![self.fetch(self.transfer.frames[frame].output_rows, self.program.scratch.output_rows)],
            dispatches: bucket.dispatches(&output.ops),
            copies_out: Vec::from_iter(
                (whole_rows > 0).then(|| (self.region(output.logits).part(0, whole.bytes), whole)),
            ),
        };
        if let Some(top_k) = output.top_k.filter(|_| has_lists) {
            work.dispatches.extend(bucket.top_k(output));
            work.copies_out.push((self.region(top_k).part(float_bytes(whole_rows, TOP_K_WORDS), lists.bytes), lists));
        }
        work
    }

    /// Bounds the work of each submit, so that the driver's watchdog does not fire.
    fn cut_into_submits(&mut self, work: Work) -> Result<Vec<Arc<Commands>>, Fault> {
        let most_work = match work.rows {
            1 => u64::MAX,
            2..=MAX_DECODING_ROWS => self.tuning.submit_work.saturating_mul(DECODING_SUBMITS_WORTH),
            _ => self.tuning.submit_work,
        };
        let (mut finished, mut recorder, mut so_far) = (Vec::new(), self.recorder(work.dispatches.len())?, 0);
        recorder.copy(&work.copies_in);
        for dispatch in &work.dispatches {
            if so_far > 0 && so_far + dispatch.work > most_work {
                finished.push(std::mem::replace(&mut recorder, self.recorder(work.dispatches.len())?).finish()?);
                so_far = 0;
            }
            so_far += dispatch.work;
            recorder.dispatch(&mut self.pipelines, dispatch)?;
        }
        if !work.copies_out.is_empty() {
            recorder.copy(&work.copies_out);
        }
        finished.push(recorder.finish()?);
        Ok(finished)
    }
}
