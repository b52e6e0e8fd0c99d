//! `/v1/completions`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use serde_json::{Map, Value as Json, json};
use vkinfer::support::bound_logprobs;
use vkinfer::{Completion, Engine, Logprob, Piece};

use super::choices::{Envelope, Form};
use super::request::{Input, Request};
use crate::App;
use crate::answers::{Answers, Target};
use crate::failure::{Failure, Result};
use crate::posted::Posted;
use crate::wire::{Items, With};

/// OpenAI's, on this route alone.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) async fn complete(
    State(app): State<Arc<App>>,
    Posted(mut request, place): Posted<Request>,
) -> Result<Response> {
    let prompts = request.prompt.take().ok_or_else(|| Failure::bad("prompt is required"))?.all();
    let (echoes, has_logprobs) = (request.echo == Some(true), request.alternatives().is_some());
    if echoes && has_logprobs {
        return Err(Failure::bad("a prompt's logprobs are not given here; `vkinfer eval --logits` saves them"));
    }
    let suffix = request.suffix.take().filter(|suffix| !suffix.is_empty());
    request.max_tokens = request.length().or(Some(DEFAULT_MAX_TOKENS));
    let samplings = request.samplings(prompts.len())?;
    let choices = (samplings.len(), samplings.len() * prompts.len());
    let starting = Answers::start(app, Target::new(&request.model), place, move |engine| {
        let (mut generations, mut texts) = (Vec::new(), Vec::new());
        let bounded =
            samplings.into_iter().map(|sampling| bound_logprobs(sampling, choices.1, engine.plan().context()));
        let samplings = bounded.collect::<vkinfer::Result<Vec<_>>>()?;
        for prompt in prompts {
            let tokens = prompt.clone().encode(engine, Engine::encode_raw);
            let text = if let Input::Text(text) = prompt { text } else { engine.decode(&tokens) };
            let tokens = suffix.as_ref().map_or(Ok(tokens), |suffix| engine.encode_infill(&text, suffix, &[]))?;
            for sampling in &samplings {
                generations.push(engine.generate(&tokens, sampling)?);
                texts.push((if echoes { text.clone() } else { String::new() }, text.chars().count()));
            }
        }
        Ok((generations, texts))
    });
    Envelope { request: &request, choices }.respond(starting, Texts { texts: Vec::new(), has_logprobs }).await
}

struct Texts {
    /// For each choice: what is still to be echoed, and the characters before its next token.
    texts: Vec<(String, usize)>,
    has_logprobs: bool,
}

fn spelling(logprob: &Logprob) -> String {
    String::from_utf8_lossy(&logprob.bytes).into_owned()
}

/// Reversed, so that of tokens which are spelt alike the likeliest stays.
fn top(logprob: &Logprob) -> Map<String, Json> {
    let all = [logprob].into_iter().chain(logprob.alternatives.iter().rev());
    all.map(|other| (spelling(other), other.logprob.into())).collect()
}

impl Texts {
    fn fields(&mut self, index: usize, text: &str) -> Json {
        json!({"text": std::mem::take(&mut self.texts[index].0) + text})
    }
}

impl Form for Texts {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];
    type Extra = Vec<(String, usize)>;

    fn begin(&mut self, texts: Self::Extra) {
        self.texts = texts;
    }

    fn whole(&mut self, index: usize, completion: &Completion) -> Json {
        self.fields(index, &completion.text)
    }

    fn piece(&mut self, index: usize, piece: &Piece) -> Option<Json> {
        (!piece.text.is_empty() || !piece.logprobs.is_empty()).then(|| self.fields(index, &piece.text))
    }

    fn last(&mut self, index: usize) -> Json {
        self.fields(index, "")
    }

    fn logprobs<'a>(&mut self, index: usize, tokens: &'a [Logprob]) -> impl Serialize + use<'a> {
        let offset = &mut self.texts[index].1;
        let start = |logprob| std::mem::replace(offset, *offset + spelling(logprob).chars().count());
        let columns = json!({
            "tokens": Vec::from_iter(tokens.iter().map(spelling)),
            "token_logprobs": Vec::from_iter(tokens.iter().map(|logprob| logprob.logprob)),
            "text_offset": Vec::from_iter(tokens.iter().map(start)),
        });
        self.has_logprobs.then(|| With(columns, "top_logprobs", Items(tokens.iter().map(top))))
    }

    fn last_logprobs(&mut self, index: usize) -> Json {
        json!(self.logprobs(index, &[]))
    }
}
