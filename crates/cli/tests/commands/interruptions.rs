//! Kills, full disks, closed pipes and lost devices. Nothing corrupt is reused, and nothing that was there is lost.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use serde_json::json;
use sha2::Digest;

use crate::{Ran, Shell, fixture};

/// A limit on the size of files kills the program in the middle of a write, always at the same byte.
fn killed_at(bytes: usize) -> String {
    format!("ulimit -c 0; ulimit -f {}", bytes / 512)
}

/// With that signal ignored, the write fails instead, as on a full disk.
fn full_at(bytes: usize) -> String {
    format!("trap '' XFSZ; {}", killed_at(bytes))
}

fn files_in(path: &Path) -> Vec<PathBuf> {
    let inside = |entries: std::fs::ReadDir| entries.flat_map(|entry| files_in(&entry.unwrap().path())).collect();
    std::fs::read_dir(path).map_or_else(|_| vec![path.into()], inside)
}

/// The sizes of the files whose names end so.
fn sizes(shell: &Shell, end: &str) -> Vec<u64> {
    let files = files_in(shell.0.path()).into_iter().filter(|path| path.to_str().unwrap().ends_with(end));
    files.map(|path| path.metadata().unwrap().len()).collect()
}

fn assert_refused(ran: &Ran, cause: &str) {
    assert!(ran.status == 1 && ran.err.contains("error: ") && ran.err.contains(cause), "{}: {}", ran.status, ran.err);
}

/// Serves llama.gguf as `hf:a/b`. Returns the prelude that names it.
fn hub() -> String {
    let (listener, model) = (TcpListener::bind("127.0.0.1:0").unwrap(), fixture("llama.gguf"));
    let prelude = format!("export HF_ENDPOINT=http://{};", listener.local_addr().unwrap());
    let hash = sha2::Sha256::digest(&model).iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().concat();
    let tree =
        json!([{"type": "file", "path": "b.gguf", "size": model.len(), "oid": "0".repeat(40), "lfs": {"oid": hash}}]);
    let answer = move |mut stream: std::net::TcpStream| {
        let head =
            Vec::from_iter(BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
        let from = head.iter().find_map(|line| line.split_once("bytes=")?.1.split('-').next()?.parse::<usize>().ok());
        let body = match () {
            () if head[0].contains("/revision/") => json!({"sha": "1".repeat(40)}).to_string().into_bytes(),
            () if head[0].contains("/tree/") => tree.to_string().into_bytes(),
            () => model[from.unwrap_or(0)..].into(),
        };
        let status = if from.is_some() { 206 } else { 200 };
        let _ = write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
        let _ = stream.write_all(&body);
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(answer));
    prelude
}

const ASKING: &str = "hi -n 9 --temp 0 -dev cpu";

#[test]
fn a_download_outlives_a_kill_and_a_full_disk() {
    let (shell, hub, run) = (Shell::new(), hub(), format!("run hf:a/b {ASKING}"));
    assert_eq!(shell.after(&format!("{hub}{}", killed_at(51200)), &run).status, -1);
    assert_refused(&shell.after(&format!("{hub}{}", full_at(102400)), &run), ".incomplete: File too large");
    assert!(sizes(&shell, ".gguf").is_empty() && matches!(sizes(&shell, ".incomplete")[..], [(102400..)]));
    assert_refused(&shell.after("export HF_HUB_OFFLINE=1", &run), "not in the cache");

    let expected = shell.ok(&format!("run llama.gguf {ASKING}")).out;
    assert!([shell.start(&hub, &run), shell.start(&hub, &run)].map(Ran::of).iter().all(|ran| ran.out == expected));
    assert!(sizes(&shell, ".incomplete").is_empty());
}

#[test]
fn a_conversion_outlives_a_kill_and_a_full_disk_and_leaves_nothing_behind() {
    let (shell, run) = (Shell::new(), "eval qwen3-checkpoint --tokens 1,2,3 -dev cpu");
    assert_eq!(shell.after(&killed_at(20480), run).status, -1);
    assert!(sizes(&shell, ".gguf").is_empty() && sizes(&shell, ".partial").len() == 1);
    assert_refused(&shell.after(&full_at(20480), run), ".gguf: File too large");
    assert!(sizes(&shell, ".gguf").is_empty() && sizes(&shell, ".partial").is_empty());

    let expected = Shell::new().ok(run).out;
    assert!([shell.start("", run), shell.start("", run)].map(Ran::of).iter().all(|ran| ran.out == expected));
    assert_eq!(sizes(&shell, ".gguf").len(), 1);
}

#[test]
fn a_users_file_is_replaced_whole_or_not_at_all() {
    for line in [
        "convert qwen3-checkpoint TMP/out",
        "eval llama.gguf --tokens 1,2,3 -dev cpu --logits TMP/out",
        "plan llama.gguf --rig ../rigs/mi50x8.toml --save TMP/out",
        "plan llama.gguf --rig ../rigs/mi50x8.toml --svg TMP/out",
        "run llama.gguf hi -n 9 -dev cpu --trace TMP/out",
        "devices --save TMP/out",
    ] {
        let shell = Shell::new();
        shell.write("out", b"mine");
        assert_eq!(shell.after(&killed_at(0), line).status, -1, "{line}");
        assert_refused(&shell.after(&full_at(0), line), "out: File too large");
        assert_eq!(shell.read("out"), b"mine", "{line}");
        let both = [shell.start("", line), shell.start("", line)].map(Ran::of);
        assert!(both.iter().all(|ran| ran.status == 0) && shell.read("out").len() > 100, "{line}");
    }
}

#[test]
fn speeds_that_cannot_be_kept_or_were_cut_short_are_measured_again() {
    let (shell, plan) = (Shell::new(), "plan llama.gguf -dev cpu -t 1");
    assert_eq!(shell.after(&killed_at(0), plan).status, -1);
    let full = shell.after(&full_at(0), plan);
    assert!(full.status == 0 && full.err.contains("measuring") && full.err.contains("not be kept"), "{}", full.err);
    assert!(shell.ok(plan).err.contains("measuring") && !shell.ok(plan).err.contains("measuring"));
    let kept = files_in(shell.0.path()).into_iter().find(|path| path.extension().unwrap() == "toml").unwrap();
    let text = std::fs::read_to_string(&kept).unwrap();
    std::fs::write(&kept, &text[..text.find("cache_gbs").unwrap()]).unwrap();
    assert!(shell.ok(plan).err.contains("measuring"));
}

#[test]
fn a_closed_pipe_ends_the_work_quietly_and_a_full_one_is_an_error() {
    // Filling this context would take hours.
    let mut endless = Shell::new().start("", "run llama.gguf hi --ignore-eos -dev cpu -c 1000000");
    endless.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let ran = Ran::of(endless);
    assert_eq!((ran.status, ran.err.contains("error")), (0, false), "{}", ran.err);

    let shell = Shell::new();
    for line in [
        "run llama.gguf hi -n 1 --json",
        "eval llama.gguf --tokens 1,2",
        "tokenize llama.gguf",
        "inspect llama.gguf",
        "devices",
        "plan llama.gguf --rig ../rigs/mi50x8.toml",
        "bench llama.gguf -p 1 -n 1",
        "completions zsh",
        "man",
    ] {
        // The shell waits for its input to close, and by then so has its output.
        let mut unread = shell.start("read nothing", line);
        drop((unread.stdout.take(), unread.stderr.take()));
        assert_eq!(Ran::of(unread).status, 0, "{line}");
        assert_refused(&shell.after(&format!("{}; exec >\"$HOME/out\"", full_at(0)), line), "File too large");
    }
}

#[test]
fn a_device_lost_in_prefill_or_in_decoding_is_named() {
    let shell = Shell::new();
    shell.write("prompt", "a b c ".repeat(200).as_bytes());
    for model in ["llama", "qwen35", "gemma3", "gpt-oss"] {
        let layers = shell.json(&format!("inspect {model}.gguf"))["sizes"]["layers"].as_u64().unwrap();
        let split = format!("--split 1,{}", layers - 1);
        for placement in [&split, "-sm tensor -ts 1,1", &format!("{split} --draft ngram --draft-tokens 2")] {
            let run = format!("run {model}.gguf --raw --ignore-eos -dev cpu,cpu -t 1 -c 2048 -ub 8 {placement}");
            for (prompt, pass, has_begun) in [("-f TMP/prompt", 3, false), ("-p a", 200, true)] {
                let ran = shell.after(&format!("export VKINFER_LOSE=cpu#2:{pass}"), &format!("{run} {prompt}"));
                assert_refused(&ran, "error: cpu#2 (");
                assert_eq!(!ran.out.is_empty(), has_begun, "{run}");
            }
        }
    }
}

#[test]
fn an_answer_that_ctrl_c_cut_short_is_no_success() {
    let shell = Shell::new();
    let mut endless = shell.start("", "run llama.gguf hi --ignore-eos -dev cpu -c 1000000");
    endless.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    interrupt(&endless);
    assert_eq!(endless.wait_with_output().unwrap().status.code(), Some(130));
}

fn interrupt(program: &Child) {
    Command::new("sh").args(["-c", &format!("kill -INT {}", program.id())]).status().unwrap();
}

#[test]
fn ctrl_c_stops_an_answer_and_the_chat_goes_on() {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let path = nix::unistd::ttyname(&terminal.slave).unwrap();
    let (shell, mut keyboard) = (Shell::new(), File::from(terminal.master));
    let prelude = format!("export TERM=xterm; exec <{0} >{0} 2>&1", path.display());
    let mut chat = shell.start(&prelude, "run llama.gguf --ignore-eos -dev cpu -t 1 -c 1000000");
    let (screen, (sender, shown)) = (keyboard.try_clone().unwrap(), mpsc::channel());
    std::thread::spawn(move || {
        BufReader::new(screen).bytes().map_while(Result::ok).try_for_each(|byte| sender.send(byte))
    });
    let shows = |is_enough: &dyn Fn(&[u8]) -> bool| {
        let (mut seen, deadline) = (Vec::new(), Instant::now() + Duration::from_secs(60));
        while !is_enough(&seen) && Instant::now() < deadline {
            seen.extend(shown.recv_timeout(Duration::from_secs(1)));
        }
        is_enough(&seen)
    };
    let mut types = |text: &[u8]| shows(&|seen| seen.ends_with(b"> ")) && keyboard.write_all(text).is_ok();
    let answers = types(b"hi\r") && shows(&|seen| seen.len() > 300);
    interrupt(&chat);
    if !(answers && shows(&|seen| seen.ends_with(b"| decode ")) && types(b"/exit\r")) {
        chat.kill().unwrap();
    }
    assert_eq!(chat.wait().unwrap().code(), Some(0));
}
