//! Times the real kernels on small random models, through the same interface as any other model.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use vkinfer_gguf::Format;
use vkinfer_model::program::{Blueprint, Program, dispatch_count};
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Batch, Capacity, Fault, Heads};
use vkinfer_plan::{Device, Speeds};

use crate::backend::{Backend, OpenOptions, SharedStage};

/// The most common format in downloaded models.
const USUAL_FORMAT: Format = Format::Q4_K;
/// A test grows until it takes this long, or reaches its largest size.
const LONG_ENOUGH: f64 = 0.04;
/// More than most CPUs' last cache, and more than any card's.
const MIDDLE_WEIGHTS: u64 = 80 << 20;
const LARGEST_WEIGHTS: u64 = 320 << 20;
/// Hidden and feed-forward widths, from a software driver's to a real card's.
const WIDTHS: [(usize, usize); 3] = [(768, 2048), (2048, 5632), (4096, 11008)];
const REPEAT_FOR: Duration = Duration::from_millis(400);

type Measurement<T> = Result<T, Fault>;

pub(super) struct Stopwatch<'a> {
    pub device: &'a Device,
    pub backend: &'a Backend,
}

struct Trial {
    stage: SharedStage,
    program: Program,
}

fn shape(format: Format, layers: usize, (hidden, feed_forward): (usize, usize), heads: Heads) -> Shape {
    Shape { layers, hidden, feed_forward, heads, rope_dimensions: heads.size, vocabulary: 64, ..Shape::awkward(format) }
}

/// A model whose layers are timed without their attention.
fn feed_forward_shape(format: Format, layers: usize, widths: (usize, usize)) -> Shape {
    shape(format, layers, widths, Heads { query: 4, kv: 1, size: 64 })
}

impl Trial {
    /// The mean seconds of a pass through these segments: a median would hide the stalls that real passes suffer.
    fn time(&self, segments: Range<usize>, rows: usize, depth: usize) -> Measurement<f64> {
        let mut batch = Batch::default();
        batch.push(&vec![0; rows], depth, &(0..self.program.capacity.pages() as u32).collect::<Vec<_>>());
        let input: Vec<f32> = (0..rows * self.program.hidden).map(|index| (index % 13) as f32 - 6.0).collect();
        let mut stage = self.stage.lock();
        let mut pass = || {
            let (mut values, start) = (input.clone(), Instant::now());
            segments
                .clone()
                .try_for_each(|segment| stage.run(segment, &batch, &mut values).map(drop))
                .map(|()| start.elapsed())
        };
        // The first pass compiles kernels.
        pass()?;
        let (mut times, start) = (Vec::new(), Instant::now());
        while times.len() < 3 || start.elapsed() < REPEAT_FOR {
            times.push(pass()?);
        }
        Ok(times.iter().sum::<Duration>().as_secs_f64() / times.len() as f64)
    }

    fn dispatches(&self, segments: Range<usize>) -> f64 {
        self.program.segments[segments].iter().map(|segment| dispatch_count(&segment.layers)).sum::<usize>() as f64
    }

    /// The time of all the segments, less what their hops and dispatches take.
    fn work_time(&self, rows: usize, speeds: &Speeds) -> Measurement<f64> {
        let all = 0..self.program.segments.len();
        let overhead = (all.len() as f64 * speeds.hop_us + self.dispatches(all.clone()) * speeds.dispatch_us) / 1e6;
        self.time(all, rows, 0).map(|time| (time - overhead).max(time / 4.0))
    }
}

impl Stopwatch<'_> {
    fn open(&self, shape: &Shape, rows: usize, context: usize, ranges: &[Range<usize>]) -> Measurement<Trial> {
        let failed = |error: vkinfer_model::Error| Fault::Device(format!("it could not be measured: {error}"));
        let (file, model) = shape.build(0).map_err(failed)?;
        let program = Blueprint::new(&model, Capacity::new(rows, context, 1), self.device.target)
            .program(ranges)
            .map_err(failed)?;
        let stage = self.backend.open(&Arc::new(file), program.clone(), OpenOptions::default())?.into_stage(None);
        Ok(Trial { stage, program })
    }

    /// Runs `test` at each size in turn, and keeps the rate of the last that was needed or that fitted.
    fn growing<S>(
        &self,
        sizes: impl IntoIterator<Item = S>,
        test: impl Fn(S) -> Measurement<(f64, f64)>,
    ) -> Measurement<f64> {
        let mut rate = Err(Fault::Device("it has too little memory to be measured".into()));
        for size in sizes {
            match test(size) {
                Ok((work, time)) if time >= LONG_ENOUGH => return Ok(work / time),
                Ok((work, time)) => rate = Ok(work / time.max(1e-7)),
                Err(Fault::OutOfMemory(_)) if rate.is_ok() => break,
                Err(fault) => return Err(fault),
            }
        }
        rate
    }

    /// The sizes of a test that stay within the device's budget. The smallest is always tried.
    fn affordable<S>(&self, sizes: impl IntoIterator<Item = S>, bytes: impl Fn(&S) -> u64) -> Vec<S> {
        let fits = |(index, size): &(usize, S)| *index == 0 || 2 * bytes(size) <= self.device.budget();
        sizes.into_iter().enumerate().filter(fits).map(|(_, size)| size).collect()
    }

    /// Whether other programs have left too little room for the full tests, so that the result should not be kept.
    pub fn is_crowded(&self) -> bool {
        self.device.budget() < (2 * LARGEST_WEIGHTS).min(self.device.memory / 4)
    }

    pub fn speeds(&self) -> Measurement<Speeds> {
        let mut speeds = self.device.speeds.clone();
        (speeds.hop_us, speeds.dispatch_us) = self.overheads()?;
        speeds.link_gbs = self.link(&speeds)?;
        speeds.weights_gbs = self.reading(USUAL_FORMAT, &speeds)?;
        speeds.format_gbs = [(USUAL_FORMAT, speeds.weights_gbs)].into();
        speeds.cache_gbs = self.cache()?;
        speeds.prefill_tflops = self.prefill(&speeds)?;
        Ok(speeds)
    }

    /// A pass with no kernels measures a hop. What tiny layers add to that is the cost of dispatches.
    fn overheads(&self) -> Measurement<(f64, f64)> {
        let tiny = shape(Format::Q8_0, 16, (64, 64), Heads { query: 1, kv: 1, size: 64 });
        let trial = self.open(&tiny, 1, 64, &[0..0, 0..32])?;
        let (empty, full) = (trial.time(0..1, 1, 0)?, trial.time(1..2, 1, 0)?);
        Ok((empty * 1e6, (full - empty).max(0.0) * 1e6 / trial.dispatches(1..2)))
    }

    fn link(&self, speeds: &Speeds) -> Measurement<f64> {
        let (rows, hidden) = (128, 4096);
        let trial =
            self.open(&feed_forward_shape(Format::Q8_0, 1, (hidden, 64)), rows, rows, std::slice::from_ref(&(0..0)))?;
        Ok((2 * rows * hidden * 4) as f64 / 1e9 / trial.work_time(rows, speeds)?)
    }

    /// GB/s of weights while decoding. `speeds` already has the overheads.
    pub fn reading(&self, format: Format, speeds: &Speeds) -> Measurement<f64> {
        // Whole layers in a real model's proportions, since small matrices are read more slowly than large ones.
        let layers_of = |layers, widths @ (hidden, _): (usize, usize)| {
            shape(format, layers, widths, Heads { query: hidden / 64, kv: hidden / 256, size: 64 })
        };
        let bytes = |Shape { layers, hidden, feed_forward, heads, .. }: &Shape| {
            (layers * format.bytes(hidden * (3 * feed_forward + 2 * (heads.query_width() + heads.kv_width())))) as u64
        };
        let filling = |target: u64, widths| layers_of((target / bytes(&layers_of(1, widths))).max(1) as usize, widths);
        let widest = WIDTHS.into_iter().rfind(|&widths| bytes(&layers_of(1, widths)) <= LARGEST_WEIGHTS);
        let sizes = [
            layers_of(1, WIDTHS[0]),
            filling(MIDDLE_WEIGHTS, WIDTHS[0]),
            filling(LARGEST_WEIGHTS, widest.unwrap_or(WIDTHS[0])),
        ];
        self.growing(self.affordable(sizes, bytes), |shape| {
            let trial = self.open(&shape, 1, 64, std::slice::from_ref(&(0..2 * shape.layers)))?;
            Ok((bytes(&shape) as f64 / 1e9, trial.work_time(1, speeds)?))
        })
    }

    fn cache(&self) -> Measurement<f64> {
        let heads = Heads { query: 32, kv: 8, size: 128 };
        let bytes = |&depth: &usize| (depth * heads.kv_width() * 4) as u64;
        self.growing(self.affordable([512, 4096, 32768], bytes), |depth| {
            let trial =
                self.open(&shape(Format::Q8_0, 1, (64, 64), heads), 1, depth + 1, std::slice::from_ref(&(0..1)))?;
            let (deep, shallow) = (trial.time(0..1, 1, depth)?, trial.time(0..1, 1, 0)?);
            Ok((bytes(&depth) as f64 / 1e9, (deep - shallow).max(deep / 20.0)))
        })
    }

    fn prefill(&self, speeds: &Speeds) -> Measurement<f64> {
        let bytes =
            |&(rows, (hidden, inner)): &(usize, (usize, usize))| (2 * hidden * inner + 16 * rows * inner) as u64;
        self.growing(
            self.affordable([64, 256, 512].into_iter().zip(WIDTHS), bytes),
            |(rows, widths @ (hidden, inner))| {
                let trial =
                    self.open(&feed_forward_shape(USUAL_FORMAT, 1, widths), rows, rows, std::slice::from_ref(&(1..2)))?;
                let (time, carrying) =
                    (trial.work_time(rows, speeds)?, (2 * rows * hidden * 4) as f64 / 1e9 / speeds.link_gbs);
                Ok(((6 * rows * hidden * inner) as f64 / 1e12, (time - carrying).max(time / 4.0)))
            },
        )
    }
}
