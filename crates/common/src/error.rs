use std::fmt::{self, Display};
use std::path::Path;

/// A result with vkinfer's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Its message names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The kind of an [`Error`], for programs that treat some differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or an argument is out of range, or contradicts another.
    InvalidInput,
    /// There is no such file or repository.
    NotFound,
    /// A file is damaged, incomplete, or not of the kind that was expected.
    BadFile,
    /// The model's file is valid, but vkinfer does not support its architecture, format or tokenizer.
    Unsupported,
    /// The model has no chat template, or the template failed or refused the messages.
    Template,
    /// The Hugging Face hub could not be reached, or refused the request.
    Network,
    /// Reading or writing a file failed.
    Io,
    /// The model does not fit in the memory that it may use.
    OutOfMemory,
    /// The prompt is longer than the context.
    PromptTooLong,
    /// A device is missing, or failed.
    Device,
}

/// How vkinfer's own crates make errors. It is a trait that the library does not re-export, so that none of this, and
/// none of the internal error types, becomes public.
pub trait MakeError {
    fn new(kind: ErrorKind, message: impl Display) -> Self;

    /// Names the file that it is about.
    fn in_file(self, path: &Path) -> Error;

    fn invalid(message: impl Display) -> Error {
        Error::new(ErrorKind::InvalidInput, message)
    }

    fn bad_file(path: &Path, cause: impl Display) -> Error {
        Error::new(ErrorKind::BadFile, cause).in_file(path)
    }

    fn too_long(tokens: impl Display, context: usize) -> Error {
        let message =
            format!("the prompt has {tokens} tokens, and the context holds {context}; shorten it, or raise -c");
        Error::new(ErrorKind::PromptTooLong, message)
    }

    fn no_thread(cause: std::io::Error) -> Error {
        Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}"))
    }

    fn io(path: &Path, cause: &std::io::Error) -> Error {
        let kind = if cause.kind() == std::io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Io };
        Error::new(kind, cause).in_file(path)
    }

    fn hub(error: vkinfer_hub::Error) -> Error {
        use vkinfer_hub::Error::*;
        let kind = match error {
            Io { .. } => ErrorKind::Io,
            BadReference(_) => ErrorKind::InvalidInput,
            NotFound(_) => ErrorKind::NotFound,
            Unreachable(_) | Refused(_) => ErrorKind::Network,
            Unusable(_) | Convert(_) => ErrorKind::BadFile,
            Unsupported(_) => ErrorKind::Unsupported,
        };
        Error::new(kind, error)
    }

    fn gguf(error: vkinfer_gguf::Error) -> Error {
        use vkinfer_gguf::Error::*;
        let cause = if let InShard { cause, .. } = &error { cause } else { &error };
        let kind = match cause {
            Io(cause) if cause.kind() == std::io::ErrorKind::NotFound => ErrorKind::NotFound,
            Io(_) => ErrorKind::Io,
            Version(_) | UnsupportedFormat { .. } => ErrorKind::Unsupported,
            _ => ErrorKind::BadFile,
        };
        Error::new(kind, error)
    }

    fn model(error: vkinfer_model::Error) -> Error {
        use vkinfer_model::Error::*;
        let is_sound = matches!(error, UnknownArchitecture { .. } | Unsupported(_));
        Error::new(if is_sound { ErrorKind::Unsupported } else { ErrorKind::BadFile }, error)
    }

    fn text(error: vkinfer_text::Error) -> Error {
        use vkinfer_text::Error::*;
        let kind = match error {
            Unsupported { .. } | NoInfill => ErrorKind::Unsupported,
            NoTemplate | Template(_) | Runaway(_) => ErrorKind::Template,
            Gguf(_) | Vocabulary(_) => ErrorKind::BadFile,
        };
        Error::new(kind, error)
    }

    fn plan(error: vkinfer_plan::Error) -> Error {
        let kind = match error {
            vkinfer_plan::Error::Request(_) => ErrorKind::InvalidInput,
            vkinfer_plan::Error::NoFit(_) => ErrorKind::OutOfMemory,
            vkinfer_plan::Error::File(_) => ErrorKind::BadFile,
        };
        Error::new(kind, error)
    }

    fn fault(device: &vkinfer_plan::Device, fault: &vkinfer_model::Fault) -> Error {
        let is_memory = matches!(fault, vkinfer_model::Fault::OutOfMemory(_));
        let kind = if is_memory { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Error::new(kind, format!("{} ({}): {fault}", device.id, device.name))
    }

    fn file_changed() -> Error {
        Error::new(
            ErrorKind::BadFile,
            "the model's file was overwritten or cut short while it was loaded; unload the model, or restart",
        )
    }

    fn engine_stopped() -> Error {
        Error::new(ErrorKind::Device, "the engine has stopped after an internal error")
    }
}

impl MakeError for Error {
    fn new(kind: ErrorKind, message: impl Display) -> Error {
        Error { kind, message: message.to_string() }
    }

    fn in_file(self, path: &Path) -> Error {
        Error::new(self.kind, format!("{}: {self}", path.display()))
    }
}

impl Error {
    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
