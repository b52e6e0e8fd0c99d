/// Why a readable GGUF file cannot be run. Messages leave the path to the caller.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Gguf(#[from] vkinfer_gguf::Error),
    #[error("architecture {found:?} is not supported; supported: {supported}")]
    UnknownArchitecture { found: String, supported: String },
    #[error("{0}")]
    Unsupported(String),
    #[error("the model is inconsistent: {0}")]
    Inconsistent(String),
    #[error("{what} takes {bytes} bytes in one buffer, and the device binds at most {limit}; {remedy}")]
    BindingTooSmall { what: &'static str, bytes: u64, limit: u64, remedy: &'static str },
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
