//! Chooses an answer's tokens, and turns them into text, reasoning and calls.

use std::collections::VecDeque;
use std::sync::Arc;

use vkinfer_common::Result;
use vkinfer_model::{Logits, Wanted};
use vkinfer_text::{Call, CallDelta, Parts, Reply, Tokenizer, Utf8Stream};

use crate::sampling::{Grammar, Sampler, Softmax, check_finite};
use crate::{Completion, FinishReason, Logprob, Piece, ToolCall, ToolCallDelta};

/// Mistral's templates accept only ids of this many letters and digits.
const CALL_ID_LEN: usize = 9;

/// The form that an answer has, apart from its sampling.
#[derive(Default)]
pub(crate) struct Form {
    pub reply: Reply,
    pub grammar: Option<Grammar>,
    /// Whether a space that comes next is one that the tokenizer put before the answer.
    pub trims_space: bool,
    /// Tokens that end it, besides those that end any turn.
    pub ends: Vec<u32>,
    pub reasoning_budget: Option<usize>,
}

pub(crate) struct Answer {
    tokenizer: Arc<Tokenizer>,
    sampler: Sampler,
    form: Form,
    utf8: Utf8Stream,
    length: usize,
    reasoning_tokens: usize,
    /// What is left of the tokens that close reasoning which is over its budget.
    forced: VecDeque<u32>,
    was_forced: bool,
    call_ids: Vec<String>,
}

/// What one position added to an answer.
pub(crate) struct Addition {
    /// `None` if the answer ended instead.
    pub token: Option<u32>,
    pub piece: Piece,
    pub end: Option<FinishReason>,
}

impl Answer {
    pub fn new(tokenizer: Arc<Tokenizer>, sampler: Sampler, form: Form) -> Answer {
        Answer {
            tokenizer,
            sampler,
            form,
            utf8: Utf8Stream::default(),
            length: 0,
            reasoning_tokens: 0,
            forced: VecDeque::new(),
            was_forced: false,
            call_ids: Vec::new(),
        }
    }

    /// The most tokens that it may have, and whether the model cannot end it sooner.
    pub fn limit(&self) -> (usize, bool) {
        let settings = &self.sampler.settings;
        (settings.max_tokens.unwrap_or(usize::MAX), settings.ignore_eos && settings.max_tokens.is_some())
    }

    /// A grammar may allow any token, and logprobs need the sum over all.
    pub fn wanted(&self) -> Wanted {
        let top =
            self.sampler.top().filter(|_| self.form.grammar.is_none() && self.sampler.settings.logprobs.is_none());
        top.map_or(Wanted::AllLogits, Wanted::TopK)
    }

    /// `history` is the prompt and the answer so far.
    pub fn extend(&mut self, logits: Logits, history: &[u32]) -> Result<Addition> {
        let (token, logprob) = self.choose(logits, history)?;
        let (settings, ended) =
            (&self.sampler.settings, |reason| Addition { token: None, piece: Piece::default(), end: Some(reason) });
        let max_tokens = settings.max_tokens;
        if max_tokens == Some(0) {
            return Ok(ended(FinishReason::Length));
        }
        let is_end = self.tokenizer.ends_turn(token) || self.form.ends.contains(&token);
        if is_end && (!settings.ignore_eos || self.form.grammar.is_some()) {
            return Ok(ended(FinishReason::Stop));
        }
        let is_complete = self.follow_grammar(token)?;
        self.length += 1;
        self.reasoning_tokens += usize::from(self.form.reply.reasoning_end(false).is_some());
        let piece = Piece { logprobs: Vec::from_iter(logprob), ..self.read(token) };
        let end = match () {
            () if is_complete || self.form.reply.has_ended() => Some(FinishReason::Stop),
            () => (Some(self.length) == max_tokens).then_some(FinishReason::Length),
        };
        Ok(Addition { token: Some(token), piece, end })
    }

    /// All that was held back.
    pub fn finish(&mut self, was_cut: bool, completion: &mut Completion) -> [Piece; 2] {
        let reply = &mut self.form.reply;
        let last = [reply.push(&self.utf8.finish()), reply.finish(was_cut)];
        (completion.stop_string, completion.reasoning_tokens) = (reply.stop().map(Into::into), self.reasoning_tokens);
        last.map(|parts| self.piece(parts))
    }

    fn read(&mut self, token: u32) -> Piece {
        let (bytes, Form { reply, trims_space, .. }) = (bytes_of(&self.tokenizer, token), &mut self.form);
        let parts = match bytes.is_empty() {
            true => reply.push_control(&self.tokenizer.spelling(token)),
            false => reply.push(&self.utf8.push(bytes.strip_prefix(b" ").filter(|_| *trims_space).unwrap_or(&bytes))),
        };
        *trims_space &= bytes.is_empty();
        self.piece(parts)
    }

    /// Starts to close the reasoning, if there is any.
    fn close_reasoning(&mut self, may_call: bool) {
        if let Some(end) = self.form.reply.reasoning_end(may_call) {
            (self.forced, self.was_forced) = (self.tokenizer.encode_raw(end).into(), true);
        }
    }

    fn forced_token(&mut self) -> Option<u32> {
        let is_over = self.form.reasoning_budget.is_some_and(|budget| self.reasoning_tokens >= budget);
        if is_over && self.forced.is_empty() && !self.utf8.is_inside_a_character() {
            self.close_reasoning(!self.was_forced);
        }
        self.forced.pop_front()
    }

    fn choose(&mut self, logits: Logits, history: &[u32]) -> Result<(u32, Option<Logprob>)> {
        let forced = self.forced_token();
        let logits = &mut match logits {
            Logits::Top(top) => return Ok((forced.map_or_else(|| self.sampler.sample_top_k(top, history), Ok)?, None)),
            Logits::All(logits) => logits,
        };
        check_finite(logits)?;
        let softmax = self.sampler.settings.logprobs.map(|count| (Softmax::of(logits), count));
        let may_open = self.form.reply.may_open();
        let mask = self.binding_grammar().map(|grammar| grammar.mask(may_open)).transpose()?;
        let mut token = forced.unwrap_or_else(|| self.sampler.sample(logits, history, mask.as_ref()));
        if self.tokenizer.ends_turn(token) && self.form.reply.lacks_required_call() {
            self.close_reasoning(false);
            token = self.forced.pop_front().unwrap_or(token);
        }
        let logprob = |(token, logprob), alternatives| Logprob {
            token,
            bytes: bytes_of(&self.tokenizer, token),
            logprob,
            alternatives,
        };
        let token_logprob = softmax.map(|(softmax, count)| {
            let alternatives = softmax.likeliest(count).map(|other| logprob(other, Vec::new())).collect();
            logprob((token, softmax.logprob(token)), alternatives)
        });
        Ok((token, token_logprob))
    }

    /// A grammar leaves the reasoning free.
    fn binding_grammar(&mut self) -> Option<&mut Grammar> {
        self.form.grammar.as_mut().filter(|_| self.form.reply.is_answering())
    }

    /// Returns whether the grammar allows nothing more.
    fn follow_grammar(&mut self, token: u32) -> Result<bool> {
        let may_open = self.form.reply.may_open();
        let Some(grammar) = self.binding_grammar() else { return Ok(false) };
        if may_open && grammar.escapes.contains(&token) {
            self.form.grammar = None;
            return Ok(false);
        }
        if may_open && grammar.openings.contains(&token) { Ok(false) } else { grammar.consume(token) }
    }

    fn call_id(&mut self, index: usize) -> String {
        let random = || std::iter::repeat_with(fastrand::alphanumeric).take(CALL_ID_LEN).collect();
        self.call_ids.resize_with(self.call_ids.len().max(index + 1), random);
        self.call_ids[index].clone()
    }

    fn piece(&mut self, Parts { text, reasoning, answer, call_deltas, calls }: Parts) -> Piece {
        let delta =
            |CallDelta { index, name, arguments }| ToolCallDelta { index, id: self.call_id(index), name, arguments };
        let tool_call_deltas = call_deltas.into_iter().map(delta).collect();
        let call = |(index, Call { name, arguments })| ToolCall { id: self.call_id(index), name, arguments };
        let tool_calls = calls.into_iter().enumerate().map(call).collect();
        Piece { text, reasoning, answer, tool_calls, tool_call_deltas, logprobs: Vec::new() }
    }
}

fn bytes_of(tokenizer: &Tokenizer, token: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    tokenizer.decode(token, &mut bytes);
    bytes
}
