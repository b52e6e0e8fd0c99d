//! Runs llama-bench and `vkinfer bench` in turn on one Vulkan device, and prints their speeds side by side.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::Value;

#[derive(Parser)]
struct Arguments {
    #[arg(required = true)]
    models: Vec<PathBuf>,
    /// The Vulkan device's number
    #[arg(long, default_value = "0")]
    device: String,
    #[arg(long, default_value = "llama-bench")]
    llama_bench: PathBuf,
    #[arg(long, default_value = "target/release/vkinfer")]
    vkinfer: PathBuf,
    /// Given to both programs, as in -- -p 64 -n 8
    #[arg(last = true)]
    work: Vec<String>,
}

/// Each test's name and speed.
fn speeds(command: &mut Command, work: &[String]) -> Result<Vec<(String, f64)>> {
    let program = command.get_program().to_owned();
    let output = command
        .args(work)
        .args(["-o", "json"])
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("{program:?}"))?;
    ensure!(output.status.success(), "{program:?} failed");
    let speed = |row: Value| {
        let test = if row["n_prompt"] == 0 { format!("tg{}", row["n_gen"]) } else { format!("pp{}", row["n_prompt"]) };
        Ok((format!("{test} @ d{}", row["n_depth"]), row["avg_ts"].as_f64().context("a row has no speed")?))
    };
    serde_json::from_slice::<Vec<Value>>(&output.stdout)?.into_iter().map(speed).collect()
}

fn main() -> Result<()> {
    let Arguments { models, device, llama_bench, vkinfer, work } = Arguments::parse();
    println!("| model | test | vkinfer | llama.cpp | ratio |\n|---|---|--:|--:|--:|");
    for model in models {
        // llama.cpp gets the better of its two attention paths.
        let mut peer = Command::new(&llama_bench);
        let theirs = speeds(
            peer.arg("-m").arg(&model).args(["-dev", "Vulkan0", "-fa", "0,1"]).env("GGML_VK_VISIBLE_DEVICES", &device),
            &work,
        )?;
        for (test, ours) in speeds(Command::new(&vkinfer).arg("bench").arg(&model).args(["--device", &device]), &work)?
        {
            let best = theirs.iter().filter(|(other, _)| *other == test).map(|(_, speed)| *speed).reduce(f64::max);
            let (name, best) =
                (model.file_stem().unwrap_or_default().display(), best.context("llama-bench left a test out")?);
            println!("| {name} | {test} | {ours:.2} | {best:.2} | {:.2} |", ours / best);
        }
    }
    Ok(())
}
