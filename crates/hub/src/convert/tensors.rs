//! Renames, reorders and encodes a checkpoint's tensors, a few rows at a time.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use vkinfer_gguf::Format;
use vkinfer_gguf::encode::encoder;

use super::config::Config;
use super::is_weights;
use crate::error::{Error, Result, at};

const ROWS_AT_ONCE: usize = 1024;

/// The hub's names inside a layer, and GGUF's. Every family has the first nine.
const LAYER_NAMES: [(&str, &str); 11] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
];

pub(super) struct Checkpoint(Vec<(String, Mmap)>);

/// A tensor as the checkpoint has it.
pub(super) struct View<'a> {
    dtype: Dtype,
    shape: Vec<usize>,
    data: &'a [u8],
}

pub(super) type Views<'a> = BTreeMap<String, View<'a>>;

pub(super) struct Tensor<'a> {
    pub name: String,
    /// The row length comes first.
    pub shape: Vec<usize>,
    pub format: Format,
    data: Cow<'a, [u8]>,
    stored_as: Format,
    /// The head size, for queries and keys whose two halves must become adjacent pairs.
    interleave: Option<usize>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Checkpoint> {
        let mut files = Vec::new();
        for entry in fs::read_dir(folder).map_err(at(folder))?.flatten() {
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            if is_weights(&name) {
                // SAFETY: the mapping is read-only, and no other process may truncate the file while it is converted.
                files.push((name, File::open(&path).and_then(|file| unsafe { Mmap::map(&file) }).map_err(at(&path))?));
            }
        }
        if files.is_empty() {
            return Err(Error::Convert(format!(
                "{} is a folder with no model.safetensors; for a GGUF, give the file itself",
                folder.display()
            )));
        }
        Ok(Checkpoint(files))
    }

    pub fn views(&self) -> Result<Views<'_>> {
        let mut views = Views::new();
        for (name, map) in &self.0 {
            for (name, view) in SafeTensors::deserialize(map).map_err(|error| damaged(name, error))?.tensors() {
                views.insert(name, View { dtype: view.dtype(), shape: view.shape().into(), data: view.data() });
            }
        }
        Ok(views)
    }
}

fn damaged(name: &str, error: impl std::fmt::Display) -> Error {
    Error::Convert(format!("{name} is damaged or incomplete ({error}); download it again"))
}

/// Views without data, from the JSON at the start of each file.
pub(super) fn views_of_headers(headers: &[Vec<u8>]) -> Result<Views<'static>> {
    let mut views = Views::new();
    for header in headers {
        let metadata: Metadata =
            serde_json::from_slice(header).map_err(|error| damaged("a safetensors file", error))?;
        let view = |info: &TensorInfo| View { dtype: info.dtype, shape: info.shape.clone(), data: &[] };
        views.extend(metadata.tensors().into_iter().map(|(name, info)| (name, view(info))));
    }
    Ok(views)
}

/// Every tensor of the GGUF file, in order. One that has no place there is an error.
pub(super) fn arrange<'a>(mut views: Views<'a>, config: &Config, format: Format) -> Result<Vec<Tensor<'a>>> {
    let mut tensors = Vec::new();
    for (theirs, ours, required) in names(config) {
        for suffix in ["weight", "bias"] {
            match views.remove(&format!("{theirs}.{suffix}")) {
                Some(view) => tensors.push(Tensor::new(format!("{ours}.{suffix}"), &view, config, format)?),
                None if required && suffix == "weight" => {
                    return Err(Error::Convert(format!("tensor {theirs}.weight is missing; is a shard missing?")));
                }
                None => {}
            }
        }
    }
    if let Some(name) = views.keys().find(|name| !name.ends_with("rotary_emb.inv_freq")) {
        return Err(Error::Convert(format!("tensor {name:?} is not known in {}", config.architecture)));
    }
    tensors.retain(|tensor| !(config.tie_word_embeddings && tensor.name == "output.weight"));
    tensors.extend(config.rope_factors().map(|factors| Tensor {
        name: "rope_freqs.weight".into(),
        shape: vec![factors.len()],
        format: Format::F32,
        data: factors.into_iter().flat_map(f32::to_le_bytes).collect(),
        stored_as: Format::F32,
        interleave: None,
    }));
    Ok(tensors)
}

/// The hub's name, GGUF's, and whether the model must have it.
fn names(config: &Config) -> Vec<(String, String, bool)> {
    let mut names = vec![("model.embed_tokens".into(), "token_embd".into(), true)];
    for layer in 0..config.num_hidden_layers {
        names.extend(LAYER_NAMES.iter().enumerate().map(|(index, (theirs, ours))| {
            (format!("model.layers.{layer}.{theirs}"), format!("blk.{layer}.{ours}"), index < 9)
        }));
    }
    names.push(("model.norm".into(), "output_norm".into(), true));
    names.push(("lm_head".into(), "output".into(), !config.tie_word_embeddings));
    names
}

impl<'a> Tensor<'a> {
    fn new(name: String, view: &View<'a>, config: &Config, wanted: Format) -> Result<Tensor<'a>> {
        let stored_as = match view.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::BF16,
            other => {
                return Err(Error::Unsupported(format!("{name} is {other:?}; only F32, F16 and BF16 are supported")));
            }
        };
        let rotates = config.architecture == "llama" && (name.contains(".attn_q.") || name.contains(".attn_k."));
        let interleave = rotates.then_some(config.head_size() as usize);
        let shape: Vec<usize> = view.shape.iter().rev().copied().collect();
        if !matches!(shape.len(), 1 | 2) || shape.contains(&0) || !view.shape[0].is_multiple_of(interleave.unwrap_or(1))
        {
            return Err(Error::Convert(format!("{name} has the unexpected shape {:?}", view.shape)));
        }
        let is_head = name == if config.tie_word_embeddings { "token_embd.weight" } else { "output.weight" };
        let format = match shape[..] {
            [_] => Format::F32,
            [columns, _] if !columns.is_multiple_of(wanted.block_len()) => Format::F16,
            // The head's errors reach the logits undamped.
            _ if is_head && wanted == Format::Q4_0 => Format::Q8_0,
            _ => wanted,
        };
        Ok(Tensor { name, shape, format, data: view.data.into(), stored_as, interleave })
    }

    pub fn bytes(&self) -> u64 {
        self.format.bytes(self.shape.iter().product()) as u64
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let encode = encoder(self.format).ok_or(io::ErrorKind::Unsupported)?;
        // A vector is taken as one column, so that a bias is reordered like the rows of its matrix.
        let (columns, rows) = if let [columns, rows] = self.shape[..] { (columns, rows) } else { (1, self.shape[0]) };
        let row_bytes = self.stored_as.bytes(columns);
        let encode_row = |row: usize| {
            let source = self.interleave.map_or(row, |head| row / head * head + row % 2 * (head / 2) + row % head / 2);
            let (mut values, mut bytes) = (vec![0.0; columns], Vec::new());
            self.stored_as.decode(&self.data[source * row_bytes..][..row_bytes], &mut values);
            encode(&values, &mut bytes);
            bytes
        };
        for start in (0..rows).step_by(ROWS_AT_ONCE) {
            let encoded: Vec<_> = (start..rows.min(start + ROWS_AT_ONCE)).into_par_iter().map(encode_row).collect();
            encoded.iter().try_for_each(|bytes| out.write_all(bytes))?;
        }
        Ok(())
    }
}
