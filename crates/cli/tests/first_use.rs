//! Tuning, the check at first use and `doctor`, through the command, on the first Vulkan device.
//! With no device they are reported as ignored, or under `CI=true` fail.

use std::path::{Path, PathBuf};
use std::process::Command;

use libtest_mimic::{Arguments, Trial};
use serde_json::{Value, json};

/// A user with an empty cache.
struct Newcomer(tempfile::TempDir);

struct Ran {
    status: i32,
    out: String,
    json: Value,
    err: String,
}

impl Newcomer {
    fn new() -> Newcomer {
        Newcomer(tempfile::tempdir().unwrap())
    }

    fn run(&self, variables: &[(&str, &str)], line: &str) -> Ran {
        self.run_as_typed(variables, &format!("{line} --json"))
    }

    fn run_as_typed(&self, variables: &[(&str, &str)], line: &str) -> Ran {
        // Rolled loops spare a software driver most of its compiling.
        let hidden = variables.iter().filter(|(name, _)| *name == "VKINFER_HIDE").map(|&(_, features)| features);
        let output = Command::new(env!("CARGO_BIN_EXE_vkinfer"))
            .args(line.split(' '))
            .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../models/fixtures"))
            .env("XDG_CACHE_HOME", self.0.path())
            .envs(variables.iter().copied())
            .env("VKINFER_HIDE", Vec::from_iter(hidden.chain(["unrolling"])).join(","))
            .output()
            .unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Ran { status: output.status.code().unwrap(), json: serde_json::from_str(&out).unwrap_or_default(), out, err }
    }

    fn perplexity(&self, variables: &[(&str, &str)], flags: &str) -> Ran {
        let tokens: Vec<_> = (100..166).map(|token| token.to_string()).collect();
        self.run(variables, &format!("eval q4_0.gguf --tokens {} -c 128 {flags}", tokens.join(",")))
    }

    fn record(&self) -> PathBuf {
        let files =
            std::fs::read_dir(self.0.path().join("vkinfer/kernels")).unwrap().map(|entry| entry.unwrap().path());
        files.into_iter().find(|path| path.extension().unwrap() == "bin").unwrap()
    }
}

fn wrong_kernels_are_replaced(broken: &str, flags: &str, replacement: &str) {
    replaced_when(&[("VKINFER_BREAK", broken)], flags, replacement);
}

fn replaced_when(variables: &[(&str, &str)], flags: &str, replacement: &str) {
    let user = Newcomer::new();
    let (expected, ran) = (user.perplexity(&[], "-dev cpu"), user.perplexity(variables, flags));
    assert!(ran.err.contains("note: vk0 (") && ran.err.contains(&format!("), so {replacement}")), "{}", ran.err);
    assert_eq!(ran.err.matches("instead of").count(), 1, "{}", ran.err);
    let ratio = ran.json["perplexity"].as_f64().unwrap() / expected.json["perplexity"].as_f64().unwrap();
    assert!((ratio - 1.0).abs() < 0.02, "{ratio}");
}

fn a_card_with_no_right_kernel_is_refused() {
    let ran = Newcomer::new().perplexity(&[("VKINFER_BREAK", "attend")], "-dev vk0 -ub 2");
    assert!(
        ran.status == 1 && ran.err.contains("error: vk0 (") && ran.err.contains("even with the plainest"),
        "{}",
        ran.err
    );
}

fn a_card_that_hangs_is_named() {
    let user = Newcomer::new();
    for (hang, flags) in [("hang:0", "vk0"), ("hang:500", "vk0"), ("hang:500", "cpu,vk0 -sm tensor -ts 1,1")] {
        let line = format!("run q4_0.gguf --raw -p a --seed 1 --ignore-eos -c 1024 -ub 2 --kernels fp32 -dev {flags}");
        let ran = user.run_as_typed(&[("VKINFER_BREAK", hang)], &line);
        assert!(ran.status == 1 && ran.err.contains("error: vk0 (") && ran.err.contains("it hung"), "{}", ran.err);
        assert_eq!(ran.out.is_empty(), hang == "hang:0");
    }
    // The other rank has its whole pass submitted by then.
    let line = "run q4_0.gguf --raw -p a --ignore-eos -c 1024 -ub 2 --kernels fp32 -dev vk0,cpu -sm tensor -ts 1,1";
    let ran = user.run_as_typed(&[("VKINFER_LOSE", "cpu:40")], line);
    assert!(ran.status == 1 && ran.err.contains("error: cpu (") && !ran.out.is_empty(), "{}", ran.err);
}

fn a_card_with_no_optional_feature_gives_the_same_answers() {
    let (user, all) =
        (Newcomer::new(), "int8,fp16,coopmat,subgroups,single-pass,timestamps,host-import,memory-budget,timeline");
    let expected = user.perplexity(&[], "-dev cpu").json["perplexity"].as_f64().unwrap();
    for flags in ["-dev vk0 -ub 2", "-dev vk0,cpu -sm tensor -ts 3,1 -ub 2"] {
        let ran = user.perplexity(&[("VKINFER_HIDE", all)], flags);
        assert!((ran.json["perplexity"].as_f64().expect(&ran.err) / expected - 1.0).abs() < 0.02, "{}", ran.out);
    }
}

fn results_are_kept_and_a_damaged_cache_is_rebuilt() {
    let user = Newcomer::new();
    let checks = || {
        let ran = user.perplexity(&[], "-dev vk0 -ub 1");
        assert_eq!(ran.status, 0, "{}", ran.err);
        ran.err.contains("note: checking")
    };
    assert!(checks() && !checks());
    let record = String::from_utf8_lossy(&std::fs::read(user.record()).unwrap()).into_owned();
    assert!(
        record.contains("matvec.q4_0.") && !record.contains("matmul") && !record.contains("q8_0"),
        "only what is needed"
    );
    let mut bytes = std::fs::read(user.record()).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(user.record(), bytes).unwrap();
    assert!(checks() && !checks());
}

fn tuning_comes_to_an_end() {
    let (user, poor) = (Newcomer::new(), [("VKINFER_HIDE", "int8,fp16,timestamps")]);
    let tunes = || {
        let ran = user.run(&poor, &format!("devices --save {}", user.0.path().join("rig.toml").display()));
        assert_eq!(ran.status, 0, "{}", ran.err);
        ran.err.contains("note: tuning")
    };
    // A card may leave some candidates for the next starts.
    assert!(tunes() && (0..10).any(|_| !tunes()) && !tunes());
}

fn a_hidden_feature_cannot_be_forced() {
    let user = Newcomer::new();
    for family in ["int8", "fp16", "coopmat"] {
        let ran = user.perplexity(&[("VKINFER_HIDE", family)], &format!("-dev vk0 --kernels {family}"));
        assert!(ran.status == 1 && ran.err.contains(&format!("cannot run {family} kernels")), "{}", ran.err);
    }
    assert!(user.perplexity(&[("VKINFER_HIDE", "int9")], "-dev vk0").err.contains("\"int9\" is none of int8, "));
}

fn doctor_names_a_wrong_kernel() {
    let ran = Newcomer::new().run(&[("VKINFER_BREAK", "matmul.q5_k.fp16")], "doctor --device vk0 --kernels fp16");
    assert!(
        ran.status == 1 && ran.json["ok"] == false && ran.err.contains("error: kernels are wrong on vk0"),
        "{}",
        ran.err
    );
    let checks = ran.json["devices"][0]["checks"].as_array().unwrap();
    let wrong: Vec<_> = checks.iter().filter(|check| check["right"] == false).collect();
    assert!(checks.len() > 10 && wrong.len() == 1 && wrong[0]["case"] == json!("Q5_K"), "{wrong:?}");
    assert!(wrong[0]["kernels"].to_string().contains("matmul.q5_k.fp16("));
}

/// llama-bench is a script here, which keeps the model that it is given and prints rows as the real one does.
fn doctor_reports_speed() {
    let user = Newcomer::new();
    let (script, kept) = (user.0.path().join("llama-bench"), user.0.path().join("kept.gguf"));
    let row = |(n_prompt, n_depth, avg_ts)| json!({"build_commit": "abc", "backends": "Vulkan", "gpu_info": "a card", "n_prompt": n_prompt, "n_depth": n_depth, "avg_ts": avg_ts});
    let rows = [(64, 0, 10.0), (64, 0, 30.0), (0, 0, 5.0), (0, 2048, 2.0), (0, 16384, 2.0)]
        .map(|cells| row(cells).to_string())
        .join("\n");
    std::fs::write(
        &script,
        format!(
            "#!/bin/sh\nfor last; do :; done\n[ $# -gt 1 ] && /bin/cat $last > {}\necho '{rows}'\n",
            kept.display()
        ),
    )
    .unwrap();
    assert!(Command::new("chmod").arg("+x").arg(&script).status().unwrap().success());

    let variables = [
        ("PATH", user.0.path().to_str().unwrap()),
        ("VKINFER_HIDE", "int8,coopmat"),
        ("VKINFER_BREAK", "matmul.q4_0.fp16"),
    ];
    let ran = user.run(&variables, "doctor --speed --device vk0 --kernels fp16");
    let speed = &ran.json["devices"][0]["speed"];
    assert!(ran.status == 1 && speed["llama_cpp"] == "build abc (Vulkan) on a card", "{}{}", ran.out, ran.err);
    let notes = speed["notes"].to_string();
    assert!(
        notes.contains("VKINFER_BREAK is") && notes.contains("so prefill uses"),
        "a wrong kernel is replaced: {notes}"
    );
    let is_positive = |value: &Value| value.as_f64().is_some_and(|value| value > 0.0);
    assert!(is_positive(&speed["ceilings"]["reading_gbs"]) && is_positive(&speed["ceilings"]["tflops"]["fp32"]));
    let models = speed["models"].as_array().unwrap();
    assert!(models.len() >= 2 && models[models.len() - 1]["variants"].to_string().contains("experts, decoding"));
    for model in models {
        let tests = model["tests"].as_array().unwrap();
        let peers = Value::from_iter(tests.iter().map(|test| test["llama_cpp_tps"].clone()));
        assert_eq!(peers, json!([30.0, 5.0, null, 2.0, null, null]));
        assert!(tests.iter().all(|test| is_positive(&test["tps"]) && is_positive(&test["predicted_tps"])));
        let mut kernels = model["kernels"].as_array().unwrap().iter();
        assert!(kernels.any(|kernel| kernel["test"] == tests[3]["test"] && is_positive(&kernel["share_of_ceiling"])));
    }
    let inspected = user.run(&[], &format!("inspect {}", kept.display()));
    assert!(inspected.status == 0 && inspected.out.contains("llama"), "{}", inspected.err);
}

fn an_unknown_order_means_no_fragments() {
    let run = |broken| {
        let variables = [("VKINFER_EMULATE", "rdna3-32"), ("VKINFER_HIDE", "coopmat"), ("VKINFER_BREAK", broken)];
        Newcomer::new().perplexity(&variables, "-dev vk0 --kernels coopmat -ub 1")
    };
    assert_eq!(run("").status, 0);
    assert!(run("probe").err.contains("cannot run coopmat kernels"));
}

fn the_trace_shows_five_dispatches_a_layer() {
    let user = Newcomer::new();
    let path = user.0.path().join("trace.json");
    let layers = user.run(&[], "inspect llama.gguf").json["sizes"]["layers"].as_u64().unwrap() as usize;
    for flags in ["vk0", "vk0,vk0 -ts 1,1"] {
        let ran =
            user.run(&[], &format!("bench llama.gguf -p 0 -n 1 -r 1 -ub 1 --trace {} -dev {flags}", path.display()));
        assert_eq!(ran.status, 0, "{}", ran.err);
        let trace: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let names = trace["traceEvents"].as_array().unwrap().iter().filter_map(|event| event["name"].as_str());
        let count = |is_counted: fn(&str) -> bool| names.clone().filter(|name| is_counted(name)).count();
        let attentions = count(|name| name.starts_with("attend.fused"));
        assert!(attentions > 0 && attentions.is_multiple_of(layers), "{flags}");
        assert_eq!(count(|name| name.contains(" attn_") || name.contains(" ffn_")), 4 * attentions, "{flags}");
        assert_eq!(count(|name| name == "rope" || name == "merge"), 0, "{flags}");
    }
}

/// The group has the first layers, so its residual goes on to the CPU.
fn peers_are_used_only_if_their_trial_passes() {
    let (user, trace) = (Newcomer::new(), tempfile::NamedTempFile::new().unwrap());
    let placement = "-dev vk0,vk0,cpu,cpu -sm tensor --split 2,6 -t 1 --kernels fp32 -ub 1";
    let answer = |variables: &[(&str, &str)]| {
        let line =
            format!("run llama.gguf --raw -p a --temp 0 -n 8 -c 64 --trace {} {placement}", trace.path().display());
        let ran = user.run_as_typed(variables, &line);
        assert_eq!(ran.status, 0, "{}", ran.err);
        let by_peers = std::fs::read_to_string(trace.path()).unwrap().contains("sum_ranks");
        (ran.out, ran.err.contains("not peer to peer: vk0 ("), by_peers)
    };
    let (expected, asked) = (answer(&[]), ("VKINFER_P2P", "1"));
    assert_eq!((expected.1, expected.2), (false, false));
    assert_eq!(answer(&[("VKINFER_P2P", "0")]), expected);
    assert_eq!(answer(&[asked, ("VKINFER_BREAK", "sum_ranks")]), (expected.0.clone(), true, false));
    assert_eq!(answer(&[asked]), (expected.0, false, true));
}

fn main() {
    let devices = Newcomer::new().run(&[("VKINFER_P2P", "1")], "devices").json;
    let card = &devices["devices"][0];
    let has = |feature: &str| {
        card["id"] == "vk0" && card["features"].to_string().replace("no integer dot", "").contains(feature)
    };
    let tests: [(&str, &str, fn()); 17] = [
        ("peers_are_used_only_if_their_trial_passes", "memory handles", peers_are_used_only_if_their_trial_passes),
        ("no_optional_feature_is_needed", "", a_card_with_no_optional_feature_gives_the_same_answers),
        ("a_card_that_hangs_is_named", "", a_card_that_hangs_is_named),
        ("a_wrong_matmul_in_a_tensor_group_is_replaced", "", || {
            let flags = "-dev vk0,cpu -sm tensor -ts 3,1 --kernels fp32 -ub 64";
            wrong_kernels_are_replaced("matmul", flags, "prefill uses \"fp32 by matvec");
        }),
        ("a_wrong_matvec_is_replaced", "integer dot", || {
            wrong_kernels_are_replaced("matvec.q4_0.int8", "-dev vk0 --kernels int8 -ub 2", "decoding uses \"fp32");
        }),
        ("a_wrong_matmul_is_replaced", "", || {
            wrong_kernels_are_replaced("matmul", "-dev vk0 --kernels fp32 -ub 64", "prefill uses \"fp32 by matvec");
        }),
        ("wrong_coopmat_attention_is_replaced", "cooperative", || {
            wrong_kernels_are_replaced("attend.coopmat", "-dev vk0 --kernels coopmat -ub 64", "attention uses \"fp32");
        }),
        ("wrong_fused_attention_is_replaced", "", || {
            wrong_kernels_are_replaced(
                "attend.fused",
                "-dev vk0 --kernels fp32 -ub 1",
                "decoding attention uses \"fp32",
            );
        }),
        ("wrong_fragments_are_replaced", "fp16", || {
            let variables = [("VKINFER_EMULATE", "nvidia"), ("VKINFER_BREAK", "matvec.q4_0.emulated")];
            replaced_when(&variables, "-dev vk0 --kernels coopmat -ub 2", "decoding uses \"");
        }),
        ("fragments_are_not_used_unless_the_probe_confirms_an_order", "fp16", an_unknown_order_means_no_fragments),
        ("the_trace_shows_five_dispatches_a_layer", "", the_trace_shows_five_dispatches_a_layer),
        ("doctor_reports_speed", "fp16", doctor_reports_speed),
        ("a_card_with_no_right_kernel_is_refused", "", a_card_with_no_right_kernel_is_refused),
        ("results_are_kept_and_a_damaged_cache_is_rebuilt", "", results_are_kept_and_a_damaged_cache_is_rebuilt),
        ("tuning_comes_to_an_end", "", tuning_comes_to_an_end),
        ("a_hidden_feature_cannot_be_forced", "", a_hidden_feature_cannot_be_forced),
        ("doctor_names_a_wrong_kernel", "fp16", doctor_names_a_wrong_kernel),
    ];
    let is_ci = std::env::var("CI").is_ok_and(|value| value == "true");
    let trial = |(name, feature, test): (&str, &str, fn())| {
        let run = move || {
            test();
            Ok(())
        };
        let is_too_slow = name == "doctor_reports_speed" && std::env::var_os("VKINFER_ALL_TESTS").is_none();
        Trial::test(name, run).with_ignored_flag(is_too_slow || !(has(feature) || is_ci && feature.is_empty()))
    };
    libtest_mimic::run(&Arguments::from_args(), tests.map(trial).into()).exit();
}
