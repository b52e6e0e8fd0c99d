//! Gemma 1 and CodeGemma: Qwen 2 with GELU, and with larger embeddings.

use super::Loader;
use crate::error::Result;
use crate::{Activation, Layer, Mlp, Model, Pairing};

pub(super) const ARCHITECTURES: &[&str] = &["gemma"];

pub(super) fn model(loader: &mut Loader) -> Result<Model> {
    let mut model = loader.model(|loader| {
        let attention = loader.attention(Pairing::Halves)?;
        Ok(Layer::new(attention, Mlp { activation: Activation::Gelu, ..loader.dense("ffn_norm")? }))
    })?;
    model.embedding_scale = (model.hidden as f32).sqrt();
    Ok(model)
}
