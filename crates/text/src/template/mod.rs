//! Chat templates: Jinja, as GGUF files carry them, and Go's, as Ollama's manifests do.

mod go;
mod go_values;
mod jinja;
mod json;
mod python;

use serde_json::{Map, Value as Json};

use crate::error::{Error, Result};

const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_PROMPT_BYTES: usize = 128 << 20;

/// Messages and tools have the shapes that `transformers` gives to templates.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Json>,
    pub tools: Vec<Json>,
    /// `None` leaves it to the template.
    pub thinking: Option<bool>,
    pub reasoning_effort: Option<String>,
    /// More variables for the template.
    pub variables: Map<String, Json>,
    /// Whether the prompt ends inside the last message, which is the assistant's.
    pub continues: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Language {
    Jinja,
    Go,
}

pub enum Template {
    Jinja(Box<jinja::Jinja>),
    Go(Box<go::Go>),
}

impl Template {
    pub fn new(source: &str, language: Language) -> Result<Template> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::Template(format!("it has {} bytes, and the limit is {MAX_SOURCE_BYTES}", source.len())));
        }
        if source.trim().is_empty() {
            return Err(Error::Template("it is empty".into()));
        }
        Ok(match language {
            Language::Jinja => Template::Jinja(jinja::Jinja::new(source)?.into()),
            Language::Go => Template::Go(go::Go::new(source)?.into()),
        })
    }

    /// With `asking`, it ends with the start of the assistant's turn.
    pub fn render(&self, conversation: &Conversation, bos_and_eos: [&str; 2], asking: bool) -> Result<String> {
        match self {
            Template::Jinja(template) => template.render(conversation, bos_and_eos, asking),
            Template::Go(template) => template.render(conversation, asking),
        }
    }

    /// `None` unless it has a form for filling in the middle, as only Go templates do.
    pub(crate) fn render_infill(&self, prefix: &str, suffix: &str) -> Option<Result<String>> {
        if let Template::Go(template) = self { template.render_infill(prefix, suffix) } else { None }
    }
}

/// What a template has written.
#[derive(Default)]
struct Output {
    bytes: Vec<u8>,
    is_full: bool,
}

impl std::io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.is_full |= self.bytes.len() + bytes.len() > MAX_PROMPT_BYTES;
        if self.is_full { Err(std::io::ErrorKind::FileTooLarge.into()) } else { self.bytes.write(bytes) }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Output {
    fn text(self, outcome: Result<()>) -> Result<String> {
        if self.is_full {
            return Err(Error::Runaway(format!("it writes more than {} MiB", MAX_PROMPT_BYTES >> 20)));
        }
        outcome.and_then(|()| String::from_utf8(self.bytes).map_err(|error| Error::Template(error.to_string())))
    }
}
