//! Sums the last prefill and the last decoding pass of a trace from `vkinfer bench --trace`, by operation.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use serde_json::Value;

#[derive(Parser)]
struct Arguments {
    trace: PathBuf,
}

/// In microseconds.
fn interval(event: &Value) -> (f64, f64) {
    (event["ts"].as_f64().unwrap_or(0.0), event["dur"].as_f64().unwrap_or(0.0))
}

fn name(event: &Value) -> &str {
    event["name"].as_str().unwrap_or_default()
}

fn print_pass(pass: &Value, events: &[Value]) {
    let (start, whole) = interval(pass);
    let mut sums = BTreeMap::<String, (usize, f64)>::new();
    let is_inside = |event: &&Value| event["pid"] == pass["pid"] && (start..start + whole).contains(&interval(event).0);
    for event in events.iter().filter(|event| event["cat"] == "kernel" || event["cat"] == "transfer").filter(is_inside)
    {
        // The CPU's matmuls have their layer's number.
        let parts: Vec<_> = name(event).split('.').filter(|part| part.parse::<u32>().is_err()).collect();
        let (count, time) = sums.entry(parts.join(".")).or_default();
        (*count, *time) = (*count + 1, *time + interval(event).1);
    }
    let mut rows = Vec::from_iter(sums);
    rows.sort_by(|(_, (_, a)), (_, (_, b))| b.total_cmp(a));
    rows.push(("the host, and waiting".into(), (1, whole - rows.iter().map(|(_, (_, time))| time).sum::<f64>())));
    println!(
        "\nStage {}, {}: {:.2} ms\n\n| operation | times | ms | share |\n|---|--:|--:|--:|",
        pass["pid"],
        name(pass),
        whole / 1e3
    );
    for (operation, (count, time)) in rows {
        println!("| {operation} | {count} | {:.3} | {:.1}% |", time / 1e3, 100.0 * time / whole);
    }
}

fn main() -> Result<()> {
    let path = Arguments::parse().trace;
    let trace: Value = serde_json::from_slice(&std::fs::read(&path).with_context(|| path.display().to_string())?)?;
    let events = trace["traceEvents"].as_array().context("it is not a trace")?;
    let passes = events.iter().filter(|event| event["cat"] == "stage");
    let last: BTreeMap<_, _> =
        passes.map(|pass| ((name(pass).starts_with("1 "), pass["pid"].as_u64()), pass)).collect();
    last.values().for_each(|pass| print_pass(pass, events));
    Ok(())
}
