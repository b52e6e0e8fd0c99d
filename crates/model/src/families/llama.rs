//! Llama 1 to 3, Mistral, Mixtral, SmolLM and the many models that share their shape.

use super::Loader;
use crate::error::Result;
use crate::{Layer, Model, Pairing};

pub(super) const ARCHITECTURES: &[&str] = &["llama", "chatglm", "ernie4_5", "internlm2", "xverse"];

pub(super) fn model(loader: &mut Loader) -> Result<Model> {
    loader.model(|loader| Ok(Layer::new(loader.attention(Pairing::Adjacent)?, loader.feed_forward("ffn_norm")?)))
}
