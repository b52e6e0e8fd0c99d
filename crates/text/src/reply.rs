//! Parts a model's turn, as it arrives, into its reasoning, its answer and its calls to tools.

use serde_json::Value as Json;

use crate::calls::{self, CALL_MARKS, Call};

/// How each family opens its reasoning, and closes it.
const REASONING: [(&str, &str); 3] =
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")];
/// A turn of gpt-oss is messages, each a header that starts with one of these, and a body.
const HEADER_STARTS: [&str; 3] = ["<|channel|>", "<|start|>", RECIPIENT];
const RECIPIENT: &str = "to=functions.";
const BODY: (&str, &str) = ("<|message|>", "<|end|>");
/// The tokens with which a turn may start, whatever form its answer must have.
pub const OPENING_TOKENS: [&str; 4] = ["<think>", "[THINK]", "<|channel>", "<|channel|>"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Parts {
    pub reasoning: String,
    pub answer: String,
    pub calls: Vec<Call>,
}

#[derive(Clone, Debug, PartialEq)]
enum State {
    /// At the start, or after reasoning.
    Undecided,
    /// With the mark that ends it.
    Reasoning(&'static str),
    Header,
    Answer,
    /// All that follows is held until the end. A header may have named the function.
    Calls(Option<String>),
}

/// Joined, the parts that it gives are the same however the text was cut.
pub struct Reply {
    state: State,
    held: String,
    /// Whether the state has given no text yet, and white space would only separate it from a mark.
    trims: bool,
    has_reasoned: bool,
    has_headers: bool,
    /// As OpenAI's API has them. With none, nothing is taken for a call.
    tools: Vec<Json>,
    must_call: bool,
}

impl Reply {
    /// The template may have opened the reasoning at the end of the prompt. With `must_call`, the answer is a call.
    pub fn new(prompt_end: &str, tools: Vec<Json>, must_call: bool) -> Reply {
        let opened = REASONING.iter().find(|(open, _)| prompt_end.trim_end().ends_with(open));
        Reply {
            state: opened.map_or(State::Undecided, |(_, close)| State::Reasoning(close)),
            held: String::new(),
            trims: opened.is_some(),
            has_reasoned: opened.is_some(),
            has_headers: false,
            tools,
            must_call,
        }
    }

    /// Whether the next token could still open reasoning.
    pub fn may_open(&self) -> bool {
        self.state == State::Undecided && !self.has_reasoned && self.held.trim().is_empty()
    }

    /// Whether the next token belongs to the answer, or to a call that stands for it.
    pub fn is_answering(&self) -> bool {
        match &self.state {
            State::Undecided => self.has_reasoned || !self.held.trim_start().starts_with('<'),
            State::Answer => true,
            State::Calls(name) => self.must_call || name.is_none(),
            State::Reasoning(_) | State::Header => false,
        }
    }

    /// Returns what is now certain.
    pub fn push(&mut self, text: &str) -> Parts {
        self.held += text;
        let mut parts = Parts::default();
        while let Some(next) = self.advance(&mut parts) {
            self.trims |= self.state != State::Undecided || next != State::Answer;
            self.state = next;
        }
        parts
    }

    /// Returns all that was held back. What looks like a call and cannot be read as one is given as text.
    pub fn finish(&mut self) -> Parts {
        let (held, mut parts) = (std::mem::take(&mut self.held), Parts::default());
        match &self.state {
            State::Reasoning(_) => parts.reasoning = held.trim_end().into(),
            State::Header => {}
            State::Undecided | State::Answer => parts.answer = if self.trims { held.trim_start().into() } else { held },
            State::Calls(name) => {
                let (calls, rest) = calls::read(&held, name.as_deref().filter(|_| !self.must_call), &self.tools);
                (parts.calls, parts.answer) = (calls, rest.into());
            }
        }
        parts
    }

    /// Gives out what the state can, and returns the next state if it has ended.
    fn advance(&mut self, parts: &mut Parts) -> Option<State> {
        match self.state {
            State::Undecided => self.decide(),
            State::Reasoning(close) => {
                self.take_until(&[close], true, &mut parts.reasoning)?;
                self.held = self.held.trim_start()[close.len()..].into();
                Some(if self.has_headers { State::Header } else { State::Undecided })
            }
            State::Header => self.read_header(),
            State::Answer if self.has_headers => {
                self.take_until(&[BODY.1], true, &mut parts.answer)?;
                Some(State::Header)
            }
            State::Answer => {
                let marks: &[&str] = if self.tools.is_empty() { &[] } else { &CALL_MARKS };
                self.take_until(marks, !marks.is_empty(), &mut parts.answer).map(|()| State::Calls(None))
            }
            State::Calls(_) => None,
        }
    }

    fn decide(&mut self) -> Option<State> {
        let (text, may_open) = (self.held.trim_start(), !self.has_reasoned);
        if let Some((open, close)) = REASONING.iter().find(|(open, _)| may_open && text.starts_with(open)) {
            (self.held, self.has_reasoned) = (text[open.len()..].into(), true);
            return Some(State::Reasoning(close));
        }
        if may_open && HEADER_STARTS.iter().any(|start| text.starts_with(start)) {
            self.has_headers = true;
            return Some(State::Header);
        }
        let mut marks = REASONING.iter().map(|(open, _)| open).chain(&HEADER_STARTS);
        if text.is_empty() || may_open && marks.any(|mark| mark.starts_with(text)) {
            return None;
        }
        // Llama 3 calls with a bare object.
        let calls = self.must_call || !self.tools.is_empty() && text.starts_with('{');
        Some(if calls { State::Calls(None) } else { State::Answer })
    }

    fn read_header(&mut self) -> Option<State> {
        let (header, body) = self.held.split_once(BODY.0)?;
        let recipient = header.split_once(RECIPIENT).and_then(|(_, rest)| rest.split([' ', '<', '\n']).next());
        let next = match recipient.filter(|_| !self.tools.is_empty()) {
            Some(name) => State::Calls(Some(name.into())),
            None if header.contains("analysis") => State::Reasoning(BODY.1),
            None if self.must_call => State::Calls(None),
            None => State::Answer,
        };
        self.held = body.into();
        Some(next)
    }

    /// Moves text to `out` up to the first of the marks, if one has come, and holds back whatever may start one.
    /// With `trims_end`, white space before a mark counts as part of it.
    fn take_until(&mut self, marks: &[&str], trims_end: bool, out: &mut String) -> Option<()> {
        if self.trims {
            self.held = self.held.trim_start().into();
        }
        let found = marks.iter().filter_map(|mark| self.held.find(mark)).min();
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        let end = found.or_else(|| starts.find(|&at| marks.iter().any(|mark| mark.starts_with(&self.held[at..]))));
        let text = &self.held[..end.unwrap_or(self.held.len())];
        let len = if trims_end { text.trim_end().len() } else { text.len() };
        out.extend(self.held.drain(..len));
        self.trims &= len == 0;
        found.map(drop)
    }
}
