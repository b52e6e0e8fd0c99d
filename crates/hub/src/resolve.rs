//! From a user's MODEL argument to a file on this machine.

use std::fs;
use std::path::{Path, PathBuf};

use sha2::Digest;
use vkinfer_gguf::Format;

use crate::cache::{RepoCache, lock};
use crate::choose::{Choice, choose};
use crate::client::{Client, Listing};
use crate::convert::{self, SIDE_FILES, is_weights};
use crate::download::{Download, hash};
use crate::error::{Error, Result, at};
use crate::reference::Reference;
use crate::{Progress, Report, Settings};

/// Raised whenever the converter's output changes, so that old conversions are not reused.
const CONVERTER_VERSION: u32 = 1;

pub enum Source {
    Gguf(PathBuf),
    /// A folder, and the format that the reference asked for, if any.
    Safetensors(PathBuf, Option<Format>),
}

/// Finds a model, and downloads it if need be.
pub fn locate(model: &Path, settings: &Settings, report: Report) -> Result<Source> {
    match Reference::parse(model)? {
        Reference::Path(path) => match fs::metadata(&path) {
            Ok(found) if found.is_dir() => Ok(Source::Safetensors(path, None)),
            Ok(_) => Ok(Source::Gguf(path)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(Error::NotFound(format!(
                "{}: no such file; give a GGUF file, a folder of safetensors, or hf:owner/repo",
                path.display()
            ))),
            Err(error) => Err(at(&path)(error)),
        },
        Reference::Hub { repo, quant } => fetch(&Client::new(settings, &repo), quant.as_deref(), report),
    }
}

/// As [`locate`], but safetensors are converted, once.
pub fn resolve(model: &Path, settings: &Settings, report: Report) -> Result<PathBuf> {
    let (folder, format) = match locate(model, settings, report)? {
        Source::Gguf(path) => return Ok(path),
        Source::Safetensors(folder, format) => (folder, format.unwrap_or(Format::Q8_0)),
    };
    let path = settings.converted_cache.join(format!("{}-{format}.gguf", fingerprint(&folder)?));
    if !path.exists() {
        let _lock = lock(&path.with_extension("lock"), "this conversion", report)?;
        if !path.exists() {
            convert::convert(&folder, &path, format, report)?;
        }
    }
    Ok(path)
}

/// Changes whenever a file that conversion reads does. In the hub's cache those are links to blobs named by hash.
fn fingerprint(folder: &Path) -> Result<String> {
    let mut facts = Vec::new();
    for entry in fs::read_dir(folder).map_err(at(folder))?.flatten() {
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        if is_weights(&name) || SIDE_FILES.contains(&name.as_str()) {
            let (found, real) = (fs::metadata(&path).map_err(at(&path))?, path.canonicalize().map_err(at(&path))?);
            facts.push(format!("{CONVERTER_VERSION} {name} {real:?} {} {:?}", found.len(), found.modified().ok()));
        }
    }
    facts.sort();
    let mut digest = hash(sha2::Sha256::new(), &mut facts.join("\n").as_bytes()).map_err(at(folder))?;
    digest.truncate(20);
    Ok(digest)
}

fn fetch(client: &Client, quant: Option<&str>, report: Report) -> Result<Source> {
    let cache = RepoCache::new(&client.settings.hub_cache, client.repo);
    let listed = if client.settings.offline {
        Err(Error::NotFound(format!("{} is not in the cache, and HF_HUB_OFFLINE is set", client.repo)))
    } else {
        client.list()
    };
    let failure = match listed {
        Ok(listing) => {
            let source = download(client, &cache, &listing, quant, report)?;
            cache.set_main(&listing.commit)?;
            return Ok(source);
        }
        Err(failure) => failure,
    };
    let usable = |listing: &Listing| download(client, &cache, listing, quant, report).ok();
    let Some(source) = cache.listings().iter().find_map(usable) else { return Err(failure) };
    if !client.settings.offline {
        report(Progress::Note(&format!("using the cached copy: {failure}")));
    }
    Ok(source)
}

fn download(
    client: &Client,
    cache: &RepoCache,
    listing: &Listing,
    quant: Option<&str>,
    report: Report,
) -> Result<Source> {
    let (commit, snapshot) = (&listing.commit, cache.snapshot(&listing.commit));
    let get = |file| Download { client, cache, commit, file, report }.run();
    match choose(client.repo, &listing.files, quant)? {
        Choice::Gguf(file) => get(file).map(|()| Source::Gguf(snapshot.join(&file.path))),
        Choice::Safetensors(files) => {
            let format = quant.map(convert::parse_format).transpose()?;
            let (weights, small): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| is_weights(&file.path));
            small.into_iter().try_for_each(get)?;
            // Before the large files, so that nobody downloads gigabytes to learn that they are of no use.
            convert::check(&snapshot)?;
            weights.into_iter().try_for_each(get)?;
            Ok(Source::Safetensors(snapshot, format))
        }
    }
}
