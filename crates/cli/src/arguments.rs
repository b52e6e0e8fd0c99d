//! Spellings that clap does not know.

use std::ffi::OsString;

/// llama.cpp's flags of one dash and several letters.
const SPELLINGS: [(&str, &str); 13] = [
    ("-md", "--draft"),
    ("-rea", "--think"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-cmoe", "--cpu-moe"),
    ("-ngl", "--n-gpu-layers"),
    ("-ts", "--tensor-split"),
    ("-sm", "--split-mode"),
    ("-ub", "--ubatch-size"),
    ("-np", "--parallel"),
    ("-dev", "--device"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-sys", "--system"),
];

/// Wrong usage that clap cannot see. Like clap's own, it exits with status 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Rewrites llama.cpp's spellings, and moves the value of `-m` to where MODEL belongs.
pub fn respell(arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments: Vec<_> = arguments.collect();
    let flags = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
    for argument in &mut arguments[..flags] {
        if let Some((_, long)) = SPELLINGS.iter().find(|(short, _)| argument == short) {
            *argument = long.into();
        }
    }
    if let Some(at) = (2..flags.saturating_sub(1)).find(|&at| arguments[at] == "-m" || arguments[at] == "--model") {
        arguments.remove(at);
        arguments[2..=at].rotate_right(1);
    }
    arguments
}
