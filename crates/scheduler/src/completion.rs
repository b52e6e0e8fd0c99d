//! What an answer consists of.

use std::time::Duration;

/// One streamed part of an answer: what is new since the last piece. Any of its fields may be empty.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// The raw text, including the markers around reasoning and tool calls.
    pub text: String,
    /// In a chat, the model's reasoning before it answers.
    pub reasoning: String,
    /// The text without reasoning and tool calls.
    pub answer: String,
    /// Tool calls. They come whole, in the last piece.
    pub tool_calls: Vec<ToolCall>,
    /// The same calls as they are written. One that is cut short or malformed is never closed here, is not among
    /// `tool_calls`, and ends up in `answer` as text.
    pub tool_call_deltas: Vec<ToolCallDelta>,
    /// One for each token, with [`Sampling::logprobs`](crate::Sampling::logprobs).
    pub logprobs: Vec<Logprob>,
}

/// More of a tool call that is being written.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCallDelta {
    /// The call's place among those of the answer, from 0.
    pub index: usize,
    /// Its [`ToolCall::id`].
    pub id: String,
    /// The function's name.
    pub name: String,
    /// The next part of [`ToolCall::arguments`].
    pub arguments: String,
}

/// The model's call to one of the tools that it was offered.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The call's id, to pass to [`Message::tool`](crate::Message::tool).
    pub id: String,
    /// The function's name.
    pub name: String,
    /// The arguments, as a JSON object.
    pub arguments: String,
}

/// A token's log probability, before any penalty, filter or schema.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprob {
    /// The token's id.
    pub token: u32,
    /// The token's bytes, which may be part of a UTF-8 character.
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
    /// The tool calls that the model made.
    pub tool_calls: Vec<ToolCall>,
    /// One for each token, with [`Sampling::logprobs`](crate::Sampling::logprobs).
    pub logprobs: Vec<Logprob>,
    /// The generated tokens, without the end-of-turn token.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The stop string that ended it, if one did.
    pub stop_string: Option<String>,
    /// How many of the tokens were reasoning.
    pub reasoning_tokens: usize,
    /// The length of the prompt, in tokens.
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens were already in the KV cache.
    pub cached_tokens: usize,
    /// How many draft tokens the model checked, in speculative decoding.
    pub drafted_tokens: usize,
    /// How many of those it accepted.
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
            stop_string: None,
            reasoning_tokens: 0,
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

    /// Prompt tokens processed per second, not counting cached ones. Zero if the prompt was not finished.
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
