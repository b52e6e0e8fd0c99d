//! What each layer keeps of a sequence from one batch to the next.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Capacity, Heads, Mixer, PAGE_TOKENS, STATE_SLOTS};

/// A layer's state lies in two buffers: keys and values, or the two parts of a recurrent state. Each is an array of
/// equal entries, so sizing, saving and restoring it take nothing more than this declaration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerState {
    /// A KV cache of every token, in pages that all sequences take from one pool.
    Paged(Heads),
    /// A KV cache of the latest `tokens`, in a ring of pages for each sequence.
    Windowed { heads: Heads, tokens: usize },
    /// So many floats in each buffer, however long the sequence is.
    Recurrent([usize; 2]),
    /// It reads the KV cache of this earlier layer, and keeps nothing.
    SharedWith(usize),
}

/// Which of a sequence's state to save or restore.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct StateLocation {
    pub pages: Vec<u32>,
    pub ring: Option<u32>,
    pub recurrent_slot: Option<u32>,
}

/// What a scheduler must know of all of a model's layers together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateKinds {
    /// The tokens of its sliding windows, which are all equal.
    pub window: Option<usize>,
    pub is_recurrent: bool,
}

impl Mixer {
    pub fn state(&self) -> LayerState {
        match (self, self.shares()) {
            (_, Some(layer)) => LayerState::SharedWith(layer),
            (Mixer::DeltaNet(delta_net), _) => LayerState::Recurrent(delta_net.heads.state_floats()),
            (Mixer::Attention(attention), _) => match attention.window {
                Some(tokens) => LayerState::Windowed { heads: attention.heads, tokens },
                None => LayerState::Paged(attention.heads),
            },
        }
    }
}

impl LayerState {
    /// The bytes of one page, ring or slot in each buffer, and how many of those there are.
    fn entries(self, capacity: Capacity) -> ([u64; 2], usize) {
        let page = |heads| (PAGE_TOKENS * capacity.cache.token_bytes(heads) / 2) as u64;
        match self {
            LayerState::Paged(heads) => ([page(heads); 2], capacity.pages()),
            LayerState::Windowed { heads, tokens } => {
                ([page(heads) * capacity.window(tokens).pages as u64; 2], capacity.sequences)
            }
            LayerState::Recurrent(floats) => (floats.map(|floats| 4 * floats as u64), STATE_SLOTS * capacity.sequences),
            LayerState::SharedWith(_) => ([0; 2], 0),
        }
    }

    /// Of each buffer.
    pub fn bytes(self, capacity: Capacity) -> [u64; 2] {
        let (entry_bytes, count) = self.entries(capacity);
        entry_bytes.map(|bytes| bytes * count as u64)
    }

    /// The bytes of each buffer that hold this state, or `None` if it lies outside them.
    pub fn ranges(self, capacity: Capacity, location: &StateLocation) -> Option<[Vec<Range<u64>>; 2]> {
        let (entry_bytes, count) = self.entries(capacity);
        let entries = match self {
            LayerState::Paged(_) => &location.pages[..],
            LayerState::Windowed { .. } => location.ring.as_slice(),
            LayerState::Recurrent(_) => location.recurrent_slot.as_slice(),
            LayerState::SharedWith(_) => &[],
        };
        let ranges =
            |bytes| entries.iter().map(|&entry| u64::from(entry) * bytes..u64::from(entry + 1) * bytes).collect();
        entries.iter().all(|&entry| (entry as usize) < count).then(|| entry_bytes.map(ranges))
    }
}

impl FromIterator<LayerState> for StateKinds {
    fn from_iter<I: IntoIterator<Item = LayerState>>(layers: I) -> StateKinds {
        layers.into_iter().fold(StateKinds::default(), |kinds, state| match state {
            LayerState::Windowed { tokens, .. } => StateKinds { window: Some(tokens), ..kinds },
            LayerState::Recurrent(_) => StateKinds { is_recurrent: true, ..kinds },
            LayerState::Paged(_) | LayerState::SharedWith(_) => kinds,
        })
    }
}
