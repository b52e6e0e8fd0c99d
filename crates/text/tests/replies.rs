//! Turns in each family's form. The forms are those in which the families' published templates write a past turn.

use serde_json::{Value, json};
use vkinfer_text::{Parts, Reply};

fn tools() -> Vec<Value> {
    let properties = json!({"zip": {"type": "string"}, "days": {"type": "array"}});
    vec![json!({"function": {"name": "rain", "parameters": {"properties": properties}}})]
}

/// The same whole and in pieces of every size up to 5.
fn read(prompt_end: &str, text: &str, tools: &[Value]) -> Parts {
    let characters: Vec<_> = text.chars().collect();
    let in_pieces = |size: usize| {
        let mut reply = Reply::new(prompt_end, tools.into(), false);
        let mut pieces: Vec<_> = characters.chunks(size).map(|piece| reply.push(&String::from_iter(piece))).collect();
        pieces.push(reply.finish());
        Parts {
            reasoning: pieces.iter().map(|parts| &*parts.reasoning).collect(),
            answer: pieces.iter().map(|parts| &*parts.answer).collect(),
            calls: pieces.into_iter().flat_map(|parts| parts.calls).collect(),
        }
    };
    let whole = in_pieces(usize::MAX);
    (1..=5).for_each(|size| assert_eq!(in_pieces(size), whole, "{text:?} in pieces of {size}"));
    whole
}

#[test]
fn reasoning_is_parted_from_the_answer() {
    for (prompt_end, text, expected) in [
        ("", " Plain. ", ("", " Plain. ")),
        ("", "<think>\nhm\n</think>\n\nYes", ("hm", "Yes")),
        ("<think>\n", "hm é\n</think>\n\nYes", ("hm é", "Yes")),
        ("<think>\n\n</think>\n\n", "Yes", ("", "Yes")),
        ("", "<think>cut sh", ("cut sh", "")),
        ("", "<thin", ("", "<thin")),
        ("", "Write <think> and </think>.", ("", "Write <think> and </think>.")),
        ("", "[THINK]hm[/THINK]Yes", ("hm", "Yes")),
        ("", "<|channel>thought\nhm<channel|>Yes", ("hm", "Yes")),
        ("", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes", ("hm", "Yes")),
        ("", "<|channel|>final<|message|>Yes", ("", "Yes")),
    ] {
        for tools in [Vec::new(), tools()] {
            let parts = read(prompt_end, text, &tools);
            assert_eq!((&*parts.reasoning, &*parts.answer), expected, "{text:?}");
        }
    }
}

#[test]
fn each_familys_calls_are_read() {
    let arguments = json!({"zip": "12", "days": [1, "a,}"], "exact": true, "near": {"km": 1.5, "unit": null}});
    let named = json!({"name": "rain", "arguments": arguments});
    let tagged = "<tool_call>\n<function=rain>\n<parameter=zip>\n12\n</parameter>\n<parameter=days>\n[1, \"a,}\"]\n\
        </parameter>\n<parameter=exact>\nTrue\n</parameter>\n<parameter=near>\n{\"km\": 1.5, \"unit\": null}\n\
        </parameter>\n</function>\n</tool_call>";
    let gemma = "<|tool_call>call:rain{zip:'12',days:[1,'a,}'],exact:true,near:{km:1.5,unit:None}}<tool_call|>";
    let harmony = "<|channel|>final<|message|>So.<|end|><|start|>assistant";
    for (text, answer, count) in [
        (format!("So.\n<tool_call>\n{named}\n</tool_call>\n<tool_call>\n{named}\n</tool_call>"), "So.", 2),
        (format!("<think>hm</think>\n\n{tagged}\n{tagged}"), "", 2),
        (gemma.replace('\'', "<|\"|>").repeat(2), "", 2),
        (format!("[TOOL_CALLS][{named}, {named}]"), "", 2),
        (format!("[TOOL_CALLS]rain[CALL_ID]call00001[ARGS]{arguments}[TOOL_CALLS]rain[ARGS]{arguments}"), "", 2),
        (format!("<|tool_call|>[{named}]"), "", 1),
        (json!({"name": "rain", "parameters": arguments}).to_string(), "", 1),
        (format!("{harmony} to=functions.rain<|channel|>commentary json<|message|>{arguments}"), "So.", 1),
        (format!("<|channel|>commentary to=functions.rain <|constrain|>json<|message|>{arguments}"), "", 1),
    ] {
        let parts = read("", &text, &tools());
        assert_eq!((&*parts.answer, parts.calls.len()), (answer, count), "{text}");
        assert!(parts.calls.into_iter().all(|call| call.name == "rain" && Value::from(call.arguments) == arguments));
    }
}

#[test]
fn what_is_no_call_to_an_offered_tool_stays_text() {
    let deep = format!("<|tool_call>call:rain{}", "{a:".repeat(1000));
    for text in [
        r#"{"name": "Ada", "parameters": {}}"#,
        r#"So. <tool_call>{"name": "snow", "arguments": {}}</tool_call>"#,
        r#"<tool_call>{"name": "rain", "arguments": {"zip": "cut"#,
        "Use <tool_call> for that.",
        &deep,
    ] {
        assert_eq!(read("", text, &tools()), Parts { answer: text.into(), ..Parts::default() });
    }
    assert!(read("", r#"<tool_call>{"name": "rain", "arguments": {}}</tool_call>"#, &[]).calls.is_empty());
}
