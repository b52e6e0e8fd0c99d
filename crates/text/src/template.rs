//! Chat templates, with the settings and helpers that `transformers` gives them.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value, context};
use regex_automata::meta::Regex;

use crate::error::{Error, Result};

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Instructions that a template may run. Published ones take a few hundred for each message.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_MESSAGE: u64 = 20_000;
const MAX_RECURSION: usize = 100;

#[derive(Clone, Debug, serde::Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

pub struct Template {
    environment: Environment<'static>,
}

fn failed(error: minijinja::Error) -> Error {
    Error::Template(match error.kind() {
        ErrorKind::OutOfFuel => "it does not finish".into(),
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
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?);
        environment.set_recursion_limit(MAX_RECURSION);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", crate::json::tojson);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_template_owned("template", without_generation_tags(source)).map_err(failed)?;
        Ok(Template { environment })
    }

    /// Renders the conversation, ending with the start of the assistant's turn.
    pub fn render(&mut self, messages: &[Message], bos_token: &str, eos_token: &str) -> Result<String> {
        self.environment.set_fuel(Some(BASE_FUEL + FUEL_PER_MESSAGE * messages.len() as u64));
        let (messages, tools) = (Value::from(Serde(messages)), Value::from(()));
        let variables = context! { messages, tools, bos_token, eos_token, add_generation_prompt => true };
        self.environment.get_template("template").and_then(|template| template.render(variables)).map_err(failed)
    }
}
