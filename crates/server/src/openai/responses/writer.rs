//! A response of the Responses API, whole or as server-sent events.

use serde_json::{Value as Json, json};
use vkinfer::Completion;

use super::tools::{CUSTOM_INPUT, Tools};
use crate::blocks::{Block, Blocks, Change, Kind};
use crate::streaming::{Event, named_sse};
use crate::wire::{merged, random_id, was_cut};

pub(super) struct Writer {
    /// All of the response but its status, output and usage.
    head: Json,
    tools: Tools,
    /// Clients that ask for a summary show nothing else, so they get the reasoning in its place.
    reasons_in_summary: bool,
    blocks: Blocks,
    /// Items are named after it.
    id: String,
    is_cut: bool,
    events_sent: usize,
}

/// How a block of text is sent: the field of its item, the index in events, and the names of two kinds of event.
struct TextForm {
    field: &'static str,
    index: &'static str,
    part_event: &'static str,
    text_event: &'static str,
    part_type: &'static str,
}

const ANSWER: TextForm = TextForm {
    field: "content",
    index: "content_index",
    part_event: "content_part",
    text_event: "output_text",
    part_type: "output_text",
};
const REASONING: TextForm = TextForm { text_event: "reasoning_text", part_type: "reasoning_text", ..ANSWER };
const SUMMARY: TextForm = TextForm {
    field: "summary",
    index: "summary_index",
    part_event: "reasoning_summary_part",
    text_event: "reasoning_summary_text",
    part_type: "summary_text",
};

impl TextForm {
    fn part(&self, text: &str) -> Json {
        let more =
            if self.part_type == ANSWER.part_type { json!({"annotations": [], "logprobs": []}) } else { json!({}) };
        merged(json!({"type": self.part_type, "text": text}), more)
    }
}

fn usage(completion: &Completion) -> Json {
    let (read, written) = (completion.prompt_tokens, completion.tokens.len());
    json!({
        "input_tokens": read, "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": written, "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        "total_tokens": read + written,
    })
}

fn custom_input(arguments: &str) -> String {
    let parsed: Json = serde_json::from_str(arguments).unwrap_or_default();
    parsed[CUSTOM_INPUT].as_str().unwrap_or(arguments).into()
}

impl Writer {
    pub fn new(echo: Json, tools: Tools, reasons_in_summary: bool) -> Writer {
        let id = random_id("");
        let head = json!({
            "id": format!("resp_{id}"), "object": "response", "created_at": jiff::Timestamp::now().as_second(),
            "error": null, "incomplete_details": null,
        });
        Writer {
            head: merged(head, echo),
            tools,
            reasons_in_summary,
            blocks: Blocks::default(),
            id,
            is_cut: false,
            events_sent: 0,
        }
    }

    pub fn whole(mut self, model: String, completion: &Completion) -> Json {
        (self.head["model"], self.blocks, self.is_cut) = (model.into(), Blocks::of(completion), was_cut(completion));
        self.ended(completion)
    }

    pub fn write(&mut self, event: Event<()>) -> String {
        if let Event::Started(start) = &event {
            self.head["model"] = start.model.as_str().into();
        }
        let mut events = Vec::from_iter((self.events_sent == 0).then(|| self.progress("created")));
        match event {
            // Codex counts only events as signs of life, and not comments.
            Event::Started(_) | Event::Idle => events.push(self.progress("in_progress")),
            Event::Piece(_, piece) => {
                let changes = self.blocks.push(&piece);
                events.extend(changes.into_iter().flat_map(|change| self.events(change)));
            }
            Event::Done(_, completion) => {
                self.is_cut = was_cut(&completion);
                events.extend(self.blocks.close_last().into_iter().flat_map(|change| self.events(change)));
                events.push((
                    if self.is_cut { "incomplete" } else { "completed" }.into(),
                    json!({"response": self.ended(&completion)}),
                ));
            }
            Event::Failed(failure) => {
                let error = json!({"code": failure.code_for_responses(), "message": failure.message});
                events.push((
                    "failed".into(),
                    json!({"response": merged(self.response("failed"), json!({"error": error}))}),
                ));
            }
        }
        let numbered = |(name, fields): (String, Json)| {
            self.events_sent += 1;
            named_sse(&merged(
                json!({"type": format!("response.{name}"), "sequence_number": self.events_sent - 1}),
                fields,
            ))
        };
        events.into_iter().map(numbered).collect()
    }

    fn response(&self, status: &str) -> Json {
        merged(self.head.clone(), json!({"status": status, "output": [], "usage": null}))
    }

    fn progress(&self, name: &str) -> (String, Json) {
        (name.into(), json!({"response": self.response("in_progress")}))
    }

    fn ended(&self, completion: &Completion) -> Json {
        let output = Json::from_iter((0..self.blocks.all.len()).map(|index| self.item(index, true)));
        let details = self.is_cut.then(|| json!({"reason": "max_output_tokens"}));
        let status = if self.is_cut { "incomplete" } else { "completed" };
        merged(
            self.response(status),
            json!({"output": output, "usage": usage(completion), "incomplete_details": details}),
        )
    }

    fn is_custom(&self, name: &str) -> bool {
        self.tools.origins.get(name).is_some_and(|origin| origin.is_custom)
    }

    fn text_form(&self, kind: &Kind) -> &'static TextForm {
        match kind {
            Kind::Reasoning if self.reasons_in_summary => &SUMMARY,
            Kind::Reasoning => &REASONING,
            _ => &ANSWER,
        }
    }

    fn item_id(&self, index: usize) -> String {
        let prefix = match &self.blocks.all[index].kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { name, .. } if self.is_custom(name) => "ctc",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{}{index}", self.id)
    }

    /// Empty until it is done.
    fn item(&self, index: usize, is_done: bool) -> Json {
        let Block { kind, text } = &self.blocks.all[index];
        let (text, form) = (if is_done { text.as_str() } else { "" }, self.text_form(kind));
        let parts = json!({form.field: Vec::from_iter(is_done.then(|| form.part(text)))});
        let is_last_of_cut = self.is_cut && index + 1 == self.blocks.all.len();
        let (fields, is_incomplete) = match kind {
            Kind::Reasoning => (merged(json!({"type": "reasoning", "summary": []}), parts), is_last_of_cut),
            Kind::Text => (merged(json!({"type": "message", "role": "assistant"}), parts), is_last_of_cut),
            Kind::Call { id, name } => {
                let mut call = match self.is_custom(name) {
                    true => json!({"type": "custom_tool_call", "call_id": id, "input": custom_input(text)}),
                    false => json!({"type": "function_call", "call_id": id, "arguments": text}),
                };
                let origin = self.tools.origins.get(name);
                call["name"] = origin.map_or(name, |origin| &origin.name).as_str().into();
                if let Some(namespace) = origin.and_then(|origin| origin.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                (call, serde_json::from_str::<serde::de::IgnoredAny>(text).is_err())
            }
        };
        let status = match (is_done, is_incomplete) {
            (false, _) => "in_progress",
            (true, true) => "incomplete",
            (true, false) => "completed",
        };
        merged(json!({"id": self.item_id(index), "status": status}), fields)
    }

    /// Each with its name after `response.`.
    fn events(&self, (index, change): (usize, Change)) -> Vec<(String, Json)> {
        let Block { kind, text } = &self.blocks.all[index];
        let inner = match kind {
            Kind::Call { name, .. } => self.call_events(name, text, &change),
            _ => self.text_events(self.text_form(kind), text, &change),
        };
        let place = json!({"item_id": self.item_id(index), "output_index": index});
        let mut events = Vec::from_iter(inner.into_iter().map(|(name, fields)| (name, merged(place.clone(), fields))));
        let of_item =
            |name: &str, is_done| (name.into(), json!({"output_index": index, "item": self.item(index, is_done)}));
        match change {
            Change::Opened => events.insert(0, of_item("output_item.added", false)),
            Change::Grew(_) => {}
            Change::Closed => events.push(of_item("output_item.done", true)),
        }
        events
    }

    fn text_events(&self, form: &TextForm, text: &str, change: &Change) -> Vec<(String, Json)> {
        let of_part = |stage: &str, text| {
            (format!("{}.{stage}", form.part_event), json!({form.index: 0, "part": form.part(text)}))
        };
        let of_text = |stage: &str, key: &str, text: &str| {
            (format!("{}.{stage}", form.text_event), json!({form.index: 0, key: text, "logprobs": []}))
        };
        match change {
            Change::Opened => vec![of_part("added", "")],
            Change::Grew(more) => vec![of_text("delta", "delta", more)],
            Change::Closed => vec![of_text("done", "text", text), of_part("done", text)],
        }
    }

    /// A custom tool's input is inside a JSON string until the call is whole, so it comes in one piece.
    fn call_events(&self, name: &str, arguments: &str, change: &Change) -> Vec<(String, Json)> {
        let own_name = self.tools.origins.get(name).map_or(name, |origin| &origin.name);
        match (change, self.is_custom(name)) {
            (Change::Opened, _) | (Change::Grew(_), true) => Vec::new(),
            (Change::Grew(more), false) => vec![("function_call_arguments.delta".into(), json!({"delta": more}))],
            (Change::Closed, false) => {
                vec![("function_call_arguments.done".into(), json!({"name": own_name, "arguments": arguments}))]
            }
            (Change::Closed, true) => [("delta", "delta"), ("done", "input")]
                .map(|(stage, key)| (format!("custom_tool_call_input.{stage}"), json!({key: custom_input(arguments)})))
                .into(),
        }
    }
}
