//! The schema that an answer follows when it must be a tool call.

use serde_json::{Value as Json, json};
use vkinfer_common::Result;

use crate::sampling::{Grammar, Grammars, check_schema};

/// Keywords that give a value its shape, and which can be enforced in any combination.
const SHAPE_KEYWORDS: [&str; 5] = ["type", "required", "enum", "const", "$ref"];

/// Enforces as much of the functions' schemas as it can: all, their shapes, or only that arguments are an object.
pub(crate) fn grammar(grammars: &Grammars, functions: &[&Json]) -> Result<Grammar> {
    let compile = |loosen: fn(&Json) -> Json| {
        let call = |(index, function): (usize, &&Json)| {
            let mut arguments = match &function["parameters"] {
                schema @ Json::Object(_) => rebased(&loosen(schema), &format!("/anyOf/{index}/properties/arguments")),
                _ => json!({"additionalProperties": false}),
            };
            arguments["type"] = "object".into();
            let properties = json!({"name": {"const": function["name"]}, "arguments": arguments});
            json!({"type": "object", "properties": properties, "required": ["name", "arguments"], "additionalProperties": false})
        };
        let calls = Vec::from_iter(functions.iter().enumerate().map(call));
        grammars.compile_leniently(&check_schema(json!({"anyOf": calls}))?)
    };
    compile(Json::clone).or_else(|_| compile(shape)).or_else(|_| compile(|_| json!({})))
}

fn shape(schema: &Json) -> Json {
    let Json::Object(fields) = schema else { return schema.clone() };
    let field = |(key, value): (&String, &Json)| {
        let kept = match (key.as_str(), value) {
            ("$ref", Json::String(target)) if !target.starts_with('#') => return None,
            (key, _) if SHAPE_KEYWORDS.contains(&key) => value.clone(),
            ("items" | "additionalProperties", Json::Object(_) | Json::Bool(_)) => shape(value),
            ("anyOf" | "oneOf", Json::Array(options)) => options.iter().map(shape).collect(),
            ("properties" | "$defs" | "definitions", Json::Object(named)) => {
                Json::Object(named.iter().map(|(name, inner)| (name.clone(), shape(inner))).collect())
            }
            _ => return None,
        };
        Some((key.clone(), kept))
    };
    Json::Object(fields.iter().filter_map(field).collect())
}

/// A schema as it must be written at this place inside another, for its references to itself to hold.
fn rebased(schema: &Json, place: &str) -> Json {
    let field = |(key, value): (&String, &Json)| match value.as_str().and_then(|target| target.strip_prefix('#')) {
        Some(target) if key == "$ref" => (key.clone(), format!("#{place}{target}").into()),
        _ => (key.clone(), rebased(value, place)),
    };
    match schema {
        Json::Array(items) => items.iter().map(|item| rebased(item, place)).collect(),
        Json::Object(fields) => Json::Object(fields.iter().map(field).collect()),
        other => other.clone(),
    }
}
