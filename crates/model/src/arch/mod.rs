//! Reads a [`Model`] from a file's header. Each file of `src/families` does that for the `ARCHITECTURES` that it names,
//! through the [`Loader`].

mod draft_heads;
mod loader;
mod ollama;
mod parts;

use vkinfer_gguf::Gguf;

use crate::error::{Error, Result};
use crate::{Layer, Mixer, Model, Norm};
use loader::Loader;

const GEMMA_ASSISTANT: &str = "gemma4-assistant";

type Family = fn(&mut Loader) -> Result<Model>;

// A module for each family, and the table `FAMILIES`.
include!(concat!(env!("OUT_DIR"), "/families.rs"));

impl Model {
    pub fn from_header(file: &Gguf) -> Result<Model> {
        let architecture = file.require("general.architecture", Gguf::string)?;
        refuse_companion_files(file, architecture)?;
        let name = ollama::architecture(architecture);
        let Some((_, family)) = FAMILIES.iter().find(|(names, _)| names.contains(&name)) else {
            let supported = Vec::from_iter(FAMILIES.iter().map(|(names, _)| names.join(", "))).join(", ");
            return Err(Error::UnknownArchitecture { found: architecture.into(), supported });
        };
        let mut loader = Loader::new(file, architecture)?;
        refuse_unknown_arithmetic(file, &loader)?;
        let model = family(&mut loader)?;
        model.layers.iter().try_for_each(refuse_other_norms).map(|()| model)
    }
}

/// Keys that change the arithmetic of any family. Ignoring them would give fluent nonsense, and no error.
fn refuse_unknown_arithmetic(file: &Gguf, loader: &Loader) -> Result<()> {
    let refusal = |key: &str, meaning: &str| {
        Err(Error::Unsupported(format!("{key} says that {meaning}, which is not supported")))
    };
    let is_foreign = |key: &str| !key.starts_with("general.") && !key.starts_with("quantize.");
    if let Some((key, _)) =
        file.metadata().find(|(key, _)| is_foreign(key) && (key.starts_with("prism.") || key.contains("hadamard")))
    {
        return refusal(key, "its weights are stored in a rotated basis");
    }
    let [groups, used] = ["expert_group_count", "expert_group_used_count"].map(|name| loader.integer(name));
    if let (Some(groups @ 2..), Some(1..)) = (groups?, loader.integer("expert_count")?)
        && used?.is_some_and(|used| used < groups)
    {
        return refusal(&loader.key("expert_group_count"), "its experts are chosen by groups");
    }
    Ok(())
}

/// The kernels for post-norms and for the norms of single heads have RMSNorm alone.
fn refuse_other_norms(Layer { mixer, feed_forward, .. }: &Layer) -> Result<()> {
    let mut norms: Vec<&Norm> = match mixer {
        Mixer::Attention(attention) => attention.head_norms.iter().flatten().chain(&attention.post_norm).collect(),
        Mixer::DeltaNet(delta_net) => vec![&delta_net.head_norm],
    };
    norms.extend(feed_forward.mlps().flat_map(|mlp| &mlp.post_norm).chain(&feed_forward.post_norm));
    norms.extend(feed_forward.layer_input.iter().flat_map(|input| [&input.norm, &input.post_norm]));
    norms.into_iter().find(|norm| !norm.is_plain_rms()).map_or(Ok(()), |norm| {
        Err(Error::Unsupported(format!("{} is a LayerNorm, where only RMSNorm is supported", norm.weight.name)))
    })
}

/// Recognises files that are published beside a model and mistaken for it.
fn refuse_companion_files(file: &Gguf, architecture: &str) -> Result<()> {
    let kind = file.string("general.type")?;
    let problem = if kind == Some("adapter") {
        "this is a LoRA adapter, not a model; merge it into its base model first, for example with llama-export-lora"
    } else if architecture == "clip" || kind == Some("mmproj") {
        "this is a vision projector (mmproj), not a language model; give the larger file published beside it"
    } else if draft_heads::is_head_alone(file) {
        "this is a draft head for multi-token prediction, not a model; give it with --draft, beside its model"
    } else if file.tensors().is_empty() {
        "this file has a vocabulary but no weights, so only `tokenize` and `inspect` can use it"
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(problem.into()))
}
