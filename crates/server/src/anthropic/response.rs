//! A message of Anthropic's API, whole or as server-sent events.

use serde_json::{Value as Json, json};
use vkinfer::{Completion, FinishReason};

use crate::blocks::{Block, Blocks, Change, Kind};
use crate::streaming::{Event, named_sse};
use crate::wire::random_id;

/// Some clients drop reasoning that has no signature. Nothing checks it.
const SIGNATURE: &str = "vkinfer";

fn content(kind: &Kind, text: &str) -> Json {
    match kind {
        Kind::Reasoning => {
            json!({"type": "thinking", "thinking": text, "signature": if text.is_empty() { "" } else { SIGNATURE }})
        }
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call { id, name } => {
            json!({"type": "tool_use", "id": id, "name": name, "input": serde_json::from_str(text).unwrap_or(json!({}))})
        }
    }
}

/// Here `input_tokens` leaves out those that were cached.
fn usage(prompt: usize, cached: usize, written: usize) -> Json {
    json!({"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0, "output_tokens": written})
}

fn final_usage(completion: &Completion) -> Json {
    usage(completion.prompt_tokens, completion.cached_tokens, completion.tokens.len())
}

fn ending(completion: &Completion) -> Json {
    let reason = match completion.finish_reason {
        FinishReason::Length => "max_tokens",
        FinishReason::ContextFull => "model_context_window_exceeded",
        _ if !completion.tool_calls.is_empty() => "tool_use",
        _ if completion.stop_string.is_some() => "stop_sequence",
        _ => "end_turn",
    };
    json!({"stop_reason": reason, "stop_sequence": completion.stop_string.as_ref().filter(|_| reason == "stop_sequence")})
}

fn message(model: &str, content: Json, ending: &Json, usage: Json) -> Json {
    json!({
        "id": random_id("msg_"), "type": "message", "role": "assistant", "model": model, "content": content,
        "stop_reason": ending["stop_reason"], "stop_sequence": ending["stop_sequence"], "usage": usage,
    })
}

pub(super) fn whole(model: &str, completion: &Completion) -> Json {
    let blocks = Blocks::of(completion).all.iter().map(|Block { kind, text }| content(kind, text)).collect();
    message(model, blocks, &ending(completion), final_usage(completion))
}

#[derive(Default)]
pub(super) struct Writer {
    blocks: Blocks,
}

impl Writer {
    pub fn write(&mut self, event: Event<()>) -> String {
        let events = match event {
            Event::Started(start) => {
                let message = message(&start.model, json!([]), &Json::Null, usage(start.prompt_tokens, 0, 0));
                vec![json!({"type": "message_start", "message": message})]
            }
            Event::Piece(_, piece) => {
                let changes = self.blocks.push(&piece);
                self.events(changes)
            }
            Event::Done(_, completion) => {
                let delta =
                    json!({"type": "message_delta", "delta": ending(&completion), "usage": final_usage(&completion)});
                [self.events(self.blocks.close_last()), vec![delta, json!({"type": "message_stop"})]].concat()
            }
            Event::Idle => vec![json!({"type": "ping"})],
            Event::Failed(failure) => vec![failure.for_anthropic()],
        };
        events.iter().map(named_sse).collect()
    }

    fn events(&self, changes: Vec<(usize, Change)>) -> Vec<Json> {
        let of_change = |(index, change): (usize, Change)| {
            let delta = |delta: Json| json!({"type": "content_block_delta", "index": index, "delta": delta});
            let stop = json!({"type": "content_block_stop", "index": index});
            match (change, &self.blocks.all[index].kind) {
                (Change::Opened, kind) => {
                    vec![json!({"type": "content_block_start", "index": index, "content_block": content(kind, "")})]
                }
                (Change::Grew(text), Kind::Reasoning) => {
                    vec![delta(json!({"type": "thinking_delta", "thinking": text}))]
                }
                (Change::Grew(text), Kind::Text) => vec![delta(json!({"type": "text_delta", "text": text}))],
                (Change::Grew(text), Kind::Call { .. }) => {
                    vec![delta(json!({"type": "input_json_delta", "partial_json": text}))]
                }
                (Change::Closed, Kind::Reasoning) => {
                    vec![delta(json!({"type": "signature_delta", "signature": SIGNATURE})), stop]
                }
                (Change::Closed, _) => vec![stop],
            }
        };
        changes.into_iter().flat_map(of_change).collect()
    }
}
