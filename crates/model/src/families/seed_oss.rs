//! Seed-OSS: Qwen 2 with another name for the feed-forward's norm.

use super::Loader;
use crate::error::Result;
use crate::{Layer, Model, Pairing};

pub(super) const ARCHITECTURES: &[&str] = &["seed_oss"];

pub(super) fn model(loader: &mut Loader) -> Result<Model> {
    loader.model(|loader| Ok(Layer::new(loader.attention(Pairing::Halves)?, loader.dense("post_attention_norm")?)))
}
