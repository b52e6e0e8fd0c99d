//! Reads a family's keys and tensors, and checks each shape against the metadata.

use std::collections::HashSet;

use vkinfer_gguf::{Gguf, Tensor, Value};

use super::Family;
use crate::error::{Error, Result};
use crate::{Attention, FeedForward, Head, Heads, Linear, Model, Norm, Pairing, Rope, Scaling};

const MAX_LAYERS: usize = 1024;
/// Keeps every index that a shader computes inside 32 bits.
const MAX_WIDTH: usize = 1 << 19;
const MAX_HEAD_SIZE: usize = 512;

pub(super) struct Loader<'a> {
    file: &'a Gguf,
    architecture: &'a str,
    hidden: usize,
    epsilon: f32,
    used: HashSet<&'a str>,
}

impl<'a> Loader<'a> {
    pub fn new(file: &'a Gguf, architecture: &'a str) -> Result<Self> {
        let epsilon = file.require(&format!("{architecture}.attention.layer_norm_rms_epsilon"), Gguf::float)?;
        let mut loader = Loader { file, architecture, hidden: 0, epsilon, used: HashSet::new() };
        loader.hidden = loader.width("embedding_length", 0)?;
        Ok(loader)
    }

    pub fn model(mut self, family: Family) -> Result<Model> {
        let layer_count = self.size("block_count", 0, None, MAX_LAYERS)?;
        let vocabulary = self.file.tensor("token_embd.weight").map_or(1, Tensor::rows);
        if vocabulary > MAX_WIDTH {
            return Err(Error::Unsupported(format!(
                "the vocabulary has {vocabulary} tokens; the limit is {MAX_WIDTH}"
            )));
        }
        let embedding = self.tensor("token_embd.weight", &[self.hidden, vocabulary])?;
        let layers = (0..layer_count).map(|index| family(&mut self, index)).collect::<Result<Vec<_>>>()?;
        let output = Linear {
            weight: self.optional("output.weight", &embedding.shape)?.unwrap_or_else(|| embedding.clone()),
            bias: self.optional("output.bias", &[vocabulary])?,
        };
        let head = Head { norm: self.norm("output_norm", self.hidden)?, output };
        self.refuse_unused(layer_count)?;
        let (architecture, context) = (self.architecture.into(), self.context()?);
        Ok(Model { architecture, hidden: self.hidden, vocabulary, context, embedding, layers, head })
    }

    /// Skipping a tensor of a layer that runs would give wrong answers quietly.
    fn refuse_unused(&self, layer_count: usize) -> Result<()> {
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        let mut names = self.file.tensors().iter().map(|tensor| tensor.name.as_str());
        match names.find(|name| layer_of(name).is_some_and(|layer| layer < layer_count) && !self.used.contains(name)) {
            Some(name) => Err(Error::Unsupported(format!("tensor {name:?} is not known in {}", self.architecture))),
            None => Ok(()),
        }
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    pub fn integer(&self, name: &str) -> Result<Option<usize>> {
        Ok(self.file.integer(&self.key(name))?)
    }

    /// Files write zero for "not set".
    fn positive(&self, name: &str) -> Result<Option<f32>> {
        match self.file.float(&self.key(name))? {
            Some(value) if value < 0.0 => Err(Error::Inconsistent(format!("{} is negative", self.key(name)))),
            value => Ok(value.filter(|&value| value > 0.0)),
        }
    }

    /// A size in `1..=limit`, given once or as an array with one entry per layer.
    fn size(&self, name: &str, layer: usize, default: Option<usize>, limit: usize) -> Result<usize> {
        let key = self.key(name);
        let size = match self.file.get(&key) {
            Some(Value::Array(mut sizes)) => sizes.nth(layer).and_then(|size| size.as_usize()),
            Some(value) => value.as_usize(),
            None => Some(default.ok_or_else(|| vkinfer_gguf::Error::MissingKey(key.clone()))?),
        };
        size.filter(|size| (1..=limit).contains(size))
            .ok_or_else(|| Error::Inconsistent(format!("{key} should be a whole number from 1 to {limit}")))
    }

    fn width(&self, name: &str, layer: usize) -> Result<usize> {
        self.multiple(name, self.size(name, layer, None, MAX_WIDTH)?, 4)
    }

    fn multiple(&self, name: &str, size: usize, step: usize) -> Result<usize> {
        if !size.is_multiple_of(step) {
            return Err(Error::Unsupported(format!("{} is {size}, and must be a multiple of {step}", self.key(name))));
        }
        Ok(size)
    }

    fn context(&self) -> Result<usize> {
        self.size("context_length", 0, None, i32::MAX as usize)
    }

    pub fn optional(&mut self, name: &str, shape: &[usize]) -> Result<Option<Tensor>> {
        let Some(tensor) = self.file.tensor(name) else { return Ok(None) };
        if tensor.columns() != shape[0] || tensor.values() != shape.iter().product::<usize>() {
            let found = &tensor.shape;
            return Err(Error::Inconsistent(format!("{name} has shape {found:?}, but the metadata gives {shape:?}")));
        }
        self.used.insert(&tensor.name);
        Ok(Some(tensor.clone()))
    }

    fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.optional(name, shape)?.ok_or_else(|| Error::Inconsistent(format!("tensor {name} is missing")))
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Result<Norm> {
        Ok(Norm { weight: self.tensor(&format!("{name}.weight"), &[width])?, epsilon: self.epsilon })
    }

    fn linear(&mut self, layer: usize, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        let weight = self.tensor(&format!("blk.{layer}.{name}.weight"), &[inputs, outputs])?;
        Ok(Linear { weight, bias: self.optional(&format!("blk.{layer}.{name}.bias"), &[outputs])? })
    }

    fn heads(&self, layer: usize) -> Result<Heads> {
        let query = self.size("attention.head_count", layer, None, MAX_WIDTH / MAX_HEAD_SIZE)?;
        let kv = self.size("attention.head_count_kv", layer, Some(query), query)?;
        if !query.is_multiple_of(kv) {
            return Err(Error::Inconsistent(format!("{query} query heads cannot share {kv} key heads evenly")));
        }
        let size = self.size("attention.key_length", layer, Some(self.hidden / query), MAX_HEAD_SIZE)?;
        if self.size("attention.value_length", layer, Some(size), MAX_HEAD_SIZE)? != size {
            return Err(Error::Unsupported("key and value heads of different sizes are not supported".into()));
        }
        Ok(Heads { query, kv, size: self.multiple("attention.key_length", size, 8)? })
    }

    fn rope(&self, layer: usize, head_size: usize, pairing: Pairing) -> Result<Rope> {
        let dimensions = self.size("rope.dimension_count", layer, Some(head_size), head_size)?;
        let factor = self.positive("rope.scaling.factor")?.or(self.positive("rope.scale_linear")?).unwrap_or(1.0);
        let mut magnitude = self.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let scaling = match self.file.string(&self.key("rope.scaling.type"))?.unwrap_or("linear") {
            "none" => Scaling::Linear(1.0),
            "linear" => Scaling::Linear(factor),
            "yarn" => {
                magnitude *= 1.0 + 0.1 * factor.max(1.0).ln();
                let original = self.integer("rope.scaling.original_context_length")?.filter(|&context| context > 0);
                Scaling::Yarn { factor, original_context: original.unwrap_or(self.context()?) }
            }
            other => {
                let supported = "supported: none, linear, yarn";
                return Err(Error::Unsupported(format!("rope scaling {other:?} is not supported; {supported}")));
            }
        };
        let dimensions = self.multiple("rope.dimension_count", dimensions, 2)?;
        let base = self.positive("rope.freq_base")?.unwrap_or(10_000.0);
        Ok(Rope { pairing, dimensions, base, scaling, factors: None, magnitude })
    }

    pub fn attention(&mut self, layer: usize, pairing: Pairing) -> Result<Attention> {
        let (hidden, heads) = (self.hidden, self.heads(layer)?);
        Ok(Attention {
            norm: self.norm(&format!("blk.{layer}.attn_norm"), hidden)?,
            heads,
            query: self.linear(layer, "attn_q", hidden, heads.query_width())?,
            key: self.linear(layer, "attn_k", hidden, heads.kv_width())?,
            value: self.linear(layer, "attn_v", hidden, heads.kv_width())?,
            head_norms: None,
            rope: self.rope(layer, heads.size, pairing)?,
            scale: (heads.size as f32).sqrt().recip(),
            output: self.linear(layer, "attn_output", heads.query_width(), hidden)?,
        })
    }

    pub fn feed_forward(&mut self, layer: usize) -> Result<FeedForward> {
        let (hidden, width) = (self.hidden, self.width("feed_forward_length", layer)?);
        Ok(FeedForward {
            norm: self.norm(&format!("blk.{layer}.ffn_norm"), hidden)?,
            gate: self.linear(layer, "ffn_gate", hidden, width)?,
            up: self.linear(layer, "ffn_up", hidden, width)?,
            down: self.linear(layer, "ffn_down", width, hidden)?,
        })
    }
}
