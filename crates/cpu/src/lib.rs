//! Runs programs on the processor. Internal to vkinfer: nothing here is a stable API.
// Indexed loops over tiles of a constant size are what keeps their sums in registers.
#![allow(clippy::needless_range_loop)]

mod attention;
mod cache;
mod columns;
pub mod conformance;
mod delta_net;
mod experts;
mod join;
mod memory;
mod pass;
mod pool;
mod product;
mod reference;
mod rotation;
mod simd;
mod stage;

pub use join::Join;
pub use pool::Pool;
pub use reference::Reference;
pub use simd::Isa;
pub use stage::{CpuStage, Helper};
