//! Qwen 3.5, dense or with experts: gated delta net in three layers of four, and gated attention in the others.
//! Its RoPE has sections for images, which for text are plain RoPE.

use super::Loader;
use crate::error::{Error, Result};
use crate::{Attention, DeltaHeads, DeltaNet, Layer, Mixer, Model, Pairing};

pub(super) const ARCHITECTURES: &[&str] = &["qwen35", "qwen35moe"];

const MAX_HEADS: usize = 512;
/// A thread holds a column of the state in its registers.
const MAX_HEAD_SIZE: usize = 128;
const MAX_TAPS: usize = 16;

pub(super) fn model(loader: &mut Loader) -> Result<Model> {
    loader.model(|loader| {
        let interval = loader.size("full_attention_interval", Some(4), usize::MAX)?;
        let is_recurrent =
            loader.flag("attention.recurrent_layers")?.unwrap_or(!(loader.layer + 1).is_multiple_of(interval));
        let mixer: Mixer = if is_recurrent { delta_net(loader)?.into() } else { attention(loader)?.into() };
        Ok(Layer::new(mixer, loader.feed_forward("post_attention_norm")?))
    })
}

pub(super) fn attention(loader: &mut Loader) -> Result<Attention> {
    let heads = loader.heads("")?;
    let (rope, projections) =
        (loader.rope(heads, Pairing::Halves, "linear")?, loader.projections(heads, 2 * heads.query_width())?);
    Ok(Attention {
        gated: true,
        head_norms: loader.head_norms(heads)?,
        ..loader.attention_of(heads, rope, projections)?
    })
}

fn delta_net(loader: &mut Loader) -> Result<DeltaNet> {
    let value = loader.size("ssm.time_step_rank", None, MAX_HEADS)?;
    let heads = DeltaHeads {
        key: loader.size("ssm.group_count", None, value)?,
        value,
        size: loader.multiple("ssm.state_size", loader.size("ssm.state_size", None, MAX_HEAD_SIZE)?, 8)?,
        taps: loader.size("ssm.conv_kernel", None, MAX_TAPS)?,
    };
    if !value.is_multiple_of(heads.key) || heads.taps < 2 {
        let DeltaHeads { key, taps, .. } = heads;
        return Err(Error::Inconsistent(format!(
            "a delta net cannot have {value} value heads, {key} key heads and {taps} taps"
        )));
    }
    if heads.key < value && loader.flag("ssm.v_head_reordered")? == Some(false) {
        return Err(Error::Unsupported("its delta net's value heads are not in llama.cpp's order".into()));
    }
    let wide = loader.side_by_side(
        "attn_qkv_gate",
        &[("attn_qkv", heads.channels()), ("attn_gate", heads.value_width())],
        1,
    )?;
    let rates = loader.side_by_side("ssm_beta_alpha", &[("ssm_beta", value), ("ssm_alpha", value)], 1)?;
    Ok(DeltaNet {
        norm: loader.norm("attn_norm", loader.hidden)?,
        heads,
        projections: [wide, rates].concat(),
        convolution: vec![loader.tensor("ssm_conv1d.weight", &[heads.taps, heads.channels()])?],
        decay_bias: vec![loader.tensor("ssm_dt.bias", &[value])?],
        decay: vec![loader.tensor("ssm_a", &[value])?],
        head_norm: loader.norm("ssm_norm", heads.size)?,
        output: loader.linear("ssm_out", heads.value_width(), loader.hidden)?,
    })
}
