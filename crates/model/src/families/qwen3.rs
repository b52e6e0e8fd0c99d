//! Qwen 3 and the text of Qwen3-VL, dense or with experts, which normalises each query and key head.

use super::Loader;
use crate::error::Result;
use crate::{Layer, Model, Pairing};

pub(super) const ARCHITECTURES: &[&str] = &["qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"];

pub(super) fn model(loader: &mut Loader) -> Result<Model> {
    loader.model(|loader| {
        let mut attention = loader.attention(Pairing::Halves)?;
        attention.head_norms = loader.head_norms(attention.heads)?;
        Ok(Layer::new(attention, loader.feed_forward("ffn_norm")?))
    })
}
