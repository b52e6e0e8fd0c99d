//! What the benchmarks and their tests share.

pub mod amd;
pub mod assembly;
pub mod usual;
