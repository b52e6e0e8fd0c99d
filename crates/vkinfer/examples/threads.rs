//! Answers from several threads in the same batches, and cancels one answer early.
//!
//! `cargo run --release -p vkinfer --example threads -- hf:HuggingFaceTB/SmolLM2-135M-Instruct`

use vkinfer::{Engine, Message, Sampling};

fn ask(engine: &Engine, topic: &str, patience: usize) -> vkinfer::Result<()> {
    let mut generation =
        engine.chat(&[Message::user(format!("Describe {topic}."))], &Sampling::new().max_tokens(40))?;
    if generation.nth(patience).is_some() {
        generation.canceller().cancel();
    }
    let answer = generation.wait()?;
    println!("{:?}: {}", answer.finish_reason, answer.text);
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = &Engine::builder(std::env::args_os().nth(1).ok_or("give a model")?).parallel(3).context(512).load()?;
    std::thread::scope(|scope| {
        for (topic, patience) in [("the sea", 100), ("a forest", 100), ("the moon", 5)] {
            scope.spawn(move || ask(engine, topic, patience).unwrap_or_else(|error| eprintln!("{error}")));
        }
    });
    Ok(())
}
