//! An answer as a list of blocks, each opened, filled and closed, as Anthropic's API and the Responses API have it.

use vkinfer::{Completion, Piece};

#[derive(Clone, PartialEq)]
pub(crate) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub(crate) struct Block {
    pub kind: Kind,
    /// A call's is its arguments.
    pub text: String,
}

pub(crate) enum Change {
    Opened,
    Grew(String),
    Closed,
}

#[derive(Default)]
pub(crate) struct Blocks {
    pub all: Vec<Block>,
}

impl Blocks {
    pub fn of(completion: &Completion) -> Blocks {
        let mut blocks = Blocks::default();
        blocks.add(Kind::Reasoning, &completion.reasoning);
        blocks.add(Kind::Text, &completion.answer);
        for call in &completion.tool_calls {
            blocks.add(Kind::Call { id: call.id.clone(), name: call.name.clone() }, &call.arguments);
        }
        blocks
    }

    /// Returns what happened to which block.
    pub fn push(&mut self, piece: &Piece) -> Vec<(usize, Change)> {
        // A call that is open must get the rest of its arguments before any text that follows it.
        let is_in_call = matches!(self.all.last(), Some(Block { kind: Kind::Call { .. }, .. }));
        let (before, after) = if is_in_call { ("", &*piece.answer) } else { (&*piece.answer, "") };
        let mut changes = self.add(Kind::Reasoning, &piece.reasoning);
        changes.extend(self.add(Kind::Text, before));
        for delta in &piece.tool_call_deltas {
            changes.extend(self.add(Kind::Call { id: delta.id.clone(), name: delta.name.clone() }, &delta.arguments));
        }
        changes.extend(self.add(Kind::Text, after));
        changes
    }

    pub fn close_last(&self) -> Vec<(usize, Change)> {
        Vec::from_iter(self.all.len().checked_sub(1).map(|last| (last, Change::Closed)))
    }

    fn add(&mut self, kind: Kind, text: &str) -> Vec<(usize, Change)> {
        let mut changes = Vec::new();
        if text.is_empty() {
            return changes;
        }
        if self.all.last().is_none_or(|last| last.kind != kind) {
            changes = self.close_last();
            changes.push((self.all.len(), Change::Opened));
            self.all.push(Block { kind, text: String::new() });
        }
        let last = self.all.len() - 1;
        self.all[last].text += text;
        changes.push((last, Change::Grew(text.into())));
        changes
    }
}
