//! The ways in which a job can be done. Any of them give the same answers, apart from rounding.

use std::fmt::{self, Display, Formatter};

/// The arithmetic of a matmul.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Fp32,
    /// Packed half precision, summed in single.
    Fp16,
    /// Activations are rounded to 8 bits and multiplied four at a time.
    Int8,
    /// Cooperative matrices.
    Coopmat,
}

impl Family {
    pub const ALL: [Family; 4] = [Family::Fp32, Family::Fp16, Family::Int8, Family::Coopmat];

    /// Values in a word of its quantized activations.
    pub(super) fn form(self) -> usize {
        match self {
            Family::Fp32 => 1,
            Family::Fp16 | Family::Coopmat => 2,
            Family::Int8 => 4,
        }
    }
}

impl Display for Family {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Family::Fp32 => "fp32",
            Family::Fp16 => "fp16",
            Family::Int8 => "int8",
            Family::Coopmat => "coopmat",
        })
    }
}

/// A matrix-vector workgroup. All are powers of two, and `lanes * rows` is at least a block of 32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    /// Threads side by side, on adjacent rows; at most 64.
    pub lanes: usize,
    /// For each lane.
    pub rows: usize,
    /// Lanes times the slices that share out the rows' length. A paired matrix has half the slices for each side.
    pub threads: usize,
}

/// Matmuls for a few tokens on plain lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneMatvec {
    /// `Fp32` or `Int8`. Float weights always use `Fp32`.
    pub family: Family,
    /// A narrow tile, and a wide one for matrices with enough rows to keep the device busy with it.
    pub tiles: [Tile; 2],
    /// The rest apply to one token. The most steps that it loads ahead: 1, 2 or 4.
    pub ahead: usize,
    /// Whether the residual, the biases and the next norm are loaded before the weights.
    pub preloads: bool,
    /// Whether a matrix with too few rows is also shared out along their length (split K).
    pub splits: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matvec {
    Lanes(LaneMatvec),
    /// On matrix units. A workgroup takes 32 or 64 `rows`, and its `subgroups` share out their length.
    Fragments {
        rows: usize,
        subgroups: usize,
    },
}

/// Matmuls for many tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matmul {
    /// A lane sums `rows` (even) by `tokens` (8 to 32). `staged` activations go through shared memory. With `ahead`,
    /// which only `Int8` has, the next step loads while this one is multiplied.
    Lanes { family: Family, threads: usize, rows: usize, tokens: usize, staged: bool, ahead: bool },
    /// Any cooperative matrices. A workgroup takes 128 rows by `tokens`, with `row_groups` by 2 subgroups.
    Cooperative { row_groups: usize, tokens: usize, double_buffered: bool },
    /// Those whose order of elements is known. Each of 4 or 8 `subgroups` takes 32 rows by `tokens`.
    Fragments { subgroups: usize, tokens: usize },
    /// The last resort: the matrix-vector kernel, eight tokens at a time.
    Matvec,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    /// RoPE, the KV cache write and the merge too, in one dispatch; for decoding. A workgroup takes at most `heads`
    /// query heads, and the grid is `spread` times what keeps the device busy.
    Fused { threads: usize, heads: usize, spread: usize, subgroup_operations: bool },
    /// At most `slots` queries, up to 64, share a workgroup's KV cache reads. `staged` ones go through shared memory.
    Lanes { slots: usize, staged: bool },
    /// Any cooperative matrices, for prefill.
    Cooperative,
    /// Those whose order of elements is known. In prefill a workgroup has `subgroups`, of 16 queries each.
    Fragments { subgroups: usize },
}

/// The delta rule in prefill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recurrence {
    /// Eight tokens at a time. A workgroup takes an eighth as many columns of the state as it has `threads`.
    Chunks {
        threads: usize,
    },
    TokenByToken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    Matvec(Matvec),
    Matmul(Matmul),
    Attention(Attention),
    Recurrence(Recurrence),
}

impl Matmul {
    pub(super) fn family(self) -> Family {
        match self {
            Matmul::Lanes { family, .. } => family,
            Matmul::Cooperative { .. } | Matmul::Fragments { .. } => Family::Coopmat,
            Matmul::Matvec => Family::Fp32,
        }
    }
}

impl Variant {
    pub fn family(self) -> Family {
        match self {
            Variant::Matvec(Matvec::Lanes(matvec)) => matvec.family,
            Variant::Matmul(matmul) => matmul.family(),
            Variant::Matvec(Matvec::Fragments { .. })
            | Variant::Attention(Attention::Cooperative | Attention::Fragments { .. }) => Family::Coopmat,
            Variant::Attention(_) | Variant::Recurrence(_) => Family::Fp32,
        }
    }
}

/// The words whose flags are set, each after a space.
fn flags<const N: usize>(words: [(bool, &str); N]) -> String {
    words.into_iter().filter(|(is_set, _)| *is_set).flat_map(|(_, word)| [" ", word]).collect()
}

impl Display for Variant {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Variant::Matvec(Matvec::Lanes(LaneMatvec { family, tiles, ahead, preloads, splits })) => {
                let [narrow, wide] =
                    tiles.map(|Tile { lanes, rows, threads }| format!("{lanes}x{rows}x{}", threads / lanes));
                write!(f, "{family} {narrow} {wide} +{ahead}{}", flags([(preloads, "preload"), (splits, "split")]))
            }
            Variant::Matvec(Matvec::Fragments { rows, subgroups }) => write!(f, "fragments {rows}x{subgroups}"),
            Variant::Matmul(Matmul::Lanes { family, threads, rows, tokens, staged, ahead }) => {
                write!(f, "{family} {threads}x{rows}x{tokens}{}", flags([(staged, "staged"), (ahead, "ahead")]))
            }
            Variant::Matmul(Matmul::Cooperative { row_groups, tokens, double_buffered }) => {
                write!(f, "coopmat {row_groups}x{tokens}{}", flags([(double_buffered, "ahead")]))
            }
            Variant::Matmul(Matmul::Fragments { subgroups, tokens }) => write!(f, "fragments {subgroups}x{tokens}"),
            Variant::Matmul(Matmul::Matvec) => f.write_str("fp32 by matvec"),
            Variant::Attention(Attention::Fused { threads, heads, spread, subgroup_operations }) => {
                write!(f, "fused {threads}x{heads}x{spread}{}", flags([(subgroup_operations, "subgroups")]))
            }
            Variant::Attention(Attention::Lanes { slots, staged }) => {
                write!(f, "fp32 {slots}{}", flags([(staged, "staged")]))
            }
            Variant::Attention(Attention::Cooperative) => f.write_str("coopmat"),
            Variant::Attention(Attention::Fragments { subgroups }) => write!(f, "fragments {subgroups}"),
            Variant::Recurrence(Recurrence::Chunks { threads }) => write!(f, "chunks {threads}"),
            Variant::Recurrence(Recurrence::TokenByToken) => f.write_str("token by token"),
        }
    }
}
