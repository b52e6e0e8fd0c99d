//! SmolLM3: Llama with no RoPE in every fourth layer.

use super::Loader;
use crate::error::Result;
use crate::{Layer, Model, Pairing};

pub(super) const ARCHITECTURES: &[&str] = &["smollm3"];

const UNROTATED_PERIOD: usize = 4;

pub(super) fn model(loader: &mut Loader) -> Result<Model> {
    loader.model(|loader| {
        let mut attention = loader.attention(Pairing::Adjacent)?;
        if (loader.layer + 1).is_multiple_of(UNROTATED_PERIOD) {
            attention.rope.disable();
        }
        Ok(Layer::new(attention, loader.dense("ffn_norm")?))
    })
}
