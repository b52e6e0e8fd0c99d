//! Compiles kernels for AMD cards that are not there, with Mesa's RADV driver.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use vkinfer_gguf::Format;
use vkinfer_model::program::Blueprint;
use vkinfer_model::synthetic::{Shape, Style};
use vkinfer_model::{CacheFormat, Capacity, Heads};
use vkinfer_vulkan::kernels::{self, Candidates, Family, Features, Kernel, Tuning};
use vkinfer_vulkan::{Card, Compiled, Instance};

/// The MI50, the FirePro W7000, the RX 580 and the RX 6800.
pub const CHIPS: [&str; 4] = ["vega20", "pitcairn", "polaris10", "navi21"];
/// Head sizes, each with the numbers of query heads that share a key head.
const PUBLISHED_HEADS: [(usize, &[usize]); 6] = [
    (64, &[1, 3, 4, 7, 8]),
    (80, &[1]),
    (96, &[1]),
    (128, &[1, 2, 3, 4, 5, 6, 7, 8, 12, 16]),
    (256, &[1, 2, 4, 6, 8]),
    (512, &[4, 8, 16]),
];
const CHIP_VARIABLE: &str = "RADV_FORCE_FAMILY";

/// The driver's manifest, where distributions put it.
pub fn driver() -> Option<&'static str> {
    let names = ["/usr/share/vulkan/icd.d/radeon_icd.x86_64.json", "/usr/share/vulkan/icd.d/radeon_icd.json"];
    names.into_iter().find(|name| Path::new(name).exists())
}

/// A command that reruns this program with RADV pretending to have `chip`. RADV reads that variable once per process.
/// `manifest` is that of another RADV than the system's.
pub fn again_for(chip: &str, manifest: Option<&str>) -> Result<Command> {
    let driver = manifest.or(driver()).context("RADV is not installed (the package is mesa-vulkan-drivers)")?;
    let mut command = Command::new(std::env::current_exe()?);
    command.env(CHIP_VARIABLE, chip).env("VK_ICD_FILENAMES", driver).env("VK_DRIVER_FILES", driver);
    Ok(command)
}

/// The chip and its card, in a process that [`again_for`] started.
pub fn pretended() -> Result<Option<(String, Card)>> {
    let Ok(chip) = std::env::var(CHIP_VARIABLE) else { return Ok(None) };
    let cards = Instance::new().and_then(|instance| instance.cards()).map_err(|cause| anyhow!("{cause}"))?;
    Ok(cards.into_iter().next().map(|mut card| {
        // The probe cannot run on a card that is not there.
        card.features.fragments = card.features.possible_orders().pop();
        (chip, card)
    }))
}

/// Tunings that between them hold every variant that timing or a failed check may choose.
pub fn tunings(features: &Features) -> Result<Vec<Tuning>> {
    let base = Tuning::untimed(*features, None).map_err(anyhow::Error::msg)?;
    let lists = [Candidates::of(features, None), Candidates::with_last_resorts(features, Family::Fp32)];
    let lists = lists.into_iter().collect::<Result<Vec<_>, _>>().map_err(anyhow::Error::msg)?;
    Ok(lists.iter().flat_map(|variants| variants.cover(&base)).collect())
}

/// The kernels of those tunings for every format, batch size and KV cache, the heads of published models, and every
/// family's features in the formats that it is mostly published in. Unless it is to be `exhaustive`, the less common
/// formats and the heads get the first tuning and take the others in turn.
pub fn choosable_kernels(card: &Card, exhaustive: bool) -> Result<BTreeSet<Kernel>> {
    let shape = |format, heads: Heads| Shape {
        hidden: 2048,
        feed_forward: 2048,
        heads,
        rope_dimensions: heads.size,
        vocabulary: 32000,
        ..Shape::awkward(format)
    };
    let formats = Format::ALL.map(|format| shape(format, Heads { query: 16, kv: 4, size: 128 }));
    let heads = PUBLISHED_HEADS.into_iter().flat_map(|(size, groups)| {
        groups.iter().map(move |&query| Shape {
            style: if query % 2 == 0 { Style::Qwen3 } else { Style::Llama },
            ..shape(Format::F16, Heads { query, kv: 1, size })
        })
    });
    let families = [
        (Style::Qwen35, Format::Q4_K, (256, 8), 128),
        (Style::Qwen35, Format::IQ2_S, (256, 8), 64),
        (Style::Gemma4, Format::Q6_K, (128, 8), 256),
        (Style::GptOss, Format::MXFP4, (32, 4), 64),
    ];
    let families = families.map(|(style, format, experts, size)| Shape {
        style,
        layers: 2,
        experts: Some(experts),
        ..shape(format, Heads { query: 16, kv: 4, size })
    });
    let (tunings, mut all) = (tunings(&card.features)?, BTreeSet::new());
    for (number, shape) in formats.into_iter().chain(heads).chain(families).enumerate() {
        let takes_all = exhaustive || matches!(shape.format, Format::Q4_0 | Format::Q8_0 | Format::Q4_K | Format::Q6_K);
        let taken = (0..tunings.len()).filter(|&index| takes_all || index == 0 || index % 6 == number % 6);
        let model = shape.outline(|_| shape.format)?;
        let quantised = [CacheFormat::Q8_0, CacheFormat::Q4_0].into_iter().filter(|_| shape.heads.size % 32 == 0);
        for cache in [CacheFormat::F16].into_iter().chain(quantised) {
            let blueprint = Blueprint::new(&model, Capacity { cache, ..Capacity::new(512, 4096, 8) }, card.target());
            let program = blueprint.program(std::slice::from_ref(&(0..model.block_count())))?;
            for tuning in
                taken.clone().flat_map(|index| [true, false].map(|is_narrow| tunings[index].as_if_narrow(is_narrow)))
            {
                all.extend(kernels::needed(&program, &tuning));
            }
        }
    }
    Ok(all)
}

/// RADV's statistics.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub vector_registers: u64,
    pub scalar_registers: u64,
    /// Registers of either kind that did not fit, and words of any array that the compiler put in memory.
    pub spills: u64,
    pub shared_bytes: u64,
    pub waves_per_simd: u64,
}

impl Usage {
    pub fn of(compiled: &Compiled) -> Result<Usage> {
        let get = |name: &str| compiled.statistics.get(name).copied().with_context(|| format!("RADV gave no {name:?}"));
        Ok(Usage {
            vector_registers: get("VGPRs")?,
            scalar_registers: get("SGPRs")?,
            spills: get("Spilled VGPRs")? + get("Spilled SGPRs")? + get("Scratch size")? / 4,
            shared_bytes: get("LDS size")?,
            waves_per_simd: get("Subgroups per SIMD")?,
        })
    }
}
