//! The envelope around a chat's or a completion's choices, whole or as server-sent events.

use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value as Json, json};
use vkinfer::{Completion, Logprob, Piece};

use super::request::Request;
use crate::answers::{Answers, Start};
use crate::failure::Result;
use crate::streaming::{self, Event, SSE, SSE_COMMENT, sse};
use crate::wire::{With, merged, random_id, timings, was_cut};

/// What differs between the two routes.
pub(super) trait Form: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole response, and of a chunk.
    const OBJECTS: [&str; 2];
    /// What it learns once the answers have started.
    type Extra: Send + 'static;

    fn begin(&mut self, extra: Self::Extra);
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
    pub choices: (usize, usize),
}

fn choice(mut fields: Json, index: usize, ended: Option<&Completion>) -> Json {
    let reason = |completion: &Completion| match (was_cut(completion), completion.tool_calls.is_empty()) {
        (true, _) => "length",
        (false, true) => "stop",
        (false, false) => "tool_calls",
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
        "completion_tokens_details": {"reasoning_tokens": all.iter().map(|completion| completion.reasoning_tokens).sum::<usize>()},
    })
}

impl Envelope<'_> {
    pub async fn respond<F: Form>(
        self,
        starting: impl Future<Output = Result<(Start<F::Extra>, Answers)>> + Send + 'static,
        mut form: F,
    ) -> Result<Response> {
        let (is_streamed, (per_prompt, total)) = (self.request.stream == Some(true), self.choices);
        let mut head = json!({
            "id": random_id(F::ID_PREFIX),
            "object": F::OBJECTS[usize::from(is_streamed)],
            "created": jiff::Timestamp::now().as_second(),
            "model": null,
            "system_fingerprint": concat!("vkinfer-", env!("CARGO_PKG_VERSION")),
        });
        if !is_streamed {
            let (start, answers) = starting.await?;
            let all = answers.finish().await?;
            form.begin(start.extra);
            let choices = Vec::from_iter(all.iter().enumerate().map(|(index, completion)| {
                let fields = choice(form.whole(index, completion), index, Some(completion));
                With(fields, "logprobs", form.logprobs(index, &completion.logprobs))
            }));
            let body = merged(
                head,
                json!({"model": start.model, "usage": usage(&all, per_prompt), "timings": timings(&all[0])}),
            );
            return Ok(axum::Json(With(body, "choices", choices)).into_response());
        }
        let wants_usage =
            self.request.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true));
        let mut ended = std::collections::BTreeMap::new();
        let write = move |event| match event {
            Event::Started(Start { model, extra, .. }) => {
                head["model"] = model.into();
                form.begin(extra);
                String::new()
            }
            Event::Piece(index, piece) => form.piece(index, &piece).map_or(String::new(), |fields| {
                let choice = With(choice(fields, index, None), "logprobs", form.logprobs(index, &piece.logprobs));
                sse(&With(head.clone(), "choices", [choice]))
            }),
            Event::Done(index, completion) => {
                let last =
                    With(choice(form.last(index), index, Some(&completion)), "logprobs", form.last_logprobs(index));
                let mut text =
                    sse(&With(merged(head.clone(), json!({"timings": timings(&completion)})), "choices", [last]));
                ended.insert(index, completion);
                if ended.len() == total {
                    let usage = usage(&Vec::from_iter(std::mem::take(&mut ended).into_values()), per_prompt);
                    text.extend(
                        wants_usage.then(|| sse(&merged(head.clone(), json!({"choices": [], "usage": usage})))),
                    );
                    text += "data: [DONE]\n\n";
                }
                text
            }
            Event::Idle => SSE_COMMENT.into(),
            Event::Failed(failure) => sse(&failure.for_openai()),
        };
        streaming::respond(starting, SSE, write).await
    }
}
