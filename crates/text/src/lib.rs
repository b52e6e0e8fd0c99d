//! Tokenizers, chat templates and streamed text. Internal to vkinfer: nothing here is a stable API.

mod byte_level;
mod chat;
mod error;
mod json;
mod merge;
mod pretokenizer;
mod sentencepiece;
mod special;
mod stream;
mod template;
mod tokenizer;
mod vocabulary;

pub use error::Error;
pub use stream::TextStream;
pub use template::{Message, Template};
pub use tokenizer::Tokenizer;
