use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use crate::scheduler::Event;
use crate::{Engine, Error, ErrorKind, Result};

/// An answer in progress. Iterating gives its text in pieces, which never split a character.
///
/// The engine does not wait for pieces to be read. Dropping the generation cancels it.
#[derive(Debug)]
#[must_use]
pub struct Generation {
    pub(crate) events: Receiver<Event>,
    pub(crate) canceller: Canceller,
    pub(crate) outcome: Option<Result<Completion>>,
    /// Keeps the engine running.
    pub(crate) _engine: Engine,
}

/// Stops a [`Generation`] from anywhere: another thread, or a signal's handler.
#[derive(Clone, Debug)]
pub struct Canceller(pub(crate) Arc<AtomicBool>);

/// A finished answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// All the pieces, joined.
    pub text: String,
    /// What was generated, without the token that ended the turn.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How much of the prompt was already in the cache.
    pub cached_tokens: usize,
    /// From the start of work on the prompt to the first token.
    pub prefill_time: Duration,
    /// From the first token to the last.
    pub decode_time: Duration,
    pub(crate) decode_passes: usize,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn, or wrote a stop string.
    Stop,
    /// It reached [`Sampling::max_tokens`](crate::Sampling::max_tokens).
    Length,
    /// The prompt and the answer fill the context.
    ContextFull,
    /// It was cancelled.
    Cancelled,
}

impl Canceller {
    /// The answer ends within a pass, with [`FinishReason::Cancelled`].
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Completion {
    /// Prompt tokens read per second, not counting cached ones. Zero if the prompt was not finished.
    pub fn prefill_tps(&self) -> f64 {
        rate(self.prompt_tokens - self.cached_tokens, self.prefill_time)
    }

    /// Tokens generated per second after the first. Zero if there were none.
    pub fn decode_tps(&self) -> f64 {
        rate(self.decode_passes, self.decode_time)
    }
}

fn rate(count: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() }
}

pub(crate) fn engine_stopped() -> Error {
    Error::new(ErrorKind::Device, "the engine has stopped after an internal error")
}

impl Generation {
    /// A handle that stops this answer.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Waits for the end, and returns the whole answer, including pieces already read.
    pub fn wait(mut self) -> Result<Completion> {
        self.by_ref().for_each(drop);
        self.outcome.take().unwrap_or_else(|| Err(engine_stopped()))
    }
}

impl Iterator for Generation {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        if self.outcome.is_some() {
            return None;
        }
        let outcome = match self.events.recv() {
            Ok(Event::Text(text)) => return Some(Ok(text)),
            Ok(Event::Done(outcome)) => outcome,
            Ok(Event::Logits(_)) | Err(_) => Err(engine_stopped()),
        };
        self.outcome.insert(outcome).as_ref().err().cloned().map(Err)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}
