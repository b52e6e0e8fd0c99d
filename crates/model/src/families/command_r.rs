//! Cohere's Command R and Aya: Llama with LayerNorms, and each feed-forward in parallel with its attention.

use super::Loader;
use crate::error::Result;
use crate::{Layer, Model, NormKind, Pairing};

pub(super) const ARCHITECTURES: &[&str] = &["command-r"];

pub(super) fn model(loader: &mut Loader) -> Result<Model> {
    loader.norm_kind = NormKind::Layer;
    // Both halves of a layer have the same norm.
    let mut model =
        loader.model(|loader| Ok(Layer::parallel(loader.attention(Pairing::Adjacent)?, loader.dense("attn_norm")?)))?;
    model.output_layer.scale = loader.positive("logit_scale")?.unwrap_or(1.0);
    Ok(model)
}
