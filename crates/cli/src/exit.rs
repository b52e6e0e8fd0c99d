//! How a command's outcome becomes a message and an exit status.

use std::io;
use std::process::ExitCode;

use crate::console;

const WRONG_USAGE: u8 = 2;
/// What shells expect of a program that Ctrl-C stopped.
pub const INTERRUPTED: u8 = 130;

/// Wrong usage that clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

pub fn report(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.is::<Interrupted>() {
        return INTERRUPTED.into();
    }
    // Whoever was reading, such as `head`, has all that they wanted.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    console::tell(format_args!("error: {error:#}"));
    let kind = error.downcast_ref::<vkinfer::Error>().map(vkinfer::Error::kind);
    let is_usage = error.is::<Usage>() || kind == Some(vkinfer::ErrorKind::InvalidInput);
    if is_usage { WRONG_USAGE.into() } else { ExitCode::FAILURE }
}
