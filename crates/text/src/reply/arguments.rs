//! Writes a call's arguments as a JSON object, each with the type that the tool's schema gives it.

use serde_json::{Map, Value as Json};

use super::syntax::{Member, literal, members, open_string, without_start_of};
use crate::schema::{Types, kind_of};

const PARAMETER: (&str, &str) = ("<parameter=", "</parameter>");
const FUNCTION_ENDS: [&str; 2] = ["</function>", "</tool_call>"];

pub(super) struct Arguments<'a> {
    schema: &'a Json,
    /// Without the closing brace.
    json: String,
}

impl<'a> Arguments<'a> {
    pub fn new(schema: &'a Json) -> Arguments<'a> {
        Arguments { schema, json: "{".into() }
    }

    /// Also says whether it is whole. Only then is it closed, so that part of a call is never valid JSON.
    pub fn finish(self, has_ended: bool) -> (String, bool) {
        let closed = has_ended.then(|| format!("{}}}", self.json));
        match closed.filter(|json| serde_json::from_str::<Map<String, Json>>(json).is_ok()) {
            Some(json) => (json, true),
            None => (self.json, false),
        }
    }

    fn add(&mut self, key: &str, json: &str) {
        let comma = if self.json.len() > 1 { "," } else { "" };
        self.json += &format!("{comma}{}:{json}", Json::from(key));
    }

    /// Reads an object in JSON or in Gemma 4's form. Returns the text after it, if it has ended.
    pub fn read_object<'t>(&mut self, text: &'t str) -> Option<&'t str> {
        let mut all = Vec::new();
        let rest = members(text, &mut all);
        for Member { key, json, is_whole, .. } in all {
            let types = Types::of_argument(self.schema, &key);
            let stays = match json.chars().next() {
                Some('"') => types.allows("string") || types.is_unknown(),
                _ => !types.is_only_text(),
            };
            if stays && !json.is_empty() {
                self.add(&key, &json);
            } else if is_whole {
                self.add(&key, &converted(&json, &types).map_or(json, |value| value.to_string()));
            }
        }
        rest
    }

    /// Reads Qwen 3.5's `<parameter=KEY>VALUE</parameter>…</function>`. Only the schema tells 12 from "12" there.
    pub fn read_tagged<'t>(&mut self, mut text: &'t str) -> Option<&'t str> {
        while let Some(parameter) = text.trim_start().strip_prefix(PARAMETER.0) {
            let (key, rest) = parameter.split_once('>')?;
            let (types, (value, rest)) = (Types::of_argument(self.schema, key), tagged_value(rest));
            match rest {
                Some(_) => self.add(key, &typed(value, &types).to_string()),
                // A shorter one may yet be a null.
                None if types.allows("string") && value.trim().len() > "null".len() => {
                    self.add(key, &open_string(value))
                }
                None => {}
            }
            text = rest?;
        }
        FUNCTION_ENDS.iter().find_map(|end| text.trim_start().strip_prefix(end))
    }
}

/// As much of the value as is certain, and the text after it. An end tag that no other tag follows is part of it.
fn tagged_value(text: &str) -> (&str, Option<&str>) {
    let text = text.strip_prefix('\n').unwrap_or(text);
    let tags = || FUNCTION_ENDS.into_iter().chain([PARAMETER.0]);
    let ending = text.match_indices(PARAMETER.1).find_map(|(at, end)| {
        let rest = text[at + end.len()..].trim_start();
        let has_ended = tags().any(|tag| rest.starts_with(tag));
        (has_ended || tags().any(|tag| tag.starts_with(rest))).then(|| (&text[..at], has_ended.then_some(rest)))
    });
    let (value, rest) = ending.unwrap_or_else(|| (without_start_of(text, PARAMETER.1), None));
    (value.strip_suffix('\n').unwrap_or(value), rest)
}

/// For text that came with no quotes to say whether it is a string.
fn typed(text: &str, types: &Types) -> Json {
    let is_meant = |value: &Json| match value {
        Json::Null if types.allows("null") => true,
        _ => !types.allows_text(text) && !types.is_only_text(),
    };
    literal(text).filter(is_meant).unwrap_or_else(|| text.into())
}

/// A number in quotes, say, or a number where the schema wants a string.
fn converted(json: &str, types: &Types) -> Option<Json> {
    match serde_json::from_str(json).ok()? {
        Json::String(text) => literal(&text).filter(|value| !types.allows_text(&text) && types.allows(kind_of(value))),
        Json::Null => None,
        _ => Some(json.into()),
    }
}
