//! `/completion` and `/infill`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde_json::{Value as Json, json};
use vkinfer::support::bound_logprobs;
use vkinfer::{Completion, Engine, FinishReason, Logprob};

use crate::App;
use crate::answers::{Answers, Target};
use crate::failure::{Failure, Result};
use crate::openai::request::{ExtraFile, Input, Inputs, Request};
use crate::posted::{Place, Posted};
use crate::streaming::{self, Event, SSE, SSE_COMMENT, sse};
use crate::wire::{Items, With, logprob, timings, was_cut};

/// Context that other files must leave for the answer, if the request sets no length.
const USUAL_INFILL_TOKENS: usize = 256;

/// Each prompt's tokens, and whether anything was left out of them.
type Prompts = (Vec<Vec<u32>>, bool);

pub(super) async fn complete(
    State(app): State<Arc<App>>,
    Posted(mut request, place): Posted<Request>,
) -> Result<Response> {
    let prompts = request.prompt.take().ok_or_else(|| Failure::bad("prompt is required"))?.all();
    let count = prompts.len();
    let encode = |engine: &Engine| {
        Ok((prompts.into_iter().map(|prompt| prompt.encode(engine, Engine::encode_raw)).collect(), false))
    };
    respond(app, request, place, count, encode).await
}

pub(super) async fn infill(
    State(app): State<Arc<App>>,
    Posted(mut request, place): Posted<Request>,
) -> Result<Response> {
    let (Some(mut prefix), Some(suffix)) = (request.input_prefix.take(), request.input_suffix.take()) else {
        return Err(Failure::bad("input_prefix and input_suffix are required"));
    };
    match request.prompt.take() {
        None => {}
        Some(Inputs::One(Input::Text(line_start))) => prefix += &line_start,
        Some(_) => return Err(Failure::bad("prompt should be a string here")),
    }
    let (extra, wanted) =
        (std::mem::take(&mut request.input_extra), request.length().filter(|&tokens| tokens < usize::MAX));
    let encode = move |engine: &Engine| {
        let files = Vec::from_iter(extra.iter().map(|ExtraFile { filename, text }| (filename.as_str(), text.as_str())));
        let (room, mut kept) =
            (engine.plan().context().saturating_sub(wanted.unwrap_or(USUAL_INFILL_TOKENS)), &files[..]);
        // Editors send as many files as they have seen, the oldest first.
        loop {
            let tokens = engine.encode_infill(&prefix, &suffix, kept)?;
            if tokens.len() <= room || kept.is_empty() {
                return Ok((vec![tokens], kept.len() < files.len()));
            }
            kept = &kept[(kept.len() * (tokens.len() - room)).div_ceil(tokens.len())..];
        }
    };
    respond(app, request, place, 1, encode).await
}

async fn respond(
    app: Arc<App>,
    mut request: Request,
    place: Place,
    prompt_count: usize,
    encode: impl FnOnce(&Engine) -> Result<Prompts> + Send + 'static,
) -> Result<Response> {
    let samplings = request.samplings(prompt_count)?;
    let starting = Answers::start(app, Target::new(&request.model), place, move |engine| {
        let ((prompts, is_truncated), mut generations) = (encode(engine)?, Vec::new());
        for (tokens, sampling) in
            prompts.iter().flat_map(|tokens| samplings.iter().map(move |sampling| (tokens, sampling)))
        {
            let sampling = bound_logprobs(sampling.clone(), prompt_count * samplings.len(), engine.plan().context())?;
            generations.push(engine.generate(tokens, &sampling)?);
        }
        Ok((generations, is_truncated))
    });
    if request.stream == Some(true) {
        let mut started = (String::new(), false);
        let write = move |event| match event {
            Event::Started(start) => {
                started = (start.model, start.extra);
                String::new()
            }
            Event::Piece(_, piece) if piece.text.is_empty() && piece.logprobs.is_empty() => String::new(),
            Event::Piece(index, piece) => {
                sse(&with_probabilities(json!({"index": index, "content": piece.text, "stop": false}), &piece.logprobs))
            }
            Event::Done(index, completion) => sse(&ended(index, "", &completion, &started)),
            Event::Idle => SSE_COMMENT.into(),
            Event::Failed(failure) => sse(&failure.for_llama()),
        };
        return streaming::respond(starting, SSE, write).await;
    }
    let (start, answers) = starting.await?;
    let (all, started) = (answers.finish().await?, (start.model, start.extra));
    let whole = all.iter().enumerate().map(|(index, completion)| {
        with_probabilities(ended(index, &completion.text, completion, &started), &completion.logprobs)
    });
    Ok(match &Vec::from_iter(whole)[..] {
        [only] => axum::Json(only).into_response(),
        several => axum::Json(several).into_response(),
    })
}

fn with_probabilities(fields: Json, tokens: &[Logprob]) -> impl serde::Serialize {
    let entry = |token: &Logprob| {
        let mut entry = logprob(token);
        entry["id"] = token.token.into();
        entry
    };
    With(fields, "completion_probabilities", Items(tokens.iter().map(entry)))
}

fn ended(index: usize, content: &str, completion: &Completion, (model, is_truncated): &(String, bool)) -> Json {
    let stop_type = match completion.stop_string {
        Some(_) => "word",
        None if was_cut(completion) => "limit",
        None => "eos",
    };
    json!({
        "index": index, "content": content, "tokens": completion.tokens, "stop": true, "model": model,
        "stop_type": stop_type, "stopping_word": completion.stop_string.as_deref().unwrap_or_default(),
        "truncated": *is_truncated || completion.finish_reason == FinishReason::ContextFull,
        "has_new_line": completion.text.contains('\n'), "tokens_predicted": completion.tokens.len(),
        "tokens_evaluated": completion.prompt_tokens, "tokens_cached": completion.cached_tokens, "timings": timings(completion),
    })
}
