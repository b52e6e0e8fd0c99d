//! Runs llama-bench and `vkinfer bench` in turn on one Vulkan device, and prints their speeds side by side.

use std::path::{Path, PathBuf};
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
    /// Turns for each program. The median is shown
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    #[arg(long, default_value = "llama-bench")]
    llama_bench: PathBuf,
    /// llama.cpp's attention paths, of which it gets the better
    #[arg(long, default_value = "0,1")]
    flash_attn: String,
    /// [default: the one beside this program]
    #[arg(long)]
    vkinfer: Option<PathBuf>,
    /// Given to both programs
    #[arg(last = true, default_values = ["-p", "512", "-n", "128", "-d", "0,4096", "-r", "3"])]
    work: Vec<String>,
}

/// A test's name and speed.
type Speed = (String, f64);

fn speeds(command: &mut Command, work: &[String]) -> Result<Vec<Speed>> {
    let program = command.get_program().to_owned();
    let output = command.args(work).args(["-o", "json"]).stderr(Stdio::inherit()).output();
    let output =
        output.with_context(|| format!("cannot start {program:?}; --llama-bench and --vkinfer say where they are"))?;
    ensure!(output.status.success(), "{program:?} failed");
    let speed = |row: Value| {
        let test = if row["n_prompt"] == 0 { format!("tg{}", row["n_gen"]) } else { format!("pp{}", row["n_prompt"]) };
        Ok((format!("{test} @ d{}", row["n_depth"]), row["avg_ts"].as_f64().context("a row has no speed")?))
    };
    serde_json::from_slice::<Vec<Value>>(&output.stdout)?.into_iter().map(speed).collect()
}

/// Over the rounds, of each round's best row: llama.cpp gets the better of its two attention paths.
fn median(rounds: &[Vec<Speed>], test: &str) -> Result<f64> {
    let best =
        |round: &Vec<Speed>| round.iter().filter(|(other, _)| other == test).map(|(_, speed)| *speed).reduce(f64::max);
    let mut all =
        rounds.iter().map(best).collect::<Option<Vec<_>>>().with_context(|| format!("{test} was left out"))?;
    all.sort_by(f64::total_cmp);
    Ok((all[(all.len() - 1) / 2] + all[all.len() / 2]) / 2.0)
}

fn compare(model: &Path, arguments: &Arguments, vkinfer: &Path) -> Result<()> {
    let Arguments { device, work, .. } = arguments;
    // On recent NVIDIA cards llama.cpp uses a vendor extension, so it is also timed without.
    let has_vendor_path = std::env::var_os("GGML_VK_DISABLE_COOPMAT2").is_none() && is_nvidia_with_matrices(device);
    let (mut ours, mut theirs) = (Vec::new(), vec![Vec::new(); 1 + usize::from(has_vendor_path)]);
    for _ in 0..arguments.rounds {
        for (index, rounds) in theirs.iter_mut().enumerate() {
            let mut peer = Command::new(&arguments.llama_bench);
            peer.arg("-m")
                .arg(model)
                .args(["-dev", "Vulkan0", "-fa", &arguments.flash_attn])
                .env("GGML_VK_VISIBLE_DEVICES", device);
            rounds.push(speeds(peer.envs((index == 1).then_some(("GGML_VK_DISABLE_COOPMAT2", "1"))), work)?);
        }
        ours.push(speeds(Command::new(vkinfer).arg("bench").arg(model).args(["--device", device]), work)?);
    }
    let name = model.file_stem().unwrap_or_default().display();
    for (test, _) in &ours[0] {
        for (rounds, label) in theirs.iter().zip(["", ", llama.cpp without coopmat2"]) {
            let (ours, theirs) = (median(&ours, test)?, median(rounds, test)?);
            println!("| {name} | {test}{label} | {ours:.2} | {theirs:.2} | {:.2} |", ours / theirs);
        }
    }
    Ok(())
}

fn card(device: &str) -> Option<vkinfer_vulkan::Card> {
    vkinfer_vulkan::Instance::new().ok()?.cards().ok()?.into_iter().nth(device.parse().ok()?)
}

fn is_nvidia_with_matrices(device: &str) -> bool {
    card(device).is_some_and(|card| card.vendor == 0x10de && card.features.matrices.is_some())
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let beside = std::env::current_exe()?.with_file_name(format!("vkinfer{}", std::env::consts::EXE_SUFFIX));
    let card = card(&arguments.device).with_context(|| format!("there is no Vulkan device {}", arguments.device))?;
    println!("{}, {}\n\n| model | test | vkinfer | llama.cpp | ratio |\n|---|---|--:|--:|--:|", card.name, card.driver);
    arguments
        .models
        .iter()
        .try_for_each(|model| compare(model, &arguments, arguments.vkinfer.as_ref().unwrap_or(&beside)))
}
