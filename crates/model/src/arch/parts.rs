//! The parts of a layer as most families have them. A family's file changes what it has otherwise.

use vkinfer_gguf::Value;

use super::loader::{Loader, MAX_WIDTH};
use crate::error::{Error, Result};
use crate::layout::{MAX_EXPERTS, MAX_EXPERTS_USED};
use crate::{Activation, Attention, Experts, FeedForward, Heads, Linear, Mlp, Norm, Pairing, Rope, Scaling, Source};

const MAX_HEAD_SIZE: usize = 512;

impl Loader<'_> {
    /// `suffix` ends the keys of sizes that differ between kinds of layer.
    pub fn heads(&self, suffix: &str) -> Result<Heads> {
        let query = self.size("attention.head_count", None, MAX_WIDTH / MAX_HEAD_SIZE / 4)?;
        let kv = self.size("attention.head_count_kv", Some(query), query)?;
        if !query.is_multiple_of(kv) {
            return Err(Error::Inconsistent(format!("{query} query heads cannot share {kv} key heads evenly")));
        }
        let key = format!("attention.key_length{suffix}");
        let size = self.size(&key, Some(self.hidden / query), MAX_HEAD_SIZE)?;
        if self.size(&format!("attention.value_length{suffix}"), Some(size), MAX_HEAD_SIZE)? != size {
            return Err(Error::Unsupported("key and value heads of different sizes are not supported".into()));
        }
        Ok(Heads { query, kv, size: self.multiple(&key, size, 8)? })
    }

    pub fn original_context(&self) -> Result<usize> {
        let original = self.integer("rope.scaling.original_context_length")?;
        Ok(original.filter(|&context| context > 0).unwrap_or(self.context()?).min(i32::MAX as usize))
    }

    pub fn rope_dimensions(&self, suffix: &str, heads: Heads) -> Result<usize> {
        let key = format!("rope.dimension_count{suffix}");
        self.multiple(&key, self.size(&key, Some(heads.size), heads.size)?, 2)
    }

    /// `default_scaling` is the family's, for files that name none.
    pub fn rope(&mut self, heads: Heads, pairing: Pairing, default_scaling: &str) -> Result<Rope> {
        let dimensions = self.rope_dimensions("", heads)?;
        let factor = self.positive("rope.scaling.factor")?.or(self.positive("rope.scale_linear")?).unwrap_or(1.0);
        let (original_context, mut magnitude) =
            (self.original_context()?, self.positive("rope.scaling.attn_factor")?.unwrap_or(1.0));
        let scaling = match self.string("rope.scaling.type")?.unwrap_or(default_scaling) {
            "none" => Scaling::Linear(1.0),
            "linear" | "longrope" => Scaling::Linear(factor),
            "yarn" => {
                magnitude *= 1.0 + 0.1 * factor.max(1.0).ln();
                Scaling::Yarn { factor, original_context, turns: [32.0, 1.0] }
            }
            other => {
                let supported = "supported: none, linear, yarn, longrope";
                return Err(Error::Unsupported(format!("rope scaling {other:?} is not supported; {supported}")));
            }
        };
        let mut factors = |name| self.optional(name, &[dimensions / 2]);
        let (usual, short) = (factors("rope_freqs.weight")?, factors("rope_factors_short.weight")?);
        let long_factors = factors("rope_factors_long.weight")?.map(|factors| (original_context, factors));
        let base = self.positive("rope.freq_base")?.unwrap_or(10_000.0);
        Ok(Rope { pairing, dimensions, base, scaling, factors: usual.or(short), long_factors, magnitude })
    }

    /// The layer's window, if it has one. Unless the file says otherwise, the last of every `period` has none.
    pub fn window(&self, period: usize) -> Result<Option<usize>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let is_windowed = match self.value(PATTERN) {
            Some(Value::Array(_)) => self.flag(PATTERN)? == Some(true),
            _ => !(self.layer + 1).is_multiple_of(self.integer(PATTERN)?.unwrap_or(period)),
        };
        let window = self.integer("attention.sliding_window")?.filter(|&tokens| is_windowed && tokens > 0);
        Ok(window.map(|tokens| tokens.min(i32::MAX as usize)))
    }

    /// The matrices of queries, keys and values.
    pub fn projections(&mut self, heads: Heads, query_width: usize) -> Result<Vec<Linear>> {
        self.side_by_side(
            "attn_qkv",
            &[("attn_q", query_width), ("attn_k", heads.kv_width()), ("attn_v", heads.kv_width())],
            1,
        )
    }

    /// `projections` start with the queries'.
    pub fn attention_of(&mut self, heads: Heads, rope: Rope, mut projections: Vec<Linear>) -> Result<Attention> {
        Ok(Attention {
            norm: self.norm("attn_norm", self.hidden)?,
            heads,
            query: projections.remove(0),
            gated: false,
            source: Source::Projections(projections),
            head_norms: None,
            normalizes_values: false,
            rope,
            position_offset: 0,
            scale: (heads.size as f32).sqrt().recip(),
            temperature: None,
            window: None,
            sinks: None,
            output: self.linear("attn_output", heads.query_width(), self.hidden)?,
            post_norm: None,
        })
    }

    pub fn attention(&mut self, pairing: Pairing) -> Result<Attention> {
        let heads = self.heads("")?;
        let (rope, projections) = (self.rope(heads, pairing, "linear")?, self.projections(heads, heads.query_width())?);
        self.attention_of(heads, rope, projections)
    }

    pub fn head_norms(&mut self, heads: Heads) -> Result<Option<[Norm; 2]>> {
        Ok(Some([self.norm("attn_q_norm", heads.size)?, self.norm("attn_k_norm", heads.size)?]))
    }

    /// `suffix` ends its tensors' names. `width_key` is optional, since the down matrix says the same.
    pub fn mlp(&mut self, norm: &str, suffix: &str, width_key: &str, experts: usize) -> Result<Mlp> {
        let [gate, up, down, fused] = ["gate", "up", "down", "gate_up"].map(|name| format!("ffn_{name}{suffix}"));
        let stored = self.find(&format!("{down}.weight")).map_or(4, |tensor| tensor.columns());
        let width = self.width(width_key, Some(stored))?;
        // These keep both under the name of the second.
        let fused = if ["phi3", "chatglm", "glm4"].contains(&self.architecture) { &up } else { &fused };
        let mut both = self.side_by_side(fused, &[(&gate, width), (&up, width)], experts)?;
        Ok(Mlp {
            norm: self.norm(norm, self.hidden)?,
            gate: both.remove(0),
            up: both.remove(0),
            down: self.expert_linear(&down, width, self.hidden, experts)?,
            activation: Activation::Silu,
            post_norm: None,
        })
    }

    pub fn dense(&mut self, norm: &str) -> Result<Mlp> {
        self.mlp(norm, "", "feed_forward_length", 1)
    }

    pub fn experts(&mut self, norm: &str) -> Result<Experts> {
        let count = self.size("expert_count", None, MAX_EXPERTS)?;
        let mlp = self.mlp(norm, "_exps", "expert_feed_forward_length", count)?;
        Ok(Experts {
            used: self.size("expert_used_count", None, count.min(MAX_EXPERTS_USED))?,
            router_norm: mlp.norm.clone(),
            router: self.linear("ffn_gate_inp", self.hidden, count)?,
            sharpness: 1.0,
            scales: None,
            dense_gate: None,
            mlp,
        })
    }

    /// Experts if the layer has a router, with the shared expert that it may have beside them; otherwise dense.
    pub fn feed_forward(&mut self, norm: &str) -> Result<FeedForward> {
        if !self.has_linear("ffn_gate_inp") {
            return Ok(self.dense(norm)?.into());
        }
        let shared =
            self.has_linear("ffn_down_shexp").then(|| self.mlp(norm, "_shexp", "expert_shared_feed_forward_length", 1));
        let dense = shared.transpose()?;
        let has_gate = dense.is_some() && self.has_linear("ffn_gate_inp_shexp");
        let dense_gate = has_gate.then(|| self.linear("ffn_gate_inp_shexp", self.hidden, 1)).transpose()?;
        Ok(FeedForward { dense, ..Experts { dense_gate, ..self.experts(norm)? }.into() })
    }
}
