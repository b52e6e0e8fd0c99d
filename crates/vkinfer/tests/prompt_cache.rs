//! Prompts are read once, whatever the model's state and wherever that has gone meanwhile. On the CPU a result does not
//! depend on its batch, so answers must be those of a fresh engine.

use std::path::{Path, PathBuf};

use vkinfer::{CacheFormat, Completion, Engine, EngineBuilder, Generation, Message, Sampling, SplitMode};

/// Plain, windowed, recurrent, and windowed with shared caches.
const MODELS: [&str; 4] = ["llama", "gemma3", "qwen35", "gemma4-e"];
const PAGE: usize = 64;
const TEMPLATE: &str = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>think:{% endif %}";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../models/fixtures/{name}.gguf"))
}

fn builder(name: &str) -> EngineBuilder {
    Engine::builder(fixture(name)).devices(["cpu"]).threads(1).context(1024).ubatch_size(48).chat_template(TEMPLATE)
}

fn sampling(tokens: usize) -> Sampling {
    Sampling::greedy().ignore_eos(true).max_tokens(tokens)
}

fn generate(engine: &Engine, prompt: &[u32], tokens: usize) -> Completion {
    engine.generate(prompt, &sampling(tokens)).unwrap().wait().unwrap()
}

fn cold(builder: &EngineBuilder, prompt: &[u32], tokens: usize) -> Vec<u32> {
    generate(&builder.clone().draft_none().load().unwrap(), prompt, tokens).tokens
}

fn text(seed: u64, length: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| rng.u32(..288)).collect()
}

#[test]
fn three_conversations_take_turns_in_one_slot() {
    for name in MODELS {
        let (engine, mut texts) = (builder(name).load().unwrap(), [1, 2, 3].map(|seed| text(seed, 500)));
        for turn in 0..3 {
            for history in &mut texts {
                let known = history.len();
                history.extend(text(turn, 30));
                let answer = generate(&engine, history, 90);
                assert!(
                    turn == 0 || answer.cached_tokens + PAGE > known,
                    "{name}: {} of {known}",
                    answer.cached_tokens
                );
                assert_eq!(answer.tokens, cold(&builder(name), history, 90), "{name}");
                history.extend(answer.tokens);
            }
        }
    }
}

#[test]
fn chats_share_their_system_prompt_even_after_long_answers_and_when_they_come_together() {
    for name in MODELS {
        let chat = |engine: &Engine, question: usize| {
            let messages = [Message::system("Follow the rules. ".repeat(20)), Message::user(format!("{question}?"))];
            engine.chat(&messages, &sampling(300)).unwrap()
        };
        let (in_turn, together) = (builder(name).load().unwrap(), builder(name).parallel(4).load().unwrap());
        let expected = Vec::from_iter((0..4).map(|question| chat(&in_turn, question).wait().unwrap()));
        assert!(
            expected[1..].iter().all(|answer| answer.cached_tokens + PAGE > answer.prompt_tokens),
            "{name}: {:?}",
            Vec::from_iter(expected.iter().map(|answer| (answer.cached_tokens, answer.prompt_tokens)))
        );
        let found = Vec::from_iter((0..4).map(|question| chat(&together, question))).into_iter().map(Generation::wait);
        assert!(found.zip(&expected).all(|(found, expected)| found.unwrap().tokens == expected.tokens), "{name}");
        assert!(
            together.status().prompt_tokens < 2 * expected[0].prompt_tokens as u64,
            "{name}: {:?}",
            together.status()
        );
    }
}

#[test]
fn requests_that_outgrow_the_pool_are_paused_and_give_the_same_answers() {
    for (name, ram) in MODELS.into_iter().flat_map(|name| [(name, 1 << 30), (name, 0)]) {
        let engine = builder(name).context(512).parallel(4).cache_tokens(512).cache_ram(ram).load().unwrap();
        assert!(engine.plan().stages().iter().all(|stage| stage.allocated_bytes == Some(stage.planned_bytes)));
        let prompts = [1, 2, 3, 4].map(|seed| text(seed, 60));
        let started = prompts.each_ref().map(|prompt| engine.generate(prompt, &sampling(400)).unwrap());
        for (answer, prompt) in started.into_iter().zip(&prompts) {
            assert_eq!(answer.wait().unwrap().tokens, cold(&builder(name), prompt, 400), "{name}");
        }
        let status = engine.status();
        assert_eq!((status.pages, status.pages_in_use, status.cache_ram_bytes > 0), (8, 0, ram > 0));
        // With room in host memory nothing is read twice.
        assert!(ram == 0 || status.prompt_tokens == 4 * 60, "{name}: {status:?}");
    }
}

fn files(folder: &Path) -> Vec<PathBuf> {
    folder.join("vkinfer-prompts").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_conversation_survives_a_restart_and_a_change_of_placement() {
    // A tensor-parallel group runs without the last model's draft head.
    for name in MODELS.into_iter().chain(["heads/qwen35-mtp"]) {
        let (folder, mut history) = (tempfile::tempdir().unwrap(), text(1, 300));
        let kept = builder(name).cache_dir(folder.path(), 1 << 30);
        let layers = kept.plan().unwrap().stages()[0].layers;
        let two = kept.clone().devices(["cpu", "cpu"]).ubatch_size(100);
        let placements =
            [kept, two.clone().split([1, layers - 1]), two.split_mode(SplitMode::Tensor).tensor_split([1.0, 1.0])];
        for (turn, placed) in placements.iter().chain(&placements[..1]).enumerate() {
            let known = history.len();
            history.extend(text(2, 30));
            let answer = generate(&placed.load().unwrap(), &history, 70);
            assert!(
                turn == 0 || answer.cached_tokens + PAGE > known,
                "{name} {turn}: {} of {known}",
                answer.cached_tokens
            );
            assert_eq!(answer.tokens, cold(&builder(name), &history, 70), "{name} {turn}");
            history.extend(answer.tokens);
        }
    }
}

#[test]
fn files_are_private_bounded_for_one_model_and_format_and_dropped_when_damaged() {
    let (folder, prompt) = (tempfile::tempdir().unwrap(), text(1, 600));
    let answer =
        |builder: EngineBuilder, limit| generate(&builder.cache_dir(folder.path(), limit).load().unwrap(), &prompt, 8);
    let expected = answer(builder("qwen3"), 1 << 30).tokens;
    assert_eq!(answer(builder("qwen3"), 1 << 30).cached_tokens, 576);
    let first_files = files(folder.path());
    assert_eq!(answer(builder("qwen3").cache_format(CacheFormat::Q8_0), 1 << 30).cached_tokens, 0);
    assert_eq!(answer(builder("qwen2"), 1 << 30).cached_tokens, 0);

    #[cfg(unix)]
    for path in first_files.iter().chain([&folder.path().join("vkinfer-prompts")]) {
        assert_eq!(std::os::unix::fs::PermissionsExt::mode(&path.metadata().unwrap().permissions()) & 0o077, 0);
    }
    for (index, path) in first_files.iter().enumerate() {
        let mut bytes = std::fs::read(path).unwrap();
        bytes[100] ^= 1;
        std::fs::write(path, &bytes[..bytes.len() - index % 2]).unwrap();
    }
    let after_damage = answer(builder("qwen3"), 1 << 30);
    assert_eq!((after_damage.cached_tokens, after_damage.tokens), (0, expected));
    assert_eq!(answer(builder("qwen3"), 1 << 30).cached_tokens, 576, "all were written again");

    let (limit, foreign) =
        (3 * first_files[0].metadata().unwrap().len(), folder.path().join("vkinfer-prompts/notes.kv"));
    std::fs::write(&foreign, "").unwrap();
    answer(builder("llama"), limit);
    assert!(
        files(folder.path()).iter().map(|path| path.metadata().unwrap().len()).sum::<u64>() <= limit
            && foreign.exists()
    );
}

#[test]
fn a_folder_that_is_too_small_keeps_a_prompts_start() {
    let (folder, prompt) = (tempfile::tempdir().unwrap(), text(1, 650));
    let answer = |limit| generate(&builder("llama").cache_dir(folder.path(), limit).load().unwrap(), &prompt, 1);
    let plan = builder("llama").plan().unwrap();
    let limit = 8 * plan.stages()[0].cache_bytes / (plan.cache_tokens() / PAGE) as u64;
    assert_eq!([answer(limit).cached_tokens, answer(limit).cached_tokens], [0, 7 * PAGE]);
}

#[test]
fn two_conversations_swap_through_little_host_memory() {
    let (first, second) = (text(1, 300), text(2, 300));
    let roomy = builder("qwen35").load().unwrap();
    generate(&roomy, &first, 1);
    let engine = builder("qwen35").cache_ram(roomy.status().cache_ram_bytes * 5 / 2).load().unwrap();
    [&first, &second].into_iter().for_each(|prompt| drop(generate(&engine, prompt, 1)));
    assert!(generate(&engine, &[first, text(3, 9)].concat(), 1).cached_tokens >= 299);
}

#[test]
fn a_request_with_many_answers_gives_way_to_another() {
    let engine = builder("llama").context(1 << 20).parallel(2).load().unwrap();
    let (greedy, endless) = (engine.grouped(), Sampling::greedy().ignore_eos(true));
    let mut many = Vec::from_iter((0..6).map(|token| greedy.generate(&[token], &endless).unwrap()));
    many[..2].iter_mut().for_each(|answer| drop(answer.next()));
    assert_eq!(generate(&engine, &[9], 1).tokens.len(), 1);
    // The answer that gave up its slot goes on.
    assert_eq!(many[1].by_ref().take(300).count(), 300);
    many[1].canceller().cancel();
    let resumed = many.swap_remove(1).wait().unwrap().tokens;
    drop(many);
    assert_eq!(resumed[..300], cold(&builder("llama"), &[1], 300));
}
