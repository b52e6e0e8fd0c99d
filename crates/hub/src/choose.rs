//! Picks the files to use from a repository.

use vkinfer_gguf::shards;

use crate::client::RemoteFile;
use crate::convert::{SIDE_FILES, is_weights};
use crate::error::{Error, Result};

/// With no quantisation named, the first of these that the repository has.
const PREFERRED: [&str; 8] = ["Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16"];

pub(crate) enum Choice<'a> {
    /// One file, or its shards in order.
    Gguf(Vec<&'a RemoteFile>),
    Safetensors {
        side_files: Vec<&'a RemoteFile>,
        weights: Vec<&'a RemoteFile>,
    },
}

/// Whether a file is named for this quantisation: `Q4_K` is not in `m-Q4_K_M.gguf`, nor `F16` in `m-BF16.gguf`.
fn is_named(path: &str, quant: &str) -> bool {
    let (path, quant) = (path.to_uppercase(), quant.to_uppercase());
    path.match_indices(&quant).any(|(start, _)| {
        let (before, after) = (&path[..start], &path[start + quant.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '_', '/']))
            && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}

pub(crate) fn is_model(file: &&RemoteFile) -> bool {
    let path = file.path.to_lowercase();
    path.ends_with(".gguf") && !path.contains("mmproj") && !path.contains("imatrix.gguf")
}

pub(crate) fn choose<'a>(repo: &str, files: &'a [RemoteFile], quant: Option<&str>) -> Result<Choice<'a>> {
    let mut models: Vec<_> = files.iter().filter(is_model).collect();
    models.sort_by_key(|file| (shards::names(&file.path).is_some(), file.path.len(), &file.path));
    let named = |quant: &str| models.iter().find(|file| is_named(&file.path, quant));
    let found = match quant {
        Some(quant) => named(quant),
        None => PREFERRED.into_iter().find_map(named).or(models.first()),
    };
    if let Some(file) = found {
        let find = |name: String| {
            let shard = models.iter().find(|file| file.path == name).copied();
            shard.ok_or_else(|| Error::NotFound(format!("{repo} lacks the shard {name}")))
        };
        let names = shards::names(&file.path).unwrap_or_else(|| vec![file.path.clone()]);
        return names.into_iter().map(find).collect::<Result<_>>().map(Choice::Gguf);
    }
    let weights: Vec<_> = files.iter().filter(|file| is_weights(&file.path)).collect();
    if !weights.is_empty() {
        let side_files = files.iter().filter(|file| SIDE_FILES.contains(&file.path.as_str())).collect();
        return Ok(Choice::Safetensors { side_files, weights });
    }
    Err(Error::NotFound(match quant.filter(|_| !models.is_empty()) {
        Some(quant) => {
            let names: Vec<_> = models.iter().map(|file| file.path.as_str()).collect();
            format!("{repo} has no {quant} file; it has {}", names.join(", "))
        }
        None => format!("{repo} has neither a GGUF file nor safetensors weights"),
    }))
}
