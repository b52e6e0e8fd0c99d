use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use vkinfer_gguf::Gguf;
use vkinfer_model::program::Program;
use vkinfer_model::{Fault, Span, Stage, Step};

use crate::Card;
use crate::commands::{Commands, Queue, Recorder};
use crate::device::Device;
use crate::kernels::{Bucket, Tuning};
use crate::memory::{Memory, Region};
use crate::pipelines::Pipelines;
use crate::recording::{Mailbox, Workbench};
use crate::upload::upload;

pub struct Options<'a> {
    pub tuning: Tuning,
    /// Fills all memory with NaNs first, so that reading anything unwritten shows in the results.
    pub poison: bool,
    /// Times every kernel and copy on the device.
    pub trace: bool,
    /// Told the bytes of each batch of weights as it arrives.
    pub progress: &'a dyn Fn(u64),
}

/// Totals since the stage was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub submits: u64,
    pub recordings: u64,
}

/// Names a recording.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Part {
    segment: usize,
    rows: usize,
    head: bool,
}

/// A program on a card. Each bucket is recorded once, and from then on only replayed.
pub struct VulkanStage {
    pub(crate) program: Program,
    pub(crate) tuning: Tuning,
    recordings: HashMap<Part, Vec<Commands>>,
    /// How long the last submit took, and what it ran: the best guess for the next.
    last_submit: Option<(Vec<Part>, Duration)>,
    pub(crate) queue: Queue,
    pub(crate) bench: Workbench,
}

impl VulkanStage {
    /// `program` is for [`Card::target`].
    pub fn new(card: &Card, file: &Gguf, program: Program, options: Options) -> Result<VulkanStage, Fault> {
        let device = Device::open(card)?;
        let (mut memory, mut queue) = (Memory::new(&device, &program)?, Queue::new(&device)?);
        if options.poison {
            let mut recorder = Recorder::new(&device)?;
            for block in &memory.blocks {
                recorder.fill(Region { buffer: block.buffer, offset: 0, range: block.bytes }, u32::MAX);
            }
            queue.run(&[&recorder.finish()?], None, || ())?;
        }
        upload(&device, &mut queue, &mut memory, (file, &program), options.progress)?;
        let bench = Workbench { pipelines: Pipelines::new(&device)?, memory, device, trace: options.trace };
        let mut stage = VulkanStage {
            program,
            tuning: options.tuning,
            recordings: HashMap::new(),
            last_submit: None,
            queue,
            bench,
        };
        for segment in 0..stage.program.segments.len() {
            stage.part(segment, 1, false)?;
            if !stage.program.segments[segment].head.is_empty() {
                stage.part(segment, 1, true)?;
            }
        }
        Ok(stage)
    }

    pub fn counters(&self) -> Counters {
        self.queue.counters
    }

    /// Finds the bucket for this many rows, and records it if it is new.
    fn part(&mut self, segment: usize, rows: usize, head: bool) -> Result<Part, Fault> {
        let capacity = self.program.capacity;
        let part = Part {
            segment,
            rows: rows.next_power_of_two().min(if head { capacity.picks() } else { capacity.rows }),
            head,
        };
        if !self.recordings.contains_key(&part) {
            let bucket = Bucket { program: &self.program, tuning: &self.tuning, rows: part.rows, picked: head };
            let commands = self.bench.record(&self.program.segments[segment], bucket)?;
            self.recordings.insert(part, commands);
            self.queue.counters.recordings += 1;
        }
        Ok(part)
    }

    /// Runs parts in order. Where one ends and the next begins, they share a submit.
    fn submit(&mut self, parts: Vec<Part>) -> Result<(), Fault> {
        let expected = self.last_submit.take().filter(|(last, _)| *last == parts).map(|(_, time)| time);
        let (mut start, mut batch) = (Instant::now(), Vec::new());
        for part in &parts {
            for (index, commands) in self.recordings[part].iter().enumerate() {
                if index > 0 {
                    self.queue.run(&std::mem::take(&mut batch), None, || ())?;
                    start = Instant::now();
                }
                batch.push(commands);
            }
        }
        self.queue.run(&batch, expected, || ())?;
        self.last_submit = Some((parts, start.elapsed()));
        Ok(())
    }

    pub(crate) fn mail<T: bytemuck::Pod>(&mut self, offset: usize, len: usize) -> &mut [T] {
        // SAFETY: the queue waits for all that it submits, so the device is idle.
        bytemuck::cast_slice_mut(unsafe { self.bench.memory.transfer().host(offset..offset + len * size_of::<T>()) })
    }

    /// Writes a count, then words.
    fn mail_list(&mut self, offset: usize, count: usize, words: &[u32]) {
        let mail = self.mail(offset, 1 + words.len());
        mail[0] = count as u32;
        mail[1..].copy_from_slice(words);
    }
}

impl Stage for VulkanStage {
    fn run(&mut self, segment: usize, step: &Step, values: &mut Vec<f32>) -> Result<(), Fault> {
        let Program { capacity, hidden, vocabulary, .. } = self.program;
        let (mailbox, rows) = (Mailbox::of(&self.program), step.rows.len());
        if !step.fits(capacity) || values.len() != rows * hidden {
            return Err(Fault::Device("a step does not fit the buffers that were planned".into()));
        }
        let row_words = step.rows.iter().flat_map(|row| [row.position, row.table]);
        self.mail_list(0, rows, &row_words.chain(step.pages.iter().copied()).collect::<Vec<_>>());
        self.mail(mailbox.values, values.len()).copy_from_slice(values);
        values.clear();

        let mut parts = vec![self.part(segment, rows, false)?];
        let has_head = !self.program.segments[segment].head.is_empty();
        if !has_head || step.picks.is_empty() {
            self.submit(parts)?;
            values.extend_from_slice(self.mail(mailbox.values, if has_head { 0 } else { rows * hidden }));
            return Ok(());
        }
        for picks in step.picks.chunks(capacity.picks()) {
            self.mail_list(mailbox.picks, picks.len(), picks);
            parts.push(self.part(segment, picks.len(), true)?);
            self.submit(std::mem::take(&mut parts))?;
            values.extend_from_slice(self.mail(mailbox.values, picks.len() * vocabulary));
        }
        Ok(())
    }

    fn allocated_bytes(&self) -> u64 {
        self.bench.device.allocated_bytes.load(Ordering::Relaxed)
    }

    fn take_spans(&mut self) -> Vec<Span> {
        std::mem::take(&mut self.queue.spans)
    }
}
