//! Jinja templates, with the settings and helpers that `transformers` gives them.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};
use regex_automata::meta::Regex;

use super::{Conversation, Output};
use crate::error::{Error, Result};

/// Instructions that a template may run. Published ones take a few hundred for each message or tool.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_MESSAGE: u64 = 20_000;
const MAX_RECURSION: usize = 100;

pub struct Jinja {
    environment: Environment<'static>,
}

fn failed(error: minijinja::Error) -> Error {
    match error.kind() {
        ErrorKind::OutOfFuel => Error::Runaway("it does not finish".into()),
        _ => Error::Template(error.to_string()),
    }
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

impl Jinja {
    pub fn new(source: &str) -> Result<Jinja> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?);
        environment.set_recursion_limit(MAX_RECURSION);
        super::python::imitate(&mut environment);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_template_owned("template", without_generation_tags(source)).map_err(failed)?;
        Ok(Jinja { environment })
    }

    pub fn render(&self, conversation: &Conversation, [bos, eos]: [&str; 2], asking: bool) -> Result<String> {
        let Conversation { messages, tools, thinking, reasoning_effort, variables, .. } = conversation;
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(BASE_FUEL + FUEL_PER_MESSAGE * (messages.len() + tools.len()) as u64));
        let thinking = thinking.map_or(Value::UNDEFINED, Value::from);
        let effort = reasoning_effort.as_deref().map_or(Value::UNDEFINED, Value::from);
        let defaults = [
            ("bos_token", bos.into()),
            ("eos_token", eos.into()),
            ("tools", Value::from(Serde((!tools.is_empty()).then_some(tools)))),
            ("add_generation_prompt", asking.into()),
            ("documents", ().into()),
            ("enable_thinking", thinking.clone()),
            // Granite has a name of its own for it.
            ("thinking", thinking),
            ("reasoning_effort", effort.clone()),
            // So have Kimi and Muse.
            ("thinking_effort", effort.clone()),
            ("reasoning_strength", effort),
        ];
        let given = variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        let variables =
            Value::from_pairs(defaults.into_iter().chain(given).chain([("messages", Value::from(Serde(messages)))]));
        let (template, mut output) = (environment.get_template("template").map_err(failed)?, Output::default());
        let outcome = template.render_captured_to(variables, &mut output).map(drop).map_err(failed);
        output.text(outcome)
    }
}
