//! Qwen 3, which normalises each query and key head.

use super::{Loader, qwen2};
use crate::Layer;
use crate::error::Result;

pub(super) fn layer(loader: &mut Loader, index: usize) -> Result<Layer> {
    let mut layer = qwen2::layer(loader, index)?;
    let mut norm = |name| loader.norm(&format!("blk.{index}.{name}"), layer.mixer.heads.size);
    layer.mixer.head_norms = Some([norm("attn_q_norm")?, norm("attn_k_norm")?]);
    Ok(layer)
}
