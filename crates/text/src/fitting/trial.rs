//! Renders a conversation with a numbered marker in place of each text, to see whether the template shows them all.

use serde_json::Value as Json;

use super::repair::Repairs;
use crate::error::{Error, Result};
use crate::{Conversation, Template};

/// Letters alone, which no template escapes or trims.
const MARKER: (&str, &str) = ("Zq", "qZ");

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Verdict {
    Refused,
    LosesText,
    Whole,
}

#[derive(Default)]
struct Markers {
    count: usize,
}

impl Markers {
    /// The texts share one marker, so showing any is enough. Blank ones stay, since templates treat them differently.
    fn mark<'a>(&mut self, texts: impl IntoIterator<Item = &'a mut Json>) {
        let marker = format!("{}{}{}", MARKER.0, self.count, MARKER.1);
        let texts = texts.into_iter().filter(|text| text.as_str().is_some_and(|text| !text.trim().is_empty()));
        self.count += texts.map(|text| *text = marker.as_str().into()).count().min(1);
    }

    /// Reasoning gets none, because templates drop it on purpose.
    fn mark_message(&mut self, message: &mut Json) {
        self.mark(message.get_mut("content"));
        for call in message.get_mut("tool_calls").and_then(Json::as_array_mut).into_iter().flatten() {
            self.mark(call.pointer_mut("/function/name"));
            let arguments = call.pointer_mut("/function/arguments").and_then(Json::as_object_mut);
            self.mark(arguments.into_iter().flat_map(|arguments| arguments.values_mut()));
        }
    }

    fn mark_tool(&mut self, tool: &mut Json) {
        let fields = tool.get_mut("function").and_then(Json::as_object_mut).into_iter().flatten();
        self.mark(fields.filter(|(key, _)| ["name", "description"].contains(&key.as_str())).map(|(_, text)| text));
    }

    fn are_all_in(&self, prompt: &str) -> bool {
        let mut is_shown = vec![false; self.count];
        let numbers = prompt.split(MARKER.0).filter_map(|rest| rest.split_once(MARKER.1)?.0.parse::<usize>().ok());
        numbers.filter(|&number| number < self.count).for_each(|number| is_shown[number] = true);
        !is_shown.contains(&false)
    }
}

pub(super) fn run(template: &Template, conversation: &Conversation, repairs: &Repairs) -> Result<Verdict> {
    let (mut marked, mut markers) = (conversation.clone(), Markers::default());
    marked.messages.iter_mut().for_each(|message| markers.mark_message(message));
    // Some templates list the tools only while the user's message is the last, on purpose.
    let last_question = marked.messages.iter().rposition(|message| message["role"] == "user");
    if last_question.is_none_or(|at| at + 1 == marked.messages.len()) {
        marked.tools.iter_mut().for_each(|tool| markers.mark_tool(tool));
    }
    match template.render(&repairs.apply(marked), ["<s>", "</s>"], !conversation.continues) {
        Ok(prompt) => Ok(if markers.are_all_in(&prompt) { Verdict::Whole } else { Verdict::LosesText }),
        Err(error @ Error::Runaway(_)) => Err(error),
        Err(_) => Ok(Verdict::Refused),
    }
}
