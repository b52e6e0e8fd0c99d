//! The flags that say where and how a model runs.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use vkinfer::support::{set, size};
use vkinfer::{Engine, EngineBuilder};

use crate::console::Progress;
use crate::exit::Usage;

#[derive(Args)]
pub struct Model {
    /// A GGUF file or any of its shards, a folder of safetensors, hf:owner/repo[:QUANT] or ollama:name[:tag] (also -m MODEL)
    pub model: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum SplitMode {
    Auto,
    /// At most one card
    None,
    /// By layers only
    Layer,
    /// All the devices share every layer
    #[value(alias = "row")]
    Tensor,
}

#[derive(Clone, Copy, ValueEnum)]
enum Objective {
    /// The speed of one answer
    Latency,
    /// The speed of reading a prompt
    Prefill,
    /// Tokens per second in all, under many requests
    Throughput,
    /// The length of the context
    Context,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Kernels {
    Auto,
    Fp32,
    Fp16,
    Int8,
    Coopmat,
}

impl From<Kernels> for vkinfer::Kernels {
    fn from(kernels: Kernels) -> Self {
        match kernels {
            Kernels::Auto => vkinfer::Kernels::Auto,
            Kernels::Fp32 => vkinfer::Kernels::Fp32,
            Kernels::Fp16 => vkinfer::Kernels::Fp16,
            Kernels::Int8 => vkinfer::Kernels::Int8,
            Kernels::Coopmat => vkinfer::Kernels::Coopmat,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum CacheFormat {
    F16,
    #[value(name = "q8_0")]
    Q8_0,
}

/// Layer counts, kept whole so that `sweep` can take several.
#[derive(Clone)]
pub struct Split(pub Vec<usize>);

fn parse_split(text: &str) -> std::result::Result<Split, String> {
    let counts = text.split(',').map(|count| count.trim().parse()).collect::<std::result::Result<_, _>>();
    counts.map(Split).map_err(|_| "write layer counts, as in 20,12".into())
}

#[derive(Clone)]
struct Shares(Vec<f64>);

fn parse_shares(text: &str) -> std::result::Result<Shares, String> {
    let shares = text.split([',', '/']).map(|share| share.trim().parse()).collect::<std::result::Result<_, _>>();
    shares.map(Shares).map_err(|_| "write proportions, as in 3,1".into())
}

/// As in llama.cpp, a negative number means all.
fn parse_layers(text: &str) -> std::result::Result<usize, std::num::ParseIntError> {
    Ok(if text == "all" { usize::MAX } else { text.parse::<i64>()?.try_into().unwrap_or(usize::MAX) })
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Placement")]
pub struct Placement {
    /// Devices that may be used: vk0, Vulkan0, a PCI address or cpu (-dev) [default: every real GPU and the CPU]
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    pub device: Vec<String>,
    /// The most to allocate, with a size for each device in order, as in 6GiB,48MiB
    #[arg(long, value_delimiter = ',', value_parser = size::parse, value_name = "SIZES")]
    pub vram: Vec<u64>,
    /// Exact layer counts, in the order of the devices
    #[arg(long, value_parser = parse_split, value_name = "COUNTS")]
    pub split: Vec<Split>,
    /// The cards' shares of the layers, or with --split-mode tensor of each layer, as in 3,1 (-ts)
    #[arg(long, value_parser = parse_shares, value_name = "SHARES")]
    tensor_split: Option<Shares>,
    /// Layers on the cards; the rest run on the CPU. Also `all` (-ngl)
    #[arg(long, alias = "gpu-layers", value_parser = parse_layers, allow_negative_numbers = true, value_name = "N")]
    n_gpu_layers: Option<usize>,
    /// Keep the experts of the first N layers on the CPU (-ncmoe) [default: the planner's choice]
    #[arg(long, value_name = "N")]
    n_cpu_moe: Option<usize>,
    /// Keep all experts on the CPU (-cmoe)
    #[arg(long, conflicts_with = "n_cpu_moe")]
    cpu_moe: bool,
    /// How the model may be divided (-sm)
    #[arg(long, value_enum, default_value = "auto")]
    split_mode: SplitMode,
    /// What the planner maximises
    #[arg(long, value_enum, default_value = "latency")]
    objective: Objective,
    /// Copies of the model, each on devices of its own [default: 1, or the planner's choice for throughput]
    #[arg(long, value_name = "N")]
    pub replicas: Option<usize>,
    /// Guess the next tokens with a smaller model of the same family, or with `ngram` from the context (-md)
    #[arg(long, alias = "model-draft", value_name = "MODEL|ngram")]
    draft: Option<PathBuf>,
    /// Always guess this many tokens, from 1 to 7 [default: as many as prove to pay]
    #[arg(long, requires = "draft", value_name = "N")]
    draft_tokens: Option<usize>,
    /// Follow a plan saved by `plan --save`
    #[arg(long, value_name = "FILE")]
    pub plan: Option<PathBuf>,
    /// Tokens in each sequence; 0 lets the planner choose, as does leaving it out
    #[arg(short = 'c', long = "ctx-size", alias = "context", value_name = "N")]
    context: Option<usize>,
    /// Tokens in one pass (-ub)
    #[arg(long, value_name = "N")]
    pub ubatch_size: Option<usize>,
    /// Sequences that run at once on each replica (-np) [default: 1; 8 for throughput; `serve` takes what is free]
    #[arg(long, value_name = "N")]
    pub parallel: Option<usize>,
    /// The format of both keys and values in the cache (-ctk, -ctv) [default: f16]
    #[arg(long, value_enum, ignore_case = true, aliases = ["cache-type-k", "cache-type-v"])]
    kv: Vec<CacheFormat>,
    /// Threads for each CPU stage [default: the physical cores]
    #[arg(short, long, value_name = "N")]
    threads: Option<usize>,
    /// Force a family of Vulkan kernels
    #[arg(long, value_enum, default_value = "auto")]
    kernels: Kernels,
}

impl Placement {
    pub fn context(&self) -> Option<usize> {
        self.context.filter(|&context| context > 0)
    }

    /// For commands that know how much context they need. `-c` and a saved plan still win.
    pub fn context_unless_given(&self, needed: usize) -> Option<usize> {
        (self.context().is_none() && self.plan.is_none()).then_some(needed)
    }

    /// Whether any flag but `--split` fixes the placement.
    pub fn is_fixed(&self) -> bool {
        self.plan.is_some() || self.tensor_split.is_some() || self.n_gpu_layers.is_some()
    }

    pub fn builder(&self, model: &Model, progress: &Progress) -> Result<EngineBuilder> {
        if self.split.len() > 1 {
            return Err(Usage("--split is given more than once, which only `sweep` accepts".into()).into());
        }
        let split = self.split.first().map(|split| split.0.clone());
        Ok(set(self.builder_without_split(model, progress)?, split, EngineBuilder::split))
    }

    pub fn builder_without_split(&self, model: &Model, progress: &Progress) -> Result<EngineBuilder> {
        let split_mode = match self.split_mode {
            SplitMode::Auto => vkinfer::SplitMode::Auto,
            SplitMode::None => vkinfer::SplitMode::None,
            SplitMode::Layer => vkinfer::SplitMode::Layer,
            SplitMode::Tensor => vkinfer::SplitMode::Tensor,
        };
        if self.kv.iter().any(|format| *format != self.kv[0]) {
            return Err(Usage("keys and values share one format, so give --kv, -ctk and -ctv the same".into()).into());
        }
        let cache_format = self.kv.first().map(|format| match format {
            CacheFormat::F16 => vkinfer::CacheFormat::F16,
            CacheFormat::Q8_0 => vkinfer::CacheFormat::Q8_0,
        });
        let objective = match self.objective {
            Objective::Latency => vkinfer::Objective::Latency,
            Objective::Prefill => vkinfer::Objective::Prefill,
            Objective::Throughput => vkinfer::Objective::Throughput,
            Objective::Context => vkinfer::Objective::Context,
        };
        let mut builder = Engine::builder(&model.model).devices(&self.device).vram(self.vram.clone());
        builder = builder
            .split_mode(split_mode)
            .objective(objective)
            .kernels(self.kernels.into())
            .on_progress(progress.reporter());
        builder = set(builder, self.tensor_split.clone().map(|shares| shares.0), EngineBuilder::tensor_split);
        builder = set(builder, self.n_gpu_layers, EngineBuilder::gpu_layers);
        builder = set(builder, self.n_cpu_moe.or(self.cpu_moe.then_some(usize::MAX)), EngineBuilder::cpu_expert_layers);
        builder =
            set(builder, self.draft.as_ref(), |builder, draft| match draft.as_os_str().eq_ignore_ascii_case("ngram") {
                true => builder.draft_ngram(),
                false => builder.draft(draft),
            });
        builder = set(builder, self.draft_tokens, EngineBuilder::draft_tokens);
        builder = set(builder, self.plan.clone(), EngineBuilder::saved_plan);
        builder = set(builder, self.context(), EngineBuilder::context);
        builder = set(builder, self.ubatch_size, EngineBuilder::ubatch_size);
        builder = set(builder, self.replicas, EngineBuilder::replicas);
        builder = set(builder, self.parallel, EngineBuilder::parallel);
        builder = set(builder, cache_format, EngineBuilder::cache_format);
        Ok(set(builder, self.threads, EngineBuilder::threads))
    }
}
