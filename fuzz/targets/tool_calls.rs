//! A model's turn. Its reasoning, answer and calls must be the same however it is cut into pieces.
#![no_main]

use serde_json::json;
use vkinfer_text::{Parts, Reply};

fn read(text: &str, switches: u8, step: usize) -> Parts {
    let properties = json!({"a": {"type": "string"}, "b": {"anyOf": [{"type": ["integer", "null"]}]}});
    let tools = Vec::from_iter(
        (switches & 1 != 0).then(|| json!({"function": {"name": "f", "parameters": {"properties": properties}}})),
    );
    let mut reply = Reply::new(if switches & 2 != 0 { "<think>" } else { "" }, tools, switches & 4 != 0);
    let characters = Vec::from_iter(text.chars());
    let mut pieces = Vec::from_iter(characters.chunks(step).map(|piece| reply.push(&String::from_iter(piece))));
    pieces.push(reply.finish());
    pieces.into_iter().fold(Parts::default(), |all, piece| Parts {
        reasoning: all.reasoning + &piece.reasoning,
        answer: all.answer + &piece.answer,
        calls: [all.calls, piece.calls].concat(),
    })
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&switches, text)) = bytes.split_first() else { return };
    let text = String::from_utf8_lossy(text);
    assert_eq!(read(&text, switches, usize::MAX), read(&text, switches, 1 + usize::from(switches >> 6)));
});
