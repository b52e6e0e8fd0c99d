//! Decoding time against the number of experts, at equal active bytes, on random layers of Qwen3-30B-A3B's shape.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use vkinfer_cpu::{CpuStage, Isa};
use vkinfer_gguf::Format;
use vkinfer_model::program::{Blueprint, Target};
use vkinfer_model::synthetic::{Shape, Style};
use vkinfer_model::{Batch, Capacity, Heads, Stage};
use vkinfer_vulkan::kernels::Tuning;
use vkinfer_vulkan::{Card, Instance, Options, VulkanStage};

const HIDDEN: usize = 2048;
const USED: usize = 8;

#[derive(Parser)]
struct Arguments {
    /// A Vulkan device's number [default: the CPU]
    #[arg(long)]
    device: Option<usize>,
    #[arg(long, value_delimiter = ',', default_value = "16,128")]
    experts: Vec<usize>,
    /// Enough that even the smallest model outgrows the last cache
    #[arg(long, default_value_t = 8)]
    layers: usize,
    /// Tokens that the models take in turn. The median is shown
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
}

/// With its weights' bytes.
fn open(card: Option<&Card>, layers: usize, experts: usize) -> Result<(Box<dyn Stage>, u64)> {
    let shape = Shape {
        style: Style::Qwen3,
        layers,
        hidden: HIDDEN,
        feed_forward: 768,
        heads: Heads { query: 32, kv: 4, size: 128 },
        rope_dimensions: 128,
        experts: Some((experts.max(USED), USED)),
        steady_routing: false,
        ..Shape::awkward(Format::Q4_K)
    };
    let (file, model) = shape.build(0)?;
    let blueprint = Blueprint::new(&model, Capacity::new(1, 64, 1), card.map_or(Target::Host, Card::target));
    let program = blueprint.program(std::slice::from_ref(&(0..2 * layers)))?;
    let stage: Box<dyn Stage> = match card {
        None => {
            Box::new(CpuStage::new(Arc::new(file), program, std::thread::available_parallelism()?.get(), Isa::best())?)
        }
        Some(card) => {
            let tuning = Tuning::untimed(card.features, None).map_err(anyhow::Error::msg)?;
            Box::new(VulkanStage::new(card, &file, program, Options::new(tuning))?)
        }
    };
    Ok((stage, model.weight_bytes()))
}

fn main() -> Result<()> {
    let Arguments { device, experts, layers, tokens } = Arguments::parse();
    let card = device.map(|index| {
        let cards = Instance::new().and_then(|instance| instance.cards()).map_err(|cause| anyhow!("{cause}"))?;
        cards.into_iter().nth(index).with_context(|| format!("there is no Vulkan device {index}"))
    });
    let card = card.transpose()?;
    let mut models = experts
        .iter()
        .map(|&count| Ok((open(card.as_ref(), layers, count)?, Vec::new())))
        .collect::<Result<Vec<_>>>()?;
    let (mut batch, mut rng) = (Batch::default(), fastrand::Rng::with_seed(0));
    batch.push(&[0], 0, &[0]);
    for _ in 0..=tokens {
        for ((stage, _), times) in &mut models {
            // A new input goes to other experts.
            let (mut values, start) = ((0..HIDDEN).map(|_| 4.0 * rng.f32() - 2.0).collect(), Instant::now());
            stage.run(0, &batch, &mut values)?;
            times.push(start.elapsed().as_secs_f64());
        }
    }
    println!(
        "{}\n\n| experts | MiB of weights | ms a token | ratio |\n|--:|--:|--:|--:|",
        card.map_or("CPU".into(), |card| card.driver)
    );
    let mut first = None;
    for (count, ((_, bytes), mut times)) in experts.into_iter().zip(models) {
        times.sort_by(f64::total_cmp);
        let median = times[(times.len() - 1) / 2];
        println!("| {count} | {} | {:.2} | {:.3} |", bytes >> 20, median * 1e3, median / *first.get_or_insert(median));
    }
    Ok(())
}
