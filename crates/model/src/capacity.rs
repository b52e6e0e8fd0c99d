//! The sizes that a model is loaded with.

use serde::{Deserialize, Serialize};

use crate::Heads;

/// Tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 64;
/// Recurrent states for each sequence: the latest, and two checkpoints.
pub const STATE_SLOTS: usize = 3;

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum CacheFormat {
    #[default]
    F16,
    /// Bytes, with an `f16` scale for every 32. Only for heads whose size is a multiple of 32.
    Q8_0,
}

impl CacheFormat {
    /// For one key or one value. Scales fill whole words.
    pub fn head_bytes(self, size: usize) -> usize {
        match self {
            CacheFormat::F16 => 2 * size,
            CacheFormat::Q8_0 => size + 4 * size.div_ceil(64),
        }
    }

    /// For one token's keys and values.
    pub fn token_bytes(self, heads: Heads) -> usize {
        2 * heads.kv * self.head_bytes(heads.size)
    }
}

/// The most that a loaded model can be asked to do. Every buffer is sized from this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Capacity {
    /// Tokens in one batch.
    pub rows: usize,
    /// Tokens in one sequence.
    pub context: usize,
    pub sequences: usize,
    pub cache: CacheFormat,
}

impl Capacity {
    pub const fn new(rows: usize, context: usize, sequences: usize) -> Capacity {
        Capacity { rows, context, sequences, cache: CacheFormat::F16 }
    }

    /// Pages in the KV cache of each layer.
    pub fn pages(self) -> usize {
        self.sequences * self.context.div_ceil(PAGE_TOKENS)
    }

    /// The ring holds the window of a batch's first row, and all of the batch.
    pub fn window(self, tokens: usize) -> Window {
        let pages = ((tokens - 1 + self.rows).div_ceil(PAGE_TOKENS) + 1).min(self.context.div_ceil(PAGE_TOKENS));
        Window { tokens, pages }
    }

    /// Sequences in one batch.
    pub fn batch_sequences(self) -> usize {
        self.sequences.min(self.rows)
    }

    /// Rows that the output layer takes at once. Logits are large, so a batch with more is served in turns.
    pub fn output_rows(self) -> usize {
        self.sequences.clamp(8, 32).min(self.rows)
    }
}

/// A windowed layer gives each sequence a ring of pages, which later positions overwrite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub tokens: usize,
    pub pages: usize,
}

impl Window {
    /// The first position that a token sees.
    pub fn start(window: Option<Window>, position: usize) -> usize {
        window.map_or(0, |window| (position + 1).saturating_sub(window.tokens))
    }
}
