//! Downloads a model ahead of its use, from the hub or from a registry.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::reference::Reference;
use crate::registry::{Registry, plain_name};
use crate::{Outline, Progress, Report, Settings};

pub enum Pull {
    /// With `hf:` before it.
    Hub(PathBuf),
    Registry {
        name: String,
        is_insecure: bool,
    },
}

impl Pull {
    /// Where a name may be, in the order to try. `owner/name` may be on either. With `is_insecure`, a registry that the
    /// name includes is asked over plain HTTP.
    pub fn sources(name: &str, is_insecure: bool) -> Result<Vec<Pull>> {
        let name = name.trim();
        let registry = |name: &str| Pull::Registry { name: name.into(), is_insecure };
        Ok(match Reference::spelled(Path::new(name))? {
            Reference::Ollama(name) => vec![registry(&name)],
            Reference::Hub { repo, quant } => {
                let hub = Pull::Hub(format!("hf:{repo}:{}", quant.as_deref().unwrap_or("latest")).into());
                [hub].into_iter().chain((!Reference::names_the_hub(name)).then(|| registry(name))).collect()
            }
            _ if name.to_lowercase().ends_with(".gguf") => {
                return Err(Error::BadReference(format!(
                    "{name} names a file; pull takes hf:owner/repo[:QUANT] or name[:tag]"
                )));
            }
            _ => vec![registry(name)],
        })
    }

    pub fn outline(&self, settings: &Settings, report: Report) -> Result<Outline> {
        match self {
            Pull::Hub(reference) => crate::outline(reference, settings, report),
            Pull::Registry { name, is_insecure } => Registry::new(name, *is_insecure, settings, report)?.outline(),
        }
    }

    /// Returns the reference that now loads it.
    pub fn run(&self, settings: &Settings, report: Report) -> Result<PathBuf> {
        match self {
            Pull::Hub(reference) => {
                crate::resolve(reference, settings, report)?;
                if let Err(error) = crate::projector(reference, settings, report) {
                    report(Progress::Note(&format!("{error}; going on without pictures")));
                }
                Ok(reference.clone())
            }
            Pull::Registry { name, is_insecure } => {
                let no_store =
                    || Error::NotFound("there is no home folder; set OLLAMA_MODELS to a folder for models".into());
                Registry::new(name, *is_insecure, settings, report)?
                    .pull(settings.ollama_stores.first().ok_or_else(no_store)?)?;
                Ok(format!("ollama:{}", plain_name(name)).into())
            }
        }
    }
}
