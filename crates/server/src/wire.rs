//! What the APIs spell alike.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Value as Json, json};
use vkinfer::{Completion, FinishReason, Logprob};

pub(crate) fn random_id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}

pub(crate) fn was_cut(completion: &Completion) -> bool {
    matches!(completion.finish_reason, FinishReason::Length | FinishReason::ContextFull)
}

/// The fields of two objects.
pub(crate) fn merged(mut first: Json, second: Json) -> Json {
    if let (Json::Object(fields), Json::Object(more)) = (&mut first, second) {
        fields.extend(more);
    }
    first
}

/// As llama.cpp's server gives them.
pub(crate) fn timings(completion: &Completion) -> Json {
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

pub(crate) fn logprob(token: &Logprob) -> Json {
    let plain = |token: &Logprob| json!({"token": String::from_utf8_lossy(&token.bytes), "logprob": token.logprob, "bytes": token.bytes});
    let mut fields = plain(token);
    fields["top_logprobs"] = token.alternatives.iter().map(plain).collect();
    fields
}

/// An array that is made as it is written. As a tree of values, a long one would take ten times the size of its text.
pub(crate) struct Items<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Items<I> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.0.clone())
    }
}

/// An object with one more field, which need not be a tree of values.
pub(crate) struct With<T>(pub Json, pub &'static str, pub T);

impl<T: Serialize> Serialize for With<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let (With(fields, key, value), mut map) = (self, to.serialize_map(None)?);
        fields.as_object().into_iter().flatten().try_for_each(|(key, value)| map.serialize_entry(key, value))?;
        map.serialize_entry(key, value).and_then(|()| map.end())
    }
}
