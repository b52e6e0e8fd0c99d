//! Models with random weights, made in memory, for checking a backend against the reference and for timing it.

mod likeness;
mod pool;
mod shape;

pub use likeness::Likeness;
pub use shape::{Shape, Style};
