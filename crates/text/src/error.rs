#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Gguf(#[from] vkinfer_gguf::Error),
    #[error("{what} {found:?} is not supported; supported: {supported}")]
    Unsupported { what: &'static str, found: String, supported: String },
    #[error("the vocabulary is damaged: {0}")]
    Vocabulary(String),
    #[error("the model has no chat template, so it can only continue plain text")]
    NoTemplate,
    #[error("the chat template failed: {0}")]
    Template(String),
    /// It passed a limit of work or size, so no other form of the conversation is tried.
    #[error("the chat template failed: {0}")]
    Runaway(String),
    #[error("the model has no tokens for filling in the middle, so it cannot take a suffix")]
    NoInfill,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
