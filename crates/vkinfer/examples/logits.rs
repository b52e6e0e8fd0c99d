//! Reads the logits after a text, and prints the five likeliest tokens.
//!
//! `cargo run --release -p vkinfer --example logits -- hf:HuggingFaceTB/SmolLM2-135M-Instruct`

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = vkinfer::Engine::load(std::env::args_os().nth(1).ok_or("give a model")?)?;
    let mut last: Vec<(usize, f32)> = Vec::new();
    engine.logits(&engine.encode("The capital of France is"), |_, logits| {
        last = logits.iter().copied().enumerate().collect()
    })?;
    last.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (token, logit) in last.iter().take(5) {
        println!("token {token}: {logit:.2}");
    }
    Ok(())
}
