//! Opens a program on a card or on the CPU.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use vkinfer_common::Reporter;
use vkinfer_cpu::{CpuStage, Isa, Offload};
use vkinfer_gguf::Gguf;
use vkinfer_model::program::{Blueprint, Matrix, Program};
use vkinfer_model::{Fault, MatmulOffload, Stage};
use vkinfer_vulkan::{Options, VulkanStage};

use crate::kernels::TunedCard;

/// Shared because a card that streams is also reached from the CPU's stage.
pub type SharedStage = Arc<Mutex<dyn Stage>>;

#[derive(Clone)]
pub enum Backend {
    Cpu { threads: usize },
    Vulkan(Box<TunedCard>),
}

pub enum Opened {
    Cpu(Box<CpuStage>),
    Vulkan(Arc<Mutex<VulkanStage>>),
    /// One that no backend here has opened.
    Other(SharedStage),
}

#[derive(Default)]
pub struct OpenOptions<'a> {
    pub trace: bool,
    /// Is told the bytes of each batch of weights that reaches a card.
    pub progress: Option<&'a (dyn Fn(u64) + Sync)>,
}

impl Backend {
    /// With the usual number of threads.
    pub fn cpu() -> Backend {
        Backend::Cpu { threads: crate::cores::default_threads() }
    }

    /// The backend after a card's self-test, which may have changed its kernels. `blueprint` is of the whole model.
    pub fn tested(&self, blueprint: Blueprint, program: &Program, reporter: &Reporter) -> Result<Backend, Fault> {
        let mut backend = self.clone();
        if let Backend::Vulkan(card) = &mut backend {
            card.self_test(blueprint, program, reporter)?;
        }
        Ok(backend)
    }

    pub fn open(&self, file: &Arc<Gguf>, program: Program, options: OpenOptions) -> Result<Opened, Fault> {
        let OpenOptions { trace, progress } = options;
        Ok(match self {
            Backend::Cpu { threads } => {
                let stage = CpuStage::new(file.clone(), program, *threads, Isa::chosen()?)?;
                Opened::Cpu(stage.with_trace(trace).into())
            }
            Backend::Vulkan(tuned) => {
                let options = Options {
                    trace,
                    progress: progress.unwrap_or(&|_| ()),
                    pipeline_cache: Some(&tuned.pipelines),
                    ..Options::new(tuned.tuning.clone())
                };
                let mut stage = VulkanStage::new(&tuned.card, file, program, options)?;
                stage.get_ready()?;
                Opened::Vulkan(Arc::new(Mutex::new(stage)))
            }
        })
    }

    /// Whether both are cards that may be able to write to one another's memory.
    pub fn is_peer_of(&self, other: &Backend) -> bool {
        matches!((self, other), (Backend::Vulkan(one), Backend::Vulkan(other)) if one.card.is_peer_of(&other.card))
    }

    /// A key for cached speeds: it differs whenever they would.
    pub fn identity(&self) -> String {
        match self {
            Backend::Cpu { threads } => format!("{} {threads}", Isa::chosen().map_or("", Isa::name)),
            Backend::Vulkan(tuned) => tuned.identity(),
        }
    }
}

impl Opened {
    /// Sets up the peer-to-peer all-reduce of a group whose ranks are all [peers](Backend::is_peer_of).
    pub fn connect(ranks: &[Opened]) -> Result<(), Fault> {
        let cards = ranks.iter().map(|rank| if let Opened::Vulkan(stage) = rank { Some(stage.lock()) } else { None });
        let mut cards: Vec<_> =
            cards.collect::<Option<_>>().ok_or_else(|| Fault::Internal("a peer is no card".into()))?;
        VulkanStage::connect(&mut Vec::from_iter(cards.iter_mut().map(|stage| &mut **stage)))?;
        cards.iter_mut().try_for_each(|stage| stage.get_ready())
    }

    /// The card as one that runs the prefill matmuls of the CPU's layers.
    pub fn matmul_offload(&self, file: &Arc<Gguf>) -> Option<Arc<dyn MatmulOffload>> {
        let Opened::Vulkan(stage) = self else { return None };
        Some(Arc::new(Streamer { stage: stage.clone(), file: file.clone() }))
    }

    pub fn into_stage(self, offload: Option<Offload>) -> SharedStage {
        match self {
            Opened::Cpu(stage) => Arc::new(Mutex::new(stage.with_offload(offload))),
            Opened::Vulkan(stage) => stage,
            Opened::Other(stage) => stage,
        }
    }
}

struct Streamer {
    stage: Arc<Mutex<VulkanStage>>,
    file: Arc<Gguf>,
}

impl MatmulOffload for Streamer {
    fn multiply(
        &self,
        matrix: &Matrix,
        input: &[f32],
        output: &mut dyn FnMut(Range<usize>, &[f32]),
    ) -> Result<(), Fault> {
        self.stage.lock().multiply(&self.file, matrix, input, output).map_err(|fault| Fault::Offload(fault.into()))
    }
}
