//! The body of a request for a chat or a completion. Unknown fields are passed over.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value as Json;
use vkinfer::support::set;
use vkinfer::{Engine, Sampling};

use super::chat::Turn;
use crate::failure::{Failure, Result};
use crate::posted::{Strings, or_default};

const MAX_CHOICES: usize = 64;

/// One struct for both routes, since with `serde(flatten)` an error could not name its field.
#[derive(Deserialize)]
pub(super) struct Request {
    pub model: Option<String>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    n: Option<usize>,
    pub max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    seed: Option<i64>,
    stop: Option<Strings>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    logprobs: Option<Logprobs>,
    top_logprobs: Option<usize>,
    response_format: Option<Format>,

    pub messages: Option<Vec<Turn>>,
    #[serde(default, deserialize_with = "or_default")]
    pub tools: Vec<Json>,
    pub functions: Option<IgnoredAny>,
    pub tool_choice: Option<Json>,
    pub reasoning_effort: Option<String>,

    pub prompt: Option<Inputs>,
    pub echo: Option<bool>,
    pub suffix: Option<String>,

    // These are llama.cpp's and vLLM's.
    top_k: Option<i64>,
    min_p: Option<f32>,
    #[serde(alias = "repetition_penalty")]
    repeat_penalty: Option<f32>,
    ignore_eos: Option<bool>,
    pub n_predict: Option<i64>,
    json_schema: Option<Json>,
    grammar: Option<String>,
    pub chat_template_kwargs: Option<TemplateSwitches>,
}

#[derive(Deserialize)]
pub(super) struct StreamOptions {
    pub include_usage: Option<bool>,
}

#[derive(Deserialize)]
pub(super) struct TemplateSwitches {
    pub enable_thinking: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected true, false or a number of alternatives")]
enum Logprobs {
    Switch(bool),
    Alternatives(usize),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    Text,
    JsonObject { schema: Option<Json> },
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Option<Json>,
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
pub(super) enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, an array of token ids, or an array of either")]
pub(super) enum Inputs {
    One(Input),
    Many(Vec<Input>),
}

impl Input {
    pub fn encode(self, engine: &Engine, encode: fn(&Engine, &str) -> Vec<u32>) -> Vec<u32> {
        match self {
            Input::Text(text) => encode(engine, &text),
            Input::Tokens(tokens) => tokens,
        }
    }
}

impl Inputs {
    pub fn all(self) -> Vec<Input> {
        match self {
            Inputs::One(input) => vec![input],
            Inputs::Many(inputs) => inputs,
        }
    }
}

impl Request {
    pub fn alternatives(&self) -> Option<usize> {
        match self.logprobs? {
            Logprobs::Switch(is_on) => is_on.then(|| self.top_logprobs.unwrap_or(0)),
            Logprobs::Alternatives(count) => Some(count),
        }
    }

    /// One for each choice of a prompt. Their seeds differ, or they would all be the same.
    pub fn samplings(&mut self, prompts: usize) -> Result<Vec<Sampling>> {
        let (choices, most) = (self.n.unwrap_or(1), MAX_CHOICES / prompts);
        if !(1..=most).contains(&choices) {
            return Err(Failure::bad(format_args!(
                "n is {choices} for {prompts} prompts, and a request has 1 to {MAX_CHOICES} choices"
            )));
        }
        if self.grammar.as_ref().is_some_and(|grammar| !grammar.is_empty()) {
            return Err(Failure::bad("grammar is not supported; send a JSON Schema in response_format"));
        }
        let mut sampling = Strings::all(self.stop.take()).into_iter().fold(Sampling::new(), Sampling::stop);
        sampling = self
            .logit_bias
            .iter()
            .flatten()
            .fold(sampling, |sampling, (&token, &bias)| sampling.logit_bias(token, bias));
        let predicted = self.n_predict.and_then(|count| count.try_into().ok());
        sampling = set(sampling, self.max_completion_tokens.or(self.max_tokens).or(predicted), Sampling::max_tokens);
        sampling = set(sampling, self.temperature, Sampling::temperature);
        sampling = set(sampling, self.top_p, Sampling::top_p);
        sampling = set(sampling, self.top_k.map(|count| count.try_into().unwrap_or(0)), Sampling::top_k);
        sampling = set(sampling, self.min_p, Sampling::min_p);
        sampling = set(sampling, self.repeat_penalty, Sampling::repeat_penalty);
        sampling = set(sampling, self.presence_penalty, Sampling::presence_penalty);
        sampling = set(sampling, self.frequency_penalty, Sampling::frequency_penalty);
        sampling = set(sampling, self.ignore_eos, Sampling::ignore_eos);
        sampling = set(sampling, self.alternatives(), Sampling::logprobs);
        if let Some(Format::JsonObject { schema } | Format::JsonSchema { json_schema: NamedSchema { schema } }) =
            &self.response_format
        {
            sampling =
                sampling.json_schema(&schema.as_ref().map_or(r#"{"type": "object"}"#.into(), Json::to_string))?;
        } else if let Some(schema) = &self.json_schema {
            sampling = sampling.json_schema(&schema.to_string())?;
        }
        sampling.validate()?;
        let seed = |choice| self.seed.filter(|&seed| seed != -1).map(|seed| (seed as u64).wrapping_add(choice as u64));
        Ok((0..choices).map(|choice| set(sampling.clone(), seed(choice), Sampling::seed)).collect())
    }
}
