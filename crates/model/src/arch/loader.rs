//! Reads a family's keys and tensors, and checks each shape against the metadata.

use std::collections::HashSet;

use vkinfer_gguf::{Gguf, Tensor, Value};

use super::ollama;
use crate::error::{Error, Result};
use crate::{Layer, Linear, Model, Norm, NormKind};

const MAX_LAYERS: usize = 1024;
/// Keeps every index that a shader computes inside 32 bits.
pub(super) const MAX_WIDTH: usize = 1 << 19;

/// Keys are named without their architecture. While a layer is read, tensors are named without its `blk.N.`, and a key
/// that is an array gives the layer's entry.
pub(super) struct Loader<'a> {
    file: &'a Gguf,
    pub architecture: &'a str,
    pub hidden: usize,
    /// Without the blocks that predict further tokens.
    pub layer_count: usize,
    pub layer: usize,
    /// Of the norms that are read from here on.
    pub norm_kind: NormKind,
    /// Added to each tensor's shard, for a file that is attached to another.
    pub first_shard: usize,
    prefix: String,
    used: HashSet<&'a str>,
}

impl<'a> Loader<'a> {
    pub fn new(file: &'a Gguf, architecture: &'a str) -> Result<Self> {
        let (norm_kind, first_shard, prefix, used) = Default::default();
        let mut loader =
            Loader { file, architecture, hidden: 0, layer_count: 0, layer: 0, norm_kind, first_shard, prefix, used };
        loader.hidden = loader.width("embedding_length", None)?;
        let blocks = loader.size("block_count", None, MAX_LAYERS)?;
        let predicting = loader.integer("nextn_predict_layers")?.filter(|_| architecture != super::GEMMA_ASSISTANT);
        loader.layer_count = blocks.saturating_sub(predicting.unwrap_or(0));
        let has_next = |name: &str| file.tensor(&format!("blk.{blocks}.{name}")).is_some();
        if loader.layer_count == 0 || has_next("attn_norm.weight") && !has_next("nextn.eh_proj.weight") {
            let count = loader.layer_count;
            return Err(Error::Inconsistent(format!("its metadata gives {count} layers, and its tensors have more")));
        }
        if loader.flag("attention.causal")? == Some(false) {
            return Err(Error::Unsupported(
                "its attention is not causal, so it is an encoder and cannot generate".into(),
            ));
        }
        Ok(loader)
    }

    /// Reads the embedding, each layer in turn, and the output layer.
    pub fn model(&mut self, mut layer: impl FnMut(&mut Self) -> Result<Layer>) -> Result<Model> {
        let vocabulary = self.file.tensor("token_embd.weight").map_or(1, Tensor::rows);
        if vocabulary > MAX_WIDTH {
            return Err(Error::Unsupported(format!(
                "the vocabulary has {vocabulary} tokens; the limit is {MAX_WIDTH}"
            )));
        }
        let embedding = self.tensor("token_embd.weight", &[self.hidden, vocabulary])?;
        let layers = (0..self.layer_count).map(|index| self.in_layer(index, &mut layer)).collect::<Result<_>>()?;
        self.refuse_unused()?;
        let output = self.optional("output.weight", &embedding.shape)?.unwrap_or_else(|| embedding.clone());
        let output = Linear::whole(output, self.optional("output.bias", &[vocabulary])?, 1);
        let (architecture, norm) = (ollama::architecture(self.architecture), self.norm("output_norm", self.hidden)?);
        Ok(Model::plain(architecture, self.context()?, embedding, layers, norm, output))
    }

    pub fn in_layer<T>(&mut self, index: usize, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        (self.layer, self.prefix) = (index, format!("blk.{index}."));
        let result = read(self);
        (self.layer, self.prefix) = (0, String::new());
        result
    }

    /// Skipping a tensor of a layer that runs would give wrong answers quietly.
    fn refuse_unused(&self) -> Result<()> {
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        let runs = |name: &str| layer_of(name).is_some_and(|layer| layer < self.layer_count) || name == "output.scale";
        let mut names = self.file.tensors().iter().map(|tensor| tensor.name.as_str());
        match names.find(|name| runs(name) && !self.used.contains(name)) {
            Some(name) => Err(Error::Unsupported(format!("tensor {name:?} is not known in {}", self.architecture))),
            None => Ok(()),
        }
    }

    pub fn key(&self, name: &str) -> String {
        let usual = format!("{}.{name}", self.architecture);
        ollama::respell(self.architecture, &usual)
            .filter(|other| self.file.get(&usual).is_none() && self.file.get(other).is_some())
            .unwrap_or(usual)
    }

    pub fn value(&self, name: &str) -> Option<Value<'a>> {
        self.file.get(&self.key(name))
    }

    pub fn is_from_ollama(&self) -> bool {
        self.file.is_from_ollama()
    }

    pub fn integer(&self, name: &str) -> Result<Option<usize>> {
        Ok(self.file.integer(&self.key(name))?)
    }

    pub fn string(&self, name: &str) -> Result<Option<&'a str>> {
        Ok(self.file.string(&self.key(name))?)
    }

    /// Files write zero for "not set".
    pub fn positive(&self, name: &str) -> Result<Option<f32>> {
        match self.file.float(&self.key(name))? {
            Some(value) if value < 0.0 => Err(Error::Inconsistent(format!("{} is negative", self.key(name)))),
            value => Ok(value.filter(|&value| value > 0.0)),
        }
    }

    /// For a size that other families may leave out.
    pub fn require(&self, name: &str) -> Result<()> {
        Ok(self.value(name).map(drop).ok_or_else(|| vkinfer_gguf::Error::MissingKey(self.key(name)))?)
    }

    fn layer_entry<T>(&self, name: &str, cast: impl Fn(&Value) -> Option<T>, expected: &str) -> Result<Option<T>> {
        let Some(value) = self.value(name) else { return Ok(None) };
        let entry = if let Value::Array(mut values) = value { values.nth(self.layer) } else { Some(value) };
        let entry = entry.as_ref().and_then(cast);
        entry.map(Some).ok_or_else(|| Error::Inconsistent(format!("{} should be {expected}", self.key(name))))
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.layer_entry(name, |value| value.as_bool(), "true or false for each layer")
    }

    /// In `1..=limit`.
    pub fn size(&self, name: &str, default: Option<usize>, limit: usize) -> Result<usize> {
        let (fits, expected) = (|size: &usize| (1..=limit).contains(size), format!("a whole number from 1 to {limit}"));
        let size = self.layer_entry(name, |value| value.as_usize().filter(fits), &expected)?;
        Ok(size.or(default.filter(fits)).ok_or_else(|| vkinfer_gguf::Error::MissingKey(self.key(name)))?)
    }

    pub fn width(&self, name: &str, default: Option<usize>) -> Result<usize> {
        self.multiple(name, self.size(name, default, MAX_WIDTH)?, 4)
    }

    pub fn multiple(&self, name: &str, size: usize, step: usize) -> Result<usize> {
        if !size.is_multiple_of(step) {
            return Err(Error::Unsupported(format!("{} is {size}, and must be a multiple of {step}", self.key(name))));
        }
        Ok(size)
    }

    pub fn context(&self) -> Result<usize> {
        self.size("context_length", None, i32::MAX as usize)
    }

    pub fn find(&self, name: &str) -> Option<&'a Tensor> {
        // Rope's factors belong to no layer.
        let name = if name.starts_with("rope_") { name.into() } else { format!("{}{name}", self.prefix) };
        self.file.tensor(&name).or_else(|| self.file.tensor(&ollama::respell(self.architecture, &name)?))
    }

    /// For a tensor that a file may have, though it takes no part.
    pub fn skip(&mut self, name: &str) {
        self.used.extend(self.find(name).map(|tensor| tensor.name.as_str()));
    }

    pub fn optional(&mut self, name: &str, shape: &[usize]) -> Result<Option<Tensor>> {
        let Some(tensor) = self.find(name) else { return Ok(None) };
        let sizes = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        if tensor.columns() != shape[0] || sizes(&tensor.shape) != sizes(shape) {
            let Tensor { name, shape: found, shard, .. } = tensor;
            let place = if self.file.shard_count() > 1 { format!(" in shard {}", shard + 1) } else { String::new() };
            return Err(Error::Inconsistent(format!(
                "{name}{place} has shape {found:?}, but the metadata gives {shape:?}"
            )));
        }
        self.used.insert(&tensor.name);
        Ok(Some(Tensor { shard: self.first_shard + tensor.shard, ..tensor.clone() }))
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.optional(name, shape)?
            .ok_or_else(|| Error::Inconsistent(format!("tensor {}{name} is missing", self.prefix)))
    }

    pub fn epsilon(&self) -> Result<f32> {
        let name = match self.norm_kind {
            NormKind::Rms => "attention.layer_norm_rms_epsilon",
            NormKind::Layer => "attention.layer_norm_epsilon",
        };
        let key = self.key(name);
        let default = ["gemma3", "qwen2vl"].contains(&self.architecture).then_some(1e-6);
        Ok(self.positive(name)?.or(self.file.float(&key)?).or(default).ok_or(vkinfer_gguf::Error::MissingKey(key))?)
    }

    /// A LayerNorm comes with its bias, wherever a file has one.
    pub fn norm(&mut self, name: &str, width: usize) -> Result<Norm> {
        let (kind, weight) = (self.norm_kind, self.tensor(&format!("{name}.weight"), &[width])?);
        let bias = if kind == NormKind::Layer { self.optional(&format!("{name}.bias"), &[width])? } else { None };
        Ok(Norm { kind, weight, bias, epsilon: self.epsilon()? })
    }

    pub fn has_linear(&self, name: &str) -> bool {
        self.find(&format!("{name}.weight")).is_some()
    }

    /// With its bias, wherever a file has one.
    pub fn linear(&mut self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        self.expert_linear(name, inputs, outputs, 1)
    }

    pub fn expert_linear(&mut self, name: &str, inputs: usize, outputs: usize, experts: usize) -> Result<Linear> {
        let weight = self.tensor(&format!("{name}.weight"), &[inputs, outputs, experts])?;
        Ok(Linear::whole(weight, self.optional(&format!("{name}.bias"), &[outputs, experts])?, experts))
    }

    /// Matrices that read the residual, each under its own name or all in one tensor under the name `fused`.
    pub fn side_by_side(&mut self, fused: &str, parts: &[(&str, usize)], experts: usize) -> Result<Vec<Linear>> {
        if parts.iter().all(|(name, _)| self.has_linear(name)) || !self.has_linear(fused) {
            return parts
                .iter()
                .map(|&(name, outputs)| self.expert_linear(name, self.hidden, outputs, experts))
                .collect();
        }
        let mut whole =
            self.expert_linear(fused, self.hidden, parts.iter().map(|(_, outputs)| outputs).sum(), experts)?;
        Ok(parts.iter().map(|&(_, outputs)| whole.take(outputs)).collect())
    }
}
