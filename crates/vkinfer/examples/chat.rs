//! Streams a two-turn chat. The second turn finds the first in the KV cache.
//!
//! `cargo run --release -p vkinfer --example chat -- hf:HuggingFaceTB/SmolLM2-135M-Instruct`

use std::io::Write;

use vkinfer::{Engine, Message, Sampling};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::load(std::env::args_os().nth(1).ok_or("give a model")?)?;
    let mut messages = Vec::new();
    for question in ["What is the capital of France?", "And of Italy?"] {
        messages.push(Message::user(question));
        let mut generation = engine.chat(&messages, &Sampling::greedy().max_tokens(64))?;
        for piece in &mut generation {
            print!("{}", piece?);
            std::io::stdout().flush()?;
        }
        let answer = generation.wait()?;
        println!("\n({} of {} prompt tokens were cached)", answer.cached_tokens, answer.prompt_tokens);
        messages.push(Message::assistant(answer.text));
    }
    Ok(())
}
