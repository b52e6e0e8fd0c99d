//! One run of one kernel.

use vkinfer_model::program::{BufferId, Program};
use vkinfer_shaders::Module;

use super::arguments::Arguments;
use super::{Family, Features, Job};
use crate::Region;

/// A shader module with its specialisation constants, by id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kernel {
    pub module: String,
    pub constants: Vec<u32>,
    pub full_subgroups: bool,
}

impl Kernel {
    pub(super) fn new(module: impl Into<String>, constants: impl IntoIterator<Item = usize>) -> Kernel {
        Kernel {
            module: module.into(),
            constants: constants.into_iter().map(|value| value as u32).collect(),
            full_subgroups: false,
        }
    }

    /// The family whose rounding its results show.
    pub fn rounding(&self) -> Family {
        match self.module.rsplit('.').next() {
            Some("int8") => Family::Int8,
            // Their input comes as bytes.
            Some("fragments" | "emulated") if self.module.starts_with("matvec") => Family::Int8,
            Some("fp16") => Family::Fp16,
            Some("coopmat" | "fragments" | "emulated") => Family::Coopmat,
            _ => Family::Fp32,
        }
    }
}

impl std::fmt::Display for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let constants: Vec<_> = self.constants.iter().map(u32::to_string).collect();
        write!(f, "{}({})", self.module, constants.join(","))
    }
}

#[derive(Clone, Debug)]
pub struct Dispatch {
    pub kernel: Kernel,
    pub(super) bindings: Vec<Region>,
    pub(super) arguments: Vec<u8>,
    pub groups: [u32; 3],
    /// At most this many multiply-adds.
    pub work: u64,
    /// The weights that a matmul reads for one token.
    pub weight_bytes: u64,
    /// For a matmul, as in `ffn_down`.
    pub matrix_name: Option<String>,
    /// The job whose variant decided it.
    pub job: Option<Job>,
}

pub(super) fn regions(program: &Program, buffers: &[BufferId]) -> Vec<Region> {
    buffers.iter().map(|&id| Region::of(program, id)).collect()
}

/// A card's two workspaces.
pub(super) fn workspaces(program: &Program) -> [BufferId; 2] {
    program.scratch.workspaces.expect("a program for a card has workspaces")
}

impl Dispatch {
    pub(super) fn new<A: Arguments>(
        kernel: Kernel,
        bindings: Vec<Region>,
        arguments: A,
        groups: [usize; 3],
        work: usize,
    ) -> Dispatch {
        assert!(A::are_for(&kernel.module), "{kernel} takes other arguments");
        Dispatch {
            kernel,
            bindings,
            arguments: bytemuck::bytes_of(&arguments).into(),
            groups: groups.map(|count| count as u32),
            work: work as u64,
            weight_bytes: 0,
            matrix_name: None,
            job: None,
        }
    }

    /// Multiplies the two matrices at the start of its one binding, in the order that `features` names.
    pub(crate) fn probe(program: &Program, features: &Features) -> Dispatch {
        Dispatch::new(
            features.fragment_kernel("probe", 1, &[]),
            regions(program, &workspaces(program)[..1]),
            (),
            [1; 3],
            0,
        )
    }

    pub fn bindings(&self) -> &[Region] {
        &self.bindings
    }

    pub(crate) fn arguments(&self) -> &[u8] {
        &self.arguments
    }

    /// Each binding, with whether the shader may write it.
    pub fn accesses(&self) -> Vec<(Region, bool)> {
        let writes = Module::named(&self.kernel.module).map_or(u8::MAX, |module| module.writes);
        self.bindings.iter().enumerate().map(|(binding, &region)| (region, writes >> binding & 1 == 1)).collect()
    }

    /// For traces.
    pub fn name(&self) -> String {
        self.matrix_name.iter().fold(self.kernel.module.clone(), |module, matrix| format!("{module} {matrix}"))
    }
}
