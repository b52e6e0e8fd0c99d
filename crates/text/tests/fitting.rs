//! Conversations that OpenAI's API would take render in strict templates, and lose no text.

use fastrand::Rng;
use serde_json::{Value as Json, json};
use vkinfer_text::{ChatFormat, Conversation, Language};

const TURNS: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls or [] %}\
    {{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</>{% endfor %}";
const TOOLS: &str = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}";
const NO: &str = "{{ raise_exception('no') }}";

/// Each has a habit of some published template.
fn strict_templates() -> Vec<String> {
    let refusing =
        |condition: &str| format!("{{% for m in messages %}}{{% if {condition} %}}{NO}{{% endif %}}{{% endfor %}}");
    let alternating = |which: &str| {
        format!(
            "{{% for m in messages if {which} %}}{{% if m.role != loop.cycle('user', 'assistant') %}}{NO}{{% endif %}}{{% endfor %}}"
        )
    };
    let rules = [
        refusing("m.role == 'system' and not loop.first"),
        refusing("m.role == 'developer'"),
        refusing("m.role not in ['user', 'assistant']") + &alternating("true"),
        alternating("m.role != 'system' and m.role != 'tool' and not m.tool_calls"),
        refusing("m.tool_calls and m.content and m.thinking"),
        refusing("m.tool_calls and m.tool_calls | length > 1"),
        refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
        refusing("m.role == 'assistant' and not m.content and not m.tool_calls"),
        refusing("loop.last and not messages | selectattr('role', 'eq', 'user') | list"),
        format!("{{% if reasoning_effort | default('low') not in ['low', 'xhigh'] or enable_thinking is false %}}{NO}{{% endif %}}"),
        "{% for t in tools or [] %}{{ '#' + t.function.description }}\
         {% for name, p in t.function.parameters.properties.items() %}{{ p.type + p.description }}{% endfor %}{% endfor %}"
            .into(),
    ];
    let silently_dropping = [
        TURNS.replace("in messages", "in messages if loop is undefined and m.role != 'system'"),
        TURNS.replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}"),
        TURNS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
        TURNS.replace("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"),
        TURNS.replace("{{ c.function.name }}", "{{ c.id }}"),
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.tools or '' }}</>{% endfor %}".into(),
    ];
    let together = format!("{}{TOOLS}{TURNS}", rules[3..].concat());
    rules.iter().map(|rule| format!("{rule}{TOOLS}{TURNS}")).chain(silently_dropping).chain([together]).collect()
}

fn schema(rng: &mut Rng, depth: usize) -> Json {
    let mut inner = || if depth < 3 { schema(&mut rng.fork(), depth + 1) } else { json!({"type": "string"}) };
    let choices = [
        json!({"type": "string", "description": "A text"}),
        json!({"type": "integer", "enum": [1, 2], "default": 1}),
        json!({"type": ["string", "null"], "default": null}),
        json!({"enum": ["a", null, 3]}),
        json!({"const": "a"}),
        json!({"$ref": "#/$defs/node"}),
        json!({"anyOf": [inner(), {"type": "null"}]}),
        json!({"oneOf": [inner(), inner()], "default": 2}),
        json!({"type": "array"}),
        json!({"type": "array", "items": inner()}),
        json!({"type": "array", "prefixItems": [{"type": "number"}], "items": false}),
        json!({"type": "object", "additionalProperties": inner()}),
        json!({"type": "object", "properties": {"type": inner(), "items": inner()}, "required": ["type", "absent"]}),
        json!({}),
        json!(true),
    ];
    rng.choice(choices).unwrap()
}

fn tool(rng: &mut Rng, name: &str) -> Json {
    let mut function = json!({"name": name});
    if rng.bool() {
        function["description"] = "Does it".into();
    }
    let definitions = json!({"node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}});
    match rng.u8(..5) {
        0 => {}
        1 => function["parameters"] = json!({}),
        2 => function["parameters"] = json!({"type": "object", "properties": {"path": {"type": "string"}}}),
        _ => {
            let properties = json!({"path": schema(rng, 0), "more": schema(rng, 0)});
            function["parameters"] = json!({"type": "object", "properties": properties, "$defs": definitions});
        }
    }
    json!({"type": "function", "function": function})
}

/// Also returns the texts that must be in its prompt.
fn conversation(seed: u64) -> (Conversation, Vec<String>) {
    let (mut rng, mut texts, mut messages) = (Rng::with_seed(seed), Vec::new(), Vec::new());
    let mut text = |rng: &mut Rng, empty_in: u8| {
        let text = if rng.u8(..empty_in) == 0 { String::new() } else { format!("text{}x", texts.len()) };
        texts.push(text.clone());
        text
    };
    let names = &["look", "write_file"][..rng.usize(..=2)];
    for _ in 0..rng.usize(1..8) {
        let role = *rng
            .choice(&["system", "developer", "user", "user", "user", "assistant", "assistant", "assistant"])
            .unwrap();
        let calls = if role == "assistant" && rng.bool() { rng.usize(1..=3) } else { 0 };
        let mut message = json!({"role": role, "content": text(&mut rng, if calls > 0 { 2 } else { 10 })});
        if role == "assistant" && rng.bool() {
            (message["reasoning_content"], message["thinking"]) = ("Hm.".into(), "Hm.".into());
        }
        let (mut all_calls, mut results) = (Vec::new(), Vec::new());
        for _ in 0..calls {
            let (id, name) = (
                format!("{}{}", rng.choice(["call_", "toolu_01", ""]).unwrap(), rng.u32(..)),
                rng.choice(["look", "write_file"]),
            );
            let arguments = match rng.u8(..3) {
                0 => json!({}),
                1 => json!({"path": text(&mut rng, 10)}),
                _ => json!({"path": text(&mut rng, 10), "more": {"all": [1, null, true]}, "none": null}),
            };
            all_calls.push(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}));
            results.push(json!({"role": "tool", "content": text(&mut rng, 10), "tool_call_id": id, "name": name}));
        }
        if calls > 0 {
            message["tool_calls"] = all_calls.into();
        }
        rng.shuffle(&mut results);
        messages.extend([message].into_iter().chain(results));
    }
    let conversation = Conversation {
        messages,
        tools: names.iter().map(|name| tool(&mut rng, name)).collect(),
        thinking: rng.choice([None, None, Some(true), Some(false)]).unwrap(),
        reasoning_effort: rng
            .choice(["minimal", "low", "medium", "high", "xhigh"])
            .filter(|_| rng.bool())
            .map(Into::into),
        ..Conversation::default()
    };
    texts.extend(names.iter().map(|&name| name.into()));
    (conversation, texts)
}

fn render(format: &ChatFormat, conversation: &Conversation) -> Result<String, vkinfer_text::Error> {
    format.template()?.render(conversation, ["<s>", "</s>"], true)
}

fn fitted(format: &ChatFormat, conversation: &Conversation) -> Result<String, vkinfer_text::Error> {
    render(format, &format.fit(conversation.clone())?)
}

/// The first thing that goes wrong.
fn fault(format: &ChatFormat, seeds: u64) -> Option<String> {
    (0..seeds).find_map(|seed| {
        let (conversation, texts) = conversation(seed);
        let lost =
            |prompt: &str| texts.iter().find(|text| !prompt.contains(*text)).map(|text| format!("{text} is lost"));
        let problem = match (fitted(format, &conversation), render(format, &conversation)) {
            (Err(error), _) => Some(error.to_string()),
            (Ok(prompt), _) if lost(&prompt).is_some() => lost(&prompt),
            // A call with no arguments has only its name, which the list of tools has too.
            (Ok(prompt), Ok(before))
                if lost(&before).is_none()
                    && !conversation.messages.iter().any(|message| message["role"] == "tool") =>
            {
                (prompt != before).then(|| "it was changed without need".into())
            }
            _ => None,
        };
        problem.map(|problem| format!("seed {seed}: {problem}"))
    })
}

#[test]
fn strict_templates_take_every_conversation() {
    for source in strict_templates() {
        assert_eq!(fault(&ChatFormat::new(&source, Language::Jinja), 40), None, "{source}");
    }
}

#[test]
fn the_builtin_and_go_templates_take_every_conversation() {
    let builtin = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/template/builtin")).unwrap();
    let builtin = builtin.map(|entry| (std::fs::read_to_string(entry.unwrap().path()).unwrap(), Language::Jinja));
    let cases: Json = serde_json::from_str(include_str!("../../../models/fixtures/go-templates.json")).unwrap();
    let go =
        cases["cases"].as_array().unwrap().iter().map(|case| (case["source"].as_str().unwrap().into(), Language::Go));
    for (source, language) in builtin.chain(go) {
        assert_eq!(fault(&ChatFormat::new(&source, language), 40), None, "{source}");
    }
}

#[test]
#[ignore = "needs a folder of published templates in VKINFER_TEMPLATES"]
fn published_templates_take_every_conversation() {
    let files =
        std::fs::read_dir(std::env::var("VKINFER_TEMPLATES").unwrap()).unwrap().map(|entry| entry.unwrap().path());
    let mut faults = Vec::from_iter(files.filter_map(|path| {
        let language = [("jinja", Language::Jinja), ("gotmpl", Language::Go)]
            .into_iter()
            .find(|(end, _)| path.extension() == Some(end.as_ref()))?
            .1;
        let format = ChatFormat::new(&std::fs::read_to_string(&path).unwrap(), language);
        Some(format!("{}: {}", path.file_name()?.display(), fault(&format, 300)?))
    }));
    faults.sort();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn said(messages: &[(&str, &str)]) -> Conversation {
    let messages = messages.iter().map(|(role, content)| json!({"role": role, "content": content})).collect();
    Conversation { messages, ..Conversation::default() }
}

#[test]
fn a_late_system_message_keeps_its_place_and_the_prompt_its_start() {
    let format = ChatFormat::new(&strict_templates()[0], Language::Jinja);
    let messages = [("system", "a"), ("system", "b"), ("user", "c"), ("assistant", "d"), ("system", "e")];
    let [short, long] = [3, 5].map(|count| fitted(&format, &said(&messages[..count])).unwrap());
    assert_eq!(long, "<system>a\n\nb</><user>c</><assistant>d</><user>e</>");
    assert!(long.starts_with(&short));
}

#[test]
fn a_refused_effort_becomes_the_nearest() {
    let source = format!(
        "{{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}}{NO}{{% endif %}}{{{{ reasoning_effort }}}}"
    );
    let format = ChatFormat::new(&source, Language::Jinja);
    let effort = |wanted: &str| {
        fitted(&format, &Conversation { reasoning_effort: Some(wanted.into()), ..said(&[("user", "a")]) })
    };
    assert_eq!(
        ["minimal", "medium", "high", "max", "eager"].map(|wanted| effort(wanted).unwrap()),
        ["low", "medium", "xhigh", "xhigh", ""]
    );
}

#[test]
fn tools_reach_a_template_that_reads_them_from_the_system_message() {
    let format = ChatFormat::new(&strict_templates()[16], Language::Jinja);
    let tools = vec![json!({"type": "function", "function": {"name": "now"}})];
    let prompt = fitted(&format, &Conversation { tools, ..said(&[("user", "a")]) });
    assert_eq!(prompt.unwrap(), r#"<system>[{"name":"now"}]</><user>a</>"#);
}

#[test]
fn a_template_that_takes_nothing_gives_its_own_error() {
    let error = fitted(
        &ChatFormat::new("{{ raise_exception('not ' ~ messages[0].role) }}", Language::Jinja),
        &said(&[("system", "a")]),
    );
    assert!(error.unwrap_err().to_string().contains("not system"));
}

#[test]
fn a_template_may_leave_the_tools_out_after_a_result() {
    let source = "{{ range $i, $_ := .Messages }}<{{ .Role }}>{{ if and (eq .Role \"user\") (eq (len (slice $.Messages $i)) 1) }}\
        {{ $.Tools }}{{ end }}{{ .Content }}{{ range .ToolCalls }}{{ .Function }}{{ end }}{{ end }}";
    let mut conversation = said(&[("user", "a"), ("assistant", ""), ("tool", "b")]);
    conversation.messages[1]["tool_calls"] = json!([{"function": {"name": "now", "arguments": {}}}]);
    conversation.tools = vec![json!({"function": {"name": "now"}})];
    assert!(fitted(&ChatFormat::new(source, Language::Go), &conversation).unwrap().ends_with("<tool>b"));
}
