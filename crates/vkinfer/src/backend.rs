//! Opens a program on either kind of device.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use vkinfer_cpu::{CpuStage, Helper, Isa};
use vkinfer_gguf::Gguf;
use vkinfer_model::program::{Matrix, Program};
use vkinfer_model::{Fault, Multiplier, Stage};
use vkinfer_vulkan::{Options, VulkanStage};

use crate::kernels::TunedCard;

#[derive(Clone)]
pub(crate) enum Backend {
    Cpu { threads: usize },
    Vulkan(Box<TunedCard>),
}

pub(crate) enum Opened {
    Cpu(Box<CpuStage>),
    Vulkan(Arc<Mutex<VulkanStage>>),
}

impl Backend {
    pub fn open(
        &self,
        file: &Arc<Gguf>,
        program: Program,
        trace: bool,
        progress: &dyn Fn(u64),
    ) -> Result<Opened, Fault> {
        Ok(match self {
            Backend::Cpu { threads } => {
                Opened::Cpu(CpuStage::new(file.clone(), program, *threads, Isa::chosen()?)?.with_trace(trace).into())
            }
            Backend::Vulkan(tuned) => {
                let options =
                    Options { trace, progress, pipeline_cache: &tuned.pipelines, ..Options::new(tuned.tuning.clone()) };
                let mut stage = VulkanStage::new(&tuned.card, file, program, options)?;
                stage.get_ready()?;
                Opened::Vulkan(Arc::new(Mutex::new(stage)))
            }
        })
    }

    /// Differs wherever measured speeds would.
    pub fn identity(&self) -> String {
        match self {
            Backend::Cpu { threads } => format!("{} {threads}", Isa::chosen().map_or("", Isa::name)),
            Backend::Vulkan(tuned) => format!("{:?} {} {:?}", tuned.card.pci_address, tuned.card.driver, tuned.tuning),
        }
    }
}

impl Opened {
    /// The card as a helper of the host. `id` names it in faults, which reach the user through the host's stage.
    pub fn multiplier(&self, file: &Arc<Gguf>, id: &str) -> Option<Arc<dyn Multiplier>> {
        match self {
            Opened::Cpu(_) => None,
            Opened::Vulkan(stage) => {
                Some(Arc::new(Streamer { stage: stage.clone(), file: file.clone(), id: id.into() }))
            }
        }
    }

    pub fn into_stage(self, helper: Option<Helper>) -> Arc<Mutex<dyn Stage>> {
        match self {
            Opened::Cpu(stage) => Arc::new(Mutex::new(stage.with_helper(helper))),
            Opened::Vulkan(stage) => stage,
        }
    }
}

struct Streamer {
    stage: Arc<Mutex<VulkanStage>>,
    file: Arc<Gguf>,
    id: String,
}

impl Multiplier for Streamer {
    fn multiply(
        &self,
        matrix: &Matrix,
        input: &[f32],
        output: &mut dyn FnMut(Range<usize>, &[f32]),
    ) -> Result<(), Fault> {
        let mut stage = self.stage.lock().unwrap_or_else(PoisonError::into_inner);
        let streamed = stage.multiply(&self.file, matrix, input, output);
        streamed.map_err(|fault| Fault::Device(format!("streaming through {}: {fault}", self.id)))
    }
}
