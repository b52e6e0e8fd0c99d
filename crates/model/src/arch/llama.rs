//! Llama 1 to 3, Mistral, SmolLM and the many models that share their shape.

use super::Loader;
use crate::error::{Error, Result};
use crate::{Layer, Pairing};

pub(super) fn layer(loader: &mut Loader, index: usize) -> Result<Layer> {
    if loader.integer("expert_count")?.is_some_and(|experts| experts > 0) {
        return Err(Error::Unsupported("llama models with experts (Mixtral) are not supported".into()));
    }
    let mut mixer = loader.attention(index, Pairing::Adjacent)?;
    mixer.rope.factors = loader.optional("rope_freqs.weight", &[mixer.rope.dimensions / 2])?;
    Ok(Layer { mixer, feed_forward: loader.feed_forward(index)? })
}
