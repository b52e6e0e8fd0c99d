//! Results go to standard output. Progress, notes and timings go to standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use vkinfer::support::{check_output, taken};

/// Unlike `println!`, it gives an error rather than a panic when the pipe is closed.
pub fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout().lock(), "{text}")
}

pub fn tell(text: impl Display) {
    // With standard error gone there is nobody left to tell.
    let _ = writeln!(io::stderr().lock(), "{text}");
}

/// Threads may still be inside a driver or MPI, whose exit handlers would then wait for them or crash.
pub fn leave_at_once(status: i32) -> ! {
    #[cfg(unix)]
    // SAFETY: it takes no pointer and never returns. Files are written under temporary names, so none is left torn.
    unsafe {
        libc::_exit(status)
    }
    #[cfg(not(unix))]
    std::process::exit(status)
}

/// For the start of a command, so that a long run is not wasted.
pub fn check_outputs(outputs: &[&Option<PathBuf>], inputs: &[&Option<PathBuf>]) -> vkinfer::Result<()> {
    let inputs = Vec::from_iter(inputs.iter().filter_map(|path| path.as_ref()?.canonicalize().ok()));
    for path in outputs.iter().copied().flatten() {
        check_output(path)?;
        if path.is_file() && path.canonicalize().is_ok_and(|path| inputs.contains(&path)) {
            return Err(taken(path, "an input of this command"));
        }
    }
    Ok(())
}

/// Whether a pipe or a file on standard input has bytes that nothing has read.
pub fn has_unread_input() -> bool {
    #[cfg(unix)]
    {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one int, to `bytes`.
        let is_known = unsafe { libc::ioctl(libc::STDIN_FILENO, libc::FIONREAD, &mut bytes) } == 0;
        is_known && bytes > 0 && !io::IsTerminal::is_terminal(&io::stdin())
    }
    #[cfg(not(unix))]
    false
}

pub fn note(text: impl Display) {
    tell(format_args!("note: {text}"));
}

/// Pads each column to its widest cell; those from `first_number` on are aligned right.
pub fn align(rows: &[Vec<String>], first_number: usize) -> Vec<Vec<String>> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let pad = |(column, (cell, &width)): (usize, (&String, &usize))| {
        if column < first_number { format!("{cell:width$}") } else { format!("{cell:>width$}") }
    };
    rows.iter().map(|row| row.iter().zip(&widths).enumerate().map(pad).collect()).collect()
}

/// The first row is the header.
pub fn markdown(rows: &[Vec<String>], first_number: usize) -> String {
    let escaped: Vec<Vec<_>> =
        rows.iter().map(|row| row.iter().map(|cell| cell.replace('|', "\\|").replace('\n', " ")).collect()).collect();
    let mut rows = align(&escaped, first_number);
    let rule = |(column, cell): (usize, &String)| {
        "-".repeat(cell.chars().count().saturating_sub(1)) + if column < first_number { "-" } else { ":" }
    };
    rows.insert(1, rows[0].iter().enumerate().map(rule).collect());
    rows.iter().map(|row| format!("| {} |", row.join(" | "))).collect::<Vec<_>>().join("\n")
}

/// A name that a spreadsheet would take for a formula gets an apostrophe.
pub fn csv(rows: &[Vec<String>]) -> String {
    let cell = |cell: &String| match cell.parse::<f64>() {
        Ok(_) => cell.clone(),
        Err(_) if cell.is_empty() => String::new(),
        Err(_) => format!(
            "\"{}{}\"",
            if cell.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" },
            cell.replace('"', "\"\"")
        ),
    };
    let lines = rows.iter().skip(1).map(|row| row.iter().map(cell).collect::<Vec<_>>().join(","));
    [rows[0].join(",")].into_iter().chain(lines).collect::<Vec<_>>().join("\n")
}

/// One progress bar at a time, with notes above it. Bars are drawn only on a terminal.
#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<Option<(String, ProgressBar)>>>);

impl Progress {
    pub fn reporter(&self) -> impl Fn(vkinfer::Progress) + Send + Sync + 'static {
        let progress = self.clone();
        move |event| match event {
            vkinfer::Progress::Download { file, done, total, .. } => {
                progress.advance(format!("downloading {file}"), done, total)
            }
            vkinfer::Progress::Convert { done, total, .. } => progress.advance("converting".into(), done, total),
            vkinfer::Progress::Load { done, total, .. } => progress.advance("loading".into(), done, total),
            vkinfer::Progress::Note(text) => {
                *progress.0.lock() = None;
                note(text);
            }
            _ => {}
        }
    }

    fn advance(&self, label: String, done: u64, total: u64) {
        let mut current = self.0.lock();
        if done >= total {
            *current = None;
            return;
        }
        if current.as_ref().is_none_or(|(shown, _)| *shown != label) {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta:>4}");
            let bar = ProgressBar::new(total).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
            if bar.is_hidden() && label.starts_with("down") && total > 1 << 24 {
                tell(format_args!("{label} ({})", vkinfer::support::size::show(total)));
            }
            *current = Some((label.clone(), bar.with_message(label).with_position(done)));
        }
        current.iter().for_each(|(_, bar)| bar.set_position(done));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_in_tables() {
        let rows = [["name", "n"], ["=a|\"b\"", "-1.5"]].map(|row| row.map(String::from).to_vec());
        assert_eq!(csv(&rows), "name,n\n\"'=a|\"\"b\"\"\",-1.5");
        assert_eq!(markdown(&rows, 1), "| name    |    n |\n| ------- | ---: |\n| =a\\|\"b\" | -1.5 |");
    }
}
