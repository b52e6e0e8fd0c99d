//! `/v1/chat/completions`

use std::collections::HashSet;
use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use vkinfer::support::{bound_logprobs, set};
use vkinfer::{ChatOptions, Completion, Logprob, Message, Piece, ToolCall};

use super::choices::{Envelope, Form};
use super::request::Request;
use crate::App;
use crate::answers::Answers;
use crate::failure::{Failure, Result};
use crate::posted::{Posted, check_values, or_default};
use crate::wire::{Items, Role, TEXT_ONLY, With, logprob};

#[derive(Deserialize)]
pub(super) struct Turn {
    role: Role,
    content: Option<Content>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    tool_calls: Vec<PastCall>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of parts")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    #[serde(alias = "refusal")]
    text: Option<String>,
}

#[derive(Deserialize)]
struct PastCall {
    id: String,
    function: PastFunction,
}

#[derive(Deserialize)]
struct PastFunction {
    name: String,
    arguments: Json,
}

impl Turn {
    fn message(self) -> Result<Message> {
        let content = match self.content {
            None => String::new(),
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => parts
                .into_iter()
                .map(|part| part.text)
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| Failure::bad(TEXT_ONLY))?
                .join("\n"),
        };
        let mut message = match self.tool_call_id.filter(|_| self.role == Role::Tool) {
            Some(id) => Message::tool(&id, content),
            None => Message::new(self.role.name(), content),
        };
        message = set(message, self.reasoning_content.or(self.reasoning).as_deref(), Message::with_reasoning);
        for PastCall { id, function: PastFunction { name, arguments } } in self.tool_calls {
            let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), String::from);
            message = message.with_tool_call(&id, &name, if arguments.is_empty() { "{}" } else { &arguments })?;
        }
        Ok(message)
    }
}

/// Also returns whether the model is left to decide on a call, which only its template can teach it.
fn options(request: &Request) -> Result<(ChatOptions, bool)> {
    if request.functions.is_some() {
        return Err(Failure::bad("functions is not supported; send them as tools"));
    }
    let effort = request.reasoning_effort.as_deref();
    let thinks = request.chat_template_kwargs.as_ref().and_then(|switches| switches.enable_thinking);
    let options = set(ChatOptions::new(), thinks.or(effort.map(|effort| effort != "none")), ChatOptions::think);
    let options = set(options, effort.filter(|&effort| effort != "none"), ChatOptions::reasoning_effort);
    let (offered, choice) = (options.clone().tools(&json!(request.tools).to_string())?, request.tool_choice.as_ref());
    match choice.map(|choice| (choice.as_str(), choice["function"]["name"].as_str())) {
        None | Some((Some("auto"), _)) => Ok((offered, !request.tools.is_empty())),
        Some((Some("none"), _)) => Ok((options, false)),
        Some((Some("required"), name) | (None, name @ Some(_))) => Ok((offered.require_call(name), false)),
        Some(_) => {
            Err(Failure::bad(r#"tool_choice should be "auto", "none", "required" or {"function": {"name": …}}"#))
        }
    }
}

pub(super) async fn chat(State(app): State<Arc<App>>, Posted(mut request, place): Posted<Request>) -> Result<Response> {
    let turns = request.messages.take().filter(|turns| !turns.is_empty());
    let turns = turns.ok_or_else(|| Failure::bad("messages is required, with at least one message"))?;
    let calls = turns.iter().flat_map(|turn| &turn.tool_calls);
    check_values(calls.filter_map(|call| call.function.arguments.as_str()).map(str::as_bytes))?;
    let messages = turns.into_iter().map(Turn::message).collect::<Result<Vec<_>>>()?;
    let (samplings, (options, may_call)) = (request.samplings(1)?, options(&request)?);
    let (slot, choices) = (app.models.find(request.model.as_deref()).await?, samplings.len());
    slot.check_tools(may_call)?;
    let (answers, ()) = Answers::start(app.models.lease(&slot, None).await?, place, move |engine| {
        let start = |sampling| {
            engine.chat_with(&messages, &options, &bound_logprobs(sampling, choices, engine.plan().context())?)
        };
        Ok((samplings.into_iter().map(start).collect::<vkinfer::Result<_>>()?, ()))
    })
    .await?;
    let form = Chat { has_logprobs: request.alternatives().is_some(), begun: HashSet::new() };
    Envelope { request: &request, model: slot.name.clone(), choices: (choices, choices) }.respond(answers, form).await
}

struct Chat {
    has_logprobs: bool,
    /// The choices whose role has been sent.
    begun: HashSet<usize>,
}

impl Chat {
    /// Clients know reasoning by either name.
    fn fields(key: &str, mut message: Json, reasoning: &str, calls: &[ToolCall]) -> Json {
        let call = |(index, call): (usize, &ToolCall)| json!({"index": index, "id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
        if !reasoning.is_empty() {
            (message["reasoning_content"], message["reasoning"]) = (reasoning.into(), reasoning.into());
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().enumerate().map(call).collect();
        }
        json!({key: message})
    }

    fn delta(&mut self, index: usize) -> Json {
        if self.begun.insert(index) { json!({"role": "assistant", "content": ""}) } else { json!({}) }
    }
}

impl Form for Chat {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn whole(&mut self, _: usize, completion: &Completion) -> Json {
        let content = Some(&completion.answer).filter(|answer| !answer.is_empty() || completion.tool_calls.is_empty());
        let message = json!({"role": "assistant", "content": content, "refusal": null});
        Chat::fields("message", message, &completion.reasoning, &completion.tool_calls)
    }

    fn piece(&mut self, index: usize, piece: &Piece) -> Option<Json> {
        crate::wire::shows(piece).then(|| {
            let mut delta = self.delta(index);
            if !piece.answer.is_empty() {
                delta["content"] = piece.answer.as_str().into();
            }
            Chat::fields("delta", delta, &piece.reasoning, &piece.tool_calls)
        })
    }

    fn last(&mut self, index: usize) -> Json {
        json!({"delta": self.delta(index)})
    }

    fn logprobs<'a>(&mut self, _: usize, tokens: &'a [Logprob]) -> impl Serialize + use<'a> {
        self.has_logprobs.then(|| With(json!({"refusal": null}), "content", Items(tokens.iter().map(logprob))))
    }

    fn last_logprobs(&mut self, _: usize) -> Json {
        Json::Null
    }
}
