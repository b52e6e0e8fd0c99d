//! gpt-oss: experts with biases, attention with sinks, and a window in every other layer.

use super::Loader;
use crate::error::Result;
use crate::{Activation, Layer, Model, Pairing};

pub(super) const ARCHITECTURES: &[&str] = &["gpt-oss"];

pub(super) fn model(loader: &mut Loader) -> Result<Model> {
    // Ollama's files do not name their scaling.
    let default_scaling = if loader.architecture == "gptoss" { "yarn" } else { "linear" };
    loader.require("attention.sliding_window")?;
    loader.model(|loader| {
        let heads = loader.heads("")?;
        let (rope, projections) =
            (loader.rope(heads, Pairing::Halves, default_scaling)?, loader.projections(heads, heads.query_width())?);
        let mut attention = loader.attention_of(heads, rope, projections)?;
        attention.sinks = Some(loader.tensor("attn_sinks.weight", &[heads.query])?);
        attention.window = loader.window(2)?;
        if attention.window.is_some() {
            attention.rope.base = loader.positive("rope.freq_base_swa")?.unwrap_or(attention.rope.base);
        }
        let mut experts = loader.experts("post_attention_norm")?;
        experts.mlp.activation = Activation::Clamped;
        Ok(Layer::new(attention, experts))
    })
}
