//! Times every variant of the matmuls and of attention by the device's own clock, against its measured ceilings.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use vkinfer_gguf::Format;
use vkinfer_model::program::{Blueprint, Op};
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{Batch, CacheFormat, Capacity, Heads, Stage};
use vkinfer_vulkan::kernels::{Candidates, DEEP_TOKENS, Family, Features, Job, Tuning, Variant};
use vkinfer_vulkan::{Card, Instance, Options, VulkanStage};

const REPEAT_FOR: Duration = Duration::from_millis(300);

#[derive(Parser)]
struct Arguments {
    /// The Vulkan device's number
    #[arg(long, default_value_t = 0)]
    device: usize,
    #[arg(long, value_delimiter = ',', default_value = "Q4_0,Q8_0,Q4_K,Q6_K,F16")]
    formats: Vec<String>,
    /// Only kernels whose lines start with one of these
    #[arg(long, value_delimiter = ',', default_value = "matvec,matmul,attend")]
    only: Vec<String>,
}

struct Bench {
    card: Card,
    base: Tuning,
    candidates: Candidates,
    shape: Shape,
    /// Of a prefill, and of the KV cache that attention reads.
    rows: usize,
    depth: usize,
    only: Vec<String>,
    bytes_ceiling: f64,
    /// Multiply-adds a second.
    ceilings: Vec<(Family, f64)>,
}

/// The least seconds that a pass spends in kernels of one kind.
fn seconds(stage: &mut VulkanStage, kind: &str, segment: usize, positions: Range<usize>) -> Result<f64> {
    let mut batch = Batch::default();
    batch.push(&vec![0; positions.len()], positions.start, &Vec::from_iter(0..stage.program().capacity.pages() as u32));
    let input: Vec<f32> =
        (0..positions.len() * stage.program().hidden).map(|index| (index % 13) as f32 - 6.0).collect();
    let mut pass = || {
        stage.run(segment, &batch, &mut input.clone())?;
        let spans =
            stage.take_spans().into_iter().filter(|span| kind.split('|').any(|kind| span.name.starts_with(kind)));
        Ok::<_, anyhow::Error>(spans.map(|span| span.duration.as_secs_f64()).sum::<f64>())
    };
    let (mut least, start) = (pass()?, Instant::now());
    while start.elapsed() < REPEAT_FOR {
        least = least.min(pass()?);
    }
    Ok(least)
}

/// The weights of a segment's matmuls, and their bytes.
fn matmuls(stage: &VulkanStage, segment: usize) -> (f64, f64) {
    let ops = stage.program().segments[segment].layers.iter();
    let matrices = ops.filter_map(|op| if let Op::Matmul(op) = op { Some(&op.matrix) } else { None });
    matrices.fold((0.0, 0.0), |(weights, bytes), matrix| {
        (weights + matrix.weights() as f64, bytes + matrix.format().bytes(matrix.weights() as usize) as f64)
    })
}

impl Bench {
    fn new(card: Card, only: Vec<String>) -> Result<Bench> {
        ensure!(card.has_timestamps(), "{} has no timestamps", card.name);
        // A 7B model's layers on a card, and a 135M's on a software driver.
        let (hidden, feed_forward, heads, layers, rows, depth) = match card.features.software {
            false => (4096, 11008, Heads { query: 32, kv: 8, size: 128 }, 4, 512, 32768),
            true => (768, 1536, Heads { query: 12, kv: 4, size: 64 }, 12, 64, 1024),
        };
        let mut bench = Bench {
            base: Tuning::untimed(card.features, None).map_err(anyhow::Error::msg)?,
            candidates: Candidates::of(&card.features, None).map_err(anyhow::Error::msg)?,
            shape: Shape {
                layers,
                hidden,
                feed_forward,
                heads,
                rope_dimensions: heads.size,
                ..Shape::awkward(Format::Q8_0)
            },
            card,
            rows,
            depth,
            only,
            bytes_ceiling: 0.0,
            ceilings: Vec::new(),
        };
        let mut stage = bench.open(Format::F16, CacheFormat::F16, rows)?;
        let features = Features { fragments: stage.probe_fragments()?, ..bench.card.features };
        bench.base.features = features;
        bench.candidates = Candidates::of(&features, None).map_err(anyhow::Error::msg)?;
        bench.bytes_ceiling = stage.streaming_ceiling()?;
        println!("| ceiling of reading | | | {:.1} GB/s | |", bench.bytes_ceiling / 1e9);
        for family in Family::ALL.into_iter().filter(|&family| bench.card.features.lacks(family).is_none()) {
            let ceiling = stage.computing_ceiling(family)?;
            println!("| ceiling of {family} | | | {:.3} TFLOP/s | |", 2.0 * ceiling / 1e12);
            bench.ceilings.push((family, ceiling));
        }
        Ok(bench)
    }

    /// Its segments are one attention, one feed-forward, and the other layers.
    fn open(&self, format: Format, cache: CacheFormat, context: usize) -> Result<VulkanStage> {
        let (file, model) = Shape { format, second_format: format, ..self.shape.clone() }.build(0)?;
        let blueprint =
            Blueprint::new(&model, Capacity { cache, ..Capacity::new(self.rows, context, 1) }, self.card.target());
        let program = blueprint.program(&[0..1, 1..2, 2..2 * self.shape.layers])?;
        Ok(VulkanStage::new(&self.card, &file, program, Options { trace: true, ..Options::new(self.base.clone()) })?)
    }

    /// Gives the stage a variant and returns its name, if it is among those asked for.
    fn take(&self, stage: &mut VulkanStage, kind: &str, job: Job, variant: Variant) -> Option<String> {
        let name =
            Some(format!("{kind} {variant}")).filter(|name| self.only.iter().any(|start| name.starts_with(start)))?;
        stage.retune(self.base.with(job, variant));
        Some(name)
    }

    fn report_reading(&self, name: &str, of: impl std::fmt::Debug, rows: usize, rate: f64) {
        println!("| {name} | {of:?} | {rows} | {:.1} GB/s | {:.0}% |", rate / 1e9, 100.0 * rate / self.bytes_ceiling);
    }

    fn report_computing(&self, name: &str, of: impl std::fmt::Debug, family: Family, rate: f64) {
        let ceiling =
            self.ceilings.iter().find(|(measured, _)| *measured == family).map_or(f64::NAN, |(_, ceiling)| *ceiling);
        println!(
            "| {name} | {of:?} | {} | {:.3} TFLOP/s | {:.0}% |",
            self.rows,
            2.0 * rate / 1e12,
            100.0 * rate / ceiling
        );
    }

    fn matmuls(&self, format: Format) -> Result<()> {
        let mut stage = self.open(format, CacheFormat::F16, self.rows)?;
        let takes_format = |variant: &&Variant| !format.is_float() || variant.family() == Family::Fp32;
        for (job, rows) in [(Job::Decode, 1), (Job::SmallBatch, 4), (Job::LargeBatch, 16)] {
            for &variant in self.candidates[job].iter().filter(takes_format) {
                let Some(name) = self.take(&mut stage, "matvec", job, variant) else { continue };
                let rate = matmuls(&stage, 2).1 / seconds(&mut stage, "matvec", 2, 0..rows)?;
                self.report_reading(&name, format, rows, rate);
            }
        }
        let job = if format.is_float() { Job::FloatPrefill } else { Job::Prefill };
        for &variant in &self.candidates[job] {
            let Some(name) = self.take(&mut stage, "matmul", job, variant) else { continue };
            let rate = self.rows as f64 * matmuls(&stage, 1).0 / seconds(&mut stage, "matmul", 1, 0..self.rows)?;
            self.report_computing(&name, format, variant.family(), rate);
        }
        Ok(())
    }

    fn attention(&self, cache: CacheFormat) -> Result<()> {
        const KERNELS: &str = "rope|attend|merge";
        let (mut stage, heads) = (self.open(Format::Q4_0, cache, self.depth)?, self.shape.heads);
        let job = if self.depth > DEEP_TOKENS { Job::DeepAttention } else { Job::ShortAttention };
        for &variant in &self.candidates[job] {
            let Some(name) = self.take(&mut stage, "attend", job, variant) else { continue };
            let bytes = ((self.shape.layers - 1) * self.depth * cache.token_bytes(heads)) as f64;
            self.report_reading(&name, cache, 1, bytes / seconds(&mut stage, KERNELS, 2, self.depth - 1..self.depth)?);
        }
        for &variant in &self.candidates[Job::PrefillAttention] {
            let Some(name) = self.take(&mut stage, "attend", Job::PrefillAttention, variant) else { continue };
            let start = self.depth / 4;
            let work = (2 * heads.query_width() * self.rows * (start + self.rows / 2)) as f64;
            let rate = work / seconds(&mut stage, KERNELS, 0, start..start + self.rows)?;
            self.report_computing(&name, cache, variant.family(), rate);
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let Arguments { device, formats, only } = Arguments::parse();
    let find = |name: &String| Format::ALL.into_iter().find(|format| format.to_string().eq_ignore_ascii_case(name));
    let formats = formats
        .iter()
        .map(|name| find(name).with_context(|| format!("there is no format {name}")))
        .collect::<Result<Vec<_>>>()?;
    let cards = Instance::new().and_then(|instance| instance.cards()).map_err(|cause| anyhow!("{cause}"))?;
    let card = cards.into_iter().nth(device).with_context(|| format!("there is no device {device}"))?;
    println!(
        "{}, {}\n\n| kernel | format | rows | rate | of the ceiling |\n|---|---|--:|--:|--:|",
        card.name, card.driver
    );
    let bench = Bench::new(card, only)?;
    formats.into_iter().try_for_each(|format| bench.matmuls(format))?;
    [CacheFormat::F16, CacheFormat::Q8_0].into_iter().try_for_each(|cache| bench.attention(cache))
}
