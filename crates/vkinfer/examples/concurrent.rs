//! Answers several questions at once, from async code. The engine has its own threads, so any runtime will do.
//!
//! `cargo run --release -p vkinfer --example concurrent -- hf:HuggingFaceTB/SmolLM2-135M-Instruct`

use vkinfer::{Engine, Message, Sampling};

async fn describe(engine: Engine, topic: &str) -> vkinfer::Result<String> {
    let (question, mut text) = (Message::user(format!("Describe {topic}.")), String::new());
    let mut generation = engine.chat(&[question], &Sampling::new().max_tokens(40))?;
    while let Some(piece) = generation.next_piece().await {
        text += &piece?.answer;
    }
    Ok(text)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let builder = Engine::builder(std::env::args_os().nth(1).ok_or("give a model")?).parallel(3).context(512);
    // Loading blocks, and so does dropping an engine's last clone.
    let engine = tokio::task::spawn_blocking(move || builder.load()).await??;
    for task in ["the sea", "a forest", "the moon"].map(|topic| tokio::spawn(describe(engine.clone(), topic))) {
        println!("{}\n", task.await??);
    }
    Ok(())
}
