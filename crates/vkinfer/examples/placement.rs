//! Compares the planner's own placement with tensor parallelism over the named devices, and runs the faster.
//!
//! `cargo run --release -p vkinfer --example placement -- hf:HuggingFaceTB/SmolLM2-135M-Instruct vk0 vk1`

use vkinfer::{Engine, Plan, Sampling, SplitMode};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let free =
        Engine::builder(arguments.next().ok_or("give a model, and then devices")?).devices(arguments).context(1024);
    let grouped = free.clone().split_mode(SplitMode::Tensor);
    let plans = [free.plan()?, grouped.plan()?];
    plans.iter().for_each(|plan| println!("{plan}\n"));

    let speed = |plan: &Plan| plan.predict(0, 512).map_or(0.0, |speeds| speeds.decode_tps);
    let engine = if speed(&plans[1]) > speed(&plans[0]) { grouped } else { free }.load()?;
    let answer = engine.complete("The capital of France is", &Sampling::greedy().max_tokens(20))?.wait()?;
    println!("{} wrote {:?} at {:.1} tokens/s", engine.plan().summary(), answer.text, answer.decode_tps());
    Ok(())
}
