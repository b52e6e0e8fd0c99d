//! How fast the CPU reads memory: the ceiling for decoding.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;

/// For each thread: far more than any cache.
const LINES: usize = (512 << 20) / 64;

#[derive(Parser)]
struct Arguments {
    /// [default: all]
    #[arg(short, long)]
    threads: Option<usize>,
}

/// Reads one word of each cache line, going through several parts of the buffer side by side.
fn read(lines: &[[u64; 8]], streams: usize) -> u64 {
    let len = lines.len() / streams;
    (0..len).flat_map(|line| (0..streams).map(move |stream| lines[stream * len + line][0])).fold(0, u64::wrapping_add)
}

fn main() -> Result<()> {
    let threads = Arguments::parse().threads.unwrap_or(std::thread::available_parallelism()?.get());
    let memory = vec![vec![[1; 8]; LINES]; threads];
    for streams in [1, 2, 4, 8, 16] {
        let mut rates = [0; 7].map(|_| {
            let start = Instant::now();
            std::thread::scope(|scope| {
                memory.iter().for_each(|lines| _ = scope.spawn(|| black_box(read(lines, streams))));
            });
            (threads * LINES * 64) as f64 / 1e9 / start.elapsed().as_secs_f64()
        });
        rates.sort_by(f64::total_cmp);
        println!("{threads} threads, {streams} streams each: {:.1} GB/s", rates[rates.len() / 2]);
    }
    Ok(())
}
