//! Times tokenizing prose and single words of growing size. Linear time shows as a steady rate.

use std::time::Instant;

const PROSE: &str = "It's 2024: the old cards' 22 GiB hold   a model.\n\nПривет, 世界! 🙂 fn main() { x += 1; }\n";

fn main() -> anyhow::Result<()> {
    println!("| vocabulary | text | MB/s at a tenth | MB/s in full |\n|---|---|--:|--:|");
    for path in std::env::args().skip(1) {
        let file = vkinfer::ModelFile::open(&path, |_| ())?;
        file.tokenize(PROSE)?;
        for (name, piece, bytes) in [
            ("10 MB of prose", PROSE, 10_000_000),
            ("a 1 MB word", "ab", 1_000_000),
            ("1 MB of spaces", " ", 1_000_000),
        ] {
            let rate = |bytes: usize| {
                let (text, start) = (piece.repeat(bytes / piece.len()), Instant::now());
                file.tokenize(&text).map(|_| text.len() as f64 / 1e6 / start.elapsed().as_secs_f64())
            };
            println!(
                "| {} | {name} | {:.1} | {:.1} |",
                path.rsplit('/').next().unwrap_or_default(),
                rate(bytes / 10)?,
                rate(bytes)?
            );
        }
    }
    Ok(())
}
