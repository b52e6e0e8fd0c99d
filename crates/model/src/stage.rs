use crate::Step;

/// A device's failure. The caller adds the device's name.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    #[error("out of memory while allocating {bytes} bytes")]
    OutOfMemory { bytes: u64 },
    #[error("{0}")]
    Device(String),
}

/// A device that holds the weights and the cache of a [`Program`](crate::program::Program).
pub trait Stage: Send {
    /// Runs one of the program's segments to its end.
    ///
    /// `values` arrives as `[rows, hidden]` activations. It leaves as the same, or as `[picks, vocabulary]` logits
    /// if the segment ends with the head.
    fn run(&mut self, segment: usize, step: &Step, values: &mut Vec<f32>) -> Result<(), Fault>;

    /// Counted where memory is taken, not read from the program.
    fn allocated_bytes(&self) -> u64;
}
