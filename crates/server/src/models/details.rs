//! What clients are told about a model, from its header.

use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use jiff::Timestamp;
use serde_json::{Map, Value as Json};
use vkinfer::ModelFile;
use vkinfer::support::Modelfile;

/// `general.file_type`, for the mixtures that no single format names.
const MIXTURES: [(u64, &str); 12] = [
    (11, "Q3_K_S"),
    (12, "Q3_K_M"),
    (13, "Q3_K_L"),
    (14, "Q4_K_S"),
    (15, "Q4_K_M"),
    (16, "Q5_K_S"),
    (17, "Q5_K_M"),
    (21, "Q2_K_S"),
    (22, "IQ3_XS"),
    (27, "IQ3_M"),
    (28, "IQ2_S"),
    (29, "IQ2_M"),
];

/// Differs whenever a model's file, or its Modelfile, has changed.
#[derive(PartialEq)]
pub(crate) struct Stamp {
    pub path: PathBuf,
    size_and_time: Option<(u64, SystemTime)>,
    pub modelfile: Option<Modelfile>,
}

impl Stamp {
    /// `reference` is a path, or names one of Ollama's models.
    pub fn of(reference: &Path) -> vkinfer::Result<Stamp> {
        let modelfile = vkinfer::support::modelfile(reference)?;
        let path = if modelfile.is_some() { vkinfer::fetch(reference, |_| ())? } else { reference.into() };
        let size_and_time = std::fs::metadata(&path).and_then(|file| Ok((file.len(), file.modified()?))).ok();
        Ok(Stamp { path, size_and_time, modelfile })
    }
}

pub(crate) struct Details {
    pub stamp: Stamp,
    pub can_infill: bool,
    pub architecture: String,
    pub parameters: u64,
    pub quantisation: String,
    pub bytes: u64,
    pub modified: Timestamp,
    /// 64 hex digits that change with the file's name, size or time. Hashing its content would take minutes.
    pub digest: String,
    pub template: Option<String>,
    /// Without long arrays, and without the keys in which quantisers record their own files' paths.
    pub metadata: Map<String, Json>,
}

impl Details {
    /// Fails for a model that vkinfer cannot run.
    pub fn read(reference: &Path, template: Option<&str>) -> Result<Details, crate::Error> {
        let (stamp, file) = (Stamp::of(reference)?, ModelFile::open(reference, |_| ())?);
        let path = &stamp.path;
        let report: Json = serde_json::from_str(&file.to_json())?;
        if let Some(problem) = report["problem"].as_str() {
            return Err(format!("{}: {problem}", path.display()).into());
        }
        let mut metadata = report["metadata"].as_object().cloned().unwrap_or_default();
        metadata.retain(|key, value| {
            !value.is_object() && !key.starts_with("quantize.") && key != "tokenizer.chat_template"
        });
        let [parameters, bytes] = ["parameters", "bytes"].map(|key| report[key].as_u64().unwrap_or(0));
        metadata.insert("general.parameter_count".into(), parameters.into());
        let mixture = MIXTURES.iter().find(|(number, _)| report["metadata"]["general.file_type"] == *number);
        let commonest =
            report["formats"].as_object().and_then(|all| all.iter().max_by_key(|(_, bytes)| bytes.as_u64()));
        let modified = stamp.size_and_time.and_then(|(_, time)| Timestamp::try_from(time).ok());
        let quarter = |index: usize| {
            let mut hasher = std::hash::DefaultHasher::new();
            (index, path.file_name(), bytes, modified).hash(&mut hasher);
            format!("{:016x}", hasher.finish())
        };
        Ok(Details {
            architecture: report["architecture"].as_str().unwrap_or_default().into(),
            parameters,
            quantisation: mixture
                .map(|(_, name)| *name)
                .or(commonest.map(|(name, _)| name.as_str()))
                .unwrap_or_default()
                .into(),
            bytes,
            modified: modified.unwrap_or(Timestamp::UNIX_EPOCH),
            digest: (0..4).map(quarter).collect(),
            template: template.or(file.chat_template()?).map(Into::into),
            metadata,
            can_infill: vkinfer::support::can_infill(&file),
            stamp,
        })
    }

    fn mentions(&self, word: &str) -> bool {
        self.template.as_ref().is_some_and(|template| template.to_lowercase().contains(word))
    }

    pub fn takes_tools(&self) -> bool {
        self.mentions("tools")
    }

    pub fn thinks(&self) -> bool {
        ["<think>", "[think]", "thinking", "reasoning"].iter().any(|word| self.mentions(word))
    }
}
