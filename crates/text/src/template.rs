//! Chat templates, with the settings and helpers that `transformers` gives them.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value, context};
use regex_automata::meta::Regex;
use serde_json::Value as Json;

use crate::error::{Error, Result};

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Instructions that a template may run. Published ones take a few hundred for each message or tool.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_MESSAGE: u64 = 20_000;
const MAX_RECURSION: usize = 100;
const MAX_PROMPT_BYTES: usize = 128 << 20;

/// Messages and tools have the shapes that `transformers` gives to templates.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Json>,
    pub tools: Vec<Json>,
    /// `None` leaves it to the template.
    pub thinking: Option<bool>,
    pub reasoning_effort: Option<String>,
}

pub struct Template {
    environment: Environment<'static>,
}

/// What a template has written.
#[derive(Default)]
struct Output(Vec<u8>);

impl std::io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(std::io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn failed(error: minijinja::Error) -> Error {
    Error::Template(match error.kind() {
        ErrorKind::OutOfFuel => "it does not finish".into(),
        ErrorKind::WriteFailure => format!("it writes more than {} MiB", MAX_PROMPT_BYTES >> 20),
        _ => error.to_string(),
    })
}

fn raise_exception(message: String) -> std::result::Result<Value, minijinja::Error> {
    Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> std::result::Result<String, minijinja::Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| minijinja::Error::new(ErrorKind::InvalidOperation, "bad date format"))?;
    Ok(text)
}

/// `{% generation %}` only marks the assistant's text for training. An `if` trims white space in the same way.
fn without_generation_tags(source: &str) -> String {
    let tag = Regex::new(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}").expect("the pattern is fixed");
    let (mut text, mut at) = (String::new(), 0);
    for found in tag.find_iter(source) {
        text += &source[at..found.start()];
        text += &source[found.range()].replace("endgeneration", "endif").replace("generation", "if true");
        at = found.end();
    }
    text + &source[at..]
}

impl Template {
    pub fn new(source: &str) -> Result<Template> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::Template(format!("it has {} bytes, and the limit is {MAX_SOURCE_BYTES}", source.len())));
        }
        if source.trim().is_empty() {
            return Err(Error::Template("it is empty".into()));
        }
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?);
        environment.set_recursion_limit(MAX_RECURSION);
        crate::python::imitate(&mut environment);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_template_owned("template", without_generation_tags(source)).map_err(failed)?;
        Ok(Template { environment })
    }

    /// With `asking`, it ends with the start of the assistant's turn.
    pub fn render(
        &mut self,
        conversation: &Conversation,
        [bos_token, eos_token]: [&str; 2],
        asking: bool,
    ) -> Result<String> {
        let Conversation { messages, tools, thinking, reasoning_effort } = conversation;
        self.environment.set_fuel(Some(BASE_FUEL + FUEL_PER_MESSAGE * (messages.len() + tools.len()) as u64));
        let (messages, tools) =
            (Value::from(Serde(messages)), Value::from(Serde((!tools.is_empty()).then_some(tools))));
        // Granite has a name of its own for it.
        let thinking = thinking.map_or(Value::UNDEFINED, Value::from);
        let variables = context! {
            messages, tools, bos_token, eos_token, documents => (), add_generation_prompt => asking,
            enable_thinking => thinking.clone(), thinking,
            reasoning_effort => reasoning_effort.as_deref().map_or(Value::UNDEFINED, Value::from),
        };
        let (template, mut output) = (self.environment.get_template("template").map_err(failed)?, Output::default());
        template.render_captured_to(variables, &mut output).map_err(failed)?;
        String::from_utf8(output.0).map_err(|error| Error::Template(error.to_string()))
    }
}
