use crate::{Card, CardKind};

const AMD: u32 = 0x1002;

/// The arithmetic that multiplies quantised weights. Float weights always use `Fp32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Fp32,
    /// Activations are rounded to 8 bits and multiplied four at a time.
    Int8,
}

impl std::fmt::Display for Family {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Family::Fp32 => "fp32",
            Family::Int8 => "int8",
        })
    }
}

/// Sizes that suit a device. Any values give the same answers, apart from rounding.
#[derive(Clone, Debug)]
pub struct Tuning {
    pub family: Family,
    /// Whether values that all lanes read go through shared memory.
    pub staged: bool,
    /// Workgroups that keep the device busy.
    pub busy_groups: usize,
    /// The most threads in a matrix-vector workgroup; at least 64.
    pub matvec_threads: usize,
    pub prepare_threads: usize,
    pub matmul_threads: usize,
    /// The rows (even) and tokens (8 to 32, a power of two) of a lane's tile in a matrix product.
    pub matmul_tile: (usize, usize),
    /// The most queries that share a workgroup's reads of the cache in prefill; at most 64.
    pub attention_slots: usize,
    /// Multiply-adds in one submit of a prefill. A 2012 card does this many in a fraction of its watchdog's limit.
    pub submit_work: u64,
}

impl Tuning {
    /// `family` forces one; otherwise integer dot is used where the driver says that the hardware has it.
    pub fn for_card(card: &Card, family: Option<Family>) -> Result<Tuning, String> {
        if family == Some(Family::Int8) && !card.integer_dot {
            return Err("it cannot run int8 kernels, because its driver lacks VK_KHR_shader_integer_dot_product".into());
        }
        let family = family.unwrap_or(if card.fast_integer_dot { Family::Int8 } else { Family::Fp32 });
        let mut tuning = match card.kind {
            CardKind::Software => Tuning::software(family),
            _ if card.vendor == AMD => Tuning::amd(family),
            _ => Tuning::generic(family),
        };
        for threads in [&mut tuning.matvec_threads, &mut tuning.prepare_threads] {
            *threads = (*threads).min(1 << card.max_threads.ilog2());
        }
        Ok(tuning)
    }

    /// AMD cards load a value that all lanes share into a scalar register, where using it costs nothing.
    pub fn amd(family: Family) -> Tuning {
        Tuning {
            family,
            staged: false,
            busy_groups: 128,
            matvec_threads: 256,
            prepare_threads: 256,
            matmul_threads: 128,
            matmul_tile: (2, 16),
            attention_slots: 16,
            submit_work: if family == Family::Int8 { 100_000_000_000 } else { 10_000_000_000 },
        }
    }

    /// Elsewhere a shared value costs a load, so each is used for more rows.
    pub fn generic(family: Family) -> Tuning {
        Tuning { staged: true, matmul_tile: (4, 16), ..Tuning::amd(family) }
    }

    /// A processor has a few cores, and pays heavily for each barrier.
    pub fn software(family: Family) -> Tuning {
        Tuning { busy_groups: 4, matvec_threads: 64, prepare_threads: 64, matmul_threads: 64, ..Tuning::amd(family) }
    }
}
