//! The library as an embedder uses it, on the CPU.

use std::path::{Path, PathBuf};

use vkinfer::{ChatOptions, Completion, Engine, EngineBuilder, ErrorKind, FinishReason, Message, ModelFile, Sampling};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../models/fixtures").join(name)
}

fn builder() -> EngineBuilder {
    Engine::builder(fixture("llama.gguf")).devices(["cpu"]).threads(1).context(256).ubatch_size(24)
}

fn endless() -> Sampling {
    Sampling::greedy().ignore_eos(true)
}

fn generate(engine: &Engine, tokens: &[u32], sampling: Sampling) -> Completion {
    engine.generate(tokens, &sampling).unwrap().wait().unwrap()
}

#[test]
fn pieces_join_to_the_text_and_a_seed_repeats_it() {
    let (engine, sampling) =
        (builder().load().unwrap(), Sampling::new().temperature(1.5).ignore_eos(true).max_tokens(60));
    let answer = |seed| {
        let mut generation = engine.chat(&[Message::user("hi")], &sampling.clone().seed(seed)).unwrap();
        let pieces: Vec<_> = generation.by_ref().map(Result::unwrap).collect();
        let completion = generation.wait().unwrap();
        assert!(pieces.len() > 10 && pieces.concat() == completion.text);
        assert_eq!((completion.tokens.len(), completion.finish_reason), (60, FinishReason::Length));
        completion.tokens
    };
    assert!(answer(1) == answer(1) && answer(1) != answer(2));
}

#[test]
fn greedy_tokens_are_the_largest_logits() {
    let engine = builder().load().unwrap();
    let all = [vec![1, 50, 60], generate(&engine, &[1, 50, 60], endless().max_tokens(30)).tokens].concat();
    let mut best = Vec::new();
    engine.logits(&all, |_, logits| best.push((0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0)).unwrap();
    assert_eq!(all[3..], best[2..32]);
}

#[test]
fn a_stop_string_or_the_end_of_turn_ends_the_answer() {
    let engine = builder().load().unwrap();
    let sampling = Sampling::new().temperature(100.0).top_k(0).top_p(1.0).min_p(0.0);
    let seeded = |seed| sampling.clone().seed(seed);
    let seed = (0..50).find(|&seed| generate(&engine, &[1], seeded(seed)).finish_reason == FinishReason::Stop).unwrap();
    let (ended, whole) =
        (generate(&engine, &[1], seeded(seed)), generate(&engine, &[1], seeded(seed).ignore_eos(true)));
    assert_eq!(whole.tokens[..=ended.tokens.len()], [&ended.tokens[..], &[260]].concat());

    let stop: String = whole.text.chars().skip(20).take(3).collect();
    let stopped = generate(&engine, &[1], seeded(seed).ignore_eos(true).stop(&stop));
    assert_eq!(
        (stopped.text.as_str(), stopped.finish_reason),
        (whole.text.split(&stop).next().unwrap(), FinishReason::Stop)
    );
}

#[test]
fn a_chat_pays_only_for_what_is_new_even_with_another_between() {
    let engine = builder().parallel(2).load().unwrap();
    let prompt: Vec<u32> = (1..100).collect();
    let history = [&prompt[..], &generate(&engine, &prompt, endless().max_tokens(10)).tokens, &[5, 6]].concat();
    generate(&engine, &[1, 2, 200], endless().max_tokens(3));
    let second = generate(&engine, &history, endless().max_tokens(10));
    assert_eq!(second.cached_tokens, 108);
    assert_eq!(second.tokens, generate(&builder().load().unwrap(), &history, endless().max_tokens(10)).tokens);
}

#[test]
fn threads_get_their_own_answers_with_fewer_sequences_than_threads() {
    let prompt = |thread: u32| (0..30 + 9 * thread).map(|index| (index * (thread + 2)) % 280).collect::<Vec<_>>();
    let (alone, shared) = (builder().load().unwrap(), builder().parallel(3).load().unwrap());
    std::thread::scope(|scope| {
        let answer = |thread| {
            let engine = shared.clone();
            scope.spawn(move || generate(&engine, &prompt(thread), endless().max_tokens(25)).tokens)
        };
        for (thread, answer) in (0..).zip((0..7).map(answer).collect::<Vec<_>>()) {
            assert_eq!(answer.join().unwrap(), generate(&alone, &prompt(thread), endless().max_tokens(25)).tokens);
        }
    });
}

#[test]
fn cancelled_and_dropped_answers_free_their_sequence() {
    // Filling this context would take hours.
    let engine = builder().context(1 << 20).load().unwrap();
    let (mut running, queued) =
        (engine.generate(&[1], &endless()).unwrap(), engine.generate(&[2], &endless()).unwrap());
    running.next().unwrap().unwrap();
    queued.canceller().cancel();
    assert_eq!(
        queued.wait().map(|answer| (answer.finish_reason, answer.tokens)).unwrap(),
        (FinishReason::Cancelled, vec![])
    );
    running.canceller().cancel();
    assert_eq!(running.wait().unwrap().finish_reason, FinishReason::Cancelled);
    drop(engine.generate(&vec![3; 1 << 19], &endless()).unwrap());
    assert_eq!(generate(&engine, &[1], endless().max_tokens(2)).tokens.len(), 2);
}

#[test]
fn bad_requests_are_errors_of_their_kind() {
    let engine = builder().load().unwrap();
    let refused = |tokens: &[u32]| engine.generate(tokens, &endless()).unwrap_err();
    assert_eq!([refused(&[]).kind(), refused(&[288]).kind()], [ErrorKind::InvalidInput; 2]);
    assert_eq!(refused(&[1; 257]).kind(), ErrorKind::PromptTooLong);
    assert!(refused(&[1; 257]).to_string().contains("257 tokens, and the context holds 256"));
    assert_eq!(generate(&engine, &[1; 256], endless()).finish_reason, FinishReason::ContextFull);
    for bad in [
        builder().context(0),
        builder().threads(0),
        builder().split([3]),
        builder().split([4, 4]),
        builder().vram([1, 1]),
    ] {
        assert_eq!(bad.load().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(builder().vram([1000]).load().unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn what_is_vast_is_refused_by_its_limit() {
    let (engine, text) = (builder().load().unwrap(), "né ".repeat(1 << 20));
    for refusal in [engine.complete(&text, &endless()), engine.chat(&[Message::user(&text)], &endless())] {
        assert!(refusal.unwrap_err().to_string().contains("the prompt has over "));
    }
    let refusal = engine.chat(&vec![Message::user(""); 16385], &endless()).unwrap_err();
    assert!(refusal.kind() == ErrorKind::InvalidInput && refusal.to_string().contains("is 16384"), "{refusal}");
    assert!(ChatOptions::new().tools(&format!("[{}]", " ".repeat(1 << 20))).unwrap_err().to_string().contains("limit"));
}

#[test]
fn a_converted_checkpoint_tokenizes_as_its_gguf_does() {
    let text = "the World's  camelCase\n\n 2024 <think> Hello\r\n   of...";
    for name in ["llama3", "qwen3"] {
        let tokens = |path: String| ModelFile::open(fixture(&path), |_| ()).unwrap().tokenize(text).unwrap();
        assert_eq!(tokens(format!("{name}-checkpoint")), tokens(format!("{name}.gguf")));
    }
}

fn family(name: &str) -> EngineBuilder {
    Engine::builder(fixture(&format!("{name}.gguf"))).devices(["cpu"]).threads(1).context(1024).ubatch_size(24)
}

#[test]
fn a_recurrent_chat_keeps_its_state_though_the_template_rewrites_history() {
    let template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>think:{% endif %}";
    let load = || family("qwen35").chat_template(template).load().unwrap();
    let without_snapshots = family("qwen35").chat_template(template).cache_ram(0).load().unwrap();
    let (engine, mut messages, mut cached) = (load(), Vec::new(), 0);
    for turn in 0..6 {
        messages.push(Message::user(format!("question number {turn}")));
        let answer = |engine: &Engine| engine.chat(&messages, &endless().max_tokens(9)).unwrap().wait().unwrap();
        let (first, again) = (answer(&engine), answer(&engine));
        assert_eq!((&first.tokens, first.cached_tokens), (&answer(&load()).tokens, cached), "turn {turn}");
        assert!(again.tokens == first.tokens && again.prompt_tokens - again.cached_tokens < 12);
        assert_eq!(
            (answer(&without_snapshots).cached_tokens, answer(&without_snapshots).tokens),
            (cached, first.tokens)
        );
        cached = again.cached_tokens;
        messages.push(Message::assistant("short"));
    }
}

#[test]
fn whatever_is_reused_the_answer_is_that_of_a_fresh_engine() {
    for name in ["qwen35", "gemma3", "gemma4-e"] {
        let (engine, mut rng, mut prompt, mut reused) =
            (family(name).parallel(2).load().unwrap(), fastrand::Rng::with_seed(1), Vec::new(), 0);
        for round in 0..40 {
            let dropped = [0, 0, 1, 30, 150, 1000][rng.usize(..6)];
            prompt.truncate(prompt.len().saturating_sub(dropped).min(700));
            prompt.extend((0..rng.usize(1..200)).map(|_| rng.u32(..288)));
            let answer = generate(&engine, &prompt, endless().max_tokens(4));
            assert_eq!(
                answer.tokens,
                generate(&family(name).load().unwrap(), &prompt, endless().max_tokens(4)).tokens,
                "{name} {round}"
            );
            reused += usize::from(answer.cached_tokens > 0);
            prompt.extend(answer.tokens);
        }
        assert!((15..35).contains(&reused), "{name}: {reused}");
    }
}

#[test]
fn tools_calls_and_thinking_reach_the_template() {
    let template = "{{ raise_exception([tools, enable_thinking, messages] | tojson) }}";
    let options = ChatOptions::new().tools(r#"[{"function": {"name": "f"}}]"#).unwrap().think(false);
    let call = Message::assistant("").with_reasoning("hm").with_tool_call("7", "f", r#"{"x": 1}"#).unwrap();
    let engine = builder().chat_template(template).load().unwrap();
    let seen = engine.chat_with(&[call, Message::tool("7", "2")], &options, &endless()).unwrap_err().to_string();
    for part in [
        r#"[[{"function": {"name": "f"}}], false, "#,
        r#""reasoning_content": "hm""#,
        r#""tool_calls": [{"id": "7", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]"#,
        r#"{"role": "tool", "content": "2", "tool_call_id": "7", "name": "f"}"#,
    ] {
        assert!(seen.contains(part), "{seen}");
    }
    for wrong in ["{}", "[1]", r#"[{"name": "f"}]"#] {
        assert_eq!(ChatOptions::new().tools(wrong).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert!(builder().chat_template("{% if %}").load().unwrap_err().to_string().contains("syntax"));
}
