use std::sync::Arc;

/// A progress report from downloading, converting or loading a model. Counts are in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Progress<'a> {
    /// A file is being downloaded from the Hugging Face hub.
    #[non_exhaustive]
    Download { file: &'a str, done: u64, total: u64 },
    /// Safetensors are being converted.
    #[non_exhaustive]
    Convert { done: u64, total: u64 },
    /// Weights are being copied to the cards.
    #[non_exhaustive]
    Load { done: u64, total: u64 },
    /// A message for the user, such as why some layers are on the CPU.
    Note(&'a str),
}

#[derive(Clone)]
pub struct Reporter(pub Arc<dyn Fn(Progress) + Send + Sync>);

impl Reporter {
    pub fn note(&self, note: impl AsRef<str>) {
        tracing::info!("{}", note.as_ref());
        self.0(Progress::Note(note.as_ref()));
    }

    /// Of weights on their way to the cards.
    pub fn loaded(&self, done: u64, total: u64) {
        self.0(Progress::Load { done, total });
    }
}

impl Default for Reporter {
    fn default() -> Self {
        Reporter(Arc::new(|_| ()))
    }
}

impl std::fmt::Debug for Reporter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Reporter")
    }
}

/// Passes the hub's reports on.
pub fn from_hub(report: &dyn Fn(Progress)) -> impl Fn(vkinfer_hub::Progress) {
    move |progress| {
        report(match progress {
            vkinfer_hub::Progress::Download { file, done, total } => Progress::Download { file, done, total },
            vkinfer_hub::Progress::Convert { done, total } => Progress::Convert { done, total },
            vkinfer_hub::Progress::Note(note) => Progress::Note(note),
        })
    }
}
