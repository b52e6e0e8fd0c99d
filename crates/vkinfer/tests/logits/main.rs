//! Whole models against llama.cpp's logits, on the CPU and on every Vulkan device of this machine, whole and split.
//! A test that the machine cannot run is reported as ignored.

mod adapters;
mod encoders;
mod expert_cache;
mod pictures;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use serde_json::{Value as Json, json};
use vkinfer::{CacheFormat, Engine, EngineBuilder, Kernels, Machine, Objective, Progress, Sampling, SplitMode};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../models/fixtures").join(name)
}

/// A test of one device, with its name.
type Case = (String, Box<dyn FnOnce() + Send>);

fn case(name: impl Into<String>, test: impl FnOnce() + Send + 'static) -> Case {
    (name.into(), Box::new(test))
}

fn read_json(name: &str) -> Json {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

fn parsed<T: serde::de::DeserializeOwned>(json: &Json) -> T {
    serde_json::from_value(json.clone()).unwrap()
}

fn manifest() -> Json {
    read_json("models.json")
}

fn refusal<T>(outcome: vkinfer::Result<T>) -> String {
    outcome.err().expect("it should be refused").to_string()
}

fn entry(name: &str) -> Json {
    manifest()["models"].as_array().unwrap().iter().find(|model| model["name"] == name).unwrap().clone()
}

fn builder(name: &str) -> EngineBuilder {
    Engine::builder(fixture(&format!("{name}.gguf")))
}

fn load(builder: EngineBuilder) -> Engine {
    let engine = builder.load().unwrap();
    let plan = engine.plan();
    for stage in plan.stages().iter().chain(plan.projector_stage().filter(|stage| stage.device != "cpu")) {
        assert_eq!(stage.allocated_bytes, Some(stage.planned_bytes), "{}", stage.device);
    }
    engine
}

fn logits(builder: EngineBuilder) -> Vec<Vec<f32>> {
    let (tokens, mut rows): (Vec<u32>, _) = (serde_json::from_value(manifest()["tokens"].take()).unwrap(), Vec::new());
    load(builder).logits(&tokens, |_, logits| rows.push(logits.to_vec())).unwrap();
    rows
}

/// Checks the mean KL divergence from the fixture's logits against the tolerance that came with them.
fn assert_matches(name: &str, found: &[Vec<f32>]) {
    assert_within(name, "tolerance", found);
}

fn assert_within(name: &str, key: &str, found: &[Vec<f32>]) {
    let log_softmax = |row: &[f32]| {
        let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        row.iter().map(|&logit| f64::from(logit) - total).collect::<Vec<_>>()
    };
    let bytes = std::fs::read(fixture(&format!("{name}.logits"))).unwrap();
    let expected: Vec<_> = bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect();
    assert_eq!((found.len(), found.concat().len()), (96, expected.len()));
    let divergence = |(found, expected): (&Vec<f32>, &[f32])| {
        log_softmax(expected).iter().zip(log_softmax(found)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>()
    };
    let mut distances: Vec<_> = found.iter().zip(expected.chunks(found[0].len())).map(divergence).collect();
    let model = entry(name);
    let (mean, tolerance) = (distances.iter().sum::<f64>() / 96.0, model[key].as_f64().unwrap());
    if model["has_experts"] == true {
        // A near tie in routing may fall either way.
        distances.sort_by(f64::total_cmp);
        return assert!(distances[48] <= tolerance && distances[86] <= 10.0 * tolerance, "{name}: {distances:?}");
    }
    assert!(mean <= tolerance, "{name}: {mean:e} is over {tolerance:e}");
}

/// In small batches too, so that state crosses both stages and passes.
fn a_split_matches(device: &str, name: &str) {
    let layers = entry(name)["layers"].as_u64().unwrap() as usize;
    let split = builder(name).devices([device, "cpu"]).split([1, layers - 1]).context(128).ubatch_size(40).parallel(2);
    assert_matches(name, &logits(split));
    if entry(name)["has_experts"] == true && device != "cpu" {
        let settings =
            builder(name).devices([device]).split([layers]).cpu_expert_layers(2).context(128).ubatch_size(40);
        let host = load(settings.clone()).plan().stages()[1].clone();
        assert_eq!(
            (host.device.as_str(), host.parts[0].kind, host.parts[0].layers[1]),
            ("cpu", vkinfer::PartKind::Experts, 2)
        );
        assert_matches(name, &logits(settings.clone()));
        let cached = settings.cpu_expert_layers(layers).expert_cache(2);
        assert_eq!(load(cached.clone()).plan().stages()[0].cached_experts, 2);
        assert_matches(name, &logits(cached));
    }
}

/// Uneven shares over two, three and four devices, so that some get no head or no columns.
fn tensor_groups_match(devices: &[&str], name: &str) {
    // Cards send the sums of over 32 rows as f16. In this fixture two experts' scores for token 33 differ by 2.5e-4,
    // which f16 does not resolve, and the choice changes every later token.
    let prefill = if name == "exaone-moe" { 32 } else { 40 };
    for (shares, rows) in [(&[1.0, 1.0][..], 1), (&[3.0, 1.0, 2.0], prefill), (&[2.0, 3.0, 2.0, 3.0], 1)] {
        let ranks = devices.iter().copied().cycle().take(shares.len());
        let settings = builder(name).devices(ranks).threads(1).context(128).ubatch_size(rows).parallel(2);
        let settings = settings.split_mode(SplitMode::Tensor).tensor_split(shares.iter().copied());
        assert_matches(name, &logits(settings.clone()));
        if rows > 1 && entry(name)["q8_0_cache_tolerance"].is_number() {
            assert_within(name, "q8_0_cache_tolerance", &logits(settings.cache_format(CacheFormat::Q8_0)));
        }
    }
}

/// A batch of 256 rows or more goes through a group of cards in two halves, and here a sequence spans both.
fn a_batch_in_halves_answers_alike(device: &str) {
    let results = |settings: EngineBuilder| {
        let (engine, prompt) =
            (load(settings.context(512).ubatch_size(320)), Vec::from_iter((0..300).map(|token| token % 250)));
        let answer = engine
            .generate(&prompt, &Sampling::greedy().ignore_eos(true).max_tokens(2).logprobs(0))
            .unwrap()
            .wait()
            .unwrap();
        Vec::from_iter(answer.logprobs.iter().map(|token| token.logprob))
    };
    for name in ["linear", "qwen35"] {
        let grouped =
            builder(name).devices([device; 2]).split_mode(SplitMode::Tensor).tensor_split([1.0; 2]).cache_ram(0);
        let (found, expected) = (results(grouped), results(builder(name).devices(["cpu"])));
        assert!(
            found.len() == 2 && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 0.01),
            "{found:?} {expected:?}"
        );
    }
}

/// Top-k, prompts of several chunks, embeddings and saved plans, none of which `logits` exercises.
fn a_pipeline_of_groups_answers_alike(device: &str) {
    let (plain, file) =
        (builder("llama").threads(1).context(256).ubatch_size(16), tempfile::NamedTempFile::new().unwrap());
    let grouped =
        load(plain.clone().devices([device, "cpu", "cpu", device]).split_mode(SplitMode::Tensor).split([5, 3]));
    assert_eq!(
        Vec::from_iter(grouped.plan().stages().iter().map(|stage| (stage.group, stage.layers))),
        [(0, 5), (0, 5), (1, 3), (1, 3)]
    );
    grouped.plan().save(file.path()).unwrap();
    let results = |engine: Engine| {
        let (prompt, sampling) = (Vec::from_iter(0..100), Sampling::greedy().ignore_eos(true).max_tokens(20));
        (
            engine.generate(&prompt, &sampling).unwrap().wait().unwrap().tokens,
            engine.embed(&prompt).unwrap().wait().unwrap(),
        )
    };
    let (expected, found) = (results(load(plain.devices(["cpu"]))), results(grouped));
    assert!(found.0 == expected.0 && found.1.iter().zip(&expected.1).all(|(a, b)| (a - b).abs() < 1e-3));
    assert_eq!(results(load(builder("llama").saved_plan(file.path()).threads(1))), found);
}

fn splits_change_no_bit(device: &str) {
    for rows in [1, 40] {
        let on = |layers: &[usize]| {
            logits(
                builder("llama")
                    .devices(vec![device; layers.len()])
                    .split(layers.iter().copied())
                    .context(128)
                    .ubatch_size(rows)
                    .threads(1),
            )
        };
        let whole = on(&[8]);
        assert!(on(&[3, 5]) == whole && on(&[1; 8]) == whole, "{rows} rows");
    }
}

/// A prompt of several chunks flows through the stages at once, which `logits` does not exercise.
fn overlapped_prefill_changes_nothing(device: &str) {
    let answer = |layers: &[usize]| {
        let engine = load(
            builder("llama")
                .devices(vec![device; layers.len()])
                .split(layers.iter().copied())
                .context(256)
                .ubatch_size(16),
        );
        engine
            .generate(&(0..200).collect::<Vec<_>>(), &Sampling::greedy().ignore_eos(true).max_tokens(20))
            .unwrap()
            .wait()
            .unwrap()
            .tokens
    };
    assert_eq!(answer(&[2, 3, 3]), answer(&[8]));
}

/// A software driver never pays as a streaming card, so a saved plan makes it one.
fn streaming_matches(device: &str, name: &str, kernels: Kernels, host_blocks: usize) {
    let file = tempfile::NamedTempFile::new().unwrap();
    load(builder(name).devices([device]).context(128).ubatch_size(70)).plan().save(file.path()).unwrap();
    let mut plan: Json = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap();
    let mut card = plan["stages"][0].take();
    let blocks = if card["units"][1] == host_blocks { json!([0, 0]) } else { json!([host_blocks, card["units"][1]]) };
    (card["units"], card["streams_from_rows"]) = (blocks, json!(16));
    plan["stages"] = json!([{"device": "cpu", "name": "", "units": [0, host_blocks]}, card]);
    std::fs::write(file.path(), plan.to_string()).unwrap();

    let streaming = || builder(name).saved_plan(file.path()).kernels(kernels);
    assert_matches(name, &logits(streaming()));
    let (engine, trace) = (load(streaming().trace(true)), tempfile::NamedTempFile::new().unwrap());
    engine.logits(&[1; 40], |_, _| ()).unwrap();
    engine.save_trace(trace.path()).unwrap();
    assert!(std::fs::read_to_string(trace.path()).unwrap().contains("matmul."), "the card multiplied nothing");
}

fn planned_bytes_are_allocated_bytes(device: &str) {
    let mut rng = fastrand::Rng::with_seed(5);
    for round in 0..6 {
        let (name, first) = [("llama", rng.usize(1..8)), ("qwen3", 1), ("q3_k", 1)][round % 3];
        let layers = [8, 2, 1][round % 3];
        let (context, sequences) = (rng.usize(70..200), rng.usize(1..3));
        let settings = builder(name)
            .devices([device, device])
            .split([first, layers - first])
            .context(context)
            .parallel(sequences)
            .ubatch_size(rng.usize(1..100));
        let planned: Vec<_> = load(settings.clone()).plan().stages().iter().map(|stage| stage.planned_bytes).collect();
        let engine = load(settings.clone().vram(planned.clone()));
        let answer =
            engine.generate(&vec![7; context - 3], &Sampling::greedy().ignore_eos(true)).unwrap().wait().unwrap();
        assert_eq!((answer.tokens.len(), answer.finish_reason), (4, vkinfer::FinishReason::ContextFull));
        let refusal = settings.vram([planned[0] - 1]).load().unwrap_err().to_string();
        assert!(refusal.contains(&format!("({} bytes) and may use {} bytes", planned[0], planned[0] - 1)), "{refusal}");
    }
}

/// Each card's first upload waits for the other's, which would never come if they took turns.
fn cards_load_side_by_side(device: &str) {
    let uploaders = Arc::new((Mutex::new(HashSet::new()), Condvar::new()));
    let (seen, settings) = (uploaders.clone(), builder("llama").devices([device, device]).split([4, 4]));
    load(settings.context(128).ubatch_size(40).on_progress(move |progress| {
        if let Progress::Load { .. } = progress {
            let mut threads = seen.0.lock().unwrap();
            threads.insert(std::thread::current().id());
            seen.1.notify_all();
            let (_threads, wait) =
                seen.1.wait_timeout_while(threads, Duration::from_secs(600), |all| all.len() < 2).unwrap();
            assert!(!wait.timed_out());
        }
    }));
    assert_eq!(uploaders.0.lock().unwrap().len(), 2);
}

fn a_longer_context_takes_more_cards(device: &str) {
    let cap = load(builder("llama").devices([device]).context(512).ubatch_size(64)).plan().stages()[0].planned_bytes;
    let capped =
        |count| builder("llama").devices(vec![device; count]).vram(vec![cap; count]).objective(Objective::Context);
    let (one, two) = (load(capped(1)), load(capped(2)));
    assert!(two.plan().context() > one.plan().context() && two.plan().stages().len() == 2, "{one:?} {two:?}");
    let full =
        two.generate(&vec![9; two.plan().context()], &Sampling::greedy().ignore_eos(true)).unwrap().wait().unwrap();
    assert_eq!(full.finish_reason, vkinfer::FinishReason::ContextFull);
}

fn uploaded_weights_leave_host_memory(device: &str) {
    let copy = tempfile::NamedTempFile::new().unwrap();
    let bytes = std::fs::copy(fixture("llama.gguf"), &copy).unwrap();
    let alone = Engine::builder(&copy).devices([device]).kernels(Kernels::Fp32).context(128).ubatch_size(1);
    for settings in [alone.clone(), alone.devices([device; 2]).split_mode(SplitMode::Tensor).tensor_split([1.0; 2])] {
        let (_engine, maps) = (settings.load().unwrap(), std::fs::read_to_string("/proc/self/smaps").unwrap());
        let resident = maps.split_once(copy.path().to_str().unwrap()).unwrap().1.split_once("Rss:").unwrap().1;
        let kib: u64 = resident.split_whitespace().next().unwrap().parse().unwrap();
        assert!(kib * 1024 < bytes / 2, "{kib} KiB of {bytes} bytes");
    }
}

/// Between them they have every kind of state that a split or a tensor-parallel group must divide.
const DIVIDED_ON_CARDS: [&str; 5] = ["gpt-oss", "gemma4-e", "qwen35", "deepseek2", "nemotron_h_moe"];

fn main() {
    let cache = tempfile::tempdir().unwrap();
    // SAFETY: no other thread has started yet.
    unsafe {
        std::env::set_var("XDG_CACHE_HOME", cache.path());
        // Rolled loops spare a software driver most of its compiling.
        std::env::set_var("VKINFER_HIDE", std::env::var("VKINFER_HIDE").unwrap_or("unrolling".into()));
    }
    let machine = Machine::detect();
    let cards: Vec<_> = machine.devices().iter().filter(|device| device.id.starts_with("vk")).collect();
    let runs = |id: &str, kernels| {
        let features = cards.iter().filter(|card| card.id == id).flat_map(|card| &card.features);
        let wanted = |feature: &String| match kernels {
            Kernels::Int8 => feature.ends_with("integer dot") && !feature.starts_with("no"),
            Kernels::Fp16 => feature == "fp16",
            Kernels::Coopmat => feature.ends_with("cooperative matrices"),
            _ => true,
        };
        id == "cpu" || features.into_iter().any(wanted)
    };
    let mut trials = Vec::new();
    let mut add = |name: String, runnable: bool, test: Box<dyn FnOnce() + Send>| {
        let run = move || {
            test();
            Ok(())
        };
        trials.push(Trial::test(name, run).with_ignored_flag(!runnable));
    };

    for device in (0..cards.len().max(1)).map(|index| format!("vk{index}")).chain(["cpu".into()]) {
        let (device, is_card): (&'static str, _) = (device.clone().leak(), device != "cpu");
        let present = !is_card || !cards.is_empty();
        for model in manifest()["models"].as_array().unwrap() {
            let name: &'static str = model["name"].as_str().unwrap().to_owned().leak();
            let is_family = model["layers"].is_number();
            let is_quantised = name.contains('_') && !is_family;
            // They bring a card no operation that another family does not, only more shapes to compile.
            let is_thorough = !is_card || std::env::var_os("VKINFER_ALL_TESTS").is_some();
            if model["is_relative"] == true && !is_thorough {
                continue;
            }
            // The kernels' own tests hold every format on a card to the reference, and compiling them takes minutes.
            if is_card && is_quantised && !["q4_0", "q5_k", "iq_large"].contains(&name) {
                continue;
            }
            let is_divided = is_family && (is_thorough || DIVIDED_ON_CARDS.contains(&name));
            if is_divided {
                add(format!("{device}::{name}::split"), present, Box::new(|| a_split_matches(device, name)));
            }
            // Its residual has several streams.
            if name != "qwen4exp" && (!is_card || is_divided || ["linear", "qwen2", "q4_0"].contains(&name)) {
                add(
                    format!("{device}::{name}::tensor"),
                    present,
                    Box::new(move || tensor_groups_match(&[device, "cpu"], name)),
                );
            }
            let families = [
                (Kernels::Fp32, true),
                (Kernels::Int8, is_quantised),
                (Kernels::Fp16, is_quantised),
                (Kernels::Coopmat, !is_family),
            ];
            for (kernels, _) in families.into_iter().take(if is_card { 4 } else { 1 }).filter(|(_, applies)| *applies) {
                let is_routine = ["llama3", "q4_0"].contains(&name)
                    || kernels == if is_quantised { Kernels::Int8 } else { Kernels::Fp32 };
                let runs = |device, kernels| runs(device, kernels) && (is_thorough || is_routine);
                let on = move |rows| builder(name).devices([device]).kernels(kernels).context(128).ubatch_size(rows);
                // The other two families decode with the kernels of these.
                let sizes =
                    [96, 1].into_iter().take(if matches!(kernels, Kernels::Fp32 | Kernels::Int8) { 2 } else { 1 });
                let family = if is_card { format!("::{kernels:?}").to_lowercase() } else { String::new() };
                if model["q8_0_cache_tolerance"].is_number() {
                    let sizes = sizes.clone();
                    let test = move || {
                        sizes.for_each(|rows| {
                            assert_within(
                                name,
                                "q8_0_cache_tolerance",
                                &logits(on(rows).cache_format(CacheFormat::Q8_0)),
                            )
                        })
                    };
                    add(format!("{device}::{name}::q8_0_cache{family}"), runs(device, kernels), Box::new(test));
                }
                let test = move || sizes.for_each(|rows| assert_matches(name, &logits(on(rows))));
                add(format!("{device}::{name}{family}"), runs(device, kernels), Box::new(test));
            }
        }
        for (name, test) in [adapters::cases, encoders::cases, expert_cache::cases, pictures::cases]
            .into_iter()
            .flat_map(|cases| cases(device))
        {
            add(format!("{device}::{name}"), present, test);
        }
        add(
            format!("{device}::a_pipeline_of_groups_answers_alike"),
            present,
            Box::new(|| a_pipeline_of_groups_answers_alike(device)),
        );
        add(format!("{device}::splits_change_no_bit"), present, Box::new(|| splits_change_no_bit(device)));
        add(
            format!("{device}::overlapped_prefill_changes_nothing"),
            present,
            Box::new(|| overlapped_prefill_changes_nothing(device)),
        );
        add(
            format!("{device}::planned_bytes_are_allocated_bytes"),
            present,
            Box::new(|| planned_bytes_are_allocated_bytes(device)),
        );
        if is_card {
            add(
                format!("{device}::uploaded_weights_leave_host_memory"),
                present && cfg!(target_os = "linux"),
                Box::new(|| uploaded_weights_leave_host_memory(device)),
            );
            add(format!("{device}::a_batch_in_halves"), present, Box::new(|| a_batch_in_halves_answers_alike(device)));
            add(format!("{device}::cards_load_side_by_side"), present, Box::new(|| cards_load_side_by_side(device)));
            add(
                format!("{device}::a_longer_context_takes_more_cards"),
                present,
                Box::new(|| a_longer_context_takes_more_cards(device)),
            );
            add(
                format!("{device}::streaming::with_biases"),
                present,
                Box::new(|| streaming_matches(device, "qwen2", Kernels::Fp32, 3)),
            );
            add(
                format!("{device}::streaming::experts"),
                present,
                Box::new(|| streaming_matches(device, "gpt-oss", Kernels::Fp32, 3)),
            );
            add(
                format!("{device}::streaming::int8"),
                runs(device, Kernels::Int8),
                Box::new(|| streaming_matches(device, "q5_k", Kernels::Int8, 3)),
            );
        }
    }
    // Otherwise a driver that does not load would leave the cards' tests ignored, and CI green.
    let (has_card, is_ci) = (!cards.is_empty(), std::env::var("CI").is_ok_and(|value| value == "true"));
    add("a_vulkan_driver_loads".into(), has_card || is_ci, Box::new(move || assert!(has_card, "CI=true requires one")));
    let mixed: Vec<_> = cards.iter().take(7).map(|card| card.id.clone()).chain(["cpu".into()]).collect();
    let ranks = mixed.clone();
    let test = move || tensor_groups_match(&Vec::from_iter(ranks.iter().map(String::as_str)), "linear");
    add("a_tensor_group_of_every_driver_matches".into(), !cards.is_empty(), Box::new(test));
    let test = move || {
        let layers: Vec<_> = (0..mixed.len()).map(|index| (8 + index) / mixed.len()).collect();
        assert_matches("llama", &logits(builder("llama").devices(&mixed).split(layers).context(128).ubatch_size(40)));
    };
    add("a_split_over_every_device_matches".into(), !cards.is_empty(), Box::new(test));
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);
    drop(cache);
    conclusion.exit();
}
