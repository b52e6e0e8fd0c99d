//! What a device offers to kernels.

use super::{Family, Kernel};

/// All that kernels need to know of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    /// It computes on the CPU.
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
    /// Whether those have arithmetic and shuffles.
    pub subgroup_operations: bool,
    /// Whether a workgroup can read what others wrote earlier in the same dispatch, after an atomic counter says so.
    pub single_pass: bool,
    /// Streaming multiprocessors, or AMD's compute units, where the driver says.
    pub compute_units: Option<usize>,
    /// M, N and K of its cooperative matrices.
    pub matrices: Option<[usize; 3]>,
    /// What the probe found, if it has run.
    pub fragments: Option<FragmentOrder>,
    /// Subgroups and matrix units of this order are imitated in shared memory, to rehearse a card that has them.
    pub emulated: Option<FragmentOrder>,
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
        subgroup_operations: false,
        single_pass: true,
        compute_units: None,
        matrices: None,
        fragments: None,
        emulated: None,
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

    /// The orders that the probe should try.
    pub fn possible_orders(&self) -> Vec<FragmentOrder> {
        let real = self.full_subgroups.filter(|_| self.matrices == Some([16; 3]) && self.subgroup_operations);
        let subgroup = self.emulated.map(|order| order.subgroup).or(real).filter(|_| self.fp16);
        subgroup.into_iter().flat_map(FragmentOrder::known).collect()
    }

    /// A kernel built on `lib/fragments.glsl`. `further` are its constants after the four that those share.
    pub(super) fn fragment_kernel(&self, stem: &str, subgroups: usize, further: &[usize]) -> Kernel {
        let FragmentOrder { number, subgroup } = self.fragments.unwrap_or(FragmentOrder::NVIDIA);
        let (family, hardware) = self.emulated.map_or(("fragments", 0), |order| ("emulated", order.number));
        let constants = [&[subgroups * subgroup, subgroup, number, hardware], further].concat();
        Kernel { full_subgroups: self.emulated.is_none(), ..Kernel::new(format!("{stem}.{family}"), constants) }
    }

    /// Whether a workgroup of such a kernel can have this many subgroups and this much shared memory.
    pub(super) fn fits_fragments(&self, subgroups: usize, shared_bytes: usize) -> bool {
        self.fragments.is_some_and(|order| subgroups * order.subgroup <= self.max_threads)
            && shared_bytes + self.emulation_bytes(subgroups) <= self.shared_memory
    }

    /// Emulation passes both operands and each lane's shuffles through shared memory.
    pub(super) fn emulation_bytes(&self, subgroups: usize) -> usize {
        self.emulated.map_or(0, |order| subgroups * (1024 + 8 * order.subgroup))
    }

    pub(super) fn threads_within(&self, wanted: usize) -> usize {
        wanted.min(1 << self.max_threads.ilog2())
    }
}

/// Which lane of a subgroup holds which element of a 16 by 16 cooperative matrix. See `lib/fragments.glsl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FragmentOrder {
    /// As the shaders' `ORDER`.
    pub number: usize,
    pub subgroup: usize,
}

impl FragmentOrder {
    pub const NVIDIA: FragmentOrder = FragmentOrder { number: 0, subgroup: 32 };
    pub const RDNA3: FragmentOrder = FragmentOrder { number: 8, subgroup: 64 };

    /// All that the kernels know for subgroups of this size. NVIDIA's drivers differ in the order of a matrix's
    /// registers, so each of A, B and the sums is tried both ways.
    pub fn known(subgroup: usize) -> impl Iterator<Item = FragmentOrder> {
        let numbers = match subgroup {
            32 => &[0, 8, 7, 1, 2, 3, 4, 5, 6][..],
            64 => &[8],
            _ => &[],
        };
        numbers.iter().map(move |&number| FragmentOrder { number, subgroup })
    }

    pub(super) fn is_nvidia(self) -> bool {
        self.number < Self::RDNA3.number
    }
}

impl std::fmt::Display for FragmentOrder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.number {
            0 => f.write_str("nvidia"),
            swaps if self.is_nvidia() => write!(f, "nvidia-{swaps}"),
            _ => write!(f, "rdna3-{}", self.subgroup),
        }
    }
}
