//! Models as plain data, and the flat programs that they lower to. Internal to vkinfer: nothing here is a stable API.

mod arch;
mod error;
mod feed_forward;
pub mod layout;
mod mixer;
mod model;
pub mod program;
mod rope;
mod stage;
mod step;
pub mod synthetic;
pub mod tensor;
mod weights;

pub use error::Error;
pub use feed_forward::{Activation, Experts, FeedForward, LayerInput, Mlp};
pub use mixer::{Attention, DeltaHeads, DeltaNet, Heads, Mixer, Source, Temperature};
pub use model::{Head, Layer, Model, Unit};
pub use rope::{Pairing, Rope, Scaling};
pub use stage::{Activity, Fault, Multiplier, Shortlist, Span, Stage};
pub use step::{CacheFormat, Capacity, PAGE_TOKENS, Row, Run, STATE_SLOTS, Step, Window};
pub use weights::{Linear, Norm};
