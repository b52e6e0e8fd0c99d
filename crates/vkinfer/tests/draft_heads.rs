//! Draft heads against llama.cpp's logits, on the CPU and on the first Vulkan device, and in whole answers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use libtest_mimic::{Arguments, Trial};
use vkinfer::{Completion, Engine, EngineBuilder, ErrorKind, Kernels, Machine, Sampling, SplitMode};
use vkinfer_common::{Executor, Reporter};
use vkinfer_devices::DeviceSettings;
use vkinfer_gguf::Gguf;
use vkinfer_model::{Batch, DraftHead, Logits, Model, Wanted};
use vkinfer_plan::{Placement, Request};
use vkinfer_runtime::{Loader, Weights};

/// Each head, and its model if that is in another file.
const HEADS: [(&str, Option<&str>); 4] = [
    ("qwen35-mtp", None),
    ("qwen35moe-mtp", None),
    ("mtp-gemma4-e", Some("gemma4-e")),
    ("mtp-gemma4-26b", Some("gemma4-26b")),
];
const VOCABULARY: usize = 288;
const STEPS: usize = 4;
/// Of the median KL divergence. The head adds its rounding to the model's, whose limit is 1e-4.
const TOLERANCE: f64 = 3e-4;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../models/fixtures").join(name)
}

/// Of the model, and of the head.
fn paths(head: &str, model: Option<&str>) -> [PathBuf; 2] {
    let head = fixture(&format!("heads/{head}.gguf"));
    [model.map_or(head.clone(), |model| fixture(&format!("{model}.gguf"))), head]
}

fn executor(device: &str, [model_path, head_path]: [PathBuf; 2]) -> Arc<dyn Executor> {
    let (mut file, head_file) = (Gguf::open(&model_path).unwrap(), Gguf::open(&head_path).unwrap());
    let mut model = Model::from_header(&file).unwrap();
    model.draft_head = DraftHead::from_header(&head_file, 1, &model).unwrap().map(Box::new);
    file.attach(head_file);
    let settings =
        DeviceSettings { names: vec![device.into()], kernels: Kernels::Fp32, threads: Some(1), ..Default::default() };
    let placement = Placement::Layers(vec![model.layers.len()]);
    let request = Request { placement, context: Some(128), chunk: Some(96), ..Request::default() };
    let situation = settings.situation(&model, request, false).unwrap();
    let weights = Weights { file: file.into(), model: model.into(), draft_file: None };
    let mut loaded = Loader::new(weights, situation, false, Reporter::default()).load().unwrap();
    assert_eq!(loaded.replicas[0].allocated, Some(vec![loaded.replicas[0].plan.stages[0].bytes]));
    loaded.executors.remove(0)
}

fn divergence(expected: &[f32], found: &[f32]) -> f64 {
    let log_softmax = |row: &[f32]| {
        let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        Vec::from_iter(row.iter().map(|&logit| f64::from(logit) - total))
    };
    log_softmax(expected).iter().zip(log_softmax(found)).map(|(p, q)| p.exp() * (p - q)).sum()
}

/// Pairs tokens and hidden states as `models/tools/head_oracle.py` does.
fn logits_match(device: &str, head: &str, model: Option<&str>) {
    let manifest: serde_json::Value = serde_json::from_slice(&std::fs::read(fixture("models.json")).unwrap()).unwrap();
    let tokens: Vec<u32> = serde_json::from_value(manifest["tokens"].clone()).unwrap();
    let bytes = std::fs::read(fixture(&format!("heads/{head}.logits"))).unwrap();
    let expected = Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)));
    let (executor, seen) = (executor(device, paths(head, model)), tokens.len() - 1);
    let (hidden, mut found) = (executor.profile().hidden, Vec::new());
    let run = |tokens: &[u32], position, extras: Vec<f32>| {
        let mut batch =
            Batch { returns_activations: true, is_for_draft_head: !extras.is_empty(), extras, ..Batch::default() };
        batch.push(tokens, position, &[1, 0]);
        batch.request(tokens.len(), Wanted::AllLogits);
        let pass = executor.run(batch);
        assert_eq!(pass.failure, None);
        (pass.activations, pass.logits.into_iter().flat_map(Logits::into_values))
    };
    let mut states = [vec![0.0; hidden], run(&tokens[..seen], 0, Vec::new()).0].concat();
    for step in 0..STEPS {
        let likeliest = || vkinfer_model::logits::top_k(&expected[found.len() - VOCABULARY..found.len()], 1)[0].0;
        let rows = if step > 0 { vec![likeliest()] } else { tokens[if model.is_some() { seen } else { 0 }..].into() };
        let position = if model.is_some() { seen - 1 } else { seen + step + 1 - rows.len() };
        let logits;
        (states, logits) = run(&rows, position, states[states.len() - rows.len() * hidden..].into());
        found.extend(logits);
    }
    assert_eq!(found.len(), expected.len());
    let mut distances =
        Vec::from_iter(expected.chunks(VOCABULARY).zip(found.chunks(VOCABULARY)).map(|(a, b)| divergence(a, b)));
    assert!(distances.iter().rev().take(STEPS).all(|&chained| chained < 10.0 * TOLERANCE), "{distances:?}");
    distances.sort_by(f64::total_cmp);
    println!("{head}: median {:e}", distances[(distances.len() - 1) / 2]);
    assert!(
        distances[(distances.len() - 1) / 2] < TOLERANCE && distances[distances.len() * 9 / 10] < 10.0 * TOLERANCE,
        "{distances:?}"
    );
}

fn builder(path: &Path) -> EngineBuilder {
    Engine::builder(path).devices(["cpu"]).threads(1).context(400).ubatch_size(24).parallel(2)
}

/// Two at a time, each with a second turn.
fn answers(builder: EngineBuilder) -> Vec<Completion> {
    let (engine, mut all) = (builder.load().unwrap(), Vec::<Completion>::new());
    let mut prompts = [7, 11].map(|step| Vec::from_iter((0..100).map(|index| index * step % 280)));
    for _ in 0..2 {
        let sampling = Sampling::greedy().ignore_eos(true).max_tokens(100);
        let both = prompts
            .each_ref()
            .map(|prompt| engine.generate(prompt, &sampling).unwrap())
            .map(|answer| answer.wait().unwrap());
        prompts.iter_mut().zip(&both).for_each(|(prompt, answer)| prompt.extend(answer.tokens.iter().chain(&[5])));
        all.extend(both);
    }
    all
}

fn answers_do_not_change(head: &str, model: Option<&str>) {
    let [model_path, head_path] = paths(head, model);
    let expected = Vec::from_iter(answers(builder(&model_path).draft_none()).into_iter().map(|answer| answer.tokens));
    let drafting =
        if model.is_some() { builder(&model_path).draft(head_path) } else { builder(&model_path).draft_head() };
    let split = drafting.clone().devices(["cpu", "cpu"]).split([1, drafting.plan().unwrap().stages()[0].layers - 1]);
    for (builder, least_drafted) in
        [(drafting.clone().draft_tokens(3), 600), (split.draft_tokens(2), 400), (drafting, 0)]
    {
        let found = answers(builder);
        assert!(found.iter().map(|answer| answer.drafted_tokens).sum::<usize>() >= least_drafted);
        assert_eq!(Vec::from_iter(found.into_iter().map(|answer| answer.tokens)), expected);
    }
}

fn heads_are_found_placed_and_refused() {
    let [qwen, _] = paths("qwen35-mtp", None);
    let bytes =
        |builder: EngineBuilder| builder.plan().map(|plan| (plan.has_draft_head(), plan.stages()[0].planned_bytes));
    let ((has_head, with), (_, without)) =
        (bytes(builder(&qwen)).unwrap(), bytes(builder(&qwen).draft_none()).unwrap());
    assert!(has_head && with > without);
    assert_eq!(bytes(builder(&qwen).vram([with - 1])), Ok((false, without)));
    assert_eq!(bytes(builder(&qwen).draft_head().vram([with - 1])).unwrap_err().kind(), ErrorKind::OutOfMemory);

    let (folder, [model, head]) = (tempfile::tempdir().unwrap(), paths("mtp-gemma4-e", Some("gemma4-e")));
    let copy = |from: &Path, name: &str| {
        std::fs::copy(from, folder.path().join(name)).map(|_| folder.path().join(name)).unwrap()
    };
    let beside = copy(&model, "model.gguf");
    copy(&paths("mtp-gemma4-26b", None)[1], "mtp-another.gguf");
    assert!(!builder(&beside).load().unwrap().plan().has_draft_head());
    copy(&head, "mtp-model.gguf");
    assert!(builder(&beside).load().unwrap().plan().has_draft_head());

    let refusals = [
        (builder(&head), "give it with --draft"),
        (builder(&qwen).draft(&head), "for another model"),
        (builder(&model).draft_head(), "has no draft head"),
        (builder(&qwen).draft_head().devices(["cpu", "cpu"]).split_mode(SplitMode::Tensor), "--split-mode tensor"),
    ];
    for (builder, cause) in refusals {
        let error = builder.load().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

fn main() {
    let cache = tempfile::tempdir().unwrap();
    // SAFETY: no other thread has started yet.
    unsafe {
        std::env::set_var("XDG_CACHE_HOME", cache.path());
        std::env::set_var("VKINFER_HIDE", "unrolling");
    }
    let has_card = Machine::detect().devices().iter().any(|device| device.id == "vk0");
    let trial = |name: String, test: Box<dyn FnOnce() + Send>| {
        Trial::test(name, move || {
            test();
            Ok(())
        })
    };
    let mut trials =
        vec![trial("heads_are_found_placed_and_refused".into(), Box::new(heads_are_found_placed_and_refused))];
    for (head, model) in HEADS {
        for device in ["cpu", "vk0"] {
            let logits =
                trial(format!("{head}::{device}::logits_match"), Box::new(move || logits_match(device, head, model)));
            trials.push(logits.with_ignored_flag(device != "cpu" && !has_card));
        }
        trials.push(trial(
            format!("{head}::answers_do_not_change"),
            Box::new(move || answers_do_not_change(head, model)),
        ));
    }
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials);
    drop(cache);
    conclusion.exit();
}
