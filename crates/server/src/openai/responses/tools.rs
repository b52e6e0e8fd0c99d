//! The Responses API's kinds of tool, as the plain functions that templates know.

use std::collections::HashMap;

use serde_json::{Value as Json, json};

use crate::conversation::{check_name, function_tool};
use crate::failure::{Failure, Result};

/// A custom tool takes free text, which the model gives as this one argument.
pub(super) const CUSTOM_INPUT: &str = "input";

/// A tool as its client knows it.
pub(super) struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

#[derive(Default)]
pub(super) struct Tools {
    pub functions: Vec<Json>,
    /// By the name that the model sees.
    pub origins: HashMap<String, Origin>,
}

pub(super) fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .filter(|namespace| !namespace.is_empty())
        .map_or_else(|| name.into(), |namespace| format!("{namespace}__{name}"))
}

impl Tools {
    /// Tools that OpenAI would run itself, such as web search, are left out.
    pub fn add(&mut self, tools: &[Json], namespace: Option<&str>) -> Result<()> {
        for tool in tools {
            let kind = tool["type"].as_str().unwrap_or("function");
            if !["function", "custom", "namespace"].contains(&kind) {
                continue;
            }
            // Some clients keep the shape of the chat route.
            let tool = tool.get("function").unwrap_or(tool);
            let name =
                tool["name"].as_str().ok_or_else(|| Failure::bad(format_args!("a tool of type {kind} has no name")))?;
            let (seen_as, is_custom) = (full_name(namespace, name), kind == "custom");
            check_name(&seen_as)?;
            if kind == "namespace" {
                self.add(tool["tools"].as_array().map_or(&[], Vec::as_slice), Some(name))?;
                continue;
            }
            let parameters = if is_custom { &custom_parameters(&tool["format"]) } else { &tool["parameters"] };
            self.functions.push(function_tool(&seen_as, &tool["description"], parameters));
            self.origins.insert(seen_as, Origin { name: name.into(), namespace: namespace.map(Into::into), is_custom });
        }
        Ok(())
    }
}

fn custom_parameters(format: &Json) -> Json {
    let description = match format["definition"].as_str() {
        Some(grammar) => format!("The tool's whole input, which follows this grammar:\n{grammar}"),
        None => "The tool's whole input".into(),
    };
    json!({"type": "object", "properties": {CUSTOM_INPUT: {"type": "string", "description": description}}, "required": [CUSTOM_INPUT]})
}
