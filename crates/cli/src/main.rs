//! The `vkinfer` command.

mod arguments;
mod chart;
mod commands;
mod console;
mod launcher;
mod placement;
mod timing;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use placement::{Model, Placement};
use vkinfer::support::Ranks;

/// LLM inference on any mix of Vulkan GPUs and the CPU
#[derive(Parser)]
#[command(name = "vkinfer", version, max_term_width = 110, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "Examples:
  vkinfer run hf:HuggingFaceTB/SmolLM2-135M-Instruct \"What is the capital of France?\"
  vkinfer run model.gguf --device vk0,vk1 --split 20,12
  vkinfer plan model.gguf
  vkinfer serve model.gguf";

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt or piped input, or else open a chat
    Run(Box<commands::run::Run>),
    /// Serve the OpenAI and Ollama APIs, and a web page
    Serve(Box<commands::serve::Serve>),
    /// Show where a model would run, in how much memory and how fast, without loading it
    Plan(commands::plan::Plan),
    /// List every card, used or not, and why
    Devices(commands::devices::Devices),
    /// Check every kernel on each device against the reference
    Doctor(commands::doctor::Doctor),
    /// Measure prefill and decode speed, as llama-bench does
    Bench(commands::bench::Bench),
    /// Measure speed against context depth, or against the number of clients, for several placements
    Sweep(commands::sweep::Sweep),
    /// Compute perplexity, and save logits
    Eval(commands::eval::Eval),
    /// Print the token ids of standard input as a JSON array
    Tokenize(commands::files::Tokenize),
    /// Show a model's architecture, sizes, formats and metadata
    Inspect(commands::files::Inspect),
    /// Convert safetensors to a GGUF file
    Convert(commands::files::Convert),
}

impl Command {
    fn execute(self) -> Result<()> {
        match self {
            Command::Run(command) => command.execute(),
            Command::Serve(command) => command.execute(),
            Command::Plan(command) => command.execute(),
            Command::Devices(command) => command.execute(),
            Command::Doctor(command) => command.execute(),
            Command::Bench(command) => command.execute(),
            Command::Sweep(command) => command.execute(),
            Command::Eval(command) => command.execute(),
            Command::Tokenize(command) => command.execute(),
            Command::Inspect(command) => command.execute(),
            Command::Convert(command) => command.execute(),
        }
    }

    /// For the commands that several ranks run together. Under mpirun each rank runs any other by itself.
    fn shared_models(&self) -> Option<(&Placement, &[PathBuf])> {
        let (placement, model) = match self {
            Command::Serve(own) => return Some((&own.placement, &own.models)),
            Command::Run(own) => (&own.placement, &own.model),
            Command::Plan(own) => (&own.placement, &own.model),
            Command::Bench(own) => (&own.placement, &own.model),
            Command::Eval(own) => (&own.placement, &own.model),
            _ => return None,
        };
        Some((placement, std::slice::from_ref(&model.model)))
    }

    fn take_part(self) -> Result<()> {
        let Some((placement, models)) = self.shared_models() else { return self.execute() };
        let Some(ranks) = Ranks::join(launcher::give_up)? else { return self.execute() };
        if ranks.is_leader() && !models.is_empty() {
            return self.execute();
        }
        let builder = |model: &PathBuf| placement.builder(&Model { model: model.clone() }, &Default::default());
        let outcome = match models {
            [] => Err(arguments::Usage("under mpirun, name the models to serve".into()).into()),
            _ => models.iter().map(builder).collect::<Result<Vec<_>>>().and_then(|builders| Ok(ranks.work(&builders)?)),
        };
        // Leaving in order would wait for rank 0, which waits for this one. mpirun ends the job instead.
        outcome.inspect_err(|_| std::mem::forget(ranks))
    }
}

fn main() -> ExitCode {
    let outcome = Cli::parse_from(arguments::respell(std::env::args_os())).command.take_part();
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // Whoever was reading, such as `head`, has all that they wanted.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    console::tell(format_args!("error: {error:#}"));
    let kind = error.downcast_ref::<vkinfer::Error>().map(vkinfer::Error::kind);
    ExitCode::from(if error.is::<arguments::Usage>() || kind == Some(vkinfer::ErrorKind::InvalidInput) { 2 } else { 1 })
}
