//! One file per family, each filling in a [`Model`] through the [`Loader`].

mod gemma3;
mod gemma4;
mod gpt_oss;
mod granite;
mod llama;
mod loader;
mod mistral3;
mod ollama;
mod parts;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;

use vkinfer_gguf::Gguf;

use crate::Model;
use crate::error::{Error, Result};
use loader::Loader;

type Family = fn(&mut Loader) -> Result<Model>;

const FAMILIES: [(&str, Family); 13] = [
    ("gemma3", gemma3::model),
    ("gemma4", gemma4::model),
    ("gpt-oss", gpt_oss::model),
    ("granite", granite::model),
    ("granitemoe", granite::model),
    ("llama", llama::model),
    ("mistral3", mistral3::model),
    ("phi3", phi3::model),
    ("qwen2", qwen2::model),
    ("qwen3", qwen3::model),
    ("qwen3moe", qwen3::model),
    ("qwen35", qwen35::model),
    ("qwen35moe", qwen35::model),
];

impl Model {
    pub fn from_header(file: &Gguf) -> Result<Model> {
        let architecture = file.require("general.architecture", Gguf::string)?;
        refuse_companion_files(file, architecture)?;
        let Some((_, family)) = FAMILIES.iter().find(|(name, _)| *name == ollama::architecture(architecture)) else {
            let supported = FAMILIES.map(|(name, _)| name).join(", ");
            return Err(Error::UnknownArchitecture { found: architecture.into(), supported });
        };
        family(&mut Loader::new(file, architecture)?)
    }
}

/// Recognises files that are published beside a model and mistaken for it.
fn refuse_companion_files(file: &Gguf, architecture: &str) -> Result<()> {
    let kind = file.string("general.type")?;
    let problem = if kind == Some("adapter") {
        "this is a LoRA adapter, not a model; merge it into its base model first, for example with llama-export-lora"
    } else if architecture == "clip" || kind == Some("mmproj") {
        "this is a vision projector (mmproj), not a language model; give the larger file published beside it"
    } else if file.tensors().is_empty() {
        "this file has a vocabulary but no weights, so only `tokenize` and `inspect` can use it"
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(problem.into()))
}
