//! Models as plain data, and the flat programs that they lower to. Internal to vkinfer: nothing here is a stable API.

mod arch;
mod batch;
mod capacity;
mod draft_head;
mod error;
mod fault;
mod feed_forward;
pub mod layout;
pub mod logits;
mod mixer;
mod model;
mod norm;
pub mod program;
mod rope;
mod saved_state;
mod stage;
mod state;
pub mod synthetic;
pub mod tensor_parallel;
mod weights;

pub use batch::{Batch, OutputRow, Row, SequenceRows, Wanted};
pub use capacity::{CacheFormat, Capacity, KvType, PAGE_TOKENS, STATE_SLOTS, Window};
pub use draft_head::DraftHead;
pub use error::Error;
pub use fault::Fault;
pub use feed_forward::{Activation, Experts, FeedForward, LayerInput, Mlp};
pub use logits::{Logits, TopK};
pub use mixer::{Attention, DeltaHeads, DeltaNet, Heads, Mixer, Source, Temperature};
pub use model::{Block, BranchKind, Layer, Model, OutputLayer};
pub use norm::{LoadedNorm, Norm, NormKind};
pub use rope::{Pairing, Rope, Scaling};
pub use saved_state::StateLayout;
pub use stage::{Activity, MatmulOffload, Output, Span, Stage, Ticket};
pub use state::{LayerState, RingPages, StateKinds, StateLocation};
pub use weights::Linear;
