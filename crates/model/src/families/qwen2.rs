//! Qwen 1.5 to 2.5. Their projections have biases, which the loader takes wherever a file has them.

use super::Loader;
use crate::error::Result;
use crate::{Layer, Model, Pairing};

pub(super) const ARCHITECTURES: &[&str] = &["qwen2"];

pub(super) fn model(loader: &mut Loader) -> Result<Model> {
    loader.model(|loader| Ok(Layer::new(loader.attention(Pairing::Halves)?, loader.dense("ffn_norm")?)))
}
