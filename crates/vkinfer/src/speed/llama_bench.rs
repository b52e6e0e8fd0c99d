//! Runs llama.cpp's benchmark on the same model and the same card.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::Command;

use serde::Deserialize;

use super::Lengths;
use super::report::Test;
use crate::progress::Reporter;

const PROGRAM: &str = "llama-bench";

#[derive(Deserialize)]
struct Row {
    build_commit: String,
    backends: String,
    gpu_info: String,
    n_prompt: usize,
    #[serde(default)]
    n_depth: usize,
    avg_ts: f64,
}

/// Gives each test of one sequence llama.cpp's best figure, with flash attention or without. Returns its build and what
/// it ran on, or else why there are no figures.
pub(super) fn compare(
    card: usize,
    lengths: Lengths,
    write_model: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    tests: &mut [Test],
    reporter: &Reporter,
) -> Result<String, String> {
    let unstartable = |error: io::Error| match error.kind() {
        ErrorKind::NotFound => format!("{PROGRAM} is not on the PATH, so llama.cpp was not timed"),
        _ => format!("{PROGRAM} could not be started: {error}"),
    };
    Command::new(PROGRAM).arg("--help").output().map_err(unstartable)?;
    let written = tempfile::Builder::new().prefix("vkinfer-").suffix(".gguf").tempfile().and_then(|model| {
        let (file, path) = model.into_parts();
        let mut out = BufWriter::new(file);
        write_model(&mut out).and_then(|()| out.flush()).map(|()| path)
    });
    let model = written.map_err(|error| {
        format!("the model for {PROGRAM} could not be written to {}: {error}", std::env::temp_dir().display())
    })?;

    reporter.note(format!("running {PROGRAM}"));
    let arguments =
        format!("-p {} -n {} -d 0,{} -fa 1,0 -ngl 99 -r 3 -o jsonl", lengths.prompt, lengths.generated, lengths.depth);
    let mut command = Command::new(PROGRAM);
    // The variable counts devices as Vulkan does, where llama.cpp's own numbers skip some.
    command.args(arguments.split(' ')).env("GGML_VK_VISIBLE_DEVICES", card.to_string());
    // Where the file can be passed without its name, an interruption leaves no gigabyte behind.
    let _named = match File::open(&model) {
        Ok(file) if cfg!(target_os = "linux") => {
            command.args(["-m", "/dev/stdin"]).stdin(file);
            drop(model);
            None
        }
        _ => {
            command.arg("-m").arg(&model);
            Some(model)
        }
    };
    let output = command.output().map_err(unstartable)?;
    // Without flash attention it may run out of memory at a depth, and what it printed before that still counts.
    let rows: Vec<Row> =
        String::from_utf8_lossy(&output.stdout).lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let Some(first) = rows.first() else {
        let last_words =
            String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default().escape_debug().to_string();
        return Err(format!("{PROGRAM} gave no figures ({}): {last_words}", output.status));
    };
    for test in tests.iter_mut().filter(|test| test.trial.sequences == 1) {
        let same =
            rows.iter().filter(|row| (row.n_prompt > 0, row.n_depth) == (test.trial.tokens > 1, test.trial.depth));
        test.llama_cpp_tps = same.map(|row| row.avg_ts).reduce(f64::max);
    }
    let device = if first.gpu_info.is_empty() { "the CPU" } else { &first.gpu_info };
    Ok(format!("build {} ({}) on {device}", first.build_commit, first.backends))
}
