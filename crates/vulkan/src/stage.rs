use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use vkinfer_gguf::Gguf;
use vkinfer_model::layout::{ARRIVAL_COUNTERS, MAX_TOP, SHORTLIST_WORDS};
use vkinfer_model::program::Program;
use vkinfer_model::tensor::Trays;
use vkinfer_model::{Fault, Shortlist, Span, Stage, Step};

use crate::commands::{Commands, Recorder};
use crate::device::Device;
use crate::kernels::{Bucket, DEEP_TOKENS, Dispatch, Job, Kernel, Tuning};
use crate::memory::{Memory, Region};
use crate::pipelines::Pipelines;
use crate::queue::Queue;
use crate::recording::{Mailbox, Output, Workbench};
use crate::upload::upload;
use crate::{Card, shortlist};

pub struct Options<'a> {
    pub tuning: Tuning,
    /// Fills all memory with NaNs first, so that reading anything unwritten shows in the results.
    pub poison: bool,
    /// Times every kernel and copy on the device.
    pub trace: bool,
    /// Empty, or exactly what [`VulkanStage::pipeline_cache`] gave under this driver: drivers may crash on anything else.
    pub pipeline_cache: &'a [u8],
    /// Told the bytes of each batch of weights as it arrives.
    pub progress: &'a dyn Fn(u64),
    /// For a member of a tensor group. They are imported if the driver allows.
    pub trays: Option<&'a Trays>,
}

impl Options<'_> {
    pub fn new(tuning: Tuning) -> Self {
        Options { tuning, poison: false, trace: false, pipeline_cache: &[], progress: &|_| (), trays: None }
    }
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
    deep: bool,
    output: Output,
}

fn is_deep(step: &Step) -> bool {
    matches!(&step.rows[..], [row] if row.position as usize >= DEEP_TOKENS)
}

/// A program on a card. Each bucket is recorded once, and from then on only replayed.
pub struct VulkanStage {
    pub(crate) program: Program,
    pub(crate) tuning: Tuning,
    recordings: HashMap<Part, Vec<Commands>>,
    /// How long each submit last took: the best guess for its next time.
    durations: HashMap<Vec<Part>, Duration>,
    pub(crate) queue: Queue,
    pub(crate) bench: Workbench,
}

impl VulkanStage {
    /// `program` is for [`Card::target`].
    pub fn new(card: &Card, file: &Gguf, program: Program, options: Options) -> Result<VulkanStage, Fault> {
        let device = Device::open(card, false)?;
        let (mut memory, mut queue) = (Memory::new(&device, &program, options.trays)?, Queue::new(&device)?);
        let mut recorder = Recorder::new(&device)?;
        for block in memory.blocks.iter().filter(|block| options.poison && block.tray.is_none()) {
            recorder.fill(Region { buffer: block.buffer, offset: 0, range: block.bytes }, u32::MAX);
        }
        let (queries, range) = (memory.region(program.scratch.queries), 4 * ARRIVAL_COUNTERS as u64);
        recorder.fill(Region { offset: queries.offset + queries.range - range, range, ..queries }, 0);
        queue.run(&[&recorder.finish()?], None, || ())?;
        upload(&device, &mut queue, &mut memory, (file, &program), options.progress)?;
        let bench = Workbench {
            pipelines: Pipelines::new(&device, options.pipeline_cache)?,
            memory,
            device,
            trace: options.trace,
        };
        Ok(VulkanStage {
            program,
            tuning: options.tuning,
            recordings: HashMap::new(),
            durations: HashMap::new(),
            queue,
            bench,
        })
    }

    /// Records what one token needs, so that the first does not wait for it.
    pub fn get_ready(&mut self) -> Result<(), Fault> {
        for segment in 0..self.program.segments.len() {
            let has_head = !self.program.segments[segment].head.is_empty();
            let output = match self.program.segments[segment].branch {
                Some(_) => Output::Branch { is_first: segment == 0 },
                None if has_head => Output::Nothing,
                None => Output::Activations,
            };
            self.part(segment, 1, false, output)?;
            self.part(segment, 1, self.program.capacity.context > DEEP_TOKENS, output)?;
            if has_head {
                self.part(segment, 1, false, Output::Logits)?;
                if self.has_shortlists() {
                    self.part(segment, 1, false, Output::Shortlists)?;
                }
            }
        }
        Ok(())
    }

    /// Weights and cache are laid out the same for every tuning, so they stay.
    pub fn retune(&mut self, tuning: Tuning) {
        self.tuning = tuning;
        self.durations.clear();
        self.recordings.clear();
    }

    /// Compiles kernels side by side, on all cores. One that fails is tried again, and reported, when it is used.
    pub fn compile(&mut self, kernels: &BTreeSet<Kernel>) {
        self.bench.pipelines.compile_all(kernels);
    }

    /// What a segment's layers would dispatch for a step, under any tuning.
    pub fn dispatches(&self, tuning: &Tuning, segment: usize, step: &Step) -> Vec<Dispatch> {
        let mut bucket = Bucket::holding(&self.program, tuning, step.rows.len(), false);
        bucket.deep = is_deep(step);
        bucket.dispatches(&self.program.segments[segment].layers)
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    pub fn pipeline_cache(&self) -> Vec<u8> {
        self.bench.pipelines.cache_bytes()
    }

    pub fn counters(&self) -> Counters {
        self.queue.counters
    }

    fn has_shortlists(&self) -> bool {
        self.tuning.shortlists && self.program.scratch.shortlists.is_some()
    }

    /// Finds the bucket for this many rows, and records it if it is new.
    fn part(&mut self, segment: usize, rows: usize, deep: bool, output: Output) -> Result<Part, Fault> {
        let mut bucket =
            Bucket::holding(&self.program, &self.tuning, rows, matches!(output, Output::Logits | Output::Shortlists));
        bucket.deep = deep && self.tuning[Job::DeepAttention] != self.tuning[Job::ShortAttention];
        let part = Part { segment, rows: bucket.rows, deep: bucket.deep, output };
        if !self.recordings.contains_key(&part) {
            let commands = self.bench.record(&self.program.segments[segment], bucket, output)?;
            self.recordings.insert(part, commands);
            self.queue.counters.recordings += 1;
        }
        Ok(part)
    }

    /// Runs the head for some picks, in the same submit as `parts`. Returns the words that came back.
    fn run_head(
        &mut self,
        mut parts: Vec<Part>,
        segment: usize,
        picks: &[u32],
        top: Option<usize>,
    ) -> Result<&[u32], Fault> {
        let mailbox = Mailbox::of(&self.program);
        let (output, width) =
            top.map_or((Output::Logits, self.program.vocabulary), |_| (Output::Shortlists, SHORTLIST_WORDS));
        self.post(mailbox.picks, &[&[picks.len() as u32, top.unwrap_or(0) as u32], picks].concat());
        parts.push(self.part(segment, picks.len(), false, output)?);
        self.submit(parts)?;
        Ok(self.mail(mailbox.values, picks.len() * width))
    }

    /// Runs parts in order. Where one ends and the next begins, they share a submit.
    fn submit(&mut self, parts: Vec<Part>) -> Result<(), Fault> {
        let expected = self.durations.get(&parts).copied();
        let mut submits = vec![Vec::new()];
        for (index, commands) in parts.iter().flat_map(|part| self.recordings[part].iter().enumerate()) {
            match submits.last_mut().filter(|_| index == 0) {
                Some(last) => last.push(commands),
                None => submits.push(vec![commands]),
            }
        }
        let start = Instant::now();
        self.queue.run_in_turn(&Vec::from_iter(submits.iter().map(Vec::as_slice)), expected, || ())?;
        self.durations.insert(parts, start.elapsed());
        Ok(())
    }

    /// `len` is that of the activations which come with it.
    fn post_step(&mut self, step: &Step, len: usize) -> Result<(), Fault> {
        let (Program { capacity, hidden, extras_width, .. }, rows) = (&self.program, step.rows.len());
        if !step.fits(*capacity) || len != rows * hidden || step.extras.len() != rows * extras_width {
            return Err(Fault::Device("a step does not fit the buffers that were planned".into()));
        }
        self.post(0, &step.words());
        self.post(Mailbox::of(&self.program).extras, &step.extras);
        Ok(())
    }

    /// The first bytes of the block that stands in for a member's input (0) or output (1), unless the tray was imported.
    fn staged(&mut self, tray: usize, bytes: usize) -> Option<&mut [u8]> {
        let block = &mut self.bench.memory.blocks[self.program.buffer(self.program.scratch.trays?[tray]).allocation];
        // SAFETY: the queue waits for all that it submits, so the device is idle.
        block.tray.is_none().then(|| unsafe { block.host(0..bytes) })
    }

    pub(crate) fn mail<T: bytemuck::Pod>(&mut self, offset: usize, len: usize) -> &mut [T] {
        // SAFETY: the queue waits for all that it submits, so the device is idle.
        bytemuck::cast_slice_mut(unsafe { self.bench.memory.transfer().host(offset..offset + len * size_of::<T>()) })
    }

    pub(crate) fn post<T: bytemuck::Pod>(&mut self, offset: usize, values: &[T]) {
        self.mail(offset, values.len()).copy_from_slice(values);
    }
}

impl Stage for VulkanStage {
    fn run(&mut self, segment: usize, step: &Step, values: &mut Vec<f32>) -> Result<Vec<Shortlist>, Fault> {
        let Program { capacity, hidden, vocabulary, .. } = self.program;
        let (mailbox, rows) = (Mailbox::of(&self.program), step.rows.len());
        self.post_step(step, values.len())?;
        self.post(mailbox.values, values);
        values.clear();

        let has_head = !self.program.segments[segment].head.is_empty();
        let (returns_rows, runs_head) = (!has_head || step.keeps_states, has_head && !step.picks.is_empty());
        let mut parts = vec![self.part(
            segment,
            rows,
            is_deep(step),
            if returns_rows { Output::Activations } else { Output::Nothing },
        )?];
        if returns_rows || !runs_head {
            self.submit(std::mem::take(&mut parts))?;
            values.extend_from_slice(self.mail(mailbox.values, if returns_rows { rows * hidden } else { 0 }));
        }
        if !runs_head {
            return Ok(Vec::new());
        }
        let can_shortlist = self.has_shortlists() && step.picks.len() <= capacity.picks();
        if let Some(top) = step.top.filter(|top| can_shortlist && (1..=MAX_TOP).contains(top)) {
            let words = self.run_head(std::mem::take(&mut parts), segment, &step.picks, Some(top))?;
            if let Some(shortlists) = shortlist::read(words, vocabulary) {
                return Ok(shortlists);
            }
        }
        for picks in step.picks.chunks(capacity.picks()) {
            values.extend_from_slice(bytemuck::cast_slice(self.run_head(
                std::mem::take(&mut parts),
                segment,
                picks,
                None,
            )?));
        }
        Ok(Vec::new())
    }

    fn contribute(&mut self, segment: usize, step: &Step, trays: &Trays, len: usize) -> Result<(), Fault> {
        if segment == 0 {
            self.post_step(step, len)?;
        }
        // Held until the submit has ended, since the device may be using both.
        let (input, mut output, bytes) = (trays.input.read(), trays.output.write(), 4 * len);
        self.staged(0, bytes).into_iter().for_each(|staged| staged.copy_from_slice(&input[..bytes]));
        let part = self.part(segment, step.rows.len(), is_deep(step), Output::Branch { is_first: segment == 0 })?;
        self.submit(vec![part])?;
        self.staged(1, bytes).into_iter().for_each(|staged| output[..bytes].copy_from_slice(staged));
        Ok(())
    }

    fn allocated_bytes(&self) -> u64 {
        self.bench.device.allocated_bytes.load(Ordering::Relaxed)
    }

    fn take_spans(&mut self) -> Vec<Span> {
        std::mem::take(&mut self.queue.spans)
    }
}
