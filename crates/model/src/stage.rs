use std::ops::Range;
use std::time::{Duration, Instant};

use crate::Step;
use crate::program::Matrix;
use crate::tensor::Trays;

/// A device's failure. The caller adds the device's name.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    #[error("out of memory while {doing}")]
    OutOfMemory { doing: &'static str },
    /// The driver refused a kernel. The device still works.
    #[error("the driver could not compile {0}")]
    Compile(String),
    #[error("{0}")]
    Device(String),
}

/// Tokens with their logits, in no order.
pub type Shortlist = Vec<(u32, f32)>;

/// A device that holds the weights and the cache of a [`Program`](crate::program::Program).
pub trait Stage: Send {
    /// Runs one of the program's segments to its end.
    ///
    /// `values` arrives as `[rows, hidden]` activations. It leaves as the same, or as `[picks, vocabulary]` logits
    /// if the segment ends with the head. With [`Step::keeps_states`] those follow the activations.
    ///
    /// Given [`Step::top`], a stage may instead leave the logits out and return a shortlist for each pick. That holds
    /// at least so many of the largest logits, all that tie with them, and one that is not finite if there is any.
    fn run(&mut self, segment: usize, step: &Step, values: &mut Vec<f32>) -> Result<Vec<Shortlist>, Fault>;

    /// Runs a branch of a tensor group's member, from `len` floats in one tray to as many in the other. A pass runs all
    /// of a member's branches, in order.
    fn contribute(&mut self, segment: usize, step: &Step, trays: &Trays, len: usize) -> Result<(), Fault> {
        let mut values = trays.input.get(len);
        self.run(segment, step, &mut values)?;
        trays.output.put(&values);
        Ok(())
    }

    /// Counted where memory is taken, not read from the program.
    fn allocated_bytes(&self) -> u64;

    /// What it has done since the last call, if it was opened to keep a trace.
    fn take_spans(&mut self) -> Vec<Span>;
}

/// A card that multiplies by matrices whose home is the host, streaming them over its link.
pub trait Multiplier: Send + Sync {
    /// `input` is `[tokens, columns]`. `output` is given each run of the matrix's rows, counted from its first, with
    /// their `[tokens, run]` sums.
    fn multiply(
        &self,
        matrix: &Matrix,
        input: &[f32],
        output: &mut dyn FnMut(Range<usize>, &[f32]),
    ) -> Result<(), Fault>;
}

/// A stretch of a trace.
#[derive(Clone, Debug)]
pub struct Span {
    pub name: String,
    pub activity: Activity,
    pub start: Instant,
    pub duration: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// A whole segment, as the host sees it.
    Pass,
    Kernel,
    Transfer,
}

impl Span {
    pub fn since(start: Instant, activity: Activity, name: impl Into<String>) -> Span {
        Span { name: name.into(), activity, start, duration: start.elapsed() }
    }
}
