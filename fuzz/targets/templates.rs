//! A Go template and, after a zero byte, tools as JSON. Both go through probing, fitting and rendering.
#![no_main]

use serde_json::{Value, json};
use vkinfer_text::{ChatFormat, Conversation, Language};

/// It takes only plain schemas, so that the tools get every repair.
const STRICT: &str = include_str!("../../crates/text/src/template/builtin/gpt-oss.jinja");

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (source, parameters) = text.split_once('\0').unwrap_or((text, "{}"));
    let parameters: Value = serde_json::from_str(parameters).unwrap_or_default();
    let call = json!({"id": "1", "function": {"name": "f", "arguments": {"a": parameters}}});
    let messages = vec![
        json!({"role": "assistant", "content": "a", "tool_calls": [call, call]}),
        json!({"role": "tool", "content": "b", "tool_call_id": "1", "name": "f"}),
        json!({"role": "system", "content": "c"}),
    ];
    let tools = vec![json!({"function": {"name": "f", "parameters": parameters}})];
    let conversation = Conversation { messages, tools, ..Conversation::default() };
    let format = if source.is_empty() {
        ChatFormat::new(STRICT, Language::Jinja)
    } else {
        ChatFormat::new(source, Language::Go)
    };
    let _ = format.fit(conversation).and_then(|fitted| format.template()?.render(&fitted, ["", ""], true));
});
