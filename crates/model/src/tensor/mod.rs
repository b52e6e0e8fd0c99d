//! A model divided among the members of a tensor group: attention by key heads, feed-forwards by their inner columns,
//! and the head by tokens. Each member runs a narrower model, and the host sums what they give after every branch.

mod branch;
mod division;
mod slicing;
mod tray;

pub use branch::{Branch, BranchKind, Ending};
pub use division::Division;
pub use tray::{Tray, Trays};
