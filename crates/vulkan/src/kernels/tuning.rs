//! The choices that suit a device. Any of them give the same answers, apart from rounding.

/// The arithmetic of a product.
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

    /// Values in a word of its prepared activations.
    pub(super) fn form(self) -> usize {
        match self {
            Family::Fp32 => 1,
            Family::Fp16 | Family::Coopmat => 2,
            Family::Int8 => 4,
        }
    }
}

impl std::fmt::Display for Family {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Family::Fp32 => "fp32",
            Family::Fp16 => "fp16",
            Family::Int8 => "int8",
            Family::Coopmat => "coopmat",
        })
    }
}

/// All that kernels need to know of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    /// It computes on the processor.
    pub software: bool,
    /// It loads a value that all lanes share into a scalar register, where using it costs nothing.
    pub scalar_loads: bool,
    pub shared_memory: usize,
    pub max_threads: usize,
    pub integer_dot: bool,
    /// Whether the driver reports integer dot as done in hardware.
    pub fast_integer_dot: bool,
    pub fp16: bool,
    /// The size of its subgroups, if a pipeline can demand that they be full.
    pub full_subgroups: Option<usize>,
    /// M, N and K of its cooperative matrices.
    pub matrices: Option<[usize; 3]>,
}

impl Features {
    /// What Vulkan 1.1 guarantees.
    pub const LEAST: Features = Features {
        software: false,
        scalar_loads: false,
        shared_memory: 16 << 10,
        max_threads: 128,
        integer_dot: false,
        fast_integer_dot: false,
        fp16: false,
        full_subgroups: None,
        matrices: None,
    };

    /// What it lacks for a family, if anything.
    pub fn lacks(&self, family: Family) -> Option<&'static str> {
        match family {
            Family::Fp16 if !self.fp16 => Some("half-precision arithmetic (shaderFloat16)"),
            Family::Int8 if !self.integer_dot => Some("VK_KHR_shader_integer_dot_product"),
            Family::Coopmat if !self.matmuls().iter().any(|matmul| matmul.family() == family) => {
                Some("VK_KHR_cooperative_matrix with fp16 inputs and fp32 sums")
            }
            _ => None,
        }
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

/// Products for a few tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matvec {
    /// `Fp32` or `Int8`. Float weights always use `Fp32`.
    pub family: Family,
    /// For one token: a narrow tile, and a wide one for matrices with enough rows to keep the device busy with it.
    pub one: [Tile; 2],
    pub several: [Tile; 2],
    /// The most steps that one token loads ahead: 1, 2 or 4.
    pub ahead: usize,
    /// Whether it prepares the next product's input, and finishes its own input's norm.
    pub fused: bool,
}

/// Products for many tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matmul {
    /// A lane sums `rows` (even) by `tokens` (8 to 32). `staged` activations go through shared memory.
    Lanes { family: Family, threads: usize, rows: usize, tokens: usize, staged: bool },
    /// A workgroup takes 128 rows by `tokens`, with `row_groups` by 2 subgroups.
    Cooperative { row_groups: usize, tokens: usize },
    /// The last resort: the matrix-vector kernel, eight tokens at a time.
    Matvec,
}

impl Matmul {
    /// What a workgroup stages.
    pub(super) fn shared_bytes(self) -> usize {
        match self {
            Matmul::Lanes { family, tokens, staged: true, .. } => 2 * tokens * (16 / family.form() + 2) * 16,
            Matmul::Cooperative { tokens, .. } => (128 + tokens) * 144,
            Matmul::Lanes { .. } | Matmul::Matvec => 0,
        }
    }

    pub fn family(self) -> Family {
        match self {
            Matmul::Lanes { family, .. } => family,
            Matmul::Cooperative { .. } => Family::Coopmat,
            Matmul::Matvec => Family::Fp32,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    /// The most queries that share a workgroup's reads of the cache; at most 64.
    pub slots: usize,
    /// Whether queries go through shared memory.
    pub staged: bool,
    /// Whether prefill uses cooperative matrices, for heads that they can hold.
    pub cooperative: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tuning {
    pub features: Features,
    pub matvec: Matvec,
    /// For quantised weights.
    pub matmul: Matmul,
    /// Where a float matrix reads the input: `Fp32`, or `Coopmat`, which F32 and BF16 matrices decline.
    pub float_matmul: Matmul,
    pub attention: Attention,
    /// Whether the device picks out the likeliest tokens.
    pub shortlists: bool,
    /// Workgroups that keep the device busy.
    pub busy_groups: usize,
    /// Multiply-adds in one submit of a prefill. A 2012 card does this many in a fraction of its watchdog's limit.
    pub submit_work: u64,
}

impl Tuning {
    /// The first of each kind of variant, which is the best guess without timing.
    pub fn untimed(features: Features, forced: Option<Family>) -> Result<Tuning, String> {
        let variants = super::Variants::of(&features, forced)?;
        let is_fast = features.fast_integer_dot || features.matrices.is_some() && !features.software;
        Ok(Tuning {
            features,
            matvec: variants.matvec[0],
            matmul: variants.matmul[0],
            float_matmul: variants.float_matmul[0],
            attention: variants.attention[0],
            shortlists: true,
            busy_groups: if features.software { 4 } else { 128 },
            submit_work: if is_fast { 100_000_000_000 } else { 10_000_000_000 },
        })
    }

    /// Threads in a workgroup of the small kernels. A processor pays heavily for each barrier.
    pub(super) fn small_threads(&self) -> usize {
        if self.features.software { 16 } else { self.features.threads_within(256) }
    }
}

impl std::fmt::Display for Matvec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [narrow, wide] =
            self.one.map(|Tile { lanes, rows, threads }| format!("{lanes}x{rows}x{}", threads / lanes));
        write!(f, "{} {narrow} {wide} +{}{}", self.family, self.ahead, if self.fused { "" } else { " unfused" })
    }
}

impl std::fmt::Display for Matmul {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Matmul::Lanes { family, threads, rows, tokens, staged } => {
                write!(f, "{family} {threads}x{rows}x{tokens}{}", if staged { " staged" } else { "" })
            }
            Matmul::Cooperative { row_groups, tokens } => write!(f, "coopmat {row_groups}x{tokens}"),
            Matmul::Matvec => f.write_str("fp32 by matvec"),
        }
    }
}

impl std::fmt::Display for Attention {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let family = if self.cooperative { Family::Coopmat } else { Family::Fp32 };
        write!(f, "{family} {}{}", self.slots, if self.staged { " staged" } else { "" })
    }
}
