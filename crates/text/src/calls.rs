//! Reads calls to tools, in the forms that the supported families write.

use serde_json::{Map, Value as Json};

/// What starts a call: in Qwen and Granite 4, Mistral, Granite 3 and Phi-4, Gemma 4, and Qwen when it skips the first.
pub const CALL_MARKS: [&str; 5] = ["<tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|tool_call>", FUNCTION];
const BETWEEN_CALLS: [&str; 4] = ["</tool_call>", "<tool_call|>", "<|/tool_call|>", ";"];
const FUNCTION: &str = "<function=";
const GEMMA_QUOTE: &str = "<|\"|>";
const MAX_NESTING: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub name: String,
    pub arguments: Map<String, Json>,
}

/// A value, and the text after it.
type Read<'a, T> = Option<(T, &'a str)>;

/// The calls that a text starts with, and the rest of it. With `name`, the text is that function's arguments.
pub(crate) fn read<'a>(mut text: &'a str, name: Option<&str>, tools: &[Json]) -> (Vec<Call>, &'a str) {
    let (mut calls, is_offered) = (Vec::new(), |call: &Call| tool(tools, &call.name).is_some());
    loop {
        let next = match name.filter(|_| calls.is_empty()) {
            Some(name) => json(text).and_then(|(arguments, rest)| Some((vec![call(name, arguments)?], rest))),
            None => next_calls(text, tools),
        };
        let Some((more, rest)) = next.filter(|(more, _)| !more.is_empty() && more.iter().all(is_offered)) else {
            return (calls, text);
        };
        calls.extend(more);
        text = skip(rest, &BETWEEN_CALLS);
    }
}

fn tool<'a>(tools: &'a [Json], name: &str) -> Option<&'a Json> {
    tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name)
}

fn skip<'a>(mut text: &'a str, marks: &[&str]) -> &'a str {
    while let Some(rest) = marks.iter().find_map(|mark| text.trim_start().strip_prefix(mark)) {
        text = rest;
    }
    text.trim_start()
}

fn json(text: &str) -> Read<'_, Json> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

fn call(name: &str, arguments: Json) -> Option<Call> {
    let arguments = match arguments {
        Json::Object(arguments) => arguments,
        Json::String(text) => serde_json::from_str(&text).ok()?,
        _ => return None,
    };
    Some(Call { name: name.trim().into(), arguments })
}

fn next_calls<'a>(text: &'a str, tools: &[Json]) -> Read<'a, Vec<Call>> {
    let text = skip(text, &CALL_MARKS[..CALL_MARKS.len() - 1]);
    let (call, rest) = if text.starts_with(['{', '[']) {
        let (value, rest) = json(text)?;
        let named =
            |item: &Json| call(item["name"].as_str()?, item.get("arguments").or(item.get("parameters"))?.clone());
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        return Some((items.iter().map(named).collect::<Option<_>>()?, rest));
    } else if let Some(text) = text.strip_prefix(FUNCTION) {
        tagged(text, tools)?
    } else if let Some(text) = text.strip_prefix("call:") {
        let (name, arguments) = text.split_at(text.find('{')?);
        let (arguments, rest) = gemma_value(arguments, 0)?;
        (call(name, arguments)?, rest)
    } else {
        let (head, arguments) = text.split_once("[ARGS]")?;
        let (arguments, rest) = json(arguments)?;
        (call(head.split("[CALL_ID]").next()?, arguments)?, rest)
    };
    Some((vec![call], rest))
}

/// Qwen 3.5's `NAME><parameter=KEY>VALUE</parameter></function>`. Only the tool's schema tells 12 from "12".
fn tagged<'a>(text: &'a str, tools: &[Json]) -> Read<'a, Call> {
    let ((name, mut text), mut arguments) = (text.split_once('>')?, Map::new());
    let properties = &tool(tools, name)?["parameters"]["properties"];
    while let Some(parameter) = text.trim_start().strip_prefix("<parameter=") {
        let (key, rest) = parameter.split_once('>')?;
        let (value, rest) = rest.split_once("</parameter>")?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        let typed = literal(value).filter(|typed| may_be(&properties[key], typed));
        arguments.insert(key.into(), typed.unwrap_or_else(|| value.into()));
        text = rest;
    }
    Some((Call { name: name.into(), arguments }, text.trim_start().strip_prefix("</function>")?))
}

/// Whether a parameter that reads as this value is that, rather than the string which spells it.
fn may_be(schema: &Json, value: &Json) -> bool {
    let options = || ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten().chain([schema]);
    let allows = |kind: &str| {
        options().any(|option| {
            option["type"] == kind || option["type"].as_array().is_some_and(|all| all.contains(&kind.into()))
        })
    };
    !allows("string") || value.is_null() && allows("null")
}

/// JSON, or Python's spelling of its words.
fn literal(text: &str) -> Option<Json> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Json::Null),
        text => serde_json::from_str(text).ok(),
    }
}

/// Like JSON, but with bare keys, and with strings between tokens of their own and unescaped.
fn gemma_value(text: &str, depth: usize) -> Read<'_, Json> {
    let text = Some(text.trim_start()).filter(|_| depth < MAX_NESTING)?;
    if let Some(quoted) = text.strip_prefix(GEMMA_QUOTE) {
        return quoted.split_once(GEMMA_QUOTE).map(|(string, rest)| (string.into(), rest));
    }
    if !text.starts_with(['{', '[']) {
        let (word, rest) = text.split_at(text.find([',', '}', ']'])?);
        return Some((literal(word)?, rest));
    }
    let (is_object, mut rest, mut entries) = (text.starts_with('{'), &text[1..], Vec::new());
    loop {
        rest = skip(rest, &[","]);
        if let Some(rest) = rest.strip_prefix(if is_object { '}' } else { ']' }) {
            let values = |entries: Vec<(_, Json)>| entries.into_iter().map(|(_, value)| value).collect();
            return Some((if is_object { entries.into_iter().collect() } else { values(entries) }, rest));
        }
        let (key, value) = if is_object { rest.split_once(':')? } else { ("", rest) };
        let (value, after) = gemma_value(value, depth + 1)?;
        entries.push((key.replace(GEMMA_QUOTE, "").trim().to_owned(), value));
        rest = after;
    }
}
