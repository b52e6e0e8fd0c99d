use std::path::{Path, PathBuf};

use crate::cache::RepoCache;
use crate::error::{Error, Result};
use crate::{Settings, ollama};

const HUB_PREFIXES: [&str; 6] =
    ["hf://", "hf:", "hf.co/", "huggingface.co/", "https://hf.co/", "https://huggingface.co/"];
/// The last two are how the address of a model's page starts.
const OLLAMA_PREFIXES: [&str; 3] = ["ollama:", "ollama.com/", "https://ollama.com/"];

/// What a user's MODEL argument names.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Reference {
    Path(PathBuf),
    Ollama(String),
    Hub { repo: String, quant: Option<String> },
}

/// Safe as part of a URL and of a file name.
pub(crate) fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && name.len() <= 200
        && !name.contains("..")
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
}

fn hub(text: &str) -> Option<Reference> {
    let (repo, quant) = text.split_once(':').map_or((text, None), |(repo, quant)| (repo, Some(quant)));
    let (owner, name) = repo.trim_end_matches('/').split_once('/')?;
    let quant = quant.filter(|quant| *quant != "latest");
    let valid = is_plain_name(owner) && is_plain_name(name) && quant.is_none_or(is_plain_name);
    valid.then(|| Reference::Hub { repo: format!("{owner}/{name}"), quant: quant.map(Into::into) })
}

impl Reference {
    /// A name that Ollama's store has is Ollama's, unless it is also a file or, without a tag, a cached repository.
    pub fn parse(model: &Path, settings: &Settings) -> Result<Reference> {
        let (spelled, text) = (Reference::spelled(model), model.to_string_lossy());
        let is_taken = match &spelled {
            Ok(Reference::Path(path)) => path.exists() || text.to_lowercase().ends_with(".gguf"),
            Ok(Reference::Hub { repo, .. }) => {
                let has_ollamas_form = text.contains(':') && !Reference::names_the_hub(&text);
                !has_ollamas_form && RepoCache::new(&settings.hub_cache, repo).folder.exists()
            }
            Ok(Reference::Ollama(_)) | Err(_) => true,
        };
        let looks_like_ollamas = matches!(spelled, Ok(Reference::Path(_))) && text.contains(':') && !text.contains('/');
        let is_ollamas = || {
            ollama::is_stored(&text, &settings.ollama_stores) || looks_like_ollamas && ollama::parts(&text).is_some()
        };
        if !is_taken && is_ollamas() { Ok(Reference::Ollama(text.into())) } else { spelled }
    }

    pub fn names_the_hub(text: &str) -> bool {
        HUB_PREFIXES.iter().any(|prefix| text.starts_with(prefix))
    }

    /// Whatever the stores hold.
    pub fn spelled(model: &Path) -> Result<Reference> {
        let Some(text) = model.to_str().filter(|_| !model.exists()) else { return Ok(Reference::Path(model.into())) };
        if let Some(rest) = HUB_PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix)) {
            return hub(rest)
                .ok_or_else(|| Error::BadReference(format!("{text:?} should look like hf:owner/repo[:QUANT]")));
        }
        if let Some(name) = OLLAMA_PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix)) {
            return Ok(Reference::Ollama(name.trim_end_matches('/').into()));
        }
        let starts_with_folder = text.split('/').next().is_some_and(|first| Path::new(first).is_dir());
        let may_be_repo = !text.to_lowercase().ends_with(".gguf") && !starts_with_folder;
        Ok(hub(text).filter(|_| may_be_repo).unwrap_or_else(|| Reference::Path(model.into())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repositories_and_paths_are_told_apart() {
        let parse = |text: &str| Reference::spelled(Path::new(text));
        for text in ["hf:a/b", "hf.co/a/b", "https://huggingface.co/a/b/", "a/b", "hf.co/a/b:latest"] {
            assert_eq!(parse(text).unwrap(), Reference::Hub { repo: "a/b".into(), quant: None }, "{text}");
        }
        assert_eq!(parse("a/b:q4_0").unwrap(), Reference::Hub { repo: "a/b".into(), quant: Some("q4_0".into()) });
        for text in ["ollama:a/b:c", "ollama.com/a/b:c", "https://ollama.com/a/b:c/"] {
            assert_eq!(parse(text).unwrap(), Reference::Ollama("a/b:c".into()), "{text}");
        }
        for text in ["a/b.gguf", "src/missing", "./a", "/a/b", "a/b/c", "model", "../b"] {
            assert_eq!(parse(text).unwrap(), Reference::Path(text.into()), "{text}");
        }
        for text in ["hf:a", "hf:a/../b", "hf:a/b?x=1", "hf:a/b:", "hf:/b"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
