//! How matrices and activations lie in device memory. The shaders' `lib/weights.glsl` and `lib/quantized.glsl`
//! are the other half of this contract, and docs/kernels.md has the reasons.

use vkinfer_gguf::blocks::Block;
use vkinfer_gguf::{Format, with_block};

/// Rows that are interleaved, so that adjacent lanes, one row each, read adjacent bytes.
pub const TILE_ROWS: usize = 64;
/// Weights of one row that a kernel takes at a time.
pub const STEP_LEN: usize = 64;
/// The most tokens that a kernel handles together. Buffers of quantized activations are padded to it.
pub const TOKEN_TILE: usize = 32;
/// Batches up to this size use the matrix-vector kernel, which also quantizes the next matmul's input.
pub const MATVEC_ROWS: usize = 32;
/// Rows that a rank can receive in one peer-to-peer all-reduce, from all ranks together.
pub const INBOX_ROWS: usize = 32;
/// Activations that share a scale.
pub const BLOCK_LEN: usize = 32;

/// The shortest run of a row that has both whole blocks and whole steps.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub len: usize,
    /// For one row, in the file and on a device. They are equal for all formats but TQ1_0.
    pub file_bytes: usize,
    pub bytes: usize,
    /// How many of those bytes are scales.
    pub scale_bytes: usize,
}

impl Span {
    pub fn of(format: Format) -> Span {
        let len = format.block_len().max(STEP_LEN);
        let (scale_bytes, quant_bytes) = with_block!(
            format,
            B => (len / B::LEN * B::SCALE_FIELDS.iter().map(|field| field.len()).sum::<usize>(), len * B::BITS / 8),
            float => (0, format.bytes(len))
        );
        Span { len, file_bytes: format.bytes(len), bytes: scale_bytes + quant_bytes, scale_bytes }
    }

    /// The quants of one step of one row.
    pub fn step_bytes(self) -> usize {
        (self.bytes - self.scale_bytes) * STEP_LEN / self.len
    }

    /// One span of all the rows of a tile: the unit of repacking.
    pub fn piece_bytes(self) -> usize {
        self.bytes * TILE_ROWS
    }
}

pub fn tile_bytes(format: Format, columns: usize) -> u64 {
    let span = Span::of(format);
    (columns.div_ceil(span.len) * span.piece_bytes()) as u64
}

pub fn float_bytes(rows: usize, width: usize) -> u64 {
    4 * rows as u64 * width as u64
}

/// Room for quantized activations in their wider form: per block, 32 floats and four of scale and sums.
pub fn quantized_bytes(rows: usize, width: usize) -> u64 {
    (rows.next_multiple_of(TOKEN_TILE) * width.next_multiple_of(STEP_LEN) / BLOCK_LEN * (BLOCK_LEN + 4) * 4) as u64
}

/// The most rows times parts that attention produces when it splits the context of a small batch among workgroups.
pub const ATTENTION_PARTS: usize = 64;

/// Room for attention's parts: each has its sums, then four floats that hold its maximum and its total weight.
pub fn parts_bytes(rows: usize, heads: crate::Heads) -> u64 {
    (rows.max(ATTENTION_PARTS) * heads.query * (heads.size + 4) * 4) as u64
}

/// Words at the end of a workspace, with which workgroups count one another in. See `lib/arrival.glsl`.
pub const ARRIVAL_COUNTERS: usize = 4096;
/// The most workgroups that share out the length of a matrix's rows.
pub const MAX_SPLITS: usize = 8;

/// Room for the parts of one-dispatch attention, which has one more for each row.
pub fn fused_parts_bytes(rows: usize, heads: crate::Heads) -> u64 {
    parts_bytes(ATTENTION_PARTS + rows.min(MATVEC_ROWS), heads)
}

/// Room for the split sums of a paired matrix. One with more rows than this fills any card without being split.
pub fn split_bytes(rows: usize) -> u64 {
    (4 * MAX_SPLITS * 2 * rows.next_multiple_of(TILE_ROWS).min(8192)) as u64
}

/// An output row's top-k list comes in this many parts, each a count and then tokens with their logits, in pairs of
/// words.
pub const TOP_K_PARTS: usize = 4;
pub const TOP_K_ROOM: usize = 256;
pub const TOP_K_WORDS: usize = 2 * TOP_K_PARTS * TOP_K_ROOM;
/// The most logits that a top-k list can be asked for. For this many, a part holds about 180.
pub const MAX_TOP_K: usize = 128;

/// Tokens past its end that a matmul over experts' slots may read, and then drops.
pub const SLOT_PADDING: usize = 128;
/// A dispatch has at most this many workgroups along one axis.
pub const MAX_SLOTS: usize = 65_535;
/// These three are as in the shaders' `lib/routes.glsl`.
pub const MAX_EXPERTS: usize = 1024;
pub const MAX_EXPERTS_USED: usize = 64;
pub const ROUTE_WORDS: usize = 8;

/// In an expert cache's table of places.
pub const NOT_CACHED: u32 = u32::MAX;

pub fn routes_bytes(slots: usize) -> u64 {
    4 * (2 + ROUTE_WORDS * slots) as u64
}

/// Where a format's codebook starts in the buffer that holds them all, in words.
pub fn codebook_start(format: Format) -> usize {
    Format::ALL.into_iter().take_while(|&other| other != format).map(|other| other.codebook().len()).sum()
}
