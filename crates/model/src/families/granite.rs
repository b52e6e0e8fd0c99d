//! Granite 3 and 4, dense or with experts, but without Mamba layers: Llama with four scales, and perhaps no RoPE.

use super::Loader;
use crate::error::Result;
use crate::{Layer, Model, Pairing};

pub(super) const ARCHITECTURES: &[&str] = &["granite", "granitemoe"];

pub(super) fn model(loader: &mut Loader) -> Result<Model> {
    let mut model = loader.model(|loader| {
        let mut attention = loader.attention(Pairing::Adjacent)?;
        attention.scale = loader.positive("attention.scale")?.unwrap_or(attention.scale);
        // llama.cpp's converter never switches it off for `granitemoe`, and llama.cpp ignores the key there.
        if loader.architecture == "granite" && loader.flag("rope.scaling.finetuned")? == Some(false) {
            attention.rope.disable();
        }
        Ok(Layer::new(attention, loader.feed_forward("ffn_norm")?))
    })?;
    loader.require("logit_scale")?;
    model.embedding_scale = loader.positive("embedding_scale")?.unwrap_or(1.0);
    model.residual_scale = loader.positive("residual_scale")?.unwrap_or(1.0);
    model.output_layer.scale = loader.positive("logit_scale")?.unwrap_or(1.0).recip();
    Ok(model)
}
