//! What the two APIs spell alike.

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value as Json, json};
use vkinfer::{Logprob, Piece};

pub(crate) const TEXT_ONLY: &str = "vkinfer reads text only, not images or audio";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    #[serde(alias = "developer", alias = "System")]
    System,
    #[serde(alias = "User")]
    User,
    #[serde(alias = "Assistant")]
    Assistant,
    #[serde(alias = "Tool")]
    Tool,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        }
    }
}

pub(crate) fn logprob(token: &Logprob) -> Json {
    let plain = |token: &Logprob| json!({"token": String::from_utf8_lossy(&token.bytes), "logprob": token.logprob, "bytes": token.bytes});
    let mut fields = plain(token);
    fields["top_logprobs"] = token.alternatives.iter().map(plain).collect();
    fields
}

/// Whether a piece has more than marks and text that is still held back.
pub(crate) fn shows(piece: &Piece) -> bool {
    !(piece.answer.is_empty() && piece.reasoning.is_empty() && piece.tool_calls.is_empty() && piece.logprobs.is_empty())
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
