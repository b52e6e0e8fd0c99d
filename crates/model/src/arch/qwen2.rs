//! Qwen 1.5 to 2.5. Their projections have biases, which the loader takes wherever a file has them.

use super::Loader;
use crate::error::Result;
use crate::{Layer, Pairing};

pub(super) fn layer(loader: &mut Loader, index: usize) -> Result<Layer> {
    Ok(Layer { mixer: loader.attention(index, Pairing::Halves)?, feed_forward: loader.feed_forward(index)? })
}
