//! `/api/chat` and `/api/generate`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde_json::{Value as Json, json};
use vkinfer::{Completion, Engine, FinishReason, Generation, Logprob, Message, Sampling, ToolCall};

use super::request::{self, Request};
use crate::App;
use crate::answers::{Answers, Update};
use crate::failure::Result;
use crate::posted::{Place, Posted};
use crate::wire::{Items, With, logprob, shows};

/// A generation, and the prompt's tokens where the response has a `context`.
type Started = (Generation, Option<Vec<u32>>);

pub(super) async fn chat(State(app): State<Arc<App>>, Posted(mut request, place): Posted<Request>) -> Result<Response> {
    let messages = request::messages(std::mem::take(&mut request.messages))?;
    let (options, sampling) = (request.chat_options()?, request.sampling()?);
    let start = (!messages.is_empty()).then_some(move |engine: &Engine| {
        Ok((engine.chat_with(&messages, &options, &bounded(sampling, engine)?)?, None))
    });
    respond(&app, request, place, true, start).await
}

pub(super) async fn generate(
    State(app): State<Arc<App>>,
    Posted(mut request, place): Posted<Request>,
) -> Result<Response> {
    request.refuse_unsupported()?;
    let (options, sampling, is_raw) = (request.chat_options()?, request.sampling()?, request.raw == Some(true));
    let ([prompt, system], context) =
        ([&mut request.prompt, &mut request.system].map(std::mem::take), std::mem::take(&mut request.context));
    let start = (!prompt.is_empty()).then_some(move |engine: &Engine| {
        let sampling = bounded(sampling, engine)?;
        let system = Some(system).filter(|text| !text.is_empty()).map(Message::system);
        let (messages, is_chat) =
            (Vec::from_iter(system.into_iter().chain([Message::user(&prompt)])), engine.has_chat_template() && !is_raw);
        let all_tokens = || {
            let tokens = if is_chat { engine.encode_chat(&messages, &options)? } else { engine.encode_raw(&prompt) };
            // The context already starts with the BOS.
            let tokens = tokens.strip_prefix(&engine.encode("")[..]).filter(|_| !context.is_empty()).unwrap_or(&tokens);
            Ok::<_, vkinfer::Error>([&context, tokens].concat())
        };
        if is_chat && context.is_empty() {
            return Ok((engine.chat_with(&messages, &options, &sampling)?, Some(all_tokens()?)));
        }
        let tokens = all_tokens()?;
        Ok((engine.generate(&tokens, &sampling)?, (!is_raw).then_some(tokens)))
    });
    respond(&app, request, place, false, start).await
}

fn bounded(sampling: Sampling, engine: &Engine) -> vkinfer::Result<Sampling> {
    vkinfer::support::bound_logprobs(sampling, 1, engine.plan().context())
}

/// With nothing to start, it only loads or unloads the model.
async fn respond(
    app: &App,
    request: Request,
    place: Place,
    is_chat: bool,
    start: Option<impl FnOnce(&Engine) -> Result<Started> + Send + 'static>,
) -> Result<Response> {
    let (began, slot) = (Instant::now(), app.models.find(request.model.as_deref()).await?);
    let model = request.model.filter(|name| !name.is_empty()).unwrap_or_else(|| slot.name.clone());
    let mut lines = Lines { model, is_chat, began, load_time: Duration::ZERO, prompt: None };
    let Some(start) = start else {
        let unloads = request.keep_alive.is_some_and(|keep_alive| keep_alive.0.is_zero());
        match unloads {
            true => app.models.dismiss(&slot).await,
            false => drop(app.models.lease(&slot, request.keep_alive).await?),
        }
        let mut line = lines.line("", "", &[], &[]);
        (line["done"], line["done_reason"]) = (true.into(), if unloads { "unload" } else { "load" }.into());
        return Ok(axum::Json(line).into_response());
    };
    slot.check_tools(!request.tools.is_empty())?;
    let lease = app.models.lease(&slot, request.keep_alive).await?;
    lines.load_time = lease.load_time;
    let answers;
    (answers, lines.prompt) =
        Answers::start(lease, place, |engine| start(engine).map(|(generation, prompt)| (vec![generation], prompt)))
            .await?;
    if request.stream == Some(false) {
        let completion = &answers.finish().await?[0];
        let line = lines.line(&completion.answer, &completion.reasoning, &completion.tool_calls, &[]);
        let (line, logprobs) = (lines.ended(line, completion), Items(completion.logprobs.iter().map(logprob)));
        return Ok(match completion.logprobs.is_empty() {
            true => axum::Json(line).into_response(),
            false => axum::Json(With(line, "logprobs", logprobs)).into_response(),
        });
    }
    Ok(answers.stream("application/x-ndjson", move |update| {
        let line = match update {
            Err(failure) => failure.for_ollama(),
            Ok((_, Update::Piece(piece))) if shows(&piece) => {
                lines.line(&piece.answer, &piece.reasoning, &piece.tool_calls, &piece.logprobs)
            }
            Ok((_, Update::Piece(_))) => return String::new(),
            Ok((_, Update::Done(completion))) => lines.ended(lines.line("", "", &[], &[]), &completion),
        };
        format!("{line}\n")
    }))
}

struct Lines {
    model: String,
    is_chat: bool,
    began: Instant,
    load_time: Duration,
    prompt: Option<Vec<u32>>,
}

impl Lines {
    fn line(&self, answer: &str, reasoning: &str, calls: &[ToolCall], logprobs: &[Logprob]) -> Json {
        let call = |(index, call): (usize, &ToolCall)| {
            let arguments: Json = serde_json::from_str(&call.arguments).unwrap_or_default();
            json!({"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}})
        };
        let mut line = json!({"model": self.model, "created_at": jiff::Timestamp::now().to_string()});
        let (fields, key) = if self.is_chat { (&mut line["message"], "content") } else { (&mut line, "response") };
        if self.is_chat {
            fields["role"] = "assistant".into();
        }
        fields[key] = answer.into();
        if !reasoning.is_empty() {
            fields["thinking"] = reasoning.into();
        }
        if !calls.is_empty() {
            fields["tool_calls"] = calls.iter().enumerate().map(call).collect();
        }
        if !logprobs.is_empty() {
            line["logprobs"] = logprobs.iter().map(logprob).collect();
        }
        line["done"] = false.into();
        line
    }

    fn ended(&self, mut line: Json, completion: &Completion) -> Json {
        let is_cut = matches!(completion.finish_reason, FinishReason::Length | FinishReason::ContextFull);
        (line["done"], line["done_reason"]) = (true.into(), if is_cut { "length" } else { "stop" }.into());
        (line["prompt_eval_count"], line["eval_count"]) =
            (completion.prompt_tokens.into(), completion.tokens.len().into());
        if let Some(prompt) = &self.prompt {
            line["context"] = [&prompt[..], &completion.tokens].concat().into();
        }
        let times = [
            ("total", self.began.elapsed()),
            ("load", self.load_time),
            ("prompt_eval", completion.prefill_time),
            ("eval", completion.decode_time),
        ];
        for (name, time) in times {
            // Clients divide by these.
            line[format!("{name}_duration")] = (time.as_nanos() as u64).max(1).into();
        }
        line
    }
}
