//! Small conversations that find out what a template accepts.

use serde_json::{Value as Json, json};

use super::repair::Repair::{self, *};
use super::repair::Repairs;
use super::trial::{self, Verdict};
use crate::{Conversation, Template};

/// A conversation, in the letters of [`messages`], and what may make a template show all of it, mildest first.
/// Each is tried with the repairs that those before it needed.
const PROBES: [(&str, &[&[Repair]]); 26] = [
    ("u", &[&[ContentAsParts], &[SystemFirst], &[ToolsAsVariable]]),
    ("s u", &[&[SystemAsUser]]),
    ("d u", &[&[DeveloperAsSystem]]),
    ("u a u", &[&[FillReasoning]]),
    ("u u", &[&[JoinRepeats]]),
    ("u a a u", &[&[JoinRepeats]]),
    ("a u", &[&[UserFirst]]),
    ("s", &[&[UserFirst]]),
    ("u e u", &[&[DropEmpty], &[DropEmpty, JoinRepeats]]),
    ("u ra u", &[&[DropReasoning]]),
    ("s s u", &[&[JoinSystems]]),
    ("u a s u", &[&[LateSystemAsUser], &[LateSystemAsUser, JoinRepeats]]),
    ("u a d u", &[&[DeveloperAsSystem]]),
    ("T u", &[&[FillTools], &[ToolsOnSystem], &[ToolsAsText]]),
    ("T u c t a u", CALL_FORMS),
    ("T u c t", CALL_FORMS),
    ("T u c t c t", &[&[CallsAsText], &[CallsAsText, ResultsAsUser]]),
    ("T u cc t t a u", &[&[OneCallEach], &[CallsAsText, ResultsAsUser, JoinRepeats]]),
    ("T u c t u", &[&[AnswerAfterResults]]),
    ("T u rc t", &[&[DropReasoning]]),
    ("T u ac t", &[&[ContentBeforeCalls], &[ContentIntoResult]]),
    ("T u rac t", &[&[ContentIntoReasoning], &[ContentBeforeCalls]]),
    ("T u ac t a u", &[&[ContentBeforePastCalls], &[ContentIntoResult]]),
    ("T u a c t", &[&[JoinRepeats]]),
    ("T s u c t s", &[&[LateSystemAsUser], &[LateSystemAsUser, AnswerAfterResults]]),
    ("T s a u", &[&[UserFirst]]),
];
const CALL_FORMS: &[&[Repair]] = &[
    &[ShortIds],
    &[NamingIds],
    &[ArgumentsAsString],
    &[NullBesideCalls],
    &[ArgumentsAsString, NullBesideCalls],
    &[CallsAsText],
    &[ResultsAsUser],
    &[CallsAsText, ResultsAsUser],
];

pub(super) fn user() -> Json {
    json!({"role": "user", "content": "text"})
}

/// `T` offers a tool. Each other word is a message: `s`ystem, `d`eveloper, `u`ser, a `t`ool's result, or the
/// assistant's with `r`easoning, an `a`nswer, `c`alls or, as `e`, nothing.
fn messages(letters: &str) -> Conversation {
    let (mut conversation, mut calls, mut results) = (Conversation::default(), 0, 0);
    let next_id = |count: &mut usize| format!("call_number_{}", std::mem::replace(count, *count + 1));
    for word in letters.split(' ') {
        let message = match word {
            "T" => {
                let properties = json!({"key": {"type": "string", "description": "text"}});
                let parameters = json!({"type": "object", "properties": properties, "required": ["key"]});
                let function = json!({"name": "find", "description": "text", "parameters": parameters});
                conversation.tools.push(json!({"type": "function", "function": function}));
                continue;
            }
            "s" => json!({"role": "system", "content": "text"}),
            "d" => json!({"role": "developer", "content": "text"}),
            "u" => user(),
            "t" => json!({"role": "tool", "content": "text", "name": "find", "tool_call_id": next_id(&mut results)}),
            _ => {
                let mut message = json!({"role": "assistant", "content": if word.contains('a') { "text" } else { "" }});
                if word.contains('r') {
                    (message["reasoning_content"], message["thinking"]) = ("text".into(), "text".into());
                }
                if word.contains('c') {
                    let function = json!({"name": "find", "arguments": {"key": "text"}});
                    let call = |_| json!({"id": next_id(&mut calls), "type": "function", "function": function});
                    message["tool_calls"] = word.matches('c').map(call).collect();
                }
                message
            }
        };
        conversation.messages.push(message);
    }
    conversation
}

pub(super) fn needed_repairs(template: &Template) -> Repairs {
    let mut needed = Repairs::default();
    for (letters, remedies) in PROBES {
        let probe = messages(letters);
        for remedy in [&[][..]].iter().chain(remedies) {
            match trial::run(template, &probe, &needed.with(*remedy)) {
                Ok(Verdict::Whole) => {
                    needed = needed.with(*remedy);
                    break;
                }
                Ok(Verdict::LosesText | Verdict::Refused) => {}
                // Each further probe would take as long.
                Err(_) => return needed,
            }
        }
    }
    needed
}
