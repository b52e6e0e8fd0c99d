//! LLM inference on any mix of Vulkan GPUs and the CPU.
//!
//! ```no_run
//! use vkinfer::{Engine, Message, Sampling};
//!
//! let engine = Engine::load("hf:HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! for piece in engine.chat(&[Message::user("What is the capital of France?")], &Sampling::new())? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), vkinfer::Error>(())
//! ```
//!
//! An [`Engine`] is cheap to clone and can be used from several threads. It remembers what it has read, so a chat that
//! sends its whole history each turn pays only for the new part. [`EngineBuilder`] chooses devices and sizes, and
//! gives a [`Plan`] without loading anything.
//!
//! Every failure is an [`Error`], with a message for people and an [`ErrorKind`] for programs. No input makes a function
//! here panic, and nothing is printed.
#![warn(missing_docs, missing_debug_implementations)]

mod answer;
mod backend;
mod builder;
mod chat;
mod choices;
mod draft;
mod embedding;
mod engine;
mod error;
mod fleet;
mod generation;
mod group;
mod job;
mod kernels;
mod load;
mod machine;
mod model_file;
mod opening;
mod pipeline;
mod plan;
mod progress;
mod ranks;
mod sampling;
mod scheduler;
mod sharing;
mod speed;
#[doc(hidden)]
pub mod support;
mod trace;

pub use builder::EngineBuilder;
pub use chat::{ChatOptions, Message};
pub use choices::{CacheFormat, Kernels, Objective, SplitMode};
pub use embedding::PendingEmbedding;
pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
pub use fleet::{Health, Status};
pub use generation::{Canceller, Completion, FinishReason, Generation, Logprob, Piece, ToolCall};
pub use kernels::Checkup;
pub use machine::{DeviceInfo, DeviceKind, Machine, Measured};
pub use model_file::{LocalModel, ModelFile, convert, fetch, local_models};
pub use plan::{Card, Part, PartKind, Plan, Prediction, Stage};
pub use progress::Progress;
pub use sampling::Sampling;
pub use sharing::plan_together;

/// Nothing here leaves its data half-changed when it panics, so a poisoned lock is as good as any.
fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
