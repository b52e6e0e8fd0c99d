#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request contradicts itself, the model or the devices.
    #[error("{0}")]
    Request(String),
    #[error("{0}")]
    NoFit(String),
    /// A rig file or a saved plan is wrong. The caller adds its path.
    #[error("{0}")]
    File(String),
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
