use serde::{Deserialize, Serialize};

/// Tokens in one page of the cache.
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
    pub fn token_bytes(self, heads: crate::Heads) -> usize {
        2 * heads.kv * self.head_bytes(heads.size)
    }
}

/// The most that a loaded model can be asked to do. Every buffer is sized from this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Capacity {
    /// Tokens in one pass.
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

    /// Pages in the cache of each layer.
    pub fn pages(self) -> usize {
        self.sequences * self.context.div_ceil(PAGE_TOKENS)
    }

    /// Its ring holds the window of a pass's first row, and all of the pass.
    pub fn window(self, tokens: usize) -> Window {
        let pages = ((tokens - 1 + self.rows).div_ceil(PAGE_TOKENS) + 1).min(self.context.div_ceil(PAGE_TOKENS));
        Window { tokens, pages }
    }

    /// Sequences in one pass.
    pub fn runs(self) -> usize {
        self.sequences.min(self.rows)
    }

    /// Rows that the head takes at once. A step that picks more is served in turns, since logits are large.
    pub fn picks(self) -> usize {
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

/// All that varies from one pass to the next.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Step {
    pub tokens: Vec<u32>,
    /// One per token. The rows of a sequence are adjacent and in order of position.
    pub rows: Vec<Row>,
    /// One per sequence.
    pub runs: Vec<Run>,
    /// For models whose layers have inputs of their own: each row's embedding, then its embedding for each layer.
    #[serde(skip)]
    pub extras: Vec<f32>,
    /// The page tables of the step's sequences, one after another.
    pub pages: Vec<u32>,
    /// The rows that want logits.
    pub picks: Vec<u32>,
    /// Set where the picks need only this many of their largest logits.
    pub top: Option<usize>,
    /// Whether the last layer's activations are wanted too, for embeddings.
    pub keeps_states: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Row {
    pub position: u32,
    /// Where the sequence's table starts in [`Step::pages`].
    pub table: u32,
    /// In [`Step::runs`].
    pub run: u32,
}

/// The rows of one sequence, and its state apart from its pages.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Run {
    pub rows: std::ops::Range<usize>,
    /// Which of each windowed layer's rings is the sequence's.
    pub ring: u32,
    /// Recurrent layers start from the first slot, unless at position 0, and leave their state in the second.
    pub states: [u32; 2],
}

impl Step {
    /// Adds tokens that continue a sequence from `position`; the last `picks` of them want logits.
    /// A sequence is added at most once.
    pub fn push(&mut self, tokens: &[u32], position: usize, pages: &[u32], picks: usize) -> &mut Run {
        let (table, run, end) = (self.pages.len() as u32, self.runs.len(), position + tokens.len());
        self.runs.push(Run { rows: self.rows.len()..self.rows.len() + tokens.len(), ring: 0, states: [0; 2] });
        self.tokens.extend(tokens);
        self.rows.extend((position..end).map(|position| Row { position: position as u32, table, run: run as u32 }));
        self.pages.extend(&pages[..end.div_ceil(PAGE_TOKENS)]);
        self.picks.extend((self.rows.len() - picks..self.rows.len()).map(|row| row as u32));
        &mut self.runs[run]
    }

    /// Where a position of `row`'s sequence lies in a layer's cache, counted in tokens.
    pub fn slot(&self, row: Row, position: usize, window: Option<Window>) -> usize {
        let page = match window {
            Some(Window { pages, .. }) => {
                self.runs[row.run as usize].ring as usize * pages + position / PAGE_TOKENS % pages
            }
            None => self.pages[row.table as usize + position / PAGE_TOKENS] as usize,
        };
        page * PAGE_TOKENS + position % PAGE_TOKENS
    }

    /// Whether every index that a kernel derives from this step stays inside buffers of this capacity.
    pub fn fits(&self, capacity: Capacity) -> bool {
        let has_room = |run: &Run| {
            !run.rows.is_empty()
                && run.rows.end <= self.rows.len()
                && (run.ring as usize) < capacity.sequences
                && run.states.iter().all(|&slot| (slot as usize) < STATE_SLOTS * capacity.sequences)
        };
        let has_pages = |(index, row): (usize, &Row)| {
            self.runs.get(row.run as usize).is_some_and(|run| run.rows.contains(&index))
                && row.table as usize + row.position as usize / PAGE_TOKENS < self.pages.len()
        };
        (1..=capacity.rows).contains(&self.rows.len())
            && self.pages.len() <= capacity.pages()
            && self.pages.iter().all(|&page| (page as usize) < capacity.pages())
            && self.picks.iter().all(|&row| (row as usize) < self.rows.len())
            && self.runs.len() <= capacity.runs()
            && self.runs.iter().all(has_room)
            && self.rows.iter().enumerate().all(has_pages)
    }

    /// As the shaders' `lib/step.glsl` reads it.
    pub fn words(&self) -> Vec<u32> {
        let rows = self.rows.iter().flat_map(|row| [row.position, row.table, row.run]);
        let run = |Run { rows, ring, states }: &Run| [rows.start as u32, rows.end as u32, *ring, states[0], states[1]];
        let counts = [self.rows.len() as u32, self.runs.len() as u32];
        counts.into_iter().chain(rows).chain(self.runs.iter().flat_map(run)).chain(self.pages.iter().copied()).collect()
    }

    pub fn most_words(capacity: Capacity) -> usize {
        2 + 3 * capacity.rows + 5 * capacity.runs() + capacity.pages()
    }
}
