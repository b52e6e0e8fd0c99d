//! The envelope around a chat's or a completion's choices, whole or as server-sent events.

use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value as Json, json};
use vkinfer::{Completion, FinishReason, Logprob, Piece};

use super::request::Request;
use crate::answers::{Answers, Update};
use crate::failure::Result;
use crate::wire::With;

/// What differs between the two routes.
pub(super) trait Form: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole response, and of a chunk.
    const OBJECTS: [&str; 2];

    /// These three leave out the logprobs.
    fn whole(&mut self, index: usize, completion: &Completion) -> Json;
    /// `None` if it has nothing to show.
    fn piece(&mut self, index: usize, piece: &Piece) -> Option<Json>;
    /// A chunk with no content, to carry the reason for ending.
    fn last(&mut self, index: usize) -> Json;
    /// For a choice's next tokens.
    fn logprobs<'a>(&mut self, index: usize, tokens: &'a [Logprob]) -> impl Serialize + use<'a, Self>;
    fn last_logprobs(&mut self, index: usize) -> Json;
}

/// `choices` is how many there are for each of the prompts, and in all.
pub(super) struct Envelope<'a> {
    pub request: &'a Request,
    pub model: String,
    pub choices: (usize, usize),
}

fn choice(mut fields: Json, index: usize, ended: Option<&Completion>) -> Json {
    let reason = |completion: &Completion| match completion.finish_reason {
        FinishReason::Length | FinishReason::ContextFull => "length",
        _ if completion.tool_calls.is_empty() => "stop",
        _ => "tool_calls",
    };
    (fields["index"], fields["finish_reason"]) = (index.into(), ended.map(reason).into());
    fields
}

/// A prompt counts once, however many choices it has.
fn usage(all: &[Completion], per_prompt: usize) -> Json {
    let of_prompts = |count: fn(&Completion) -> usize| all.iter().step_by(per_prompt).map(count).sum::<usize>();
    let (read, written) = (
        of_prompts(|completion| completion.prompt_tokens),
        all.iter().map(|completion| completion.tokens.len()).sum::<usize>(),
    );
    json!({
        "prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": of_prompts(|completion| completion.cached_tokens)},
    })
}

/// As llama.cpp's server gives them.
fn timings(completion: &Completion) -> Json {
    let milliseconds = |rate: f64| if rate > 0.0 { 1e3 / rate } else { 0.0 };
    json!({
        "cache_n": completion.cached_tokens, "draft_n": completion.drafted_tokens,
        "draft_n_accepted": completion.accepted_tokens,
        "prompt_n": completion.prompt_tokens - completion.cached_tokens,
        "prompt_ms": completion.prefill_time.as_secs_f64() * 1e3,
        "prompt_per_token_ms": milliseconds(completion.prefill_tps()), "prompt_per_second": completion.prefill_tps(),
        "predicted_n": completion.tokens.len(), "predicted_ms": completion.decode_time.as_secs_f64() * 1e3,
        "predicted_per_token_ms": milliseconds(completion.decode_tps()),
        "predicted_per_second": completion.decode_tps(),
    })
}

fn event(data: &impl Serialize) -> String {
    format!("data: {}\n\n", serde_json::to_string(data).unwrap_or_default())
}

impl Envelope<'_> {
    pub async fn respond<F: Form>(self, answers: Answers, mut form: F) -> Result<Response> {
        let (is_streamed, (per_prompt, total)) = (self.request.stream == Some(true), self.choices);
        let head = json!({
            "id": format!("{}{}", F::ID_PREFIX, String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(24))),
            "object": F::OBJECTS[usize::from(is_streamed)],
            "created": jiff::Timestamp::now().as_second(),
            "model": self.model,
            "system_fingerprint": concat!("vkinfer-", env!("CARGO_PKG_VERSION")),
        });
        let with = move |more: &[(&str, Json)]| {
            let mut body = head.clone();
            more.iter().for_each(|(key, value)| body[key] = value.clone());
            body
        };
        if !is_streamed {
            let all = answers.finish().await?;
            let choices = Vec::from_iter(all.iter().enumerate().map(|(index, completion)| {
                let fields = choice(form.whole(index, completion), index, Some(completion));
                With(fields, "logprobs", form.logprobs(index, &completion.logprobs))
            }));
            let body = with(&[("usage", usage(&all, per_prompt)), ("timings", timings(&all[0]))]);
            return Ok(axum::Json(With(body, "choices", choices)).into_response());
        }
        let wants_usage =
            self.request.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true));
        let mut ended = std::collections::BTreeMap::new();
        Ok(answers.stream("text/event-stream", move |update| match update {
            Err(failure) => event(&failure.for_openai()),
            Ok((index, Update::Piece(piece))) => form.piece(index, &piece).map_or(String::new(), |fields| {
                let choice = With(choice(fields, index, None), "logprobs", form.logprobs(index, &piece.logprobs));
                event(&With(with(&[]), "choices", [choice]))
            }),
            Ok((index, Update::Done(completion))) => {
                let last =
                    With(choice(form.last(index), index, Some(&completion)), "logprobs", form.last_logprobs(index));
                let mut text = event(&With(with(&[("timings", timings(&completion))]), "choices", [last]));
                ended.insert(index, completion);
                if ended.len() == total {
                    let all = Vec::from_iter(std::mem::take(&mut ended).into_values());
                    text.extend(
                        wants_usage
                            .then(|| event(&with(&[("choices", json!([])), ("usage", usage(&all, per_prompt))]))),
                    );
                    text += "data: [DONE]\n\n";
                }
                text
            }
        }))
    }
}
