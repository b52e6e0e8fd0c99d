//! `doctor --speed`: tunes and benchmarks a card on random models, so that its owner can report what it achieves.

mod llama_bench;
mod report;
mod rows;

use std::io::BufWriter;

pub(crate) use report::SpeedReport;
use vkinfer_common::{Error, MakeError, Reporter, Result};
use vkinfer_gguf::Format;
use vkinfer_model::program::Blueprint;
use vkinfer_model::synthetic::Shape;
use vkinfer_model::{CacheFormat, Capacity, Fault, Heads};
use vkinfer_plan::Device;
use vkinfer_plan::size::show;
use vkinfer_vulkan::CardKind;
use vkinfer_vulkan::kernels::DEEP_TOKENS;

use crate::backend::Backend;
use crate::kernels::{Effort, TunedCard, unbuildable};
use crate::{Kernels, speeds};
use report::ModelSpeed;
use rows::Benchmark;

const DEPTH: usize = 16384;
const BATCHES: [usize; 2] = [4, 16];

/// The tokens of a prompt, those that are generated, and those that the deep tests start with.
#[derive(Clone, Copy)]
struct Lengths {
    prompt: usize,
    generated: usize,
    depth: usize,
}

impl Lengths {
    /// For one sequence at both depths, and for the batches.
    fn capacities(self) -> [Capacity; 2] {
        [Capacity::new(self.prompt, self.depth + self.prompt, 1), Capacity::new(BATCHES[1], self.generated, BATCHES[1])]
    }
}

/// A few layers of published models, with their names: all of one would not fit a small card. A software driver gets
/// far smaller ones.
fn models(is_software: bool) -> Vec<(&'static str, Shape)> {
    let shape = |format, layers, (hidden, feed_forward), heads: Heads, vocabulary| Shape {
        layers,
        hidden,
        feed_forward,
        heads,
        rope_dimensions: heads.size,
        vocabulary,
        steady_routing: false,
        context: 2 * DEPTH,
        ..Shape::awkward(format)
    };
    if is_software {
        let dense = shape(Format::Q4_0, 2, (256, 512), Heads { query: 4, kv: 2, size: 64 }, 4096);
        return vec![
            ("a tiny dense model", dense.clone()),
            ("a tiny model with experts", Shape { experts: Some((8, 2)), ..dense }),
        ];
    }
    let dense = |format| ("Llama 3 8B", shape(format, 8, (4096, 14336), Heads { query: 32, kv: 8, size: 128 }, 32000));
    let experts = shape(Format::Q4_K, 3, (2048, 768), Heads { query: 32, kv: 4, size: 128 }, 32000);
    vec![dense(Format::Q4_0), dense(Format::Q4_K), ("Qwen3-30B-A3B", Shape { experts: Some((128, 8)), ..experts })]
}

/// With as many of its layers as fit, if any do.
fn fitted(shape: &Shape, lengths: Lengths, device: &Device) -> Option<Shape> {
    let fits = |shape: &Shape| {
        let bytes = |capacity| {
            let model = shape.outline(|_| shape.format)?;
            Blueprint::new(&model, capacity, device.target)
                .program(std::slice::from_ref(&(0..model.block_count())))
                .map(|program| program.bytes())
        };
        lengths.capacities().into_iter().all(|capacity| bytes(capacity).is_ok_and(|bytes| bytes <= device.budget()))
    };
    (1..=shape.layers).rev().map(|layers| Shape { layers, ..shape.clone() }).find(fits)
}

/// Whatever makes this run differ from a usual one.
fn settings(kernels: Kernels) -> impl Iterator<Item = String> {
    let variables = ["VKINFER_HIDE", "VKINFER_EMULATE", "VKINFER_BREAK"].into_iter();
    let set = variables
        .filter_map(|name| Some(format!("{name} is {:?}", std::env::var_os(name).filter(|value| !value.is_empty())?)));
    set.chain((kernels != Kernels::Auto).then(|| format!("--kernels is {kernels:?}").to_lowercase()))
}

impl SpeedReport {
    /// A model that fails costs only its part of the report, and leaves a note.
    pub fn measure(card: &TunedCard, kernels: Kernels, device: &Device, reporter: &Reporter) -> SpeedReport {
        let features = card.tuning.features;
        let lengths = if features.software {
            Lengths { prompt: 64, generated: 8, depth: DEEP_TOKENS }
        } else {
            Lengths { prompt: 512, generated: 128, depth: DEPTH }
        };
        let mut report = SpeedReport {
            software: card.card.kind == CardKind::Software,
            fragment_order: features.fragments.map(|order| order.to_string()),
            notes: settings(kernels).collect(),
            ..SpeedReport::default()
        };
        for (name, shape) in models(features.software) {
            let name = format!("{name} in {}", shape.format);
            let Some(shape) = fitted(&shape, lengths, device) else {
                report.notes.push(format!("not one layer of {name} fits in {}", show(device.budget())));
                continue;
            };
            reporter.note(format!("timing {} with {} layers of {name}", device.id, shape.layers));
            if let Err(error) = report.add_model(card.clone(), device, (&name, &shape), lengths, reporter) {
                report.notes.push(format!("{name} was not timed: {error}"));
            }
        }
        report
    }

    fn add_model(
        &mut self,
        mut card: TunedCard,
        device: &Device,
        (name, shape): (&str, &Shape),
        lengths: Lengths,
        reporter: &Reporter,
    ) -> Result<()> {
        let failed = |fault: Fault| Error::fault(device, &fault);
        let (file, model) = shape.build(0).map_err(unbuildable).map_err(failed)?;
        card.tune(&model, CacheFormat::F16, device.budget(), Effort::Thorough, reporter).map_err(failed)?;
        let mut benchmark = Benchmark { card, device: device.clone(), file: &file, model: &model, lengths };
        let replaced = benchmark.prove(reporter).map_err(failed)?;
        self.notes.extend(replaced.iter().map(|change| format!("results were wrong for {name}, so {change}")));
        let backend = Backend::Vulkan(benchmark.card.clone().into());
        benchmark.device.speeds = speeds::of(device, &backend, &[shape.format], reporter, self.models.is_empty())?;
        let ceilings = match &mut self.ceilings {
            Some(ceilings) => ceilings,
            empty => empty.insert(benchmark.ceilings().map_err(failed)?),
        };
        let mut speed =
            ModelSpeed { name: name.into(), layers: shape.layers, ..benchmark.run(ceilings).map_err(failed)? };
        let written = |out: &mut BufWriter<_>| shape.export(&file, &model, out);
        match llama_bench::compare(&benchmark.card.card, lengths, written, &mut speed.tests, reporter) {
            Ok(peer) => self.llama_cpp = Some(peer),
            Err(note) if self.notes.contains(&note) => {}
            Err(note) => self.notes.push(note),
        }
        self.models.push(speed);
        Ok(())
    }
}
