//! Models as plain data, and the flat programs that they lower to. Internal to vkinfer: nothing here is a stable API.

mod arch;
mod error;
pub mod layout;
mod model;
pub mod program;
mod rope;
mod stage;
mod step;
pub mod synthetic;

pub use error::Error;
pub use model::{Attention, FeedForward, Head, Heads, Layer, Linear, Model, Norm, Unit};
pub use rope::{Pairing, Rope, Scaling};
pub use stage::{Activity, Fault, Multiplier, Shortlist, Span, Stage};
pub use step::{CacheFormat, Capacity, PAGE_TOKENS, Row, Step};
