//! Runs programs on Vulkan devices. Internal to vkinfer: nothing here is a stable API.

mod card;
mod ceilings;
mod commands;
mod compiler;
mod device;
mod features;
mod instance;
pub mod kernels;
mod memory;
mod pipelines;
mod probe;
mod queue;
mod recording;
mod repack;
mod shortlist;
mod stage;
mod streaming;
mod timer;
mod upload;

pub use card::{Card, CardKind};
pub use compiler::{Compiled, Compiler};
pub use instance::{Instance, Unavailable};
pub use stage::{Counters, Options, VulkanStage};
pub use vkinfer_shaders::MODULES as SHADERS;
