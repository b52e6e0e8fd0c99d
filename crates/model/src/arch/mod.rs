//! One file per family, each filling in a [`Layer`].

mod llama;
mod loader;
mod qwen2;
mod qwen3;

use vkinfer_gguf::Gguf;

use crate::error::{Error, Result};
use crate::{Layer, Model};
use loader::Loader;

type Family = fn(&mut Loader, usize) -> Result<Layer>;

const FAMILIES: [(&str, Family); 3] = [("llama", llama::layer), ("qwen2", qwen2::layer), ("qwen3", qwen3::layer)];

impl Model {
    pub fn from_header(file: &Gguf) -> Result<Model> {
        let architecture = file.require("general.architecture", Gguf::string)?;
        refuse_companion_files(file, architecture)?;
        let Some((_, family)) = FAMILIES.iter().find(|(name, _)| *name == architecture) else {
            let supported = FAMILIES.map(|(name, _)| name).join(", ");
            return Err(Error::UnknownArchitecture { found: architecture.into(), supported });
        };
        Loader::new(file, architecture)?.model(*family)
    }
}

/// Recognises files that are published beside a model and mistaken for it.
fn refuse_companion_files(file: &Gguf, architecture: &str) -> Result<()> {
    let kind = file.string("general.type")?;
    let problem = if kind == Some("adapter") {
        "this is a LoRA adapter, not a model; merge it into its base model first, for example with llama-export-lora"
    } else if architecture == "clip" || kind == Some("mmproj") {
        "this is a vision projector (mmproj), not a language model; give the larger file published beside it"
    } else if file.integer("split.count")?.is_some_and(|count| count > 1) {
        "this is one shard of a split model, and shards are not supported; join them with `llama-gguf-split --merge`"
    } else if file.tensors().is_empty() {
        "this file has a vocabulary but no weights, so only `tokenize` and `inspect` can use it"
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(problem.into()))
}
