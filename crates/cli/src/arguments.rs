//! Spellings that clap does not know.

use std::ffi::OsString;

use clap::{Arg, Command};

use crate::exit::Usage;

/// llama.cpp's spellings of flags. Clap takes none of one dash and several letters.
pub const SPELLINGS: [(&str, &str); 17] = [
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
    ("-fa", "--flash-attn"),
    ("-hf", "--hf-repo"),
    ("-m", "--model"),
];

/// llama.cpp's flags that ask for what vkinfer always does, or for a slower way to the same answer, with their values.
pub const PASSED_OVER: [(&str, &[&str]); 3] =
    [("--flash-attn", &["on", "off", "auto", "0", "1"]), ("-cnv", &[]), ("-st", &[])];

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

fn flag<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| {
        let mut names = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
        names.any(|name| word.strip_prefix("--") == Some(name))
            || flag.get_short().is_some_and(|letter| word == format!("-{letter}"))
    })
}

/// Rewrites llama.cpp's and Ollama's spellings, and moves the value of `-m` or `-hf` to where MODEL belongs.
pub fn respell(typed: impl Iterator<Item = OsString>, program: &Command) -> Vec<OsString> {
    let mut typed = typed.peekable();
    let (mut arguments, mut models) = (Vec::from_iter(typed.by_ref().take(2)), 0);
    let Some(command) = arguments.get(1).and_then(|name| program.find_subcommand(name)) else {
        return arguments.into_iter().chain(typed).collect();
    };
    while let Some(word) = typed.next_if(|word| word != "--") {
        let word = SPELLINGS.iter().find(|(short, _)| word == *short).map_or(word, |(_, long)| long.into());
        let name = word.to_str().unwrap_or_default();
        if let Some((_, values)) = PASSED_OVER.iter().find(|(flag, _)| *flag == name) {
            typed.next_if(|next| values.iter().any(|value| next == value));
            continue;
        }
        let value = match (name, flag(command, name)) {
            ("--model" | "--hf-repo", _) if typed.peek().is_some() => {
                let mut model = OsString::from(if name == "--hf-repo" { "hf:" } else { "" });
                model.extend(typed.next());
                arguments.insert(2 + models, model);
                models += 1;
                continue;
            }
            (_, Some(flag)) if flag.get_long() == Some("n-gpu-layers") && typed.next_if_eq("auto").is_some() => {
                continue;
            }
            // Its value is optional, and clap would take MODEL or PROMPT for one.
            (_, Some(flag)) if flag.get_long() == Some("think") => {
                let values = flag.get_possible_values();
                let is_value =
                    |next: &OsString| values.iter().any(|value| value.matches(&next.to_string_lossy(), false));
                typed.next_if(is_value).or(Some("on".into()))
            }
            // Free text, which may spell a flag.
            (_, Some(flag)) if flag.is_allow_hyphen_values_set() => typed.next(),
            _ => None,
        };
        arguments.extend([word].into_iter().chain(value));
    }
    arguments.into_iter().chain(typed).collect()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn other_programs_spellings_are_rewritten() {
        for (typed, meant) in [
            ("run -fa on -hf a/b:Q4_0 -ngl auto -st -no-cnv hi", "run hf:a/b:Q4_0 --raw hi"),
            ("run m -fa hi -ngl 9", "run m hi --n-gpu-layers 9"),
            ("run --think m hi -rea false --reasoning", "run --think on m hi --think false --reasoning on"),
            ("run m -- -fa", "run m -- -fa"),
            ("run --stop -st -p -m -sys -fa -m a", "run a --stop -st -p -m --system -fa"),
            ("serve --port 0 -m a --model b", "serve a b --port 0"),
        ] {
            let words = respell(format!("vkinfer {typed}").split(' ').map(OsString::from), &crate::Cli::command());
            assert_eq!(words[1..].join(" ".as_ref()), meant);
        }
    }
}
