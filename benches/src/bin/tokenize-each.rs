//! Tokenizes each string of a JSON array on standard input, for `models/tools/compare_tokens.py`.

use anyhow::{Context, Result};

fn main() -> Result<()> {
    let file = vkinfer::ModelFile::open(std::env::args_os().nth(1).context("usage: tokenize-each MODEL")?, |_| ())?;
    let texts: Vec<String> = serde_json::from_reader(std::io::stdin().lock())?;
    let tokens = texts.iter().map(|text| file.tokenize(text)).collect::<Result<Vec<_>, _>>()?;
    Ok(serde_json::to_writer(std::io::stdout().lock(), &tokens)?)
}
