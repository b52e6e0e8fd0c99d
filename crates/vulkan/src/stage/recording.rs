//! Records the commands for a part of a batch's work: copies in, dispatches, and copies out.

use std::sync::Arc;

use vkinfer_model::layout::{TOP_K_WORDS, float_bytes, routes_bytes};
use vkinfer_model::program::{BufferId, Op};
use vkinfer_model::{Encoding, Fault};

use super::VulkanStage;
use crate::Region;
use crate::commands::{Commands, Ownership, Recorder};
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
    pub frame: usize,
    pub rows: usize,
    pub deep: bool,
    /// Whether it takes turns with the other half of its batch.
    pub is_half: bool,
    /// For a rank: whether the output layer follows, and needs the last all-reduce's result.
    pub has_output: bool,
    pub returns_activations: bool,
    /// For a rank: whether its sums go to its peers, and not to the host.
    pub is_peer_to_peer: bool,
}

/// What a part becomes.
#[derive(Clone)]
pub(super) enum Step {
    Run(Arc<Commands>),
    /// The host has work to do once the commands so far have run.
    Pause(Reason),
    /// What follows waits for the host's answer to the oldest pause that has none.
    Gate,
}

#[derive(Clone, Copy)]
pub(super) enum Reason {
    AllReduce { has_share: bool, encoding: Encoding },
    Peers,
    Experts { block: usize },
}

/// A part before it is recorded.
pub(super) enum Item {
    Copy(Vec<(Region, Region)>),
    Zero(Region),
    Ownership(Ownership, Vec<Region>),
    Dispatch(Dispatch),
    Break(Step),
}

impl VulkanStage {
    /// For at most this many dispatches, and a few copies.
    pub(super) fn recorder(&self, dispatches: usize) -> Result<Recorder, Fault> {
        self.queue.recorder(if self.trace { dispatches + 3 } else { 0 })
    }

    /// Does nothing if the part has been recorded.
    pub(super) fn record(&mut self, part: &Part) -> Result<(), Fault> {
        if !self.recordings.contains_key(part) {
            let (rows, items) = match *part {
                Part::Layers(ref layers) => match &self.peers {
                    Some(peers) if layers.is_peer_to_peer => (layers.rows, self.peer_branches(layers, peers)),
                    _ if self.program.is_shard => (layers.rows, self.branches(layers)),
                    _ => (layers.rows, self.layers(layers)),
                },
                Part::Output { segment, frame, rows, whole_rows, has_lists } => {
                    (rows, self.output_layer(segment, frame, rows, whole_rows, has_lists))
                }
            };
            let steps = self.cut_into_submits(rows, items)?;
            self.recordings.insert(part.clone(), steps);
            self.queue.counters.recordings += 1;
        }
        Ok(())
    }

    /// The copy that fills a buffer from this offset of the transfer buffer.
    fn fetch(&self, offset: u64, buffer: BufferId) -> (Region, Region) {
        (self.transfer_part(offset, self.region(buffer).bytes), self.region(buffer))
    }

    pub(super) fn bucket(&self, layers: &Layers) -> Bucket<'_> {
        let mut bucket = Bucket::holding(&self.program, &self.tuning, layers.rows, false);
        bucket.deep = layers.deep;
        bucket
    }

    /// The copies of all of a batch but its activations.
    pub(super) fn fetch_batch(&self, layers: &Layers) -> Vec<(Region, Region)> {
        let (scratch, frame) = (self.program.scratch, self.transfer.frames[layers.frame]);
        let extras = self
            .transfer_part(frame.extras, float_bytes(layers.rows, self.program.segments[layers.segment].extras_width));
        let extras = scratch.extras.filter(|_| extras.bytes > 0).map(|id| (extras, self.region(id)));
        [self.fetch(frame.batch, scratch.batch)].into_iter().chain(extras).collect()
    }

    /// Where a frame's values lie at a pause.
    pub(super) fn paused_values(&self, frame: usize, rows: usize, words: usize) -> Region {
        self.transfer_part(self.transfer.frames[frame].activations, float_bytes(rows, words))
    }

    /// Where the routes of so many slots lie at a pause for experts.
    pub(super) fn paused_routes(&self, slots: usize) -> Region {
        self.transfer_part(self.transfer.frames[1].activations, routes_bytes(slots))
    }

    fn layers(&self, layers: &Layers) -> Vec<Item> {
        let (scratch, segment, rows) = (self.program.scratch, &self.program.segments[layers.segment], layers.rows);
        // Host memory and the card's.
        let planes = |buffers: &[BufferId]| {
            let plane = |(index, &id)| {
                (
                    self.frame_plane(layers.frame, index, rows),
                    self.region(id).part(0, float_bytes(rows, self.program.hidden)),
                )
            };
            Vec::from_iter(buffers.iter().enumerate().map(plane))
        };
        let (mut items, mut awaited) =
            (vec![Item::Copy([planes(&segment.inputs), self.fetch_batch(layers)].concat())], None);
        for (op, dispatches) in segment.layers.iter().zip(self.bucket(layers).dispatches_by_op(&segment.layers)) {
            if let Some(sums) = awaited.take_if(|_| op.leaves_slots()) {
                items.extend([Item::Break(Step::Gate), Item::Copy(vec![(sums, self.region(scratch.normalized))])]);
            }
            items.extend(dispatches.into_iter().map(Item::Dispatch));
            if let Op::Route(route) = op
                && let Some((cache, routes)) = route.cache.zip(scratch.routes)
            {
                let (input, choices) =
                    (self.paused_values(layers.frame, rows, cache.input.stride), self.paused_routes(rows * route.used));
                let copies = [(cache.input.buffer, input), (routes, choices)]
                    .map(|(id, host)| (self.region(id).part(0, host.bytes), host));
                items.extend([
                    Item::Copy(copies.into()),
                    Item::Break(Step::Pause(Reason::Experts { block: cache.block })),
                ]);
                awaited = Some(input);
            }
        }
        if layers.returns_activations {
            items.push(Item::Copy(planes(&segment.results).into_iter().map(|(host, card)| (card, host)).collect()));
        }
        items
    }

    /// A rank's branches. Each takes its input from the frame, and leaves its partial sums there.
    fn branches(&self, layers: &Layers) -> Vec<Item> {
        let (scratch, ops, bucket) =
            (self.program.scratch, &self.program.segments[layers.segment].layers, self.bucket(layers));
        let encoding = Encoding::for_link(layers.rows);
        // Host memory and the card's.
        let ends = |encoding: Encoding| {
            let host = self.paused_values(layers.frame, layers.rows, encoding.words(self.program.hidden));
            (
                host,
                self.region(if encoding == Encoding::Halves { scratch.normalized } else { scratch.residual })
                    .part(0, host.bytes),
            )
        };
        let convert = |encoding, packs| (encoding == Encoding::Halves).then(|| Item::Dispatch(bucket.halves(packs)));
        let mut has_batch = false;
        let mut load = |encoding| {
            let needs_batch = !std::mem::replace(&mut has_batch, !layers.is_half);
            let copies =
                [ends(encoding)].into_iter().chain(self.fetch_batch(layers).into_iter().filter(|_| needs_batch));
            [Item::Copy(copies.collect())].into_iter().chain(convert(encoding, false))
        };
        let (mut items, mut branch, mut incoming) = (Vec::new(), Vec::new(), Encoding::Floats);
        for (op, dispatches) in ops.iter().zip(bucket.dispatches_by_op(ops)) {
            branch.extend(dispatches.into_iter().map(Item::Dispatch));
            let Op::AllReduce { has_share } = *op else { continue };
            if has_share {
                let (host, card) = ends(encoding);
                items.extend(load(incoming).chain(branch.drain(..)).chain(convert(encoding, true)));
                items.push(Item::Copy(vec![(card, host)]));
            }
            items.extend([Step::Pause(Reason::AllReduce { has_share, encoding }), Step::Gate].map(Item::Break));
            incoming = encoding;
        }
        items.extend(layers.has_output.then(|| load(incoming)).into_iter().flatten());
        items
    }

    fn output_layer(&self, segment: usize, frame: usize, rows: usize, whole_rows: usize, has_lists: bool) -> Vec<Item> {
        let Some(output) = &self.program.segments[segment].output else { return Vec::new() };
        let bucket = Bucket::holding(&self.program, &self.tuning, rows, true);
        let [whole, lists] = self.results(whole_rows, if has_lists { rows - whole_rows } else { 0 });
        let mut dispatches = bucket.dispatches(&output.ops);
        let mut copies_out =
            Vec::from_iter((whole_rows > 0).then(|| (self.region(output.logits).part(0, whole.bytes), whole)));
        if let Some(top_k) = output.top_k.filter(|_| has_lists) {
            dispatches.extend(bucket.top_k(output));
            copies_out.push((self.region(top_k).part(float_bytes(whole_rows, TOP_K_WORDS), lists.bytes), lists));
        }
        let copy_in =
            Item::Copy(vec![self.fetch(self.transfer.frames[frame].output_rows, self.program.scratch.output_rows)]);
        [copy_in]
            .into_iter()
            .chain(dispatches.into_iter().map(Item::Dispatch))
            .chain([Item::Copy(copies_out)])
            .collect()
    }

    /// Bounds the work of each submit, so that the driver's watchdog does not fire.
    fn cut_into_submits(&mut self, rows: usize, items: Vec<Item>) -> Result<Vec<Step>, Fault> {
        let most_work = match rows {
            1 => u64::MAX,
            2..=MAX_DECODING_ROWS => self.tuning.submit_work.saturating_mul(DECODING_SUBMITS_WORTH),
            _ => self.tuning.submit_work,
        };
        let (mut steps, mut rest) = (Vec::new(), &items[..]);
        while let Some(first) = rest.first() {
            if let Item::Break(step) = first {
                steps.push(step.clone());
                rest = &rest[1..];
                continue;
            }
            let mut so_far = 0;
            let belongs = |item: &&Item| match item {
                Item::Copy(_) | Item::Zero(_) | Item::Ownership(..) => true,
                Item::Dispatch(dispatch) => {
                    so_far += dispatch.work;
                    so_far == dispatch.work || so_far <= most_work
                }
                Item::Break(_) => false,
            };
            let together = rest.split_off(..rest.iter().take_while(belongs).count()).unwrap_or_default();
            let mut recorder = self.recorder(together.len())?;
            for item in together {
                match item {
                    Item::Copy(copies) if !copies.is_empty() => recorder.copy(copies),
                    Item::Zero(region) => recorder.fill(*region, 0),
                    Item::Ownership(end, regions) => recorder.pass_ownership(*end, regions),
                    Item::Dispatch(dispatch) => recorder.dispatch(&mut self.pipelines, dispatch)?,
                    Item::Copy(_) | Item::Break(_) => {}
                }
            }
            steps.push(Step::Run(recorder.finish()?));
        }
        Ok(steps)
    }
}
