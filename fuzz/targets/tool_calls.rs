//! A model's turn. Its reasoning, answer and calls must be the same however it is cut into pieces, and the arguments
//! that are streamed must add up to those of the calls.
#![no_main]

use serde_json::{Map, Value, json};
use vkinfer_text::{Calling, Parts, Reply};

fn read(text: &str, switches: u8, step: usize) -> Parts {
    let properties =
        json!({"a": {"type": "string"}, "b": {"anyOf": [{"type": ["integer", "null"]}]}, "c": {"enum": ["1"]}});
    let tools = Vec::from_iter(
        (switches & 1 != 0).then(|| json!({"function": {"name": "f", "parameters": {"properties": properties}}})),
    );
    let calling = Calling { tools, is_required: switches & 4 != 0, is_single: false };
    let stops = Vec::from_iter((switches & 8 != 0).then(|| "so".into()));
    let mut reply = Reply::new(if switches & 2 != 0 { "<think>" } else { "" }, calling, &stops);
    let characters = Vec::from_iter(text.chars());
    let mut pieces = Vec::from_iter(characters.chunks(step).map(|piece| reply.push(&String::from_iter(piece))));
    pieces.push(reply.finish(switches & 16 != 0));
    let all = pieces.into_iter().fold(Parts::default(), |all, piece| Parts {
        text: all.text + &piece.text,
        reasoning: all.reasoning + &piece.reasoning,
        answer: all.answer + &piece.answer,
        call_deltas: [all.call_deltas, piece.call_deltas].concat(),
        calls: [all.calls, piece.calls].concat(),
    });
    for (index, call) in all.calls.iter().enumerate() {
        let deltas = all.call_deltas.iter().filter(|delta| delta.index == index);
        assert_eq!(String::from_iter(deltas.map(|delta| &*delta.arguments)), call.arguments);
        serde_json::from_str::<Map<String, Value>>(&call.arguments).unwrap();
    }
    assert!(all.text == text || reply.stop().is_some() && text.starts_with(&all.text));
    Parts { call_deltas: Vec::new(), ..all }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&switches, text)) = bytes.split_first() else { return };
    let text = String::from_utf8_lossy(text);
    assert_eq!(read(&text, switches, usize::MAX), read(&text, switches, 1 + usize::from(switches >> 6)));
});
