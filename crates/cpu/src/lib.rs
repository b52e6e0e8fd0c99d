//! Runs programs on the processor. Internal to vkinfer: nothing here is a stable API.

mod attention;
mod cache;
mod columns;
pub mod conformance;
mod delta_net;
mod experts;
mod memory;
mod pass;
mod product;
mod reference;
mod simd;
mod stage;

pub use reference::Reference;
pub use simd::Isa;
pub use stage::{CpuStage, Helper};
