//! Repairs to the tools that are offered.

use serde_json::{Map, Value as Json, json};

use super::roles::{append, system};
use crate::schema::{constants, declared_kinds, kind_of, variants};

/// A schema that refers to itself is written out this deep, and with no more than so many parts.
const MAX_PLAIN_DEPTH: usize = 6;
const MAX_PLAIN_PARTS: usize = 512;
/// What a plain schema expresses itself, or what tells the model nothing.
const EXPRESSED_KEYS: [&str; 14] = [
    "type",
    "description",
    "properties",
    "required",
    "items",
    "$ref",
    "$defs",
    "definitions",
    "anyOf",
    "oneOf",
    "allOf",
    "$schema",
    "title",
    "additionalProperties",
];

pub(super) fn fill(tool: &mut Json) {
    let or_default = |parent: &mut Json, key: &str, default: Json| {
        if kind_of(&parent[key]) != kind_of(&default) {
            parent[key] = default;
        }
    };
    or_default(tool, "type", "function".into());
    or_default(tool, "function", json!({}));
    let function = &mut tool["function"];
    or_default(function, "description", "".into());
    or_default(function, "parameters", json!({}));
    for (key, default) in [("type", "object".into()), ("properties", json!({})), ("required", json!([]))] {
        or_default(&mut function["parameters"], key, default);
    }
}

/// For a tool that has been through [`fill`].
pub(super) fn make_plain(tool: &mut Json) {
    let (root, mut parts_left) = (tool["function"]["parameters"].take(), MAX_PLAIN_PARTS);
    tool["function"]["parameters"] = plain(&root, &root, 0, &mut parts_left);
}

fn plain(schema: &Json, root: &Json, depth: usize, parts_left: &mut usize) -> Json {
    *parts_left = parts_left.saturating_sub(1);
    // The arguments themselves are always listed.
    let may_descend = depth == 0 || depth < MAX_PLAIN_DEPTH && *parts_left > 0;
    let all = variants(schema, root);
    let mut kinds = Vec::new();
    for kind in
        all.iter().flat_map(|variant| declared_kinds(variant).into_iter().chain(constants(variant).map(kind_of)))
    {
        kinds.extend((!kinds.contains(&kind)).then_some(kind));
    }
    let kind = kinds.iter().copied().find(|&kind| kind != "null").unwrap_or("string");
    let mut plain_schema = json!({"type": kind, "description": ""});
    let mut others = Map::from_iter((kinds.len() > 1).then(|| ("type".into(), json!(kinds))));
    for (key, value) in all.iter().filter_map(|variant| variant.as_object()).flatten() {
        match (key.as_str(), value) {
            ("description", Json::String(text)) => append(&mut plain_schema, "description", text),
            ("enum", Json::Array(words)) if all.len() == 1 && words.iter().all(Json::is_string) => {
                plain_schema["enum"] = value.clone()
            }
            _ if !EXPRESSED_KEYS.contains(&key.as_str()) => _ = others.entry(key).or_insert_with(|| value.clone()),
            _ => {}
        }
    }
    if !others.is_empty() {
        let described =
            format!("{} {}", plain_schema["description"].as_str().unwrap_or_default(), Json::Object(others));
        plain_schema["description"] = described.trim_start().into();
    }
    if kind == "object" {
        let listed =
            all.iter().filter_map(|variant| variant["properties"].as_object()).flatten().filter(|_| may_descend);
        let properties =
            Map::from_iter(listed.map(|(name, inner)| (name.clone(), plain(inner, root, depth + 1, parts_left))));
        let required = all.iter().filter_map(|variant| variant["required"].as_array()).find(|names| !names.is_empty());
        let is_listed = |name: &&Json| name.as_str().is_some_and(|name| properties.contains_key(name));
        plain_schema["required"] = required.into_iter().flatten().filter(is_listed).cloned().collect();
        plain_schema["properties"] = properties.into();
    } else if kind == "array" {
        let items = all.iter().map(|variant| &variant["items"]).find(|items| may_descend && items.is_object());
        plain_schema["items"] = plain(items.unwrap_or(&Json::Null), root, depth + 1, parts_left);
    }
    plain_schema
}

pub(super) fn as_text(messages: &mut Vec<Json>, tools: &[Json]) {
    if tools.is_empty() {
        return;
    }
    let listed = String::from_iter(tools.iter().map(|tool| format!("{}\n", tool["function"])));
    let instructions = format!(
        "You can call these tools:\n{listed}\nTo call one, write this, and then wait for its result:\n\
         <tool_call>\n{{\"name\": \"the tool's name\", \"arguments\": {{\"an argument\": \"its value\"}}}}\n</tool_call>"
    );
    append(system(messages), "content", &instructions);
}

fn listed(tools: &[Json]) -> Json {
    Json::from_iter(tools.iter().map(|tool| tool["function"].clone())).to_string().into()
}

pub(super) fn on_system(messages: &mut Vec<Json>, tools: &[Json]) {
    if !tools.is_empty() {
        system(messages)["tools"] = listed(tools);
    }
}

pub(super) fn as_variable(variables: &mut Map<String, Json>, tools: &[Json]) {
    variables.entry("functions").or_insert_with(|| listed(tools));
    variables.entry("datetime").or_insert_with(|| chrono::Local::now().format("%b %d %Y").to_string().into());
}
