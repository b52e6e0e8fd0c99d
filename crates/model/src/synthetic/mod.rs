//! Models with random weights, made in memory, for checking a backend against the reference and for timing it.

mod copier;
mod export;
mod pool;
mod sample;
mod shape;
mod test_model;

pub use sample::Sample;
pub use shape::{Shape, Style};
pub use test_model::TestModel;
