//! Repairs to the roles of messages, and to their order.

use serde_json::{Value as Json, json};

/// Templates know reasoning by either name.
pub(super) const REASONING_KEYS: [&str; 2] = ["reasoning_content", "thinking"];
/// Some templates refuse an empty answer.
const SHORT_ANSWER: &str = "OK.";

pub(super) fn message(role: &str, content: &str) -> Json {
    json!({"role": role, "content": content})
}

pub(super) fn text<'a>(message: &'a Json, key: &str) -> &'a str {
    message[key].as_str().unwrap_or_default()
}

pub(super) fn has_calls(message: &Json) -> bool {
    message["tool_calls"].is_array()
}

pub(super) fn remove(message: &mut Json, key: &str) -> Json {
    message.as_object_mut().and_then(|fields| fields.shift_remove(key)).unwrap_or_default()
}

/// Adds a paragraph to one of a message's texts.
pub(super) fn append(message: &mut Json, key: &str, more: &str) {
    if more.is_empty() {
        return;
    }
    match &mut message[key] {
        Json::String(text) if !text.is_empty() => text.extend(["\n\n", more]),
        empty => *empty = more.into(),
    }
}

/// The first message, which is made a system message if there is none.
pub(super) fn system(messages: &mut Vec<Json>) -> &mut Json {
    if leading_systems(messages) == 0 {
        messages.insert(0, message("system", ""));
    }
    &mut messages[0]
}

fn leading_systems(messages: &[Json]) -> usize {
    messages.iter().take_while(|message| message["role"] == "system").count()
}

fn rename(messages: &mut [Json], from: &str, to: &str) {
    messages.iter_mut().filter(|message| message["role"] == from).for_each(|message| message["role"] = to.into());
}

pub(super) fn developer_as_system(messages: &mut [Json]) {
    rename(messages, "developer", "system");
}

pub(super) fn join_systems(messages: &mut Vec<Json>) {
    let count = leading_systems(messages);
    for later in Vec::from_iter(messages.drain(count.min(1)..count)) {
        append(&mut messages[0], "content", text(&later, "content"));
    }
}

pub(super) fn late_system_as_user(messages: &mut [Json]) {
    let count = leading_systems(messages);
    rename(&mut messages[count..], "system", "user");
}

pub(super) fn system_as_user(messages: &mut Vec<Json>) {
    join_systems(messages);
    if leading_systems(messages) == 1 && messages.get(1).is_some_and(|next| next["role"] == "user") {
        let question = messages.remove(1);
        append(&mut messages[0], "content", text(&question, "content"));
    }
    rename(messages, "system", "user");
}

pub(super) fn drop_reasoning(message: &mut Json) {
    REASONING_KEYS.iter().for_each(|key| _ = remove(message, key));
}

pub(super) fn fill_reasoning(message: &mut Json) {
    if message["role"] == "assistant" && message[REASONING_KEYS[0]].is_null() {
        REASONING_KEYS.iter().for_each(|key| message[key] = "".into());
    }
}

pub(super) fn drop_empty(messages: &mut Vec<Json>) {
    messages.retain(|message| {
        message["role"] != "assistant" || has_calls(message) || !text(message, "content").trim().is_empty()
    });
}

pub(super) fn answer_after_results(messages: &mut Vec<Json>) {
    for next in std::mem::take(messages) {
        if next["role"] == "user" && messages.last().is_some_and(|last| last["role"] == "tool" || has_calls(last)) {
            messages.push(message("assistant", SHORT_ANSWER));
        }
        messages.push(next);
    }
}

pub(super) fn join_repeats(messages: &mut Vec<Json>) {
    messages.dedup_by(|next, last| {
        let joins =
            next["role"] == last["role"] && ["user", "assistant"].contains(&text(last, "role")) && !has_calls(last);
        if joins {
            REASONING_KEYS.into_iter().chain(["content"]).for_each(|key| append(last, key, text(next, key)));
            if has_calls(next) {
                last["tool_calls"] = next["tool_calls"].take();
            }
        }
        joins
    });
}

pub(super) fn user_first(messages: &mut Vec<Json>) {
    let at = leading_systems(messages);
    if messages.get(at).is_none_or(|first| first["role"] != "user") {
        messages.insert(at, message("user", ""));
    }
}

pub(super) fn content_as_parts(message: &mut Json) {
    if message["content"].is_string() {
        message["content"] = json!([{"type": "text", "text": message["content"]}]);
    }
}
