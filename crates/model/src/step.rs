/// Tokens in one page of the cache.
pub const PAGE_TOKENS: usize = 64;

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

    /// Rows that the head takes at once. A step that picks more is served in turns, since logits are large.
    pub fn picks(self) -> usize {
        self.sequences.clamp(8, 32).min(self.rows)
    }
}

/// All that varies from one pass to the next.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub tokens: Vec<u32>,
    /// One per token. The rows of a sequence are adjacent and in order of position.
    pub rows: Vec<Row>,
    /// The page tables of the step's sequences, one after another.
    pub pages: Vec<u32>,
    /// The rows that want logits.
    pub picks: Vec<u32>,
    /// Set where the picks need only this many of their largest logits.
    pub top: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub position: u32,
    /// Where the sequence's table starts in [`Step::pages`].
    pub table: u32,
}

impl Step {
    /// Adds tokens that continue a sequence from `position`; the last `picks` of them want logits.
    /// A sequence is added at most once.
    pub fn push(&mut self, tokens: &[u32], position: usize, pages: &[u32], picks: usize) {
        let (table, end) = (self.pages.len() as u32, position + tokens.len());
        self.tokens.extend(tokens);
        self.rows.extend((position..end).map(|position| Row { position: position as u32, table }));
        self.pages.extend(&pages[..end.div_ceil(PAGE_TOKENS)]);
        self.picks.extend((self.rows.len() - picks..self.rows.len()).map(|row| row as u32));
    }

    /// Where a position of `row`'s sequence lies in the cache, counted in tokens.
    pub fn slot(&self, row: Row, position: usize) -> usize {
        self.pages[row.table as usize + position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }

    /// Whether every index that a kernel derives from this step stays inside buffers of this capacity.
    pub fn fits(&self, capacity: Capacity) -> bool {
        (1..=capacity.rows).contains(&self.rows.len())
            && self.pages.len() <= capacity.pages()
            && self.pages.iter().all(|&page| (page as usize) < capacity.pages())
            && self.picks.iter().all(|&row| (row as usize) < self.rows.len())
            && self.rows.iter().all(|row| row.table as usize + row.position as usize / PAGE_TOKENS < self.pages.len())
    }
}
