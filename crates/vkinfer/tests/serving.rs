//! What a server needs of the library: shared prefixes, replicas, and several models on one machine.

use std::path::{Path, PathBuf};

use vkinfer::{Completion, Engine, EngineBuilder, ErrorKind, Generation, Sampling, plan_together};

fn models(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../models").join(path)
}

fn builder() -> EngineBuilder {
    Engine::builder(models("fixtures/llama.gguf")).devices(["cpu"]).threads(1).context(1024).ubatch_size(32)
}

/// All at once.
fn answers(engine: &Engine, prompts: &[Vec<u32>]) -> Vec<Completion> {
    let start =
        |prompt: &Vec<u32>| engine.generate(prompt, &Sampling::greedy().ignore_eos(true).max_tokens(20)).unwrap();
    Vec::from_iter(prompts.iter().map(start)).into_iter().map(Generation::wait).map(Result::unwrap).collect()
}

fn tokens(answers: Vec<Completion>) -> Vec<Vec<u32>> {
    answers.into_iter().map(|answer| answer.tokens).collect()
}

#[test]
fn prompts_that_start_alike_are_read_once_even_when_they_come_together() {
    let prompts = Vec::from_iter((0..6).map(|last| (0..640).map(|index| index * 7 % 280).chain([last, 9]).collect()));
    let alone = Vec::from_iter(prompts.chunks(1).flat_map(|one| tokens(answers(&builder().load().unwrap(), one))));
    let engine = builder().parallel(6).load().unwrap();
    assert_eq!(tokens(answers(&engine, &prompts)), alone);
    let status = engine.status();
    assert!(status.prompt_tokens < 2 * 642 && status.prompt_tokens + status.cached_tokens == 6 * 642, "{status:?}");
    assert_eq!((status.generated_tokens, status.running, status.pages_in_use), (120, 0, 0));
}

#[test]
fn replicas_and_pipelines_give_the_same_answers_and_every_stage_works() {
    let prompts =
        Vec::from_iter((0..24).map(|request| (0..20 + 5 * request).map(|index| index * (request + 2) % 280).collect()));
    let (expected, two) =
        (tokens(answers(&builder().load().unwrap(), &prompts)), builder().devices(["cpu", "cpu"]).parallel(4));
    for placed in [two.clone().replicas(2), two.split([4, 4])] {
        let engine = placed.load().unwrap();
        assert_eq!(tokens(answers(&engine, &prompts)), expected);
        assert_eq!(engine.status().busy.values().filter(|time| !time.is_zero()).count(), 2);
    }
}

#[test]
fn models_get_cards_of_their_own_until_they_must_share() {
    let on_cards = |count| {
        let one = Engine::builder(models("fixtures/llama.gguf")).rig(models("rigs/pascal-trio.toml")).context(1 << 21);
        plan_together(&vec![one.devices(["0", "1", "2"]); count])
    };
    let cards =
        |count| Vec::from_iter(on_cards(count).unwrap().iter().map(|(_, plan)| plan.stages()[0].device.clone()));
    let mut apart = cards(3);
    apart.sort();
    assert_eq!(apart, ["GTX 1070", "P104-100", "P106-100"]);
    assert_eq!(cards(5).len(), 5);
    assert_eq!(on_cards(12).unwrap_err().kind(), ErrorKind::OutOfMemory);
}
