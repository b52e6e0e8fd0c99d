//! A draft head. Its row for a token also takes the model's hidden state from the position before.
//!
//! A head with a KV cache keeps that in the model's own pages, so it is shared, saved and restored with them. It has to
//! read every token, and while it is not guessing it reads them a page at a time. Its entries shape only guesses, so one
//! that is missing costs no more than a few of those.

use std::sync::Arc;

use vkinfer_common::{DraftHeadProfile, Executor, Result};
use vkinfer_model::{Batch, PAGE_TOKENS, TopK};

use super::predictor::{BEST_TWO, DraftRequest, Feed, Predictor, lists};
use crate::replica::sequence::Sequence;

pub(super) struct DraftHead {
    executor: Arc<dyn Executor>,
    profile: DraftHeadProfile,
    hidden: usize,
    /// By slot.
    unread: Vec<Unread>,
}

#[derive(Clone, Default)]
struct Unread {
    /// The position of the next token that the head is to read.
    first: usize,
    /// `[tokens, hidden]`, from the position before that.
    states: Vec<f32>,
    /// What the head made of its last row, for a further guess.
    result: Vec<f32>,
}

impl DraftHead {
    pub fn new(executor: Arc<dyn Executor>, profile: DraftHeadProfile) -> DraftHead {
        let (hidden, slots) = (executor.profile().hidden, executor.profile().capacity.sequences);
        DraftHead { executor, profile, hidden, unread: vec![Unread::default(); slots] }
    }

    fn unread_count(&self, slot: usize) -> usize {
        self.unread[slot].states.len() / self.hidden
    }

    fn new_batch() -> Batch {
        Batch { is_for_draft_head: true, ..Batch::default() }
    }

    /// Adds the slot's next unread tokens of a text.
    fn push_unread(&mut self, batch: &mut Batch, slot: usize, sequence: &Sequence, text: &[u32], count: usize) {
        let Unread { first, states, .. } = &mut self.unread[slot];
        sequence.push_rows(batch, &text[*first..][..count], *first - usize::from(!self.profile.has_kv_cache));
        batch.extras.extend(states.drain(..count * self.hidden));
        *first += count;
    }

    /// Reads so many tokens for their KV cache entries alone, without waiting.
    fn catch_up(&mut self, slot: usize, sequence: &Sequence, text: &[u32], mut count: usize) {
        while count > 0 && self.profile.has_kv_cache {
            let (mut batch, rows) = (DraftHead::new_batch(), count.min(self.executor.profile().capacity.rows));
            self.push_unread(&mut batch, slot, sequence, text, rows);
            self.executor.enqueue(batch, Box::new(drop));
            count -= rows;
        }
    }

    /// The unread tokens that the sequence has.
    fn readable(&self, slot: usize, sequence: &Sequence) -> usize {
        self.unread_count(slot).min(sequence.len().saturating_sub(self.unread[slot].first))
    }
}

impl Predictor for DraftHead {
    fn planned_share(&self) -> f64 {
        self.profile.cost_share
    }

    /// The state before a text's first token is zeros. Zeros also stand in for one that was not computed here.
    fn begin(&mut self, slot: usize, _: &[u32], cached: usize) {
        self.unread[slot] = Unread { first: cached, states: vec![0.0; self.hidden], result: Vec::new() };
    }

    /// What it has not read, it would have to read anyway.
    fn behind(&self, _: &DraftRequest) -> usize {
        0
    }

    fn advance(&mut self, feeds: &[Feed]) -> Result<Vec<TopK>> {
        let (mut batch, mut last_rows) = (Batch { returns_activations: true, ..DraftHead::new_batch() }, Vec::new());
        let most_rows = (self.executor.profile().capacity.rows / feeds.len()).max(1);
        for &(&DraftRequest { slot, text, sequence, .. }, ref drafted) in feeds {
            let count = self.unread_count(slot);
            if let Some(last) = drafted.last() {
                let position = if self.profile.has_kv_cache { text.len() - 1 + drafted.len() } else { text.len() - 2 };
                sequence.push_rows(&mut batch, &[*last], position);
                batch.extras.extend(&self.unread[slot].result);
            } else if count > 0 && self.unread[slot].first + count == text.len() {
                self.catch_up(slot, sequence, text, count.saturating_sub(most_rows));
                self.push_unread(&mut batch, slot, sequence, text, count.min(most_rows));
            } else {
                last_rows.push(None);
                continue;
            }
            batch.request(1, BEST_TWO);
            last_rows.push(Some(batch.rows.len() - 1));
        }
        // A failure is the model's too, and shows in its next batch.
        let pass = (!batch.rows.is_empty()).then(|| self.executor.run(batch)).filter(|pass| pass.failure.is_none());
        let Some(pass) = pass else { return Ok(Vec::new()) };
        let mut found = lists(pass.logits);
        let take = |((request, _), row): (&Feed, Option<usize>)| {
            self.unread[request.slot].result = pass.activations[row? * self.hidden..][..self.hidden].into();
            found.next()
        };
        Ok(feeds.iter().zip(last_rows).map(take).map(Option::unwrap_or_default).collect())
    }

    fn wants_states(&self, has_outputs: bool) -> bool {
        self.profile.has_kv_cache || has_outputs
    }

    fn observe(&mut self, slot: usize, sequence: &Sequence, position: usize, states: &[f32]) {
        if states.is_empty() {
            return;
        }
        // The sequence has skipped ahead, over pages that another read.
        if position + 1 > self.unread[slot].first + self.unread_count(slot) {
            self.begin(slot, &[], position);
        }
        // A recurrent model reads some tokens twice.
        let repeated = self.unread[slot].first + self.unread_count(slot) - 1 - position;
        self.unread[slot].states.extend(states.iter().skip(repeated * self.hidden));
        if !self.profile.has_kv_cache {
            let (older, Unread { first, states, .. }) =
                (self.unread_count(slot).saturating_sub(1), &mut self.unread[slot]);
            states.drain(..older * self.hidden);
            *first += older;
        } else if self.unread_count(slot) > PAGE_TOKENS {
            // The last state is for a token that may be only a guess so far.
            self.catch_up(
                slot,
                sequence,
                sequence.tokens(),
                self.readable(slot, sequence).min(self.unread_count(slot) - 1),
            );
        }
    }

    fn end(&mut self, slot: usize, sequence: &Sequence) {
        self.catch_up(slot, sequence, sequence.tokens(), self.readable(slot, sequence));
        self.unread[slot] = Unread::default();
    }
}
