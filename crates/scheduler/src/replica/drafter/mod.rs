//! Speculative decoding: an answer's draft tokens are checked in the same batch as its last token.
//!
//! Each position is sampled as it would be without a draft, and a draft token counts only if it was sampled. So an
//! answer keeps its distribution, and a seed its answer.

mod model;
mod ngram;
mod stats;

use model::DraftModel;
use stats::{DraftStats, DraftToken};

use vkinfer_common::{Executor, Reporter};

/// With the token before them they make a batch of 8, for which every backend reads the weights once.
pub const MAX_DRAFT_TOKENS: usize = 7;

/// An executor that comes with a draft model uses that.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drafting {
    /// Draft from the n-grams of the text so far.
    pub ngram: bool,
    /// Draft this many tokens at a time, whether or not that is faster.
    pub tokens: Option<usize>,
}

/// An answer that is about to be decoded.
pub(super) struct DraftRequest<'a> {
    pub slot: usize,
    /// With its prompt.
    pub text: &'a [u32],
    /// The tokens that it may still have, and the draft tokens that its run has room for.
    pub left: usize,
    pub most: usize,
}

enum Source {
    /// By slot.
    Context(Vec<ngram::Index>),
    Model(Box<DraftModel>),
    Lost,
}

pub(super) struct Drafter {
    source: Source,
    stats: DraftStats,
    /// The user's draft length, which overrides the statistics.
    fixed: Option<usize>,
    /// By slot, the latest draft tokens, checked or not. The tokens that follow tell whether they were right.
    drafts: Vec<Vec<DraftToken>>,
    reporter: Reporter,
}

impl Drafter {
    pub fn new(executor: &dyn Executor, drafting: Drafting, reporter: &Reporter) -> Option<Drafter> {
        let capacity = executor.profile().capacity;
        let source = match drafting.ngram {
            true => Source::Context((0..capacity.sequences).map(|_| Default::default()).collect()),
            false => Source::Model(DraftModel::new(executor.profile(), executor.draft()?).into()),
        };
        let (stats, drafts) = (DraftStats::new(capacity.output_rows()), vec![Vec::new(); capacity.sequences]);
        Some(Drafter { source, stats, fixed: drafting.tokens, drafts, reporter: reporter.clone() })
    }

    pub fn begin(&mut self, slot: usize, prompt: &[u32]) {
        self.drafts[slot].clear();
        match &mut self.source {
            Source::Context(indices) => indices[slot] = Default::default(),
            Source::Model(model) => model.begin(slot, prompt),
            Source::Lost => {}
        }
    }

    /// The tokens to check for each request, `spare_rows` at most in all. Without them the pass has `rows`.
    pub fn propose(&mut self, requests: &mut [DraftRequest], rows: usize, mut spare_rows: usize) -> Vec<Vec<u32>> {
        requests
            .iter_mut()
            .for_each(|request| request.most = request.most.min(self.fixed.unwrap_or(usize::MAX)).min(spare_rows));
        let drafted = match &mut self.source {
            Source::Context(indices) => {
                Ok(requests.iter().map(|request| indices[request.slot].draft(request.text, request.most)).collect())
            }
            Source::Model(model) => model.draft(requests, rows, self.fixed.is_none().then_some(&self.stats)),
            Source::Lost => Ok(Vec::new()),
        };
        let drafts = drafted.unwrap_or_else(|error| {
            self.reporter.note(format!("{error}; going on without the draft"));
            self.source = Source::Lost;
            Vec::new()
        });
        let worth = self.stats.worth_checking(&drafts, rows, spare_rows);
        let checked = |((request, draft), worth): ((&DraftRequest, Vec<DraftToken>), usize)| {
            let count = if self.fixed.is_some() { draft.len().min(spare_rows) } else { worth };
            (self.drafts[request.slot], spare_rows) = (draft, spare_rows - count);
            self.drafts[request.slot][..count].iter().map(|draft| draft.token).collect()
        };
        requests.iter().zip(drafts).zip(worth).map(checked).collect()
    }

    /// `tokens` are what a pass added to the slot's answer.
    pub fn learn(&mut self, slot: usize, tokens: &[u32]) {
        for (draft, &token) in self.drafts[slot].drain(..).zip(tokens) {
            self.stats.odds[draft.cue].learn(draft.token == token);
            if let Source::Model(model) = &mut self.source {
                model.odds.learn(draft.token == token);
            }
        }
    }

    /// For a pass that had only answers.
    pub fn learn_pass(&mut self, rows: usize, seconds: f64) {
        self.stats.learn_pass(rows, seconds);
    }
}
