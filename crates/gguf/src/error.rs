use crate::Format;

/// Why a file cannot be read as a GGUF model. Messages leave the path to the caller.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("not a GGUF file: {0}")]
    NotGguf(&'static str),
    #[error("GGUF version {0} is not supported; vkinfer reads versions 2 and 3")]
    Version(u32),
    #[error(
        "the file is truncated, so its download is incomplete: it needs at least {needed} bytes and has {found}; \
         download it again"
    )]
    Truncated { needed: u64, found: u64 },
    #[error("the file is damaged: {0}")]
    Malformed(String),
    #[error("tensor {tensor:?} has format {format}, which is not supported; supported: {}", Format::names())]
    UnsupportedFormat { tensor: String, format: String },
    #[error("shard {name}: {problem}")]
    Shard { name: String, problem: String },
    #[error("shard {name}: {cause}")]
    InShard { name: String, cause: Box<Error> },
    #[error("metadata key {0:?} is missing")]
    MissingKey(String),
    #[error("metadata key {key:?} should be {expected}")]
    WrongType { key: String, expected: &'static str },
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
