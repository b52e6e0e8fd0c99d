//! Chooses an answer's tokens, and turns them into text, reasoning and calls.

use std::sync::Arc;

use vkinfer_common::Result;
use vkinfer_model::{Logits, Wanted};
use vkinfer_text::{Parts, Reply, TextStream, Tokenizer};

use crate::sampling::{Grammar, Sampler, Softmax, check_finite};
use crate::{FinishReason, Logprob, Piece, ToolCall};

/// Mistral's templates accept only ids of this many letters and digits.
const CALL_ID_LEN: usize = 9;

pub(crate) struct Answer {
    tokenizer: Arc<Tokenizer>,
    sampler: Sampler,
    grammar: Option<Grammar>,
    stream: TextStream,
    /// Only in a chat.
    reply: Option<Reply>,
    /// Whether a space that comes next is one that the tokenizer put before the answer.
    trims_space: bool,
    length: usize,
}

/// What one position added to an answer.
pub(crate) struct Addition {
    /// `None` if the answer ended instead.
    pub token: Option<u32>,
    pub piece: Piece,
    pub end: Option<FinishReason>,
}

impl Answer {
    pub fn new(tokenizer: Arc<Tokenizer>, sampler: Sampler, grammar: Option<Grammar>, reply: Option<Reply>) -> Answer {
        let (stream, trims_space) =
            (TextStream::new(&sampler.settings.stops), reply.is_some() && tokenizer.prefixes_space());
        Answer { tokenizer, sampler, grammar, stream, reply, trims_space, length: 0 }
    }

    /// The most tokens that it may have, and whether the model cannot end it sooner.
    pub fn limit(&self) -> (usize, bool) {
        let settings = &self.sampler.settings;
        (settings.max_tokens.unwrap_or(usize::MAX), settings.ignore_eos && settings.max_tokens.is_some())
    }

    /// A grammar may allow any token, and logprobs need the sum over all.
    pub fn wanted(&self) -> Wanted {
        let top = self.sampler.top().filter(|_| self.grammar.is_none() && self.sampler.settings.logprobs.is_none());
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
        if self.tokenizer.ends_turn(token) && (!settings.ignore_eos || self.grammar.is_some()) {
            return Ok(ended(FinishReason::Stop));
        }
        let is_complete = self.follow_grammar(token)?;
        self.length += 1;
        let bytes = self.bytes(token);
        let text = self.stream.push(bytes.strip_prefix(b" ").filter(|_| self.trims_space).unwrap_or(&bytes));
        self.trims_space &= bytes.is_empty();
        let end = match () {
            () if is_complete || self.stream.stopped() => Some(FinishReason::Stop),
            () => (Some(self.length) == max_tokens).then_some(FinishReason::Length),
        };
        Ok(Addition { token: Some(token), piece: Piece { logprobs: Vec::from_iter(logprob), ..self.piece(text) }, end })
    }

    /// All that was held back.
    pub fn finish(&mut self) -> Piece {
        let text = self.stream.finish();
        let mut piece = self.piece(text);
        if let Some(Parts { reasoning, answer, calls }) = self.reply.as_mut().map(Reply::finish) {
            let call = |call: vkinfer_text::Call| ToolCall {
                id: std::iter::repeat_with(fastrand::alphanumeric).take(CALL_ID_LEN).collect(),
                name: call.name,
                arguments: serde_json::Value::Object(call.arguments).to_string(),
            };
            piece.reasoning += &reasoning;
            piece.answer += &answer;
            piece.tool_calls.extend(calls.into_iter().map(call));
        }
        piece
    }

    fn choose(&mut self, logits: Logits, history: &[u32]) -> Result<(u32, Option<Logprob>)> {
        let logits = &mut match logits {
            Logits::Top(top) => return Ok((self.sampler.sample_top_k(top, history)?, None)),
            Logits::All(logits) => logits,
        };
        check_finite(logits)?;
        let softmax = self.sampler.settings.logprobs.map(|count| (Softmax::of(logits), count));
        let may_open = self.reply.as_ref().is_some_and(Reply::may_open);
        let mask = self.binding_grammar().map(|grammar| grammar.mask(may_open)).transpose()?;
        let token = self.sampler.sample(logits, history, mask.as_ref());
        let logprob =
            |(token, logprob), alternatives| Logprob { token, bytes: self.bytes(token), logprob, alternatives };
        let token_logprob = softmax.map(|(softmax, count)| {
            let alternatives = softmax.likeliest(count).map(|other| logprob(other, Vec::new())).collect();
            logprob((token, softmax.logprob(token)), alternatives)
        });
        Ok((token, token_logprob))
    }

    /// A grammar leaves the reasoning free.
    fn binding_grammar(&mut self) -> Option<&mut Grammar> {
        self.grammar.as_mut().filter(|_| self.reply.as_ref().is_none_or(Reply::is_answering))
    }

    /// Returns whether the grammar allows nothing more.
    fn follow_grammar(&mut self, token: u32) -> Result<bool> {
        let may_open = self.reply.as_ref().is_some_and(Reply::may_open);
        let Some(grammar) = self.binding_grammar() else { return Ok(false) };
        if may_open && grammar.escapes.contains(&token) {
            self.grammar = None;
            return Ok(false);
        }
        if may_open && grammar.openings.contains(&token) { Ok(false) } else { grammar.consume(token) }
    }

    fn bytes(&self, token: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.tokenizer.decode(token, &mut bytes);
        bytes
    }

    fn piece(&mut self, text: String) -> Piece {
        let parts = self.reply.as_mut().map(|reply| reply.push(&text));
        let (reasoning, answer) =
            parts.map_or_else(|| (String::new(), text.clone()), |parts| (parts.reasoning, parts.answer));
        Piece { text, reasoning, answer, ..Piece::default() }
    }
}
