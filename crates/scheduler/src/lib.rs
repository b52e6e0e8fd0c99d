//! Requests, continuous batching, the prompt cache, speculative decoding and sampling. It reaches a model through the
//! [`Executor`](vkinfer_common::Executor) trait alone. Internal to vkinfer: only what that crate re-exports is a stable API.

mod answer;
mod chat;
mod completion;
mod generation;
mod job;
mod pooling;
mod replica;
mod router;
mod sampling;
mod service;

pub use chat::{ChatOptions, Message};
pub use completion::{Completion, FinishReason, Logprob, Piece, ToolCall};
pub use generation::{Canceller, Generation, PendingEmbedding};
pub use replica::{Drafting, MAX_DRAFT_TOKENS};
pub use router::{Health, Recovered, Recovery, Status};
pub use sampling::Sampling;
pub use service::Service;
