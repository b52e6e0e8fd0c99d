//! Records a segment's layers, or its head, for one bucket.

use std::sync::Arc;

use vkinfer_model::Fault;
use vkinfer_model::layout::SHORTLIST_WORDS;
use vkinfer_model::program::{Program, Segment};

use crate::commands::{Commands, Recorder};
use crate::device::Device;
use crate::kernels::Bucket;
use crate::memory::Memory;
use crate::pipelines::Pipelines;

/// Up to here a pass is decoding, where a further submit would show. So it is cut only where it is this many times
/// as much work as a submit of prefill.
const MAX_DECODING_ROWS: usize = 8;
const DECODING_SUBMITS_WORTH: u64 = 10;

/// Where things lie in the transfer buffer once loading is over, in bytes. The step is at its start.
#[derive(Clone, Copy)]
pub(crate) struct Mailbox {
    pub picks: usize,
    pub extras: usize,
    /// Activations on the way in; activations or logits on the way out.
    pub values: usize,
}

impl Mailbox {
    pub fn of(program: &Program) -> Mailbox {
        let (scratch, bytes) = (program.scratch, |id| program.buffer(id).bytes as usize);
        let (picks, extras) = (bytes(scratch.step), bytes(scratch.step) + bytes(scratch.picks));
        Mailbox { picks, extras, values: extras + scratch.extras.map_or(0, bytes) }
    }
}

/// What a recording runs, and what it sends back.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Output {
    /// The layers alone, for the head to follow.
    Nothing,
    /// The layers, and their activations.
    Activations,
    /// A member's branch, from one tray to the other. Only the first of a pass fetches the step.
    Branch {
        is_first: bool,
    },
    Logits,
    Shortlists,
}

/// A device with what commands are recorded against.
pub(crate) struct Workbench {
    pub pipelines: Pipelines,
    pub memory: Memory,
    pub device: Arc<Device>,
    pub trace: bool,
}

impl Workbench {
    /// For at most this many dispatches, and a few copies.
    pub fn recorder(&self, dispatches: usize) -> Result<Recorder, Fault> {
        Recorder::timing(&self.device, if self.trace { dispatches + 3 } else { 0 })
    }

    /// Returns command buffers to submit in turn. A lone row always gets exactly one.
    pub fn record(&mut self, segment: &Segment, bucket: Bucket, output: Output) -> Result<Vec<Commands>, Fault> {
        let Program { scratch, hidden, vocabulary, extras_width, .. } = *bucket.program;
        let (mailbox, memory) = (Mailbox::of(bucket.program), &self.memory);
        let whole = |offset, id| (memory.transfer_region(offset), memory.region(id), memory.region(id).range);
        let (values, row_bytes) = (memory.transfer_region(mailbox.values), |width| (bucket.rows * width * 4) as u64);
        let ops = if bucket.picked { &segment.head } else { &segment.layers };
        let mut dispatches = bucket.dispatches(ops);
        dispatches.extend(bucket.shortlist().filter(|_| output == Output::Shortlists));
        let most_work = match bucket.rows {
            1 => u64::MAX,
            2..=MAX_DECODING_ROWS => bucket.tuning.submit_work.saturating_mul(DECODING_SUBMITS_WORTH),
            _ => bucket.tuning.submit_work,
        };

        let (mut finished, mut recorder, mut work) = (Vec::new(), self.recorder(dispatches.len())?, 0);
        let trays = scratch.trays.filter(|_| matches!(output, Output::Branch { .. }));
        let [input, results] = trays.map_or([values; 2], |trays| trays.map(|id| memory.region(id)));
        if bucket.picked {
            recorder.copy(&[whole(mailbox.picks, scratch.picks)]);
        } else {
            let mut copies = vec![(input, memory.region(scratch.residual), row_bytes(hidden))];
            if output != (Output::Branch { is_first: false }) {
                let extras = memory.transfer_region(mailbox.extras);
                copies.push(whole(0, scratch.step));
                copies.extend(scratch.extras.map(|id| (extras, memory.region(id), row_bytes(extras_width))));
            }
            recorder.copy(&copies);
        }
        for dispatch in &dispatches {
            if work > 0 && work + dispatch.work > most_work {
                finished.push(std::mem::replace(&mut recorder, self.recorder(dispatches.len())?).finish()?);
                work = 0;
            }
            work += dispatch.work;
            recorder.dispatch(&mut self.pipelines, memory, dispatch)?;
        }
        let (source, width) = match output {
            Output::Nothing => (None, 0),
            Output::Activations | Output::Branch { .. } => (Some(scratch.residual), hidden),
            Output::Logits => (Some(scratch.wide), vocabulary),
            Output::Shortlists => (scratch.shortlists, SHORTLIST_WORDS),
        };
        if let Some(source) = source {
            recorder.copy(&[(memory.region(source), results, row_bytes(width))]);
        }
        finished.push(recorder.finish()?);
        Ok(finished)
    }
}
