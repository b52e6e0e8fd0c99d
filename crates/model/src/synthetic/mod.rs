//! Models with random weights, made in memory, for checking a backend against the reference and for timing it.

mod copier;
mod export;
mod likeness;
mod pool;
mod sample;
mod shape;

pub use likeness::TestModel;
pub use sample::Sample;
pub use shape::{Shape, Style};
