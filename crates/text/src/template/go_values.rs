//! Messages and tools as Ollama hands them to a Go template, and as Go writes them in JSON.

use gotmpl::Value;
use serde_json::{Map, Value as Json, json};

/// A struct's field that holds its JSON, whose keys have another spelling and order. No template can name it.
const AS_JSON: &str = "\0";
/// The keys that Ollama's types know, in their order. Others follow here, where Ollama drops them.
const PARAMETER_KEYS: [&str; 5] = ["type", "$defs", "items", "required", "properties"];
const PROPERTY_KEYS: [&str; 7] = ["anyOf", "type", "items", "description", "enum", "properties", "required"];

pub(super) fn text(text: &str) -> Value {
    Value::String(text.into())
}

pub(super) fn record<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let mut map = std::collections::BTreeMap::new();
    map.extend(fields.into_iter().map(|(name, value)| (name.into(), value)));
    Value::Map(map.into())
}

fn structure<const N: usize>(json: &Json, fields: [(&str, Value); N]) -> Value {
    record(fields.into_iter().chain([(AS_JSON, text(&escaped(json)))]))
}

fn string(json: &Json) -> Value {
    text(json.as_str().unwrap_or_default())
}

fn list(json: &Json, item: impl Fn(&Json) -> Value) -> Value {
    Value::List(json.as_array().into_iter().flatten().map(item).collect())
}

fn map(json: &Json, item: impl Fn(&Json) -> Value) -> Value {
    record(json.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), item(value))))
}

fn plain(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => number.as_i64().map_or(Value::Float(number.as_f64().unwrap_or_default()), Value::Int),
        Json::String(_) => string(json),
        Json::Array(_) => list(json, plain),
        Json::Object(_) => map(json, plain),
    }
}

fn ordered(schema: &Json, keys: &[&str]) -> Json {
    let mut fields = Vec::from_iter(schema.as_object().cloned().unwrap_or_default());
    fields.sort_by_key(|(key, _)| keys.iter().position(|known| known == key).unwrap_or(keys.len()));
    let mut fields = Map::from_iter(fields);
    if let Some(Json::Object(properties)) = fields.get_mut("properties") {
        properties.values_mut().for_each(|property| *property = ordered(property, &PROPERTY_KEYS));
        properties.sort_keys();
    }
    fields.into()
}

fn property(schema: &Json) -> Value {
    let fields = [
        ("AnyOf", list(&schema["anyOf"], property)),
        ("Type", if schema["type"].is_array() { plain(&schema["type"]) } else { string(&schema["type"]) }),
        ("Items", plain(&schema["items"])),
        ("Description", string(&schema["description"])),
        ("Enum", list(&schema["enum"], plain)),
        ("Properties", map(&schema["properties"], property)),
        ("Required", list(&schema["required"], plain)),
    ];
    structure(schema, fields)
}

pub(super) fn tool(tool: &Json) -> Value {
    let given = &tool["function"];
    let schema = ordered(&given["parameters"], &PARAMETER_KEYS);
    let description = given["description"].as_str().unwrap_or_default();
    let function = json!({"name": given["name"], "description": description, "parameters": schema});
    let fields =
        [("Name", string(&given["name"])), ("Description", text(description)), ("Parameters", property(&schema))];
    let whole = json!({"type": "function", "function": function});
    structure(&whole, [("Type", text("function")), ("Function", structure(&function, fields))])
}

pub(super) fn message(message: &Json) -> Value {
    let call = |call: &Json| {
        let Json::Object(function) = &call["function"] else { return Value::Nil };
        let [name, arguments] = ["name", "arguments"].map(|key| function.get(key).unwrap_or(&Json::Null));
        let function = structure(&call["function"], [("Name", string(name)), ("Arguments", map(arguments, plain))]);
        structure(call, [("ID", string(&call["id"])), ("Function", function)])
    };
    record([
        ("Role", string(&message["role"])),
        ("Content", string(&message["content"])),
        ("Thinking", string(&message["thinking"])),
        ("ToolCalls", list(&message["tool_calls"], call)),
        ("ToolName", string(&message["name"])),
        ("ToolCallID", string(&message["tool_call_id"])),
    ])
}

/// Go's encoder makes its JSON safe inside HTML.
fn escaped(json: &Json) -> String {
    json.to_string().replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026")
}

pub(super) fn marshal(value: &Value) -> String {
    match value {
        Value::Map(fields) => match fields.get(AS_JSON).and_then(Value::as_str) {
            Some(json) => json.into(),
            None => {
                let field =
                    |(key, value): (&std::sync::Arc<str>, _)| format!("{}:{}", escaped(&json!(**key)), marshal(value));
                format!("{{{}}}", Vec::from_iter(fields.iter().map(field)).join(","))
            }
        },
        Value::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(marshal)).join(",")),
        Value::String(text) => escaped(&json!(**text)),
        Value::Nil | Value::Function(_) => "null".into(),
        scalar => scalar.to_string(),
    }
}

/// What an action writes for a value.
pub(super) fn printed(value: &Value) -> Value {
    match value {
        Value::Map(_) => text(&marshal(value)),
        Value::List(items) if matches!(items.first(), Some(Value::Map(_))) => text(&marshal(value)),
        other => other.clone(),
    }
}

pub(super) fn typescript_type(property: &Value) -> String {
    let Value::Map(fields) = property else { return "any".into() };
    let named = |kind: &Value| match kind.as_str().unwrap_or_default() {
        same @ ("string" | "number" | "boolean" | "null") => same.to_owned(),
        "integer" => "number".into(),
        "array" => "any[]".into(),
        "object" => "Record<string, any>".into(),
        _ => "any".into(),
    };
    match (fields.get("AnyOf"), fields.get("Type")) {
        (Some(Value::List(options)), _) if !options.is_empty() => {
            Vec::from_iter(options.iter().map(typescript_type)).join(" | ")
        }
        (_, Some(Value::List(kinds))) => Vec::from_iter(kinds.iter().map(named)).join(" | "),
        (_, kind) => named(kind.unwrap_or(&Value::Nil)),
    }
}
