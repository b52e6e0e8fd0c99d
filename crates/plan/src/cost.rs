//! The cost model. Times are whole nanoseconds, so that equal plans tie exactly, in whatever order they are summed.

use vkinfer_gguf::Format;
use vkinfer_model::layout::SHORTLIST_WORDS;
use vkinfer_model::program::{Blueprint, Op, STREAMED_PIECE_BYTES, Target};
use vkinfer_model::{CacheFormat, Capacity, Model};

use crate::{Device, Layout, Speeds, Streaming};

pub(crate) type Nanos = u64;

/// The first device gets its input straight from the host, so it pays only for a submit.
const MAX_FIRST_HOP_US: f64 = 100.0;
/// Repacking reads, shuffles and writes each byte, where decoding only reads it.
const REPACK_SHARE: f64 = 0.4;
/// Streaming must beat the host by this factor, since it also takes memory on the card.
const STREAMING_MARGIN: f64 = 1.25;

/// Over an hour for one unit is as good as never, and the cap keeps every sum far from overflow.
fn nanos(time: f64) -> Nanos {
    time.round().clamp(0.0, 4e12) as Nanos
}

/// What one unit asks of any device.
#[derive(Default)]
struct UnitWork {
    weight_bytes: Vec<(Format, f64)>,
    /// Multiply-adds for each token.
    products: f64,
    /// Bytes in and out of its products for each token.
    product_traffic: f64,
    /// For each token and each cached token.
    attention: f64,
    cache_bytes: f64,
    dispatches: f64,
}

/// A model's work, with the depth and the prompt that speeds are predicted for.
pub(crate) struct Workload {
    units: Vec<UnitWork>,
    hidden: usize,
    vocabulary: usize,
    depth: usize,
    prompt: usize,
}

/// Predicted tokens per second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    pub decode_tps: f64,
    pub prefill_tps: f64,
}

/// A pass of some number of rows on one device.
pub(crate) struct Times {
    /// The sum of all units before each index.
    pub before: Vec<Nanos>,
    pub hop: Nanos,
    pub first_hop: Nanos,
}

/// One device's share of a token and of a chunk.
#[derive(Clone, Copy, Default)]
pub(crate) struct Visit {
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

    pub fn visit(&self, units: &std::ops::Range<usize>) -> Nanos {
        self.before[units.end] - self.before[units.start] + if units.start == 0 { self.first_hop } else { self.hop }
    }
}

impl Workload {
    pub fn new(model: &Model, cache: CacheFormat, depth: usize, prompt: usize) -> Workload {
        let blueprint = Blueprint::new(model, Capacity::new(1, 1, 1), Target::Device { max_binding: u64::MAX });
        let unit = |unit| {
            let mut work = UnitWork::default();
            // Nothing is too large for this target.
            for op in blueprint.unit_ops(unit).unwrap_or_default() {
                work.dispatches += op.dispatches() as f64;
                match op {
                    Op::Product(op) => {
                        let matrix = op.matrix;
                        work.weight_bytes.push((matrix.format(), matrix.bytes(Target::Host) as f64));
                        work.products += matrix.weights() as f64;
                        work.product_traffic += ((matrix.rows.len() + matrix.columns()) * matrix.depth() * 4) as f64;
                    }
                    Op::Attend(op) => {
                        work.attention += 2.0 * op.heads.query_width() as f64;
                        work.cache_bytes += cache.token_bytes(op.heads) as f64;
                    }
                    Op::Normalize(_) | Op::Prepare { .. } | Op::Rotate(_) => {}
                }
            }
            work
        };
        Workload {
            units: (0..model.unit_count()).map(unit).collect(),
            hidden: model.hidden,
            vocabulary: model.vocabulary,
            depth,
            prompt,
        }
    }

    /// The rows of a prefill pass, and how many more such passes follow the first.
    pub fn chunking(&self, chunk: usize) -> (usize, f64) {
        let rows = chunk.min(self.prompt);
        (rows, self.prompt as f64 / rows as f64 - 1.0)
    }

    fn reading(work: &UnitWork, speeds: &Speeds) -> f64 {
        work.weight_bytes.iter().map(|&(format, bytes)| bytes / speeds.reading(format)).sum()
    }

    fn computing(multiply_adds: f64, speeds: &Speeds) -> f64 {
        2.0 * multiply_adds / (speeds.prefill_tflops * 1e3)
    }

    /// The products of a pass, where the weights are or through a card.
    fn multiplying(work: &UnitWork, rows: usize, home: &Speeds, card: Option<&Speeds>) -> f64 {
        let own = |speeds| Workload::reading(work, speeds) + Workload::computing(rows as f64 * work.products, speeds);
        let Some(card) = card else { return own(home) };
        let bytes: f64 = work.weight_bytes.iter().map(|(_, bytes)| bytes).sum();
        let carrying = bytes / card.link_gbs.min(REPACK_SHARE * home.weights_gbs);
        let submits = 2.0 * work.weight_bytes.len() as f64 + bytes / STREAMED_PIECE_BYTES as f64;
        carrying.max(own(card)) + rows as f64 * work.product_traffic / card.link_gbs + submits * card.hop_us * 1e3
    }

    fn times(&self, device: &Device, rows: usize, unit_time: impl Fn(&UnitWork, bool) -> f64) -> Times {
        let speeds = &device.speeds;
        let carrying = |floats: usize| if device.is_host() { 0.0 } else { 4.0 * floats as f64 / speeds.link_gbs };
        let mut before = vec![0];
        for (index, work) in self.units.iter().enumerate() {
            let is_head = index == self.units.len() - 1;
            let logits = if is_head { carrying(self.vocabulary.min(SHORTLIST_WORDS)) } else { 0.0 };
            before.push(
                before[index] + nanos(unit_time(work, is_head) + work.dispatches * speeds.dispatch_us * 1e3 + logits),
            );
        }
        let hop = |us: f64| nanos(us * 1e3 + carrying(2 * rows * self.hidden));
        Times { before, hop: hop(speeds.hop_us), first_hop: hop(speeds.hop_us.min(MAX_FIRST_HOP_US)) }
    }

    pub fn decode(&self, device: &Device) -> Times {
        let speeds = &device.speeds;
        self.times(device, 1, |work, _| {
            Workload::reading(work, speeds) + self.depth as f64 * work.cache_bytes / speeds.cache_gbs
        })
    }

    /// One chunk from the middle of the prompt. `helper` is the card that streams the host's layers, from some rows on.
    pub fn prefill(&self, device: &Device, chunk: usize, helper: Option<(&Device, usize)>) -> Times {
        let (speeds, (rows, more_passes)) = (&device.speeds, self.chunking(chunk));
        let card = helper.filter(|&(_, from_rows)| device.is_host() && rows >= from_rows).map(|(card, _)| &card.speeds);
        let pairs = rows as f64 * (self.depth as f64 + self.prompt as f64 / 2.0);
        self.times(device, rows, |work, is_head| match is_head {
            // It runs once, for the prompt's last token.
            true => Workload::reading(work, speeds) / (1.0 + more_passes),
            false => {
                Workload::multiplying(work, rows, speeds, card) + Workload::computing(pairs * work.attention, speeds)
            }
        })
    }

    /// The time of all the layers' products in one pass on the host, perhaps through a card.
    pub fn host_products(&self, rows: usize, host: &Device, card: Option<&Device>) -> f64 {
        let layers = &self.units[..self.units.len() - 1];
        layers.iter().map(|work| Workload::multiplying(work, rows, &host.speeds, card.map(|card| &card.speeds))).sum()
    }

    /// The smallest batch for which streaming through `card` pays, if one up to `chunk` does.
    pub fn streaming_pays_from(&self, chunk: usize, host: &Device, card: &Device) -> Option<usize> {
        let pays = |&rows: &usize| {
            STREAMING_MARGIN * self.host_products(rows, host, Some(card)) < self.host_products(rows, host, None)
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

    /// One for each entry of the route.
    pub fn visits(&self, devices: &[Device], layout: &Layout) -> Vec<Visit> {
        let (chunk, helper) = (
            layout.capacity.rows,
            layout.streaming.map(|Streaming { device, from_rows }| (&devices[device], from_rows)),
        );
        let visit = |(device, units): &(usize, _)| {
            let device = &devices[*device];
            let (cost, load) = self.prompt_terms(device, chunk, helper);
            let (decode, prefill) =
                (self.decode(device).visit(units), self.prefill(device, chunk, helper).visit(units));
            Visit { decode, prefill, prompt_terms: (cost.visit(units), load.visit(units)) }
        };
        layout.route.iter().map(visit).collect()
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

/// Takes each stage's cost and load. The first pass crosses every stage; each further one adds the heaviest load.
pub(crate) fn pipelined(stages: impl IntoIterator<Item = (Nanos, Nanos)>, more_passes: f64) -> f64 {
    let (cost, heaviest) = stages.into_iter().fold((0, 0), |all, (cost, load)| (all.0 + cost, all.1.max(load)));
    cost as f64 + more_passes * heaviest as f64
}
