//! Cuts a job's matmuls into bands that shrink towards its end. Long bands stream well, and short last ones let the
//! threads end together, however unequal their cores.

use vkinfer_model::program::Matmul;

use super::TILE_ROWS;
use super::integer::FEW_TOKENS;

/// The most sums of a band, so that they stay in the second-level cache.
const MOST_SUMS: usize = 32 << 10;
/// The most bytes of a band's float weights where several tokens read them, for the same reason.
const MOST_FLOAT_BYTES: usize = 128 << 10;
/// Streams that share fewer bytes than this end before they are up to speed.
const STREAM_BYTES: usize = 192 << 10;

pub(crate) struct Cutter {
    rows: usize,
    rows_left: usize,
    threads: usize,
}

impl Cutter {
    /// `rows` are those of all the job's matrices.
    pub fn new(rows: usize, threads: usize) -> Cutter {
        Cutter { rows, rows_left: rows, threads }
    }

    /// The rows of the next band, of a matrix that has `rows` left.
    pub fn cut(&mut self, op: &Matmul, rows: usize, tokens: usize) -> usize {
        let row_bytes = op.matrix.format().bytes(op.matrix.columns());
        let most = if op.input.exact && tokens > 2 { MOST_FLOAT_BYTES / row_bytes } else { usize::MAX }
            .min(MOST_SUMS / tokens);
        let share = if self.threads == 1 { rows } else { 2 * self.rows_left / (3 * self.threads) };
        let tiles = if tokens <= FEW_TOKENS {
            let least = (STREAM_BYTES / row_bytes).min(self.rows / self.threads);
            // An odd number keeps the lanes' streams out of each other's cache sets.
            (share.max(least).min(most) / TILE_ROWS) | 1
        } else {
            (share.min(most) / TILE_ROWS / 2).max(1) * 2
        };
        let band = (tiles * TILE_ROWS).min(rows);
        self.rows_left -= band;
        band
    }
}
