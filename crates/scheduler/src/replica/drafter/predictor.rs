//! What draft models and draft heads have in common.

use vkinfer_common::Result;
use vkinfer_model::{Logits, TopK, Wanted};

use crate::replica::sequence::Sequence;

/// The lead of the best token over the next tells how sure a predictor is.
pub(super) const BEST_TWO: Wanted = Wanted::TopK(2);

/// An answer that is about to be decoded.
pub(in crate::replica) struct DraftRequest<'a> {
    pub slot: usize,
    /// With its prompt.
    pub text: &'a [u32],
    /// The model's, with pages for the draft tokens.
    pub sequence: &'a Sequence,
    /// The tokens that it may still have, and the draft tokens that its rows have room for.
    pub left: usize,
    pub most: usize,
}

/// An answer, and its draft tokens so far.
pub(super) type Feed<'a> = (&'a DraftRequest<'a>, Vec<u32>);

pub(super) trait Predictor: Send {
    /// The planned time of one guess, as a share of the model's pass.
    fn planned_share(&self) -> f64;

    /// The model has the first `cached` tokens of the prompt already.
    fn begin(&mut self, slot: usize, prompt: &[u32], cached: usize);

    /// The tokens that it must read before the one from which it guesses.
    fn behind(&self, request: &DraftRequest) -> usize;

    /// What may follow each answer. A list is empty where it cannot tell.
    fn advance(&mut self, feeds: &[Feed]) -> Result<Vec<TopK>>;

    fn wants_states(&self, _has_outputs: bool) -> bool {
        false
    }

    fn observe(&mut self, _slot: usize, _sequence: &Sequence, _position: usize, _states: &[f32]) {}

    fn end(&mut self, _slot: usize, _sequence: &Sequence) {}
}

pub(super) fn lists(logits: Vec<Logits>) -> impl Iterator<Item = TopK> {
    logits.into_iter().map(|row| if let Logits::Top(top) = row { top } else { TopK::new() })
}
