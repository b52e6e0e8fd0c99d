//! Flags, JSON fields, errors and exit statuses.

use serde_json::{Value, json};

use crate::{Shell, fixture};

#[test]
fn run_answers_on_the_cpu_and_says_why() {
    let shell = Shell::new();
    let (plain, report) = (shell.ok("run llama.gguf hi -n 9 --temp 0"), shell.json("run llama.gguf hi -n 9 --temp 0"));
    assert_eq!(plain.out.trim_end_matches('\n'), report["text"].as_str().unwrap().trim_end_matches('\n'));
    assert!(
        plain.err.contains("note: running on the CPU: ") && plain.err.contains("[cpu (8 layers) | prefill"),
        "{}",
        plain.err
    );
    assert_eq!((report["tokens"].as_array().unwrap().len(), &report["finish_reason"]), (9, &json!("length")));
    assert!(report["prefill_tps"].as_f64() > Some(0.0) && report["decode_tps"].as_f64() > Some(0.0));
    assert_eq!(shell.pipe("run llama.gguf -n 9 --temp 0", b"\xff\xfeh\0i\0\r\0\n\0").out, plain.out);
    assert!(shell.ok("run llama.gguf --raw hi -c 16 --ignore-eos").err.contains("the context of 16 tokens is full"));
}

#[test]
fn llama_cpps_spellings_place_the_stages() {
    let report = Shell::new()
        .json("run -p hi -n 1 -dev cpu,CPU --split 3,5 -ub 8 -np 2 -sm layer -ctk f16 -ctv f16 -t 1 -m llama.gguf");
    let last = &report["stages"][1];
    assert_eq!(json!([last["device"], last["layers"], last["replica"], last["group"]]), json!(["cpu#2", 5, 0, 1]));
    let part = |kind, layers: [u32; 2]| json!({"kind": kind, "layers": layers, "share": 1.0});
    assert_eq!(last["parts"], json!([part("mixer", [3, 8]), part("ffn", [3, 8]), part("head", [8, 9])]));
    assert_eq!(last["planned_bytes"].as_u64().unwrap(), last["allocated_bytes"]);
}

#[test]
fn failures_name_their_cause() {
    let shell = Shell::new();
    let model = fixture("qwen2.gguf");
    shell.write("cut.gguf", &model[..model.len() / 2]);
    shell.write("page.gguf", b"<html>");
    let at = model.windows(5).position(|bytes| bytes == b"qwen2").unwrap();
    shell.write("mamba.gguf", &[&model[..at], b"mamba", &model[at + 5..]].concat());
    let cases = [
        ("run missing.gguf hi", 1, "missing.gguf: no such file"),
        ("run TMP/cut.gguf hi", 1, &format!("needs at least {} bytes and has {}", model.len(), model.len() / 2)),
        ("run TMP/page.gguf hi", 1, "not a GGUF file: it is an HTML page"),
        ("run TMP/mamba.gguf hi", 1, "architecture \"mamba\" is not supported"),
        ("run vocabulary-gpt-2.gguf hi", 1, "no weights"),
        ("run llama.gguf one,two,three -c 8", 1, "and the context holds 8"),
        ("run llama.gguf hi --device vk0", 1, "there is no device \"vk0\""),
        ("run llama.gguf hi --vram 99KiB", 1, "does not fit"),
        ("run llama.gguf hi -ts 1,1", 2, "needs cards, and none is in use; `vkinfer devices`"),
        (
            "plan llama.gguf -c 64 -sm none -dev 0,1,2 --vram 300KiB,300KiB,300KiB --rig ../rigs/mi50x8.toml",
            1,
            "300 KiB in all",
        ),
        ("run llama.gguf hi --split 9", 2, "adds up to 9 layers, but the model has 8"),
        ("run llama.gguf hi --top-p 2", 2, "top-p is 2"),
        ("run llama.gguf hi --vram lots", 2, "is not a size"),
        ("run llama.gguf hi --trace TMP/no/trace", 1, "its folder does not exist"),
        ("plan llama.gguf -dev cpu -c 512 --depth 999 --rig ../rigs/mi50x8.toml", 2, "cannot occur"),
        ("plan llama.gguf -sm none -ts 3/1 -ngl all --rig ../rigs/mi50x8.toml", 2, "keeps to one card"),
        ("run llama.gguf", 2, "the prompt is empty"),
        ("plan llama.gguf --save TMP/cut.gguf", 2, "it is a model"),
        ("eval llama.gguf --tokens 1,2 --logits TMP/cut.gguf", 2, "it is a model"),
        ("eval llama.gguf --file TMP/page.gguf --logits TMP/page.gguf", 2, "it is an input"),
        ("run llama.gguf hi --trace TMP", 2, "it is a folder"),
        ("run llama.gguf hi -ps", 2, "run does not support -ps"),
        ("run llama.gguf hi --system --json", 2, "--system needs a value"),
        ("run -m llama.gguf -m qwen2.gguf", 2, "one model"),
        ("show a", 2, "vkinfer inspect"),
        ("pull a.gguf", 2, "hf:owner/repo"),
        ("rm llama.gguf", 2, "your own file"),
        ("rm absent:1b", 1, "there is no model absent:1b"),
        ("run absent:1b hi", 1, "vkinfer pull ollama:absent:1b"),
        ("eval llama.gguf --tokens 1,999 --logits TMP/out.npy", 2, "token 999 is outside"),
        ("convert llama.gguf TMP/out.gguf", 1, "only a folder of safetensors"),
        ("plan llama.gguf --rig models.json", 1, "models.json: "),
    ];
    for (line, status, expected) in cases {
        let ran = shell.pipe(line, b"");
        assert!(
            ran.status == status && ran.out.is_empty() && ran.err.contains("error: ") && ran.err.contains(expected),
            "{line}: {}",
            ran.err
        );
    }
    assert!(!shell.0.path().join("out.npy").exists());
}

#[test]
fn eval_saves_llama_cpps_logits_and_their_perplexity() {
    let shell = Shell::new();
    let tokens: Vec<usize> =
        serde_json::from_value(serde_json::from_slice::<Value>(&fixture("models.json")).unwrap()["tokens"].take())
            .unwrap();
    let list = tokens.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    shell.ok("convert qwen3-checkpoint TMP/converted --quant f16");
    let report = shell.json(&format!("eval TMP/converted --tokens {list} --logits TMP/out.npy"));

    let floats =
        |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&word| f64::from(f32::from_le_bytes(word))).collect::<Vec<_>>();
    let (saved, expected) = (shell.read("out.npy"), floats(&fixture("qwen3.logits")));
    assert!(
        saved[10..].starts_with(b"{'descr': '<f4', 'fortran_order': False, 'shape': (96, 288), }")
            && saved[127] == b'\n'
    );
    assert!(
        saved.len() == 128 + 4 * expected.len()
            && floats(&saved[128..]).iter().zip(&expected).all(|(a, b)| (a - b).abs() < 0.05)
    );
    let surprises = expected
        .chunks(288)
        .zip(&tokens[1..])
        .map(|(row, &next)| row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - row[next]);
    assert!((report["perplexity"].as_f64().unwrap() / (surprises.sum::<f64>() / 95.0).exp() - 1.0).abs() < 1e-3);

    shell.write("text", "the World ".repeat(20).as_bytes());
    let windowed = shell.json("eval llama.gguf --file TMP/text -c 50 --logits TMP/out.npy");
    assert!(windowed["tokens"].as_u64() > Some(100));
    assert_eq!(shell.read("out.npy").len() as u64, 128 + 4 * 288 * windowed["tokens"].as_u64().unwrap());
}

#[test]
fn tokenize_inspect_and_devices_report() {
    let (shell, cases) = (Shell::new(), serde_json::from_slice::<Value>(&fixture("tokens.json")).unwrap());
    let out = shell.pipe("tokenize vocabulary-gpt-2.gguf", cases["texts"][150].as_str().unwrap().as_bytes()).out;
    assert_eq!(serde_json::from_str::<Value>(&out).unwrap(), cases["expected"]["gpt-2"][150]);
    let report = shell.json("inspect q4_k.gguf");
    assert_eq!(
        json!([report["architecture"], report["sizes"]["hidden"], report["problem"]]),
        json!(["llama", 256, null])
    );
    assert!(report["formats"]["Q4_K"].is_u64() && shell.ok("inspect q4_k.gguf").out.contains("llama.block_count"));
    assert!(
        shell.json("devices")["devices"]
            .as_array()
            .unwrap()
            .iter()
            .any(|device| device["id"] == "cpu" && device["name"].is_string())
    );
}

#[test]
fn bench_and_sweep_have_their_peers_columns() {
    let shell = Shell::new();
    let rows = shell.json("bench llama.gguf -p 40 -n 4 -d 0,70 -r 2 -dev cpu,cpu --split 4,4 -ub 16 --trace TMP/trace");
    let tests: Vec<_> =
        rows.as_array().unwrap().iter().map(|row| json!([row["n_prompt"], row["n_gen"], row["n_depth"]])).collect();
    assert_eq!(json!(tests), json!([[40, 0, 0], [0, 4, 0], [40, 0, 70], [0, 4, 70]]));
    assert!(rows[3]["avg_ts"].as_f64() > Some(0.0) && rows[3]["stddev_ts"].is_f64());
    let trace: Value = serde_json::from_slice(&shell.read("trace")).unwrap();
    // The warm-up and both runs must each really read the prompt, and not find it cached.
    let passes = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["pid"] == 2 && event["name"] == "16 tokens from 70");
    assert_eq!(passes.count(), 3);

    let csv = shell.ok("sweep llama.gguf -p 32 -n 4 -c 96 -dev cpu,cpu -t 1 --split 2,6 -o csv --svg TMP/chart").out;
    let lines: Vec<_> = csv.lines().collect();
    assert_eq!(
        (lines[0], lines.len()),
        ("placement,PP,TG,N_KV,T_PP,S_PP,T_TG,S_TG,S_PP_predicted,S_TG_predicted,cards", 7)
    );
    assert!(
        lines[3].starts_with("\"split 2,6\",32,4,64,")
            && !csv.contains(",,")
            && shell.read("chart").starts_with(b"<svg")
    );
}

#[test]
fn a_measured_rig_and_a_saved_plan_come_back() {
    let shell = Shell::new();
    assert!(shell.ok("devices --save TMP/rig").err.contains("measuring cpu"));
    assert!(!shell.ok("devices --save TMP/rig").err.contains("measuring"));
    shell.write(
        "rig",
        &[b"\xef\xbb\xbf", String::from_utf8(shell.read("rig")).unwrap().replace('\n', "\r\n").as_bytes()].concat(),
    );
    let planned = shell.json("plan llama.gguf --rig TMP/rig -c 300 --save TMP/plan --svg TMP/picture");
    assert!(
        planned["predicted"]["decode_tps"].is_f64()
            && planned["predicted"]["prefill_tps"].is_f64()
            && shell.read("picture").starts_with(b"<svg")
    );
    let ran = shell.json("run llama.gguf hi -n 1 --plan TMP/plan");
    assert_eq!(
        (&ran["context"], &ran["stages"][0]["allocated_bytes"]),
        (&json!(300), &planned["stages"][0]["planned_bytes"])
    );
    assert!(shell.ok("plan q4_k.gguf --rig ../rigs/mi50-w7000.toml").out.contains("not used    FirePro W7000: "));
}

#[test]
fn chat_flags_reach_the_template_or_get_a_note() {
    let shell = Shell::new();
    std::fs::write(shell.0.path().join("tools"), r#"[{"function": {"name": "f"}}]"#).unwrap();
    let template = "{{ raise_exception([messages[0].content, enable_thinking, reasoning_effort, tools] | tojson) }}";
    std::fs::write(shell.0.path().join("echo"), template).unwrap();
    for (flags, seen) in [
        ("--think off --reasoning-effort low", r#"["hi", false, "low", null]"#),
        ("--think High", r#"["hi", true, "high", null]"#),
        ("-rea 0", r#"["hi", false, null, null]"#),
        ("--jinja -rea auto", r#"["hi", null, null, null]"#),
        ("--tools TMP/tools --think", r#"["hi", true, null, [{"function": {"name": "f"}}]]"#),
    ] {
        let ran = shell.pipe(&format!("run llama.gguf --chat-template-file TMP/echo {flags}"), b"hi");
        assert!(ran.status == 1 && ran.err.contains(seen), "{}", ran.err);
    }
    let notes = shell.ok("run llama.gguf hi -n 1 --tools TMP/tools --think").err;
    assert!(!notes.contains("--tools") && notes.contains("--think does nothing"), "{notes}");
    assert_eq!(shell.pipe("run llama.gguf hi --raw --think", b"").status, 2);
}

#[test]
fn completions_and_the_man_page_know_every_commands_flags() {
    let shell = Shell::new();
    assert!(["bash", "zsh"].iter().all(|name| shell.ok(&format!("completions {name}")).out.contains("--allow-origin")));
    let page = shell.ok("man").out;
    assert!(page.contains(".TH vkinfer 1") && page.contains("VKINFER SERVE") && page.contains(r"\-\-allow\-origin"));
}

#[test]
fn groups_drafts_and_clients_have_their_flags_and_fields() {
    let (shell, run) = (Shell::new(), "run llama.gguf hi -n 20 --temp 0 --ignore-eos");
    let both = shell.json(&format!("{run} -dev cpu,cpu -t 1 -sm row -ts 3,1 -md llama.gguf --draft-tokens 2"));
    assert!(both["tokens"] == shell.json(run)["tokens"] && both["accepted_tokens"].as_u64() > Some(9));
    let share = |stage: usize| {
        json!([
            both["stages"][stage]["group"],
            both["stages"][stage]["parts"].as_array().unwrap().last().unwrap()["share"]
        ])
    };
    assert_eq!([share(0), share(1)], [json!([0, 0.75]), json!([0, 0.25])]);
    let rows = shell.json("sweep llama.gguf -dev cpu,cpu -t 1 --clients 1,3 -p 8 -n 4");
    assert!(
        rows.as_array().unwrap().len() == 8 && rows[7]["arrangement"] == "a pipeline" && rows[7]["total_tps"].is_f64()
    );
}

#[test]
fn input_that_would_be_passed_over_is_pointed_out() {
    let shell = Shell::new();
    let tokens = |line: &str| {
        let ran = shell.pipe(&format!("run llama.gguf -n 5 --temp 0 --json {line}"), b"a text\n");
        serde_json::from_str::<serde_json::Value>(&ran.out).unwrap()["tokens"].clone()
    };
    shell.write("both", b"a text\n\nwhy");
    assert!(tokens("-f - why") == tokens("-f TMP/both") && tokens("-f - why") != tokens("why"));
    assert!(shell.after("exec <\"$HOME/both\"", "run llama.gguf why -n 1").err.contains("is not read"));
    assert!(!shell.ok("run llama.gguf why -n 1").err.contains("is not read"));
    let plan = shell.ok("plan llama.gguf --rig ../rigs/mi50-w7000.toml --vram 6GiB");
    assert!(plan.err.contains("no size for FirePro W7000"), "{}", plan.err);
}
