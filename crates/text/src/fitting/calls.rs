//! Repairs to past calls and their results.

use std::collections::HashMap;

use serde_json::{Value as Json, json};

use super::roles::{REASONING_KEYS, append, has_calls, message, remove, text};

fn calls_of(message: &mut Json) -> impl Iterator<Item = &mut Json> {
    message.get_mut("tool_calls").and_then(Json::as_array_mut).into_iter().flatten()
}

fn has_text_beside_calls(message: &Json) -> bool {
    has_calls(message) && !text(message, "content").is_empty()
}

fn take_content(message: &mut Json) -> String {
    let content = text(message, "content").to_owned();
    message["content"] = "".into();
    content
}

pub(super) fn result_as_user(result: &mut Json) {
    if result["role"] == "tool" {
        *result = message("user", &format!("<tool_response>\n{}\n</tool_response>", text(result, "content")));
    }
}

pub(super) fn stray_results_as_user(messages: &mut [Json]) {
    let mut follows_calls = false;
    for message in messages {
        if !follows_calls {
            result_as_user(message);
        }
        follows_calls = has_calls(message) || message["role"] == "tool";
    }
}

pub(super) fn content_before(messages: &mut Vec<Json>, only_past: bool) {
    let ends_turn = |message: &Json| message["role"] != "tool" && !has_calls(message);
    let end = if only_past { messages.iter().rposition(ends_turn).unwrap_or(0) } else { messages.len() };
    for (index, mut next) in std::mem::take(messages).into_iter().enumerate() {
        if index < end && has_text_beside_calls(&next) {
            messages.push(message("assistant", &take_content(&mut next)));
        }
        messages.push(next);
    }
}

pub(super) fn content_into_reasoning(message: &mut Json) {
    if has_text_beside_calls(message) && !text(message, REASONING_KEYS[0]).is_empty() {
        let content = take_content(message);
        REASONING_KEYS.iter().for_each(|key| append(message, key, &content));
    }
}

pub(super) fn content_into_result(messages: &mut [Json]) {
    for at in 1..messages.len() {
        if has_text_beside_calls(&messages[at - 1]) && messages[at]["role"] == "tool" {
            let (said, result) = (take_content(&mut messages[at - 1]), take_content(&mut messages[at]));
            messages[at]["content"] = format!("(With this call you said: {said})\n\n{result}").into();
        }
    }
}

pub(super) fn one_each(messages: &mut Vec<Json>) {
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut first) = rest.next() {
        if first["tool_calls"].get(1).is_none() {
            messages.push(first);
            continue;
        }
        let mut results = Vec::from_iter(std::iter::from_fn(|| rest.next_if(|next| next["role"] == "tool")).map(Some));
        // Reversed, so that of equal ids the first is popped first.
        let mut places = HashMap::<String, Vec<usize>>::new();
        for (at, result) in results.iter().flatten().enumerate().collect::<Vec<_>>().into_iter().rev() {
            places.entry(text(result, "tool_call_id").into()).or_default().push(at);
        }
        for call in Vec::from_iter(calls_of(&mut first).map(Json::take)) {
            let result = places.get_mut(text(&call, "id")).and_then(Vec::pop).and_then(|at| results[at].take());
            let mut turn = std::mem::replace(&mut first, message("assistant", ""));
            turn["tool_calls"] = json!([call]);
            messages.extend([turn].into_iter().chain(result));
        }
        messages.extend(results.into_iter().flatten());
    }
}

/// `new_id` gets the call's number in the conversation, and its function's name.
pub(super) fn rename_ids(messages: &mut [Json], new_id: fn(usize, &str) -> String) {
    let (mut new_ids, mut count) = (HashMap::new(), 0);
    for message in messages {
        for call in calls_of(message) {
            let id = new_id(count, text(&call["function"], "name"));
            new_ids.insert(std::mem::replace(&mut call["id"], id.as_str().into()), id);
            count += 1;
        }
        if let Some(id) = new_ids.get(&message["tool_call_id"]) {
            message["tool_call_id"] = id.as_str().into();
        }
    }
}

/// In the form that the reader of replies takes from any model.
pub(super) fn as_text(message: &mut Json) {
    for call in remove(message, "tool_calls").as_array().into_iter().flatten() {
        append(message, "content", &format!("<tool_call>\n{}\n</tool_call>", call["function"]));
    }
}

pub(super) fn arguments_as_string(message: &mut Json) {
    for arguments in calls_of(message).filter_map(|call| call.pointer_mut("/function/arguments")) {
        *arguments = arguments.to_string().into();
    }
}

pub(super) fn null_beside(message: &mut Json) {
    if has_calls(message) && !has_text_beside_calls(message) {
        message["content"] = Json::Null;
    }
}
