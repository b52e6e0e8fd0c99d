//! Runs programs on Vulkan devices. Internal to vkinfer: nothing here is a stable API.
//!
//! `vulkano` owns the instance, devices, memory, pipelines and semaphores. `ash` records and submits commands, and makes
//! the few calls that `vulkano` lacks.

mod card;
mod commands;
mod compiler;
mod device;
mod features;
mod instance;
pub mod kernels;
mod memory;
mod pipelines;
mod queue;
mod region;
mod repack;
mod sharing;
mod stage;
mod timer;

pub use card::{Card, CardKind, Rehearsal};
pub use compiler::{Compiled, Compiler};
pub use instance::{Instance, Unavailable};
pub use pipelines::CacheData;
pub use queue::Counters;
pub use region::{Region, Unordered};
pub use stage::{Options, VulkanStage};
pub use vkinfer_shaders::MODULES as SHADERS;
