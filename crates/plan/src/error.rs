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

/// Ten times a file that describes 256 cards. Parsing takes up to fifty times a file's size.
const MAX_FILE_BYTES: usize = 4 << 20;

pub(crate) fn check_file_size(text: &str) -> Result<()> {
    match text.len() {
        ..=MAX_FILE_BYTES => Ok(()),
        bytes => Err(Error::File(format!("it has {bytes} bytes, and the limit is {MAX_FILE_BYTES}"))),
    }
}
