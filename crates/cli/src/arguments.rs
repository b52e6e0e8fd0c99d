//! Spellings that clap does not know.

use std::ffi::OsString;

/// llama.cpp's flags of one dash and several letters.
pub const SPELLINGS: [(&str, &str); 14] = [
    ("-no-cnv", "--raw"),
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

/// What Ollama's and llama.cpp's users type first, and what does that here.
const OTHER_COMMANDS: [(&str, &str); 6] = [
    ("pull", "`vkinfer run hf:owner/repo` downloads a model, and `ollama:name` reads one of Ollama's"),
    ("list", "`vkinfer serve` lists this machine's models at /api/tags"),
    ("ps", "a running `vkinfer serve` shows its models at /"),
    ("show", "use `vkinfer inspect MODEL`"),
    ("create", "use `vkinfer convert FOLDER OUT.gguf`"),
    ("--list-devices", "use `vkinfer devices`"),
];

pub fn check_command(word: Option<&OsString>) -> Result<(), Usage> {
    let other = OTHER_COMMANDS.iter().find(|(name, _)| word.is_some_and(|word| word == name));
    other.map_or(Ok(()), |(name, advice)| Err(Usage(format!("there is no command {name}; {advice}"))))
}

/// Rewrites llama.cpp's and Ollama's spellings, and moves the value of `-m` to where MODEL belongs.
pub fn respell(typed: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let (mut typed, mut arguments) = (typed.peekable(), Vec::<OsString>::new());
    while let Some(word) = typed.next_if(|word| word != "--") {
        let respelt = SPELLINGS.iter().find(|(short, _)| word == *short).map_or(word, |(_, long)| long.into());
        let mut value_among = |values: &[&str]| typed.next_if(|next| values.iter().any(|value| next == value));
        match respelt.to_str() {
            // These ask for what vkinfer always does, or for a slower way to the same answer.
            Some("-fa" | "--flash-attn") => _ = value_among(&["on", "off", "auto", "0", "1"]),
            Some("-cnv" | "-st") => {}
            Some("--n-gpu-layers") if value_among(&["auto"]).is_some() => {}
            Some("--think") => {
                arguments.extend([respelt, value_among(&["on", "off", "auto", "true", "false"]).unwrap_or("on".into())])
            }
            Some("-hf" | "--hf-repo") => {
                arguments.push("-m".into());
                arguments.extend(typed.next().map(|name| format!("hf:{}", name.display()).into()));
            }
            _ => arguments.push(respelt),
        }
    }
    let flags = arguments.len();
    arguments.extend(typed);
    if let Some(at) = (2..flags.saturating_sub(1)).find(|&at| arguments[at] == "-m" || arguments[at] == "--model") {
        arguments.remove(at);
        arguments[2..=at].rotate_right(1);
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_programs_spellings_are_rewritten() {
        for (typed, meant) in [
            ("run -fa on -hf a/b:Q4_0 -ngl auto -st -no-cnv hi", "run hf:a/b:Q4_0 --raw hi"),
            ("run m -fa hi -ngl 9", "run m hi --n-gpu-layers 9"),
            ("run --think m hi -rea off", "run --think on m hi --think off"),
            ("run m -- -fa", "run m -- -fa"),
        ] {
            let words = respell(format!("vkinfer {typed}").split(' ').map(OsString::from));
            assert_eq!(words[1..].join(" ".as_ref()), meant);
        }
    }
}
