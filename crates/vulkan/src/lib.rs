//! Runs programs on Vulkan devices. Internal to vkinfer: nothing here is a stable API.

mod card;
mod commands;
mod device;
mod instance;
pub mod kernels;
mod memory;
mod pipelines;
mod recording;
mod repack;
mod stage;
mod streaming;
mod timer;
mod upload;

pub use card::{Card, CardKind};
pub use instance::{Instance, Unavailable};
pub use stage::{Counters, Options, VulkanStage};
