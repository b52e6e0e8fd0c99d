use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_channel::Receiver;

use crate::job::{Event, Ticket};
use crate::{Engine, Error, ErrorKind, Result};

/// An answer in progress. Iterating gives its text in pieces, which never split a character.
///
/// The engine does not wait for pieces to be read. Dropping the generation cancels it.
#[derive(Debug)]
#[must_use]
pub struct Generation {
    pub(crate) watch: Watch,
    pub(crate) outcome: Option<Result<Completion>>,
}

/// The reader's end of a job, which cancels it when dropped.
#[derive(Debug)]
pub(crate) struct Watch {
    pub events: Receiver<Event>,
    pub canceller: Canceller,
    /// Keeps the engine running.
    pub _engine: Engine,
}

/// Stops a [`Generation`] from anywhere: another thread, or a signal's handler.
#[derive(Clone, Debug)]
pub struct Canceller(pub(crate) Arc<Ticket>);

/// What has become certain since the last piece. Any of its fields may be empty.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// As the model wrote it, with the marks around reasoning and calls.
    pub text: String,
    /// In a chat, what it thinks before it answers.
    pub reasoning: String,
    /// The text without reasoning and calls.
    pub answer: String,
    /// They come whole, in the last piece.
    pub tool_calls: Vec<ToolCall>,
    /// One for each token, with [`Sampling::logprobs`](crate::Sampling::logprobs).
    pub logprobs: Vec<Logprob>,
}

/// The model's call to one of the tools that it was offered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// For [`Message::tool`](crate::Message::tool).
    pub id: String,
    /// The function's name.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// How likely the model found a token, before any penalty, filter or schema.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprob {
    /// Its id.
    pub token: u32,
    /// Its text, which may be part of a character.
    pub bytes: Vec<u8>,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// The likeliest tokens at its position, best first. They have no alternatives of their own.
    pub alternatives: Vec<Logprob>,
}

/// A finished answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// Every [`Piece::text`], joined.
    pub text: String,
    /// Every [`Piece::reasoning`], joined.
    pub reasoning: String,
    /// Every [`Piece::answer`], joined.
    pub answer: String,
    /// The calls that the model made.
    pub tool_calls: Vec<ToolCall>,
    /// One for each token, with [`Sampling::logprobs`](crate::Sampling::logprobs).
    pub logprobs: Vec<Logprob>,
    /// What was generated, without the token that ended the turn.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How much of the prompt was already in the cache.
    pub cached_tokens: usize,
    /// How many tokens a draft guessed for the model to check.
    pub drafted_tokens: usize,
    /// How many of those were right.
    pub accepted_tokens: usize,
    /// From the start of work on the prompt to the first token.
    pub prefill_time: Duration,
    /// From the first token to the last.
    pub decode_time: Duration,
    /// The tokens chosen in `decode_time`.
    pub(crate) decoded: usize,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
        self.0.is_cancelled.store(true, Ordering::Relaxed);
    }
}

impl Completion {
    pub(crate) fn new(prompt_tokens: usize) -> Completion {
        Completion {
            text: String::new(),
            reasoning: String::new(),
            answer: String::new(),
            tool_calls: Vec::new(),
            logprobs: Vec::new(),
            tokens: Vec::new(),
            finish_reason: FinishReason::Stop,
            prompt_tokens,
            cached_tokens: 0,
            drafted_tokens: 0,
            accepted_tokens: 0,
            prefill_time: Duration::ZERO,
            decode_time: Duration::ZERO,
            decoded: 0,
        }
    }

    pub(crate) fn add(&mut self, piece: &Piece) {
        self.text += &piece.text;
        self.reasoning += &piece.reasoning;
        self.answer += &piece.answer;
        self.tool_calls.extend_from_slice(&piece.tool_calls);
        self.logprobs.extend_from_slice(&piece.logprobs);
    }

    /// Prompt tokens read per second, not counting cached ones. Zero if the prompt was not finished.
    pub fn prefill_tps(&self) -> f64 {
        rate(self.prompt_tokens - self.cached_tokens, self.prefill_time)
    }

    /// Tokens generated per second after the first. Zero if there were none.
    pub fn decode_tps(&self) -> f64 {
        rate(self.decoded, self.decode_time)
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
        self.watch.canceller.clone()
    }

    /// Waits for the end, and returns the whole answer, including pieces already read.
    pub fn wait(mut self) -> Result<Completion> {
        self.by_ref().for_each(drop);
        self.outcome.unwrap_or_else(|| Err(engine_stopped()))
    }

    /// The next piece in full, under any async runtime. Nothing is lost if the future is dropped.
    pub async fn next_piece(&mut self) -> Option<Result<Piece>> {
        if self.outcome.is_some() {
            return None;
        }
        let event = self.watch.events.recv().await;
        self.receive(event.ok())
    }

    /// As [`Generation::wait`], under any async runtime.
    pub async fn finish(mut self) -> Result<Completion> {
        while self.next_piece().await.is_some() {}
        self.wait()
    }

    fn receive(&mut self, event: Option<Event>) -> Option<Result<Piece>> {
        let outcome = match event {
            Some(Event::Piece(piece)) => return Some(Ok(piece)),
            Some(Event::Done(outcome)) => outcome,
            Some(Event::Values(_)) | None => Err(engine_stopped()),
        };
        self.outcome.insert(outcome).as_ref().err().cloned().map(Err)
    }
}

impl Iterator for Generation {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        while self.outcome.is_none() {
            match self.receive(self.watch.events.recv_blocking().ok())? {
                Ok(piece) if piece.text.is_empty() => {}
                piece => return Some(piece.map(|piece| piece.text)),
            }
        }
        None
    }
}

impl std::iter::FusedIterator for Generation {}

impl Drop for Watch {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}
