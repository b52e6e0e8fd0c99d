//! The body of a request to `/api/chat` or `/api/generate`. Unknown fields and options are passed over.

use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Number, Value as Json, json};
use vkinfer::support::set;
use vkinfer::{ChatOptions, Message, Sampling};

use crate::KeepAlive;
use crate::failure::{Failure, Result};
use crate::posted::{Strings, or_default};
use crate::wire::{Role, TEXT_ONLY};

/// Each result is looked for among all of them.
const MAX_CALLS: usize = 1024;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Request {
    pub model: Option<String>,
    pub stream: Option<bool>,
    pub keep_alive: Option<KeepAlive>,
    #[serde(deserialize_with = "or_default")]
    options: Options,
    format: Json,
    think: Option<Think>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,

    #[serde(deserialize_with = "or_default")]
    pub messages: Vec<Turn>,
    #[serde(deserialize_with = "or_default")]
    pub tools: Vec<Json>,

    #[serde(deserialize_with = "or_default")]
    pub prompt: String,
    #[serde(deserialize_with = "or_default")]
    pub system: String,
    pub raw: Option<bool>,
    #[serde(deserialize_with = "or_default")]
    pub context: Vec<u32>,
    suffix: Option<String>,
    template: Option<String>,
    images: Option<Vec<IgnoredAny>>,
}

/// Those that size or place a model, such as `num_ctx`, are the server's to set, so they cause no reload.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    #[serde(deserialize_with = "whole")]
    num_predict: Option<i64>,
    temperature: Option<f32>,
    #[serde(deserialize_with = "whole")]
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    #[serde(deserialize_with = "whole")]
    seed: Option<i64>,
    stop: Option<Strings>,
    repeat_penalty: Option<f32>,
    #[serde(deserialize_with = "whole")]
    repeat_last_n: Option<i64>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    #[serde(deserialize_with = "whole")]
    num_ctx: Option<i64>,
}

/// Ollama takes `40.0` for 40, and clients with sliders send that.
fn whole<'de, D: Deserializer<'de>>(from: D) -> std::result::Result<Option<i64>, D::Error> {
    let read = |number: Number| {
        let whole = number.as_i64().or(number.as_f64().filter(|value| value.fract() == 0.0).map(|value| value as i64));
        whole.ok_or_else(|| D::Error::custom("expected a whole number"))
    };
    Option::deserialize(from)?.map(read).transpose()
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false or a level such as \"high\"")]
enum Think {
    Switch(bool),
    Level(String),
}

#[derive(Deserialize)]
pub(super) struct Turn {
    role: Role,
    content: Option<String>,
    thinking: Option<String>,
    images: Option<Vec<IgnoredAny>>,
    tool_calls: Option<Vec<PastCall>>,
    tool_name: Option<String>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
struct PastCall {
    id: Option<String>,
    function: PastFunction,
}

#[derive(Deserialize)]
struct PastFunction {
    name: String,
    arguments: Option<Map<String, Json>>,
}

fn refuse_images(images: Option<&[IgnoredAny]>) -> Result<()> {
    images.is_none_or(<[_]>::is_empty).then_some(()).ok_or_else(|| Failure::bad(TEXT_ONLY))
}

/// Calls need no ids here, and templates do. So each gets one, and a result takes that of the call which it answers.
pub(super) fn messages(turns: Vec<Turn>) -> Result<Vec<Message>> {
    let (mut unanswered, mut calls) = (Vec::<(String, String)>::new(), 0);
    let message = |turn: Turn| {
        refuse_images(turn.images.as_deref())?;
        let content = turn.content.unwrap_or_default();
        if turn.role == Role::Tool {
            let answered = |(id, name): &(_, _)| {
                turn.tool_call_id.as_ref().map_or(turn.tool_name.as_ref() == Some(name), |call_id| call_id == id)
            };
            let call = unanswered.iter().position(answered).or((!unanswered.is_empty()).then_some(0));
            return Ok(Message::tool(
                &call.map(|at| unanswered.remove(at).0).or(turn.tool_call_id).unwrap_or_default(),
                content,
            ));
        }
        unanswered.clear();
        if turn.tool_calls.as_ref().is_some_and(|calls| calls.len() > MAX_CALLS) {
            return Err(Failure::bad(format_args!("a message has more than {MAX_CALLS} tool calls")));
        }
        let thinking = turn.thinking.as_deref().filter(|text| !text.is_empty());
        let mut message = set(Message::new(turn.role.name(), content), thinking, Message::with_reasoning);
        for PastCall { id, function: PastFunction { name, arguments } } in turn.tool_calls.into_iter().flatten() {
            calls += 1;
            let id = id.unwrap_or_else(|| format!("call{calls:05}"));
            message = message.with_tool_call(&id, &name, &json!(arguments.unwrap_or_default()).to_string())?;
            unanswered.push((id, name));
        }
        Ok(message)
    };
    turns.into_iter().map(message).collect()
}

impl Request {
    pub fn refuse_unsupported(&self) -> Result<()> {
        let is_given = |text: &Option<String>| text.as_ref().is_some_and(|text| !text.is_empty());
        match () {
            () if is_given(&self.suffix) => {
                Err(Failure::bad("suffix is not supported; write the model's own fill-in tokens, with raw"))
            }
            () if is_given(&self.template) => Err(Failure::bad(
                "template is not supported; send the whole prompt with raw, or start with --chat-template-file",
            )),
            () => refuse_images(self.images.as_deref()),
        }
    }

    pub fn chat_options(&self) -> Result<ChatOptions> {
        let options = ChatOptions::new().tools(&json!(self.tools).to_string())?;
        Ok(match &self.think {
            None => options,
            Some(Think::Switch(is_on)) => options.think(*is_on),
            Some(Think::Level(level)) => options.think(true).reasoning_effort(level),
        })
    }

    pub fn sampling(&mut self) -> Result<Sampling> {
        let options = &mut self.options;
        if let Some(context @ ..0) = options.num_ctx {
            return Err(Failure::bad(format_args!("options.num_ctx is {context}, and cannot be negative")));
        }
        // -1 and -2 both mean as many as there is room for.
        let count = |name: &str, value: Option<i64>| match value {
            Some(value @ ..-2) => Err(Failure::bad(format_args!("options.{name} is {value}; use -1 for no limit"))),
            value => Ok(value.map(|value| usize::try_from(value).unwrap_or(usize::MAX))),
        };
        let mut sampling = Strings::all(options.stop.take()).into_iter().fold(Sampling::new(), Sampling::stop);
        sampling =
            set(sampling, count("num_predict", options.num_predict.filter(|&count| count != 0))?, Sampling::max_tokens);
        sampling = set(sampling, count("repeat_last_n", options.repeat_last_n)?, Sampling::repeat_window);
        sampling = set(sampling, options.temperature, Sampling::temperature);
        sampling = set(sampling, options.top_k.map(|count| count.try_into().unwrap_or(0)), Sampling::top_k);
        sampling = set(sampling, options.top_p, Sampling::top_p);
        sampling = set(sampling, options.min_p, Sampling::min_p);
        sampling = set(sampling, options.seed.filter(|&seed| seed != -1).map(|seed| seed as u64), Sampling::seed);
        sampling = set(sampling, options.repeat_penalty, Sampling::repeat_penalty);
        sampling = set(sampling, options.presence_penalty, Sampling::presence_penalty);
        sampling = set(sampling, options.frequency_penalty, Sampling::frequency_penalty);
        sampling =
            set(sampling, (self.logprobs == Some(true)).then(|| self.top_logprobs.unwrap_or(0)), Sampling::logprobs);
        sampling.validate()?;
        Ok(match &self.format {
            Json::Null => sampling,
            Json::String(name) if name.is_empty() => sampling,
            Json::String(name) if name == "json" => sampling.json_schema(r#"{"type": "object"}"#)?,
            schema @ Json::Object(_) => sampling.json_schema(&schema.to_string())?,
            _ => return Err(Failure::bad(r#"format should be "json" or a JSON Schema"#)),
        })
    }
}
