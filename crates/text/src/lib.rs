//! Tokenizers, chat templates and streamed text. Internal to vkinfer: nothing here is a stable API.

mod byte_level;
mod calls;
mod chat;
mod error;
mod json;
mod merge;
mod ollama;
mod pretokenizer;
mod python;
mod reply;
mod sentencepiece;
mod special;
mod stream;
mod template;
mod tokenizer;
mod vocabulary;

pub use calls::{CALL_MARKS, Call};
pub use chat::Prompt;
pub use error::Error;
pub use reply::{OPENING_TOKENS, Parts, Reply};
pub use stream::TextStream;
pub use template::{Conversation, Template};
pub use tokenizer::Tokenizer;
