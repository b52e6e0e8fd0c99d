//! `/v1/completions`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde_json::{Map, Value as Json, json};
use vkinfer::{Completion, Engine, Logprob, Piece};

use super::choices::{Envelope, Form};
use super::request::{Input, Request};
use crate::App;
use crate::answers::Answers;
use crate::failure::{Failure, Result};
use crate::posted::Posted;

/// OpenAI's, on this route alone.
const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) async fn complete(
    State(app): State<Arc<App>>,
    Posted(mut request, place): Posted<Request>,
) -> Result<Response> {
    let prompts = request.prompt.take().ok_or_else(|| Failure::bad("prompt is required"))?.all();
    let (echoes, has_logprobs) = (request.echo == Some(true), request.alternatives().is_some());
    if request.suffix.as_ref().is_some_and(|suffix| !suffix.is_empty()) {
        return Err(Failure::bad("suffix is not supported; write the model's own fill-in tokens in the prompt"));
    }
    if echoes && has_logprobs {
        return Err(Failure::bad("a prompt's logprobs are not given here; `vkinfer eval --logits` saves them"));
    }
    if request.n_predict.is_none() {
        request.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    }
    let (samplings, slot) = (request.samplings(prompts.len())?, app.models.find(request.model.as_deref()).await?);
    let choices = (samplings.len(), samplings.len() * prompts.len());
    let (answers, texts) = Answers::start(app.models.lease(&slot, None).await?, place, move |engine| {
        let (mut generations, mut texts) = (Vec::new(), Vec::new());
        for prompt in prompts {
            let tokens = prompt.clone().encode(engine, Engine::encode_raw);
            let text = if let Input::Text(text) = prompt { text } else { engine.decode(&tokens) };
            for sampling in &samplings {
                generations.push(engine.generate(&tokens, sampling)?);
                texts.push((if echoes { text.clone() } else { String::new() }, text.chars().count()));
            }
        }
        Ok((generations, texts))
    })
    .await?;
    Envelope { request: &request, model: slot.name.clone(), choices }
        .respond(answers, Texts { texts, has_logprobs })
        .await
}

struct Texts {
    /// For each choice: what is still to be echoed, and the characters before its next token.
    texts: Vec<(String, usize)>,
    has_logprobs: bool,
}

impl Texts {
    fn fields(&mut self, index: usize, text: &str, logprobs: &[Logprob]) -> Json {
        let ((echo, offset), spelling) =
            (&mut self.texts[index], |logprob: &Logprob| String::from_utf8_lossy(&logprob.bytes).into_owned());
        let start = |logprob| std::mem::replace(offset, *offset + spelling(logprob).chars().count());
        // Reversed, so that of tokens which are spelt alike the likeliest stays.
        let top = |logprob: &Logprob| {
            Map::from_iter(
                [logprob]
                    .into_iter()
                    .chain(logprob.alternatives.iter().rev())
                    .map(|other| (spelling(other), other.logprob.into())),
            )
        };
        let columns = json!({
            "tokens": Vec::from_iter(logprobs.iter().map(spelling)),
            "token_logprobs": Vec::from_iter(logprobs.iter().map(|logprob| logprob.logprob)),
            "top_logprobs": Vec::from_iter(logprobs.iter().map(top)),
            "text_offset": Vec::from_iter(logprobs.iter().map(start)),
        });
        json!({"text": std::mem::take(echo) + text, "logprobs": self.has_logprobs.then_some(columns)})
    }
}

impl Form for Texts {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn whole(&mut self, index: usize, completion: &Completion) -> Json {
        self.fields(index, &completion.text, &completion.logprobs)
    }

    fn piece(&mut self, index: usize, piece: &Piece) -> Option<Json> {
        Some(self.fields(index, &piece.text, &piece.logprobs))
    }

    fn last(&mut self, index: usize) -> Json {
        self.fields(index, "", &[])
    }
}
