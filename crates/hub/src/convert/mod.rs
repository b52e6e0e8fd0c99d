//! Converts a folder of safetensors to a GGUF file that llama.cpp also loads.

mod config;
mod tensors;
mod vocabulary;

use std::path::Path;

use serde::de::DeserializeOwned;
use vkinfer_gguf::{Entry, Format, Writer};

use crate::error::{Error, Result, at};
use crate::{Progress, Report, write_atomically};
use config::Config;
use tensors::{Checkpoint, Tensor, Views};

/// What conversion reads besides the weights.
pub(crate) const SIDE_FILES: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];
const MAX_SIDE_FILE_BYTES: u64 = 128 << 20;
/// With llama.cpp's number for a file that is mostly of that format.
const FORMATS: [(Format, u32); 3] = [(Format::F16, 1), (Format::Q8_0, 7), (Format::Q4_0, 2)];

/// Leaves out `consolidated.safetensors`, which repeats the weights under other names.
pub(crate) fn is_weights(path: &str) -> bool {
    path.starts_with("model") && path.ends_with(".safetensors") && !path.contains('/')
}

pub fn parse_format(name: &str) -> Result<Format> {
    let found = FORMATS.iter().find(|(format, _)| format.to_string().eq_ignore_ascii_case(name));
    found
        .map(|&(format, _)| format)
        .ok_or_else(|| Error::Convert(format!("safetensors become F16, Q8_0 or Q4_0, not {name}")))
}

/// Reads a side file, if the folder has it.
fn read_text(folder: &Path, name: &str) -> Result<Option<String>> {
    let path = folder.join(name);
    match std::fs::metadata(&path) {
        Err(_) => Ok(None),
        Ok(found) if found.len() > MAX_SIDE_FILE_BYTES => Err(Error::Convert(format!("{name} is larger than 128 MiB"))),
        Ok(_) => Ok(Some(std::fs::read_to_string(&path).map_err(at(&path))?.trim_start_matches('\u{feff}').into())),
    }
}

fn read_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    let parse = |text: String| serde_json::from_str(&text).map_err(|error| Error::Convert(format!("{name}: {error}")));
    read_text(folder, name)?.map(parse).transpose()
}

fn require_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T> {
    let missing =
        || Error::Convert(format!("{} has no {name}; give a GGUF file or a complete checkpoint", folder.display()));
    read_json(folder, name)?.ok_or_else(missing)
}

fn metadata(folder: &Path) -> Result<(Config, Writer)> {
    let (config, mut writer) = (Config::read(folder)?, Writer::default());
    config.write(&mut writer)?;
    vocabulary::write(folder, &config, &mut writer)?;
    Ok((config, writer))
}

/// Finds every problem that does not need the weights.
pub(crate) fn check(folder: &Path) -> Result<()> {
    metadata(folder).map(drop)
}

fn lay_out<'a>(folder: &Path, views: Views<'a>, format: Format) -> Result<(Writer, Vec<Tensor<'a>>)> {
    let (config, mut writer) = metadata(folder)?;
    let tensors = tensors::arrange(views, &config, parse_format(&format.to_string())?)?;
    for (_, file_type) in FORMATS.iter().filter(|(other, _)| *other == format) {
        writer.set("general.file_type", Entry::Integer(*file_type));
        writer.set("general.quantization_version", Entry::Integer(2));
    }
    tensors.iter().for_each(|tensor| writer.declare(&tensor.name, &tensor.shape, tensor.format));
    Ok((writer, tensors))
}

/// The header that conversion would write, and the file's length. `headers` stand in for weights that are not here.
pub(crate) fn header(folder: &Path, headers: Option<&[Vec<u8>]>, format: Format) -> Result<(Vec<u8>, u64)> {
    Ok(match headers {
        Some(headers) => lay_out(folder, tensors::views_of_headers(headers)?, format)?.0.header(),
        None => lay_out(folder, Checkpoint::open(folder)?.views()?, format)?.0.header(),
    })
}

/// Whether this is an existing file of a checkpoint: its weights, or settings beside weights.
pub fn is_in_checkpoint(path: &Path) -> bool {
    let has_weights = |path: &Path| path.extension().is_some_and(|extension| extension == "safetensors");
    let is_setting = SIDE_FILES.iter().any(|name| path.ends_with(name));
    let beside = || std::fs::read_dir(path.with_file_name(".")).into_iter().flatten().flatten();
    path.is_file() && (has_weights(path) || is_setting && beside().any(|other| has_weights(&other.path())))
}

pub fn convert(folder: &Path, out: &Path, format: Format, report: Report) -> Result<()> {
    let checkpoint = Checkpoint::open(folder)?;
    let (writer, tensors) = lay_out(folder, checkpoint.views()?, format)?;
    let (mut done, total) = (0, tensors.iter().map(|tensor| tensor.bytes()).sum());
    let written = write_atomically(out, |out| {
        writer.write(out, |index, out| {
            tensors[index].write(out)?;
            done += tensors[index].bytes();
            report(Progress::Convert { done, total });
            Ok(())
        })
    });
    written.map_err(at(out))
}
