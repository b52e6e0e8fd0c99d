//! Speculation changes how fast an answer comes, and nothing else. On the CPU a result does not depend on its batch, so
//! answers must be identical.

use std::path::{Path, PathBuf};

use vkinfer::{Completion, Engine, EngineBuilder, ErrorKind, Sampling};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../models/fixtures/{name}.gguf"))
}

fn builder(name: &str) -> EngineBuilder {
    Engine::builder(fixture(name)).devices(["cpu"]).threads(1).context(300).ubatch_size(24).parallel(2)
}

/// Two at a time, each followed by a second turn that fills the context.
fn answers(builder: EngineBuilder) -> Vec<Completion> {
    let (engine, mut all) = (builder.load().unwrap(), Vec::<Completion>::new());
    let samplings = [Sampling::greedy(), Sampling::new().temperature(0.3).seed(4).frequency_penalty(0.05)]
        .map(|sampling| sampling.ignore_eos(true));
    let mut prompts = [7, 11].map(|period| Vec::from_iter((0..50).map(|index| 40 + index % period)));
    for limit in [90, 1000] {
        let start = |at: usize| engine.generate(&prompts[at], &samplings[at].clone().max_tokens(limit)).unwrap();
        let both = [start(0), start(1)].map(|generation| generation.wait().unwrap());
        prompts.iter_mut().zip(&both).for_each(|(prompt, answer)| prompt.extend(answer.tokens.iter().chain(&[5])));
        all.extend(both);
    }
    assert_eq!(engine.status().pages_in_use, 0);
    all
}

/// Returns how many draft tokens were accepted, and how many rejected.
fn assert_unchanged(name: &str, drafted: EngineBuilder) -> [usize; 2] {
    let (expected, found) = (answers(builder(name).draft_none()), answers(drafted));
    assert!(
        found.iter().zip(&expected).all(|(a, b)| (&a.tokens, a.finish_reason) == (&b.tokens, b.finish_reason)),
        "{name}"
    );
    [
        found.iter().map(|completion| completion.accepted_tokens).sum(),
        found.iter().map(|completion| completion.drafted_tokens - completion.accepted_tokens).sum(),
    ]
}

#[test]
fn pages_windows_and_recurrent_state_are_all_taken_back() {
    for name in ["llama", "gemma3", "gemma4-e", "gpt-oss", "qwen35", "qwen35moe-fused"] {
        // A model drafts its own greedy answer, and not always its sampled one.
        let [right, wrong] = assert_unchanged(name, builder(name).draft(fixture(name)).draft_tokens(3));
        assert!(right > 150 && wrong > 10, "{name}: {right} {wrong}");
        assert!(assert_unchanged(name, builder(name).draft_ngram().draft_tokens(7)) != [0, 0], "{name}");
        assert_unchanged(name, builder(name).draft_ngram());
    }
}

#[test]
fn another_model_drafts_for_a_pipeline() {
    let split = builder("llama").devices(["cpu", "cpu"]).split([4, 4]).draft(fixture("llama3"));
    assert!(assert_unchanged("llama", split.clone().draft_tokens(2))[1] > 100);
    let plan = split.load().unwrap().plan();
    assert!(matches!(plan.draft_stages(), [stage] if stage.allocated_bytes == Some(stage.planned_bytes)));
    assert_unchanged("llama", split);
}

#[test]
fn further_guesses_in_flight_change_no_answer() {
    for (name, layers) in [("llama", vec![2, 3, 3]), ("gemma3", vec![3, 4])] {
        let split = builder(name).parallel(1).devices(vec!["cpu"; layers.len()]).split(layers).draft_ngram();
        assert!(assert_unchanged(name, split.draft_tokens(2)).iter().all(|&count| count > 10), "{name}");
    }
}

#[test]
fn sampling_keeps_the_distribution_that_the_logits_give() {
    const ANSWERS: usize = 3000;
    let (engine, prompt) = (builder("llama").draft(fixture("llama")).draft_tokens(2).load().unwrap(), [1, 50, 60]);
    let sampling = Sampling::new().temperature(1.0).top_k(0).top_p(1.0).min_p(0.0).ignore_eos(true).max_tokens(3);
    let chances = |tokens: &[u32]| {
        let mut weights = Vec::new();
        engine
            .logits(tokens, |_, logits| weights = logits.iter().map(|&logit| f64::from(logit).exp()).collect())
            .unwrap();
        Vec::from_iter(weights.iter().map(|weight| weight / weights.iter().sum::<f64>()))
    };
    // The second token is the first that is drafted.
    let (mut expected, mut counts, mut accepted) = (vec![0.0; 288], vec![0.0; 288], 0);
    for (first, chance) in (0..).zip(chances(&prompt)) {
        let seconds = chances(&[&prompt[..], &[first]].concat());
        expected.iter_mut().zip(seconds).for_each(|(sum, second)| *sum += ANSWERS as f64 * chance * second);
    }
    for seed in 0..ANSWERS as u64 {
        let answer = engine.generate(&prompt, &sampling.clone().seed(seed)).unwrap().wait().unwrap();
        counts[answer.tokens[1] as usize] += 1.0;
        accepted += answer.accepted_tokens;
    }
    let terms = Vec::from_iter(
        counts
            .iter()
            .zip(&expected)
            .filter(|(_, mean)| **mean >= 5.0)
            .map(|(count, mean)| (count - mean).powi(2) / mean),
    );
    let (chi_squared, freedom) = (terms.iter().sum::<f64>(), terms.len() as f64);
    assert!(freedom > 20.0 && chi_squared < freedom + 4.0 * (2.0 * freedom).sqrt(), "{chi_squared} for {freedom}");
    assert!((100..ANSWERS - 100).contains(&accepted), "{accepted}");
}

#[test]
fn a_draft_with_other_tokens_is_refused() {
    let refusal = builder("llama").draft(fixture("qwen3")).load().unwrap_err();
    assert!(refusal.to_string().contains("cannot draft"), "{refusal}");
    assert_eq!(builder("llama").draft_ngram().draft_tokens(8).load().unwrap_err().kind(), ErrorKind::InvalidInput);
}
