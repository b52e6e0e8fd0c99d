pub mod bench;
mod chat;
mod chat_flags;
pub mod devices;
pub mod doctor;
pub mod eval;
pub mod files;
pub mod plan;
pub mod run;
pub mod sweep;

/// How a table is printed.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Output {
    Md,
    Csv,
    Json,
}
