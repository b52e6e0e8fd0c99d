//! Runs llama.cpp's benchmark on the same model and the same card.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;
use std::process::Command;

use serde::Deserialize;
use vkinfer_common::Reporter;
use vkinfer_vulkan::Card;

use super::Lengths;
use super::report::Test;

const PROGRAM: &str = "llama-bench";
const NVIDIA: u32 = 0x10de;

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
    card: &Card,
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

    // Where the file can be passed without its name, an interruption leaves no gigabyte behind.
    let opened = File::open(&model).ok().filter(|_| cfg!(target_os = "linux"));
    let named = opened.is_none().then_some(model);

    let Lengths { prompt, generated, depth } = lengths;
    let arguments = format!("-p {prompt} -n {generated} -d 0,{depth} -fa 1,0 -ngl 99 -r 3 -o jsonl -m");
    // On NVIDIA it has two sets of kernels for matrix units, and either can be the faster.
    let runs = if card.vendor == NVIDIA && card.features.matrices.is_some() { 2 } else { 1 };
    let (mut rows, mut ending) = (Vec::<Row>::new(), String::new());
    for run in 0..runs {
        reporter.note(format!("running {PROGRAM}, which can take minutes"));
        let mut command = Command::new(PROGRAM);
        command.args(arguments.split(' ')).arg(named.as_deref().unwrap_or(Path::new("/dev/stdin")));
        // The variable counts devices as Vulkan does, where llama.cpp's numbers skip some.
        command.env("GGML_VK_VISIBLE_DEVICES", card.index.to_string());
        command.envs((run > 0).then_some(("GGML_VK_DISABLE_COOPMAT2", "1")));
        if let Some(file) = &opened {
            command.stdin(file.try_clone().map_err(unstartable)?);
        }
        let output = command.output().map_err(unstartable)?;
        // Without flash attention it may run out of memory at a depth, and what it printed before that still counts.
        rows.extend(String::from_utf8_lossy(&output.stdout).lines().filter_map(|line| serde_json::from_str(line).ok()));
        let errors = String::from_utf8_lossy(&output.stderr);
        ending = format!("({}): {}", output.status, errors.lines().last().unwrap_or_default().escape_debug());
    }
    let first = rows.first().ok_or_else(|| format!("{PROGRAM} gave no figures {ending}"))?;
    for test in tests.iter_mut().filter(|test| test.trial.sequences == 1) {
        let same =
            rows.iter().filter(|row| (row.n_prompt > 0, row.n_depth) == (test.trial.tokens > 1, test.trial.depth));
        test.llama_cpp_tps = same.map(|row| row.avg_ts).reduce(f64::max);
    }
    let device = if first.gpu_info.is_empty() { "the CPU" } else { &first.gpu_info };
    Ok(format!("build {} ({}) on {device}", first.build_commit, first.backends))
}
