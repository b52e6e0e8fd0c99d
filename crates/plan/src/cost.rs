//! The cost model. Times are whole nanoseconds, so that equal plans tie exactly, in whatever order they are summed.

use std::collections::HashMap;
use std::ops::Range;

use vkinfer_model::layout::TOP_K_WORDS;
use vkinfer_model::program::{Blueprint, STREAMED_PIECE_BYTES, Target};
use vkinfer_model::{CacheFormat, Capacity, Encoding, Model};

use crate::layout::Route;
use crate::prefix_sums::prefix_sums;
use crate::work::{BlockWork, ModelWork, Weights};
use crate::{Device, Group, Layout, Speeds, Streaming};

pub(crate) type Nanos = u64;

/// The first device gets its input straight from the host, so it pays only for a submit.
const MAX_FIRST_HOP_US: f64 = 100.0;
/// Repacking reads, shuffles and writes each byte, where decoding only reads it.
const REPACK_SHARE: f64 = 0.4;
/// Streaming must beat the host by this factor, since it also takes memory on the card.
const STREAMING_MARGIN: f64 = 1.25;

/// What others report for an all-reduce through the host with timeline semaphores. With fences it is 143 to 164.
const REPORTED_EXCHANGE_US: f64 = 83.0;
/// Stages on the CPU have no hop, and spin while they wait.
const HOST_MEETING_US: f64 = 5.0;

/// The share of a layer's choices that a cache with this share of its experts is assumed to hit.
fn hit_share(cached: f64) -> f64 {
    cached.min(1.0).sqrt()
}

/// Over an hour for one block is as good as never, and the cap keeps every sum far from overflow.
fn nanos(time: f64) -> Nanos {
    time.round().clamp(0.0, 4e12) as Nanos
}

/// A model's work, with the depth and the prompt that speeds are predicted for.
pub(crate) struct Workload<'a> {
    model: &'a Model,
    cache: CacheFormat,
    work: ModelWork,
    depth: usize,
    prompt: usize,
}

/// Predicted tokens per second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    pub decode_tps: f64,
    pub prefill_tps: f64,
}

/// The times of a forward pass of some number of rows on one device.
pub(crate) struct Times {
    /// Prefix sums: the total of all blocks before each index.
    pub before: Vec<Nanos>,
    pub hop: Nanos,
    pub first_hop: Nanos,
}

/// One leg's share of a token and of a chunk.
#[derive(Clone, Copy)]
pub(crate) struct Visit {
    pub device: usize,
    pub decode: Nanos,
    pub prefill: Nanos,
    prompt_terms: (Nanos, Nanos),
}

impl Times {
    fn scaled(&self, factor: f64) -> Times {
        let scale = |time: &Nanos| (*time as f64 * factor).min(1e17) as Nanos;
        Times {
            before: self.before.iter().map(scale).collect(),
            hop: scale(&self.hop),
            first_hop: scale(&self.first_hop),
        }
    }

    /// As if each moved block were a visit to the host. The block after one pays for the hop back.
    pub fn with_visits(&self, host: &Times, is_moved: &[bool]) -> Times {
        let time = |block: usize| match is_moved[block] {
            true => host.visit(&(block..block + 1)),
            false => self.block(block) + if block > 0 && is_moved[block - 1] { self.hop } else { 0 },
        };
        Times { before: prefix_sums((0..is_moved.len()).map(time)), ..*self }
    }

    pub fn block(&self, block: usize) -> Nanos {
        self.before[block + 1] - self.before[block]
    }

    pub fn visit(&self, blocks: &Range<usize>) -> Nanos {
        self.before[blocks.end] - self.before[blocks.start] + if blocks.start == 0 { self.first_hop } else { self.hop }
    }
}

impl<'a> Workload<'a> {
    pub fn new(model: &'a Model, cache: CacheFormat, depth: usize, prompt: usize) -> Self {
        let blueprint = Blueprint::new(model, Capacity::new(1, 1, 1), Target::device(u64::MAX));
        // Nothing is too large for this target.
        Workload { model, cache, work: ModelWork::of(&blueprint.block_ops().unwrap_or_default()), depth, prompt }
    }

    /// The rows of a prefill pass, and how many more such passes follow the first.
    pub fn chunking(&self, chunk: usize) -> (usize, f64) {
        let rows = chunk.min(self.prompt);
        (rows, self.prompt as f64 / rows as f64 - 1.0)
    }

    fn reading(work: &BlockWork, rows: usize, speeds: &Speeds) -> f64 {
        work.weights.iter().map(|weights| weights.bytes_read(rows) / speeds.reading(weights.format)).sum()
    }

    fn computing(multiply_adds: f64, speeds: &Speeds) -> f64 {
        2.0 * multiply_adds / (speeds.prefill_tflops * 1e3)
    }

    /// The time of a forward pass's matmuls, on the device that holds the weights or streamed through a card.
    fn multiplying(work: &BlockWork, rows: usize, home: &Speeds, card: Option<&Speeds>) -> f64 {
        let time_on = |speeds| {
            Workload::reading(work, rows, speeds) + Workload::computing(rows as f64 * work.multiply_adds, speeds)
        };
        let Some(card) = card else { return time_on(home) };
        let bytes: f64 = work.weights.iter().map(|weights| weights.bytes_read(rows)).sum();
        let carrying = bytes / card.link_gbs.min(REPACK_SHARE * home.weights_gbs);
        let submits = 2.0 * work.weights.iter().map(|weights| weights.reached(rows)).sum::<f64>()
            + bytes / STREAMED_PIECE_BYTES as f64;
        carrying.max(time_on(card)) + rows as f64 * work.matmul_traffic / card.link_gbs + submits * card.hop_us * 1e3
    }

    fn hop(&self, device: &Device, us: f64, rows: usize) -> Nanos {
        let bytes = if device.is_host() { 0.0 } else { 4.0 * (2 * rows * self.model.hidden) as f64 };
        nanos(us * 1e3 + bytes / device.speeds.link_gbs)
    }

    fn times(&self, device: &Device, rows: usize, block_time: impl Fn(&BlockWork) -> f64) -> Times {
        let speeds = &device.speeds;
        let carrying = |floats: usize| if device.is_host() { 0.0 } else { 4.0 * floats as f64 / speeds.link_gbs };
        let before = prefix_sums(self.work.per_block(|work| {
            let logits = if work.is_output_layer { carrying(self.model.vocabulary.min(TOP_K_WORDS)) } else { 0.0 };
            nanos(block_time(work) + work.dispatches * speeds.dispatch_us * 1e3 + logits)
        }));
        let hop = |us: f64| self.hop(device, us, rows);
        Times { before, hop: hop(speeds.hop_us), first_hop: hop(speeds.hop_us.min(MAX_FIRST_HOP_US)) }
    }

    /// Of one token in a block: the time to read the weights, and the KV cache or the state.
    fn decoding(&self, work: &BlockWork, speeds: &Speeds) -> [f64; 2] {
        [Workload::reading(work, 1, speeds), work.mixing(self.depth as f64, self.cache).0 / speeds.cache_gbs]
    }

    pub fn decode(&self, device: &Device) -> Times {
        self.times(device, 1, |work| self.decoding(work, &device.speeds).iter().sum())
    }

    /// A forward pass in which this many sequences each decode a token.
    fn batch(&self, device: &Device, rows: usize) -> Times {
        let speeds = &device.speeds;
        self.times(device, rows, |work| {
            Workload::reading(work, rows, speeds)
                + Workload::computing((rows - 1) as f64 * work.multiply_adds, speeds)
                + rows as f64 * self.decoding(work, speeds)[1]
        })
    }

    /// Nanoseconds for one all-reduce of so many rows, if this rank is the slowest.
    pub fn all_reduce(&self, device: &Device, rows: usize) -> f64 {
        let (speeds, row_bytes) = (&device.speeds, 8.0 * self.model.hidden as f64);
        let (row, meeting) = match device.is_host() {
            true => (row_bytes / speeds.weights_gbs, HOST_MEETING_US),
            false => (row_bytes / speeds.link_gbs, speeds.hop_us.max(REPORTED_EXCHANGE_US)),
        };
        let narrowing = if !device.is_host() && Encoding::for_link(rows) == Encoding::Halves { 0.5 } else { 1.0 };
        speeds.exchange_us.map_or(meeting * 1e3 + row, |us| us * 1e3) + (rows - 1) as f64 * row * narrowing
    }

    /// Corrects the times of a layout's legs, for a few rows, where a card caches the experts of the host's leg. The card
    /// computes the hits while the host computes the misses, so the host's time is only what the card waits for it.
    fn apply_expert_caches(&self, devices: &[Device], layout: &Layout, rows: usize, legs: &Route, times: &mut [Nanos]) {
        for (index, around) in legs.windows(3).enumerate().filter(|(_, around)| around[0].0 == around[2].0) {
            let (card, host, work) = (&devices[around[0].0], &devices[around[1].0], self.work.block(around[1].1.start));
            let size @ 1.. = layout.cached_experts(around[0].0) else { continue };
            let reading = |speeds: &Speeds, is_routed: bool| {
                let weights = work.weights.iter().filter(|weights| weights.choices().is_some() == is_routed);
                weights.map(|weights| weights.bytes_read(rows) / speeds.reading(weights.format)).sum::<f64>()
            };
            let experts =
                |speeds| reading(speeds, true) + Workload::computing((rows - 1) as f64 * work.multiply_adds, speeds);
            let hits = hit_share(size as f64 / work.weights.iter().find_map(Weights::choices).unwrap_or(1.0));
            let (for_hits, for_misses) = (hits * experts(&card.speeds), (1.0 - hits) * experts(&host.speeds));
            let on_card =
                reading(&card.speeds, false) + (work.dispatches + 2.0) * card.speeds.dispatch_us * 1e3 + for_hits;
            times[index + 1] = nanos(for_misses + self.all_reduce(card, rows) - for_hits);
            times[index + 2] =
                times[index + 2].saturating_sub(self.hop(card, card.speeds.hop_us, rows)) + nanos(on_card);
        }
    }

    /// No layout without groups decodes faster, if the host has the moved blocks.
    pub fn least_decode(&self, others: &[Times], host: &Times, is_moved: &[bool]) -> Nanos {
        let least = |block: usize| match is_moved[block] {
            true => host.block(block) + host.hop,
            false => others.iter().fold(host.block(block), |least, times| least.min(times.block(block))),
        };
        (0..is_moved.len()).map(least).sum()
    }

    /// The all-reduces in one block. Gathering the ranks' logits counts as one.
    pub fn all_reduces(&self, block: usize) -> usize {
        self.model.branches(block).len().max(1)
    }

    /// A device's times, or its group's: each block takes as long as its slowest rank, and then the all-reduces.
    pub fn of_place(
        &self,
        devices: &[Device],
        first: usize,
        group: Option<&Group>,
        rows: usize,
        alone: impl Fn(&Device) -> Times,
    ) -> Times {
        let Some(group) = group else { return alone(&devices[first]) };
        let (division, ranks) =
            (group.division(self.model), Vec::from_iter(group.ranks.iter().map(|&index| &devices[index])));
        let times = Vec::from_iter(ranks.iter().map(|device| alone(device)));
        let time = |block: usize| {
            let dispatches = self.work.block(block).dispatches;
            let (mut slowest, mut all_reduce) = (0.0f64, 0.0f64);
            for (rank, (device, times)) in ranks.iter().zip(&times).enumerate() {
                let (share, whole) = (division.share(block, rank), times.block(block) as f64);
                if share > 0.0 {
                    // A rank starts every kernel however small its share, and one more for the norm.
                    let starting = |dispatches: f64| dispatches * device.speeds.dispatch_us * 1e3;
                    slowest = slowest.max(share * (whole - starting(dispatches)) + starting(dispatches + 1.0));
                    all_reduce = all_reduce.max(self.all_reduce(device, rows));
                }
            }
            nanos(slowest + self.all_reduces(block) as f64 * all_reduce)
        };
        Times { before: prefix_sums((0..self.model.block_count()).map(time)), hop: 0, first_hop: 0 }
    }

    /// How many tokens a second it could read the weights and the KV cache for.
    pub fn reading_rate(&self, device: &Device) -> f64 {
        1e9 / self.work.per_block(|work| self.decoding(work, &device.speeds)).flatten().sum::<f64>()
    }

    /// The sequences are split into batches. More batches keep more stages busy, and each reads the weights.
    pub fn loaded_tps(&self, devices: &[Device], layout: &Layout) -> f64 {
        let (stages, Capacity { sequences, rows, .. }) = (layout.places(self.model), layout.capacity);
        let rate = |groups: usize| {
            let rows = (sequences / groups).min(rows);
            let (legs, mut known) = (layout.legs(self.model), HashMap::new());
            let leg_time = |(device, blocks): &(usize, Range<usize>)| {
                let group = layout.group_of(*device).map(|(group, _)| group);
                let times = || self.of_place(devices, *device, group, rows, |device| self.batch(device, rows));
                known.entry(*device).or_insert_with(times).visit(blocks)
            };
            let mut times = Vec::from_iter(legs.iter().map(leg_time));
            self.apply_expert_caches(devices, layout, rows, &legs, &mut times);
            let time = |(device, _): &(usize, Vec<_>)| {
                legs.iter().zip(&times).filter(|(leg, _)| leg.0 == *device).map(|(_, time)| time).sum::<Nanos>()
            };
            let (sum, most) = stages.iter().map(time).fold((0, 0), |all, time| (all.0 + time, all.1.max(time)));
            (groups * rows) as f64 * 1e9 / (sum as f64).max(groups as f64 * most as f64)
        };
        (1..=stages.len().min(sequences)).map(rate).fold(0.0, f64::max)
    }

    /// What most of a token's time in these blocks goes to.
    pub fn main_cost(&self, speeds: &Speeds, ranges: &[Range<usize>]) -> &'static str {
        let sum = |time: &dyn Fn(&BlockWork) -> f64| {
            ranges.iter().cloned().flatten().map(|block| time(self.work.block(block))).sum::<f64>()
        };
        let causes = [
            (sum(&|work| self.decoding(work, speeds)[0]), "reading weights"),
            (sum(&|work| self.decoding(work, speeds)[1]), "reading the cache"),
            (sum(&|work| work.dispatches * speeds.dispatch_us * 1e3), "starting kernels"),
            (ranges.len().saturating_sub(1) as f64 * speeds.hop_us * 1e3, "in hops to and from the experts"),
        ];
        causes.iter().max_by(|a, b| a.0.total_cmp(&b.0)).map_or("", |(_, cause)| cause)
    }

    /// One chunk from the middle of the prompt. `helper` is the card that streams the host's layers, from some rows on.
    pub fn prefill(&self, device: &Device, chunk: usize, helper: Option<(&Device, usize)>) -> Times {
        let (speeds, (rows, more_passes)) = (&device.speeds, self.chunking(chunk));
        let card = helper.filter(|&(_, from_rows)| device.is_host() && rows >= from_rows).map(|(card, _)| &card.speeds);
        let depth = self.depth as f64 + self.prompt as f64 / 2.0;
        self.times(device, rows, |work| match work.is_output_layer {
            // The output layer runs once, for the prompt's last token.
            true => Workload::reading(work, 1, speeds) / (1.0 + more_passes),
            false => {
                Workload::multiplying(work, rows, speeds, card)
                    + Workload::computing(rows as f64 * work.mixing(depth, self.cache).1, speeds)
            }
        })
    }

    /// The time of all the layers' matmuls in one pass on the host, perhaps through a card.
    pub fn host_matmuls(&self, rows: usize, host: &Device, card: Option<&Device>) -> f64 {
        let times =
            self.work.per_block(|work| Workload::multiplying(work, rows, &host.speeds, card.map(|card| &card.speeds)));
        times.take(self.model.block_count() - 1).sum()
    }

    /// The smallest batch for which streaming through `card` pays, if one up to `chunk` does.
    pub fn streaming_pays_from(&self, chunk: usize, host: &Device, card: &Device) -> Option<usize> {
        let pays = |&rows: &usize| {
            STREAMING_MARGIN * self.host_matmuls(rows, host, Some(card)) < self.host_matmuls(rows, host, None)
        };
        (4..=chunk.ilog2()).map(|power| 1 << power).find(pays)
    }

    /// What a device adds to a prompt's time, and what it contributes to the slowest stage.
    ///
    /// A host that streams keeps a card from its own layers, so none of its chunks is taken to overlap anything.
    pub fn prompt_terms(&self, device: &Device, chunk: usize, helper: Option<(&Device, usize)>) -> (Times, Times) {
        let (times, (rows, more_passes)) = (self.prefill(device, chunk, helper), self.chunking(chunk));
        if device.is_host() && helper.is_some_and(|(_, from_rows)| rows >= from_rows) {
            return (times.scaled(1.0 + more_passes), times.scaled(0.0));
        }
        (times.scaled(1.0), times)
    }

    /// One for each leg. Where experts interleave the legs, chunks do not overlap.
    pub fn visits(&self, devices: &[Device], layout: &Layout) -> Vec<Visit> {
        let (chunk, mut known) = (layout.capacity.rows, HashMap::new());
        let helper = layout.streaming.map(|Streaming { device, from_rows }| (&devices[device], from_rows));
        let visit = |(index, blocks): (usize, _)| {
            let (group, rows) = (layout.group_of(index).map(|(group, _)| group), self.chunking(chunk).0);
            let all_times = || {
                let decode = self.of_place(devices, index, group, 1, |device| self.decode(device));
                let prefill = self.of_place(devices, index, group, rows, |device| self.prefill(device, chunk, helper));
                let terms = match group {
                    Some(_) => (prefill.scaled(1.0), prefill.scaled(1.0)),
                    None => self.prompt_terms(&devices[index], chunk, helper),
                };
                (decode, prefill, terms)
            };
            let (decode, prefill, (cost, load)) = known.entry(index).or_insert_with(all_times);
            let prefill = prefill.visit(&blocks);
            let prompt_terms = match layout.host_experts {
                Some(_) => ((prefill as f64 * (1.0 + self.chunking(chunk).1)).min(1e15) as Nanos, 0),
                None => (cost.visit(&blocks), load.visit(&blocks)),
            };
            Visit { device: index, decode: decode.visit(&blocks), prefill, prompt_terms }
        };
        let legs = layout.legs(self.model);
        let mut visits = Vec::from_iter(legs.iter().cloned().map(visit));
        let mut decode = Vec::from_iter(visits.iter().map(|visit| visit.decode));
        self.apply_expert_caches(devices, layout, 1, &legs, &mut decode);
        visits.iter_mut().zip(decode).for_each(|(visit, time)| visit.decode = time);
        visits
    }

    pub fn prompt_time(&self, visits: &[Visit], chunk: usize) -> f64 {
        pipelined(visits.iter().map(|visit| visit.prompt_terms), self.chunking(chunk).1)
    }

    pub fn predict(&self, devices: &[Device], layout: &Layout) -> Prediction {
        let visits = self.visits(devices, layout);
        Prediction {
            decode_tps: 1e9 / visits.iter().map(|visit| visit.decode).sum::<Nanos>() as f64,
            prefill_tps: self.prompt as f64 * 1e9 / self.prompt_time(&visits, layout.capacity.rows),
        }
    }
}

/// For a whole model on one device, with `depth` tokens cached. Each of the capacity's sequences decodes a token in
/// every pass, and a prompt is as long as its rows.
pub fn predict_alone(model: &Model, device: &Device, capacity: Capacity, depth: usize) -> Prediction {
    let (workload, devices) =
        (Workload::new(model, capacity.cache, depth, capacity.rows), std::slice::from_ref(device));
    let layout = Layout::new(capacity, vec![(0, 0..model.block_count())]);
    Prediction { decode_tps: workload.loaded_tps(devices, &layout), ..workload.predict(devices, &layout) }
}

/// Takes each stage's cost and load. The first pass crosses every stage; each further one adds the heaviest load.
pub(crate) fn pipelined(stages: impl IntoIterator<Item = (Nanos, Nanos)>, more_passes: f64) -> f64 {
    let (cost, heaviest) = stages.into_iter().fold((0, 0), |all, (cost, load)| (all.0 + cost, all.1.max(load)));
    cost as f64 + more_passes * heaviest as f64
}
