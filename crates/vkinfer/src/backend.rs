//! Opens a program on any kind of device.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use vkinfer_cpu::{CpuStage, Helper, Isa};
use vkinfer_gguf::Gguf;
use vkinfer_model::program::{Blueprint, Matrix, Program, Target};
use vkinfer_model::tensor::{Division, Trays};
use vkinfer_model::{Capacity, Fault, Model, Multiplier, Stage};
use vkinfer_plan::{Layout, StagePlan};
use vkinfer_vulkan::{Options, VulkanStage};

use crate::kernels::TunedCard;
use crate::progress::Reporter;
use crate::ranks::{RemoteDevice, RemoteStage};

#[derive(Clone)]
pub(crate) enum Backend {
    Cpu { threads: usize },
    Vulkan(Box<TunedCard>),
    Remote(RemoteDevice),
}

pub(crate) enum Opened {
    Cpu(Box<CpuStage>),
    Vulkan(Arc<Mutex<VulkanStage>>),
    Remote(RemoteStage),
}

/// What one device is to hold of a model.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Order {
    capacity: Capacity,
    ranges: Vec<Range<usize>>,
    streams: bool,
    /// Its group's weights, and its place among them.
    share: Option<(Vec<u32>, usize)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Extras<'a> {
    pub trace: bool,
    /// Is told the bytes of each batch of weights that reaches a card.
    pub progress: &'a (dyn Fn(u64) + Sync),
    pub trays: Option<&'a Trays>,
}

impl Extras<'_> {
    pub const NONE: Extras<'static> = Extras { trace: false, progress: &|_| (), trays: None };
}

impl Order {
    pub fn of(layout: &Layout, stage: &StagePlan) -> Order {
        let share = layout.group_of(stage.index).map(|(group, member)| (group.weights.clone(), member));
        Order { capacity: layout.capacity, ranges: stage.ranges.clone(), streams: stage.streams, share }
    }

    fn blueprint<'a>(&self, model: &'a Model, target: Target) -> Blueprint<'a> {
        Blueprint { streams: self.streams, ..Blueprint::new(model, self.capacity, target) }
    }

    pub fn program(&self, model: &Model, target: Target) -> Result<Program, Fault> {
        let share = self.share.as_ref().map(|(weights, member)| Division::new(model, weights).member(model, *member));
        let program = self.blueprint(share.as_ref().unwrap_or(model), target).program(&self.ranges);
        program.map_err(|error| Fault::Device(error.to_string()))
    }
}

impl Backend {
    /// A card first has the kernels checked that it has not run before. `program` is the order's.
    pub fn fulfil(
        &self,
        (file, model): (&Arc<Gguf>, &Model),
        (order, program): (&Order, Program),
        extras: Extras,
        reporter: &Reporter,
    ) -> Result<Opened, Fault> {
        let mut backend = self.clone();
        match &mut backend {
            Backend::Remote(device) => return device.open(order).map(Opened::Remote),
            Backend::Vulkan(tuned) => tuned.prove(order.blueprint(model, tuned.card.target()), &program, reporter)?,
            Backend::Cpu { .. } => {}
        }
        backend.open(file, program, extras)
    }

    pub fn open(
        &self,
        file: &Arc<Gguf>,
        program: Program,
        Extras { trace, progress, trays }: Extras,
    ) -> Result<Opened, Fault> {
        Ok(match self {
            Backend::Cpu { threads } => {
                Opened::Cpu(CpuStage::new(file.clone(), program, *threads, Isa::chosen()?)?.with_trace(trace).into())
            }
            Backend::Vulkan(tuned) => {
                let options = Options {
                    trace,
                    progress,
                    trays,
                    pipeline_cache: &tuned.pipelines,
                    ..Options::new(tuned.tuning.clone())
                };
                let mut stage = VulkanStage::new(&tuned.card, file, program, options)?;
                stage.get_ready()?;
                Opened::Vulkan(Arc::new(Mutex::new(stage)))
            }
            Backend::Remote(_) => return Err(Fault::Device("another rank opens only the models that it has".into())),
        })
    }

    /// Differs wherever measured speeds would.
    pub fn identity(&self) -> String {
        match self {
            Backend::Cpu { threads } => format!("{} {threads}", Isa::chosen().map_or("", Isa::name)),
            Backend::Vulkan(tuned) => tuned.identity(),
            Backend::Remote(device) => format!("{device:?}"),
        }
    }
}

impl Opened {
    /// The card as a helper of the host. `id` names it in faults, which reach the user through the host's stage.
    pub fn multiplier(&self, file: &Arc<Gguf>, id: &str) -> Option<Arc<dyn Multiplier>> {
        match self {
            Opened::Cpu(_) | Opened::Remote(_) => None,
            Opened::Vulkan(stage) => {
                Some(Arc::new(Streamer { stage: stage.clone(), file: file.clone(), id: id.into() }))
            }
        }
    }

    pub fn into_stage(self, helper: Option<Helper>) -> Arc<Mutex<dyn Stage>> {
        match self {
            Opened::Cpu(stage) => Arc::new(Mutex::new(stage.with_helper(helper))),
            Opened::Vulkan(stage) => stage,
            Opened::Remote(stage) => Arc::new(Mutex::new(stage)),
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
