//! Speculative decoding: an answer's draft tokens are checked in the same batch as its last token.
//!
//! Each position is sampled as it would be without a draft, and a draft token counts only if it was sampled. So an
//! answer keeps its distribution, and a seed its answer.

mod chain;
mod head;
mod model;
mod ngram;
mod predictor;
mod stats;

use std::collections::VecDeque;
use std::sync::Arc;

use chain::Chain;
use head::DraftHead;
use model::DraftModel;
pub(super) use predictor::DraftRequest;
use predictor::Predictor;
use stats::{DraftStats, DraftToken};
use vkinfer_common::{Executor, Reporter};

use super::sequence::Sequence;

/// With the token before them they make a batch of 8, for which every backend reads the weights once.
pub const MAX_DRAFT_TOKENS: usize = 7;
/// Further draft tokens are sent after those in flight only if they are this likely to be reached.
const MIN_CHANCE_AHEAD: f64 = 0.4;

/// An executor that comes with a draft model or a draft head uses that too.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drafting {
    /// Draft from the n-grams of the text so far.
    pub ngram: bool,
    /// Draft this many tokens at a time, whether or not that is faster.
    pub tokens: Option<usize>,
}

pub(super) struct Drafter {
    /// By slot.
    ngrams: Option<Vec<ngram::Index>>,
    chain: Option<Chain>,
    stats: DraftStats,
    /// The user's draft length, which overrides the statistics.
    fixed: Option<usize>,
    /// By slot, the latest draft tokens, checked or not. The tokens that follow tell whether they were right.
    drafts: Vec<VecDeque<DraftToken>>,
    reporter: Reporter,
}

impl Drafter {
    pub fn new(executor: &Arc<dyn Executor>, drafting: Drafting, reporter: &Reporter) -> Option<Drafter> {
        let (profile, slots) = (executor.profile(), executor.profile().capacity.sequences);
        let model = executor.draft().map(|draft| Box::new(DraftModel::new(profile, draft)) as Box<dyn Predictor>);
        let head = || profile.draft_head.map(|head| Box::new(DraftHead::new(executor.clone(), head)) as _);
        let chain = model.or_else(head).map(|predictor| Chain::new(predictor, profile.vocabulary));
        let ngrams = drafting.ngram.then(|| (0..slots).map(|_| Default::default()).collect());
        let (stats, drafts) = (DraftStats::new(profile.capacity.output_rows()), vec![VecDeque::new(); slots]);
        let drafter = Drafter { ngrams, chain, stats, fixed: drafting.tokens, drafts, reporter: reporter.clone() };
        Some(drafter).filter(|drafter| drafter.ngrams.is_some() || drafter.chain.is_some())
    }

    /// The model has the first `cached` tokens of the prompt already.
    pub fn begin(&mut self, slot: usize, prompt: &[u32], cached: usize) {
        self.drafts[slot].clear();
        self.ngrams.iter_mut().for_each(|indices| indices[slot] = Default::default());
        self.chain.iter_mut().for_each(|chain| chain.begin(slot, prompt, cached));
    }

    /// Whether the model should return the hidden states of some rows.
    pub fn wants_states(&self, has_outputs: bool) -> bool {
        self.chain.iter().any(|chain| chain.predictor.wants_states(has_outputs))
    }

    /// Takes the model's hidden states from a position on.
    pub fn observe(&mut self, slot: usize, sequence: &Sequence, position: usize, states: &[f32]) {
        self.chain.iter_mut().for_each(|chain| chain.predictor.observe(slot, sequence, position, states));
    }

    /// The sequence is about to give up its pages.
    pub fn end(&mut self, slot: usize, sequence: &Sequence) {
        self.chain.iter_mut().for_each(|chain| chain.predictor.end(slot, sequence));
    }

    /// The tokens to check for each request, `spare_rows` at most in all. Without them the batch has `rows`.
    pub fn propose(&mut self, requests: &mut [DraftRequest], rows: usize, mut spare_rows: usize) -> Vec<Vec<u32>> {
        let mut drafts = Vec::new();
        for request in &mut *requests {
            request.most = request.most.min(self.fixed.unwrap_or(usize::MAX)).min(spare_rows);
            let copied = self.ngrams.as_mut().map(|indices| indices[request.slot].draft(request.text, request.most));
            // Copying costs nothing, so it wins wherever it is as likely to be right.
            let first = copied.iter().flatten().next();
            if first
                .zip(self.chain.as_ref())
                .is_some_and(|(first, chain)| self.stats.chance(first) >= chain.odds.chance)
            {
                request.most = 0;
            }
            drafts.push(copied.unwrap_or_default());
        }
        let stats = self.fixed.is_none().then_some(&self.stats);
        match self.chain.as_mut().map(|chain| chain.draft(requests, rows, stats)) {
            Some(Ok(predicted)) => {
                drafts.iter_mut().zip(predicted).filter(|(_, new)| !new.is_empty()).for_each(|(old, new)| *old = new);
            }
            Some(Err(error)) => {
                self.reporter.note(format!("{error}; going on without the draft"));
                self.chain = None;
            }
            None => {}
        }
        let worth = self.stats.worth_checking(&drafts, rows, spare_rows);
        let checked = |((request, draft), worth): ((&DraftRequest, Vec<DraftToken>), usize)| {
            let count = if self.fixed.is_some() { draft.len().min(spare_rows) } else { worth };
            (self.drafts[request.slot], spare_rows) = (draft.into(), spare_rows - count);
            self.drafts[request.slot].iter().take(count).map(|draft| draft.token).collect()
        };
        requests.iter().zip(drafts).zip(worth).map(checked).collect()
    }

    /// Up to `most` n-gram tokens that follow the draft tokens in flight, if those are likely to be right.
    pub fn propose_further(&mut self, slot: usize, text: &[u32], in_flight: &[u32], most: usize) -> Vec<u32> {
        let Some(indices) = &mut self.ngrams else { return Vec::new() };
        let draft = indices[slot].draft(text, in_flight.len() + most.min(self.fixed.unwrap_or(MAX_DRAFT_TOKENS) + 1));
        let tokens = Vec::from_iter(draft.iter().map(|draft| draft.token));
        let chance: f64 = draft.iter().take(in_flight.len() + 1).map(|draft| self.stats.chance(draft)).product();
        // A batch that has no draft tokens is being timed, or has shown that rows are dear.
        let is_likely = self.fixed.is_some() || chance >= MIN_CHANCE_AHEAD && !in_flight.is_empty();
        let Some(further) = tokens.strip_prefix(in_flight).filter(|_| is_likely) else { return Vec::new() };
        self.drafts[slot] = draft.into();
        further.into()
    }

    /// `tokens` are what a batch added to the slot's answer.
    pub fn learn(&mut self, slot: usize, tokens: &[u32]) {
        for &token in tokens {
            let Some(draft) = self.drafts[slot].pop_front() else { return };
            self.stats.learn(draft, draft.token == token);
            if let Some(chain) = self.chain.as_mut().filter(|_| draft.is_predicted) {
                chain.learn(draft.token == token);
            }
            if draft.token != token {
                self.drafts[slot].clear();
            }
        }
    }

    /// For a batch that had only answers.
    pub fn learn_pass(&mut self, rows: usize, seconds: f64) {
        self.stats.learn_pass(rows, seconds);
    }
}
