//! Finds a model in Ollama's store: `manifests/HOST/OWNER/NAME/TAG` lists layers, which lie in `blobs/`.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Error, Result, at};
use crate::reference::is_plain_name;
use crate::{Progress, Report};

pub(crate) const DEFAULT_PLACE: [&str; 2] = ["registry.ollama.ai", "library"];
const LAYER_PREFIX: &str = "application/vnd.ollama.image.";
/// A manifest has about a kilobyte.
const MAX_MANIFEST_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

/// The host, the owner, the name and the tag of `[[HOST/]OWNER/]NAME[:TAG]`.
fn parts(name: &str) -> Option<Vec<&str>> {
    let (path, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let given: Vec<_> = path.split('/').chain([tag]).collect();
    let parts = [&DEFAULT_PLACE[..4usize.checked_sub(given.len())?], &given].concat();
    // A host may have a port.
    parts.iter().all(|part| part.split(':').all(is_plain_name)).then_some(parts)
}

/// Ollama ignores letter case.
fn child(folder: PathBuf, name: &str) -> std::io::Result<PathBuf> {
    let mut entries = fs::read_dir(&folder)?.flatten();
    Ok(entries
        .find(|entry| entry.file_name().eq_ignore_ascii_case(name))
        .map_or_else(|| folder.join(name), |entry| entry.path()))
}

fn read_manifest(store: &Path, parts: &[&str]) -> std::io::Result<Vec<u8>> {
    let (path, mut bytes) =
        (parts.iter().try_fold(store.join("manifests"), |folder, part| child(folder, part))?, Vec::new());
    fs::File::open(path)?.take(MAX_MANIFEST_BYTES).read_to_end(&mut bytes).map(|_| bytes)
}

/// The model's GGUF file, in the first of the stores that has it.
pub(crate) fn find(name: &str, stores: &[PathBuf], report: Report) -> Result<PathBuf> {
    let parts = parts(name)
        .ok_or_else(|| Error::BadReference(format!("\"ollama:{name}\" should look like ollama:name[:tag]")))?;
    for store in stores {
        match read_manifest(store, &parts) {
            Ok(bytes) => return model_layer(name, store, &bytes, report),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => return Err(at(store)(error)),
        }
    }
    let stores: Vec<_> = stores.iter().map(|store| store.display().to_string()).collect();
    Err(Error::NotFound(format!(
        "Ollama has no model {name} in {}; `ollama pull {name}` gets it, and OLLAMA_MODELS names another folder",
        stores.join(" or ")
    )))
}

fn model_layer(name: &str, store: &Path, manifest: &[u8], report: Report) -> Result<PathBuf> {
    let unusable = |problem: &str| Error::Unusable(format!("ollama:{name}: {problem}"));
    let Manifest { layers } = serde_json::from_slice(manifest)
        .map_err(|error| unusable(&format!("its manifest is damaged ({error}); pull it again")))?;
    let of_kind = |kind: &str| {
        Vec::from_iter(layers.iter().filter(|layer| layer.media_type.strip_prefix(LAYER_PREFIX) == Some(kind)))
    };
    if !of_kind("adapter").is_empty() {
        return Err(unusable("it has a LoRA adapter, which vkinfer cannot apply; merge that into the model first"));
    }
    let blob = match of_kind("model")[..] {
        [layer] => layer.digest.replace(':', "-"),
        [] => return Err(unusable("it has no GGUF file on this machine; it may be a cloud model")),
        _ => return Err(unusable("it is stored in several files; give its original shards instead")),
    };
    let path = store.join("blobs").join(&blob);
    if !is_plain_name(&blob) || path.try_exists().is_ok_and(|exists| !exists) {
        return Err(unusable(&format!("its weights ({blob:?}) are missing; pull it again")));
    }
    if ["system", "params", "messages"].iter().any(|kind| !of_kind(kind).is_empty()) {
        report(Progress::Note(&format!(
            "only the GGUF file of {name} is read, not the SYSTEM, PARAMETER or MESSAGE of its Modelfile"
        )));
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_found_as_ollama_finds_them() {
        let store = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            crate::cache::create_parent(&store.path().join(path)).unwrap();
            fs::write(store.path().join(path), text).unwrap();
        };
        let add = |place: &str, layers: &[(&str, &str)]| {
            let layer = |(kind, digest): &(&str, &str)| serde_json::json!({"mediaType": format!("{LAYER_PREFIX}{kind}"), "digest": digest});
            write(
                &format!("manifests/{place}"),
                &serde_json::json!({"layers": Vec::from_iter(layers.iter().map(layer))}).to_string(),
            );
        };
        write("blobs/sha256-aa", "");
        add("registry.ollama.ai/library/small/latest", &[("projector", "sha256:bb"), ("model", "sha256:aa")]);
        add("registry.ollama.ai/me/Small/v2", &[("model", "sha256:aa")]);
        add("hf.co/a/b/Q4_0", &[("model", "sha256:aa")]);
        add("registry.ollama.ai/library/small/tuned", &[("model", "sha256:aa"), ("adapter", "sha256:aa")]);
        add("registry.ollama.ai/library/small/lost", &[("model", "sha256:cc")]);
        add("registry.ollama.ai/library/small/outside", &[("model", "../blobs/sha256-aa")]);
        let find = |name| find(name, &[store.path().join("absent"), store.path().into()], &|_| ());
        for name in ["small", "small:latest", "library/small", "me/small:V2", "hf.co/a/b:q4_0"] {
            assert_eq!(find(name).unwrap(), store.path().join("blobs/sha256-aa"), "{name}");
        }
        for (name, expected) in [
            ("large", "ollama pull large"),
            ("small:tuned", "LoRA"),
            ("small:lost", "missing"),
            ("small:outside", "missing"),
            ("../small", "should look like"),
            ("a/b/c/d", "should look like"),
            ("", "should look like"),
        ] {
            assert!(find(name).unwrap_err().to_string().contains(expected), "{name}");
        }
    }
}
