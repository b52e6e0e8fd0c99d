use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
    #[error("{0}")]
    BadReference(String),
    #[error("{0}")]
    NotFound(String),
    /// The hub could not be reached, or is in trouble. Trying again may help.
    #[error("{0}")]
    Unreachable(String),
    /// The hub answered, but not with what was asked for.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unusable(String),
    #[error("cannot convert this model: {0}")]
    Convert(String),
    #[error("cannot convert this model: {0}")]
    Unsupported(String),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Attaches a path to an I/O error.
pub(crate) fn at(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |source| Error::Io { path: path.into(), source }
}
