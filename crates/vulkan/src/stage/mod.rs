//! A program on a card.

mod ceilings;
mod expert_cache;
mod flight;
mod outputs;
mod pauses;
mod peers;
mod probe;
mod recording;
mod state;
mod streaming;
mod upload;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use expert_cache::CachedLayer;
use flight::Flight;
use peers::Peers;
use recording::{Part, Step};
use vkinfer_gguf::Gguf;
use vkinfer_model::layout::{ARRIVAL_COUNTERS, float_bytes};
use vkinfer_model::program::{BufferId, FRAMES, Program, Segment, Transfer};
use vkinfer_model::{Batch, Fault, Output, Pause, Span, Stage, StateLocation, Ticket};

use crate::kernels::{Bucket, Dispatch, Kernel, Tuning};
use crate::pipelines::Pipelines;
use crate::queue::Queue;
use crate::{CacheData, Card, Counters, Region};

pub struct Options<'a> {
    pub tuning: Tuning,
    /// Fills all memory with NaNs first, so that reading anything unwritten shows in the results.
    pub poison: bool,
    /// Times every kernel and copy on the device.
    pub trace: bool,
    pub pipeline_cache: Option<&'a CacheData>,
    /// Told the bytes of each batch of weights as it arrives.
    pub progress: &'a dyn Fn(u64),
}

impl Options<'_> {
    pub fn new(tuning: Tuning) -> Self {
        Options { tuning, poison: false, trace: false, pipeline_cache: None, progress: &|_| () }
    }
}

/// Commands are recorded once for each power of two of batch size, and from then on only replayed.
pub struct VulkanStage {
    program: Program,
    transfer: Transfer,
    tuning: Tuning,
    trace: bool,
    queue: Queue,
    pipelines: Pipelines,
    recordings: HashMap<Part, Vec<Step>>,
    /// By block.
    cached_layers: HashMap<usize, CachedLayer>,
    /// Set once a rank is [connected](VulkanStage::connect).
    peers: Option<Peers>,
    /// How long these parts last took: the best guess for their next time.
    durations: HashMap<Vec<Part>, Duration>,
    /// What [`Stage::prepare`] has made ready.
    prepared: Option<Flight>,
    /// Oldest first, each in a frame of its own.
    in_flight: VecDeque<Flight>,
    tickets: u64,
}

impl VulkanStage {
    /// `program` is for [`Card::target`].
    pub fn new(card: &Card, file: &Gguf, program: Program, options: Options) -> Result<VulkanStage, Fault> {
        let Options { tuning, poison, trace, pipeline_cache, progress } = options;
        let transfer = program.transfer.ok_or_else(|| Fault::Internal("the program is for the host".into()))?;
        let queue = Queue::open(card, &program)?;
        let pipelines = Pipelines::new(&queue.device, pipeline_cache.unwrap_or(&CacheData::default()))?;
        let (recordings, durations, prepared, in_flight, tickets) = Default::default();
        let mut stage = VulkanStage {
            cached_layers: CachedLayer::all_of(&program),
            peers: None,
            program,
            transfer,
            tuning,
            trace,
            queue,
            pipelines,
            recordings,
            durations,
            prepared,
            in_flight,
            tickets,
        };
        stage.clear(poison)?;
        stage.upload(file, progress)?;
        Ok(stage)
    }

    /// Zeroes the workspaces' counters. A draft head may attend to entries that it has had no chance to write, so with
    /// one the KV cache is zeroed too.
    fn clear(&mut self, poison: bool) -> Result<(), Fault> {
        let (mut recorder, memory) = (self.queue.recorder(0)?, self.queue.memory());
        let allocations = (0..self.program.allocations.len()).map(|index| memory.whole(index));
        allocations.filter(|_| poison).for_each(|whole| recorder.fill(whole, u32::MAX));
        for workspace in self.program.scratch.workspaces.into_iter().flatten().map(|id| self.region(id)) {
            let bytes = float_bytes(1, ARRIVAL_COUNTERS);
            recorder.fill(workspace.part(workspace.bytes - bytes, bytes), 0);
        }
        if self.program.segments.iter().any(Segment::is_draft_head) {
            self.program.states.iter().flat_map(|(_, ids)| ids).for_each(|&id| recorder.fill(self.region(id), 0));
        }
        self.queue.run(recorder.finish()?)
    }

    /// Weights and KV cache are laid out the same for every tuning, so they stay.
    pub fn retune(&mut self, tuning: Tuning) {
        (self.tuning, self.prepared) = (tuning, None);
        self.durations.clear();
        self.recordings.clear();
    }

    /// Compiles kernels side by side, on all cores. One that fails is tried again, and reported, when it is used.
    pub fn compile(&mut self, kernels: &BTreeSet<Kernel>) {
        self.pipelines.compile_all(kernels);
    }

    /// What a segment's layers would dispatch for a batch, under any tuning.
    pub fn dispatches(&self, tuning: &Tuning, segment: usize, batch: &Batch) -> Vec<Dispatch> {
        Bucket::of(&self.program, tuning, batch).dispatches(&self.program.segments[segment].layers)
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    pub fn pipeline_cache(&self) -> CacheData {
        self.pipelines.cache_data()
    }

    pub fn counters(&self) -> Counters {
        self.queue.counters
    }

    fn region(&self, id: BufferId) -> Region {
        Region::of(&self.program, id)
    }

    /// Of the transfer buffer.
    fn transfer_part(&self, offset: u64, bytes: u64) -> Region {
        self.region(self.transfer.buffer).part(offset, bytes)
    }

    /// The whole transfer buffer, for work other than a batch.
    fn take_transfer_buffer(&mut self) -> Result<Region, Fault> {
        self.prepared = None;
        match self.in_flight.is_empty() {
            true => Ok(self.queue.memory().whole(self.region(self.transfer.buffer).allocation)),
            false => Err(Fault::Internal("the transfer buffer is in use by a batch".into())),
        }
    }
}

impl Stage for VulkanStage {
    /// A card that streams lends its buffers to the CPU between batches, and one that caches experts changes them then.
    fn frames(&self) -> usize {
        if self.program.streaming.is_some() || !self.cached_layers.is_empty() { 1 } else { FRAMES }
    }

    fn prepare(&mut self, segment: usize, batch: &Arc<Batch>) {
        self.prepared = self.load_frame(segment, batch, None).ok();
    }

    fn submit(&mut self, segment: usize, batch: &Arc<Batch>, activations: &[f32]) -> Result<Ticket, Fault> {
        let prepared = self.prepared.take().filter(|flight| flight.is_for(segment, batch));
        let flight = prepared.map_or_else(|| self.load_frame(segment, batch, None), Ok)?;
        self.launch(flight, activations)?;
        self.tickets += 1;
        Ok(Ticket(self.tickets))
    }

    fn submit_halves(&mut self, halves: &[Arc<Batch>; 2], activations: &[f32]) -> Result<Ticket, Fault> {
        self.launch_halves(halves, activations)?;
        self.tickets += 1;
        Ok(Ticket(self.tickets))
    }

    fn pause(&mut self) -> Result<Option<Pause<'_>>, Fault> {
        self.next_pause()
    }

    fn resume(&mut self) -> Result<(), Fault> {
        self.queue.open_gate()
    }

    fn abandon(&mut self) {
        self.in_flight.clear();
        self.queue.abandon();
    }

    fn refill_experts(&mut self, file: &Gguf) -> Result<(), Fault> {
        self.follow_use(file)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Output<'_>, Fault> {
        let is_oldest = ticket.0 + self.in_flight.len() as u64 == self.tickets + 1;
        let flight = if is_oldest { self.in_flight.pop_front() } else { None };
        self.land(flight.ok_or_else(|| Fault::Internal("a ticket was waited for out of turn".into()))?)
    }

    fn save_state(&mut self, location: &StateLocation) -> Result<Vec<u8>, Fault> {
        self.download_state(location)
    }

    fn restore_state(&mut self, location: &StateLocation, bytes: &[u8]) -> Result<(), Fault> {
        self.upload_state(location, bytes)
    }

    fn allocated_bytes(&self) -> u64 {
        self.queue.memory().allocated_bytes()
    }

    fn take_spans(&mut self) -> Vec<Span> {
        std::mem::take(&mut self.queue.spans)
    }
}

impl Drop for VulkanStage {
    fn drop(&mut self) {
        if !self.queue.drain() {
            // Freeing anything on a hung card could block.
            std::mem::forget((self.pipelines.clone(), std::mem::take(&mut self.recordings)));
        }
    }
}
