//! Speculation: guesses at answers' next tokens ride in the same pass as their last ones.
//!
//! Each position is sampled as it would be without a guess, and a guess counts only if it is what was sampled. So an
//! answer keeps its distribution, and a seed its answer.

mod ledger;
mod model;
mod ngram;

use ledger::{Guess, Ledger};
use model::DraftModel;

use vkinfer_common::{Executor, Reporter};

/// With the token before them they make a batch of 8, for which every backend reads the weights once.
pub const MAX_DRAFT_TOKENS: usize = 7;

/// An executor that comes with a draft model uses that.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drafting {
    /// Guess from the n-grams of the text so far.
    pub ngram: bool,
    /// Guess this many tokens at a time, whether or not that pays.
    pub tokens: Option<usize>,
}

/// An answer that is about to be decoded.
pub(super) struct Asker<'a> {
    pub slot: usize,
    /// With its prompt.
    pub text: &'a [u32],
    /// The tokens that it may still have, and the guesses that its run has room for.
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
    ledger: Ledger,
    /// The user's length, which turns the ledger off.
    fixed: Option<usize>,
    /// By slot, the latest guesses, checked or not. The tokens that follow tell whether they were right.
    guesses: Vec<Vec<Guess>>,
    reporter: Reporter,
}

impl Drafter {
    pub fn new(executor: &dyn Executor, drafting: Drafting, reporter: &Reporter) -> Option<Drafter> {
        let capacity = executor.profile().capacity;
        let source = match drafting.ngram {
            true => Source::Context((0..capacity.sequences).map(|_| Default::default()).collect()),
            false => Source::Model(DraftModel::new(executor.profile(), executor.draft()?).into()),
        };
        let (ledger, guesses) = (Ledger::new(capacity.output_rows()), vec![Vec::new(); capacity.sequences]);
        Some(Drafter { source, ledger, fixed: drafting.tokens, guesses, reporter: reporter.clone() })
    }

    pub fn begin(&mut self, slot: usize, prompt: &[u32]) {
        self.guesses[slot].clear();
        match &mut self.source {
            Source::Context(indices) => indices[slot] = Default::default(),
            Source::Model(model) => model.begin(slot, prompt),
            Source::Lost => {}
        }
    }

    /// The tokens to check for each asker, `spare_rows` at most in all. Without them the pass has `rows`.
    pub fn propose(&mut self, askers: &mut [Asker], rows: usize, mut spare_rows: usize) -> Vec<Vec<u32>> {
        askers
            .iter_mut()
            .for_each(|asker| asker.most = asker.most.min(self.fixed.unwrap_or(usize::MAX)).min(spare_rows));
        let guessed = match &mut self.source {
            Source::Context(indices) => {
                Ok(askers.iter().map(|asker| indices[asker.slot].guess(asker.text, asker.most)).collect())
            }
            Source::Model(model) => model.guess(askers, rows, self.fixed.is_none().then_some(&self.ledger)),
            Source::Lost => Ok(Vec::new()),
        };
        let guesses = guessed.unwrap_or_else(|error| {
            self.reporter.note(format!("{error}; going on without the draft"));
            self.source = Source::Lost;
            Vec::new()
        });
        let worth = self.ledger.worth_checking(&guesses, rows, spare_rows);
        let checked = |((asker, own), worth): ((&Asker, Vec<Guess>), usize)| {
            let count = if self.fixed.is_some() { own.len().min(spare_rows) } else { worth };
            (self.guesses[asker.slot], spare_rows) = (own, spare_rows - count);
            self.guesses[asker.slot][..count].iter().map(|guess| guess.token).collect()
        };
        askers.iter().zip(guesses).zip(worth).map(checked).collect()
    }

    /// `tokens` are what a pass added to the slot's answer.
    pub fn learn(&mut self, slot: usize, tokens: &[u32]) {
        for (guess, &token) in self.guesses[slot].drain(..).zip(tokens) {
            self.ledger.odds[guess.cue].learn(guess.token == token);
            if let Source::Model(model) = &mut self.source {
                model.odds.learn(guess.token == token);
            }
        }
    }

    /// For a pass that had only answers.
    pub fn learn_pass(&mut self, rows: usize, seconds: f64) {
        self.ledger.learn_pass(rows, seconds);
    }
}
