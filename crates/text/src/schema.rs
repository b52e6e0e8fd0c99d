//! What a tool's JSON Schema says of its arguments' types.

use serde_json::Value as Json;

/// References may form cycles, and combinations may multiply.
const MAX_VARIANTS: usize = 256;

/// A schema, and all that it refers to or combines. `root` is what `#` means.
pub(crate) fn variants<'a>(schema: &'a Json, root: &'a Json) -> Vec<&'a Json> {
    let (mut all, mut next) = (vec![schema], 0);
    while let Some(&schema) = all.get(next) {
        let target = schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?));
        let combined = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        let room = MAX_VARIANTS - all.len();
        all.extend(target.into_iter().chain(combined).take(room));
        next += 1;
    }
    all
}

/// The name of a value's type. Integers count as numbers.
pub(crate) fn kind_of(value: &Json) -> &str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}

/// The types that one schema names or implies, without following references.
pub(crate) fn declared_kinds(schema: &Json) -> Vec<&str> {
    match &schema["type"] {
        Json::String(kind) => vec![kind],
        Json::Array(kinds) => kinds.iter().filter_map(Json::as_str).collect(),
        _ if schema["properties"].is_object() => vec!["object"],
        _ if schema.get("items").or(schema.get("prefixItems")).is_some() => vec!["array"],
        _ => Vec::new(),
    }
}

pub(crate) fn constants(schema: &Json) -> impl Iterator<Item = &Json> {
    schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"))
}

/// What one argument may be.
#[derive(Default)]
pub(crate) struct Types<'a> {
    /// `string` here means any string.
    kinds: Vec<&'a str>,
    /// The strings that an `enum` or a `const` allows.
    words: Vec<&'a str>,
}

impl<'a> Types<'a> {
    pub fn of_argument(parameters: &'a Json, name: &str) -> Types<'a> {
        let (objects, mut types) = (variants(parameters, parameters), Types::default());
        let listed = Vec::from_iter(objects.iter().filter_map(|object| object["properties"].get(name)));
        let schemas = if listed.is_empty() { vec![&parameters["additionalProperties"]] } else { listed };
        for schema in schemas.into_iter().flat_map(|schema| variants(schema, parameters)) {
            types.words.extend(constants(schema).filter_map(Json::as_str));
            types.kinds.extend(constants(schema).filter(|value| !value.is_string()).map(kind_of));
            if constants(schema).next().is_none() {
                types
                    .kinds
                    .extend(declared_kinds(schema).iter().map(|&kind| if kind == "integer" { "number" } else { kind }));
            }
            types.kinds.extend((schema["nullable"] == true).then_some("null"));
        }
        types
    }

    pub fn allows(&self, kind: &str) -> bool {
        self.kinds.contains(&kind)
    }

    pub fn allows_text(&self, text: &str) -> bool {
        self.allows("string") || self.words.contains(&text)
    }

    pub fn is_unknown(&self) -> bool {
        self.kinds.is_empty() && self.words.is_empty()
    }

    /// Apart from null.
    pub fn is_only_text(&self) -> bool {
        (self.allows("string") || !self.words.is_empty())
            && self.kinds.iter().all(|kind| ["string", "null"].contains(kind))
    }
}
