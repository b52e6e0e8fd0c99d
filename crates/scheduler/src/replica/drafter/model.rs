//! A draft model. It follows an answer only while drafts are wanted, and catches up when they are wanted again.

use std::sync::Arc;

use vkinfer_common::{Executor, Profile, Result};
use vkinfer_model::{Batch, TopK};

use super::predictor::{BEST_TWO, DraftRequest, Feed, Predictor, lists};
use crate::replica::kv_cache::KvCache;
use crate::replica::pages::common_prefix;
use crate::replica::sequence::Sequence;

pub(super) struct DraftModel {
    executor: Arc<dyn Executor>,
    /// By slot.
    sequences: Vec<Sequence>,
    cache: KvCache,
    planned_share: f64,
}

impl DraftModel {
    pub fn new(main: &Profile, executor: Arc<dyn Executor>) -> DraftModel {
        let (profile, cache) = (executor.profile(), KvCache::new(executor.clone(), Arc::default()));
        let token_seconds = |profile: &Profile| profile.decode_seconds.iter().sum::<f64>();
        let sequences = (0..profile.capacity.sequences).map(|slot| cache.sequence(slot)).collect();
        DraftModel { sequences, cache, planned_share: token_seconds(profile) / token_seconds(main), executor }
    }

    fn resume(&mut self, slot: usize, known: &[u32]) -> Result<()> {
        let (sequence, pages) = (&mut self.sequences[slot], self.cache.root.pages(known));
        let start = self.cache.find_start(sequence, known, &pages);
        self.cache.cut(sequence, &start).and_then(|()| self.cache.fill(sequence, &start, known, &pages))
    }

    /// Where the pool is short, the slots that are not being fed give their pages up.
    fn reserve(&mut self, slot: usize, tokens: usize, feeds: &[Feed]) -> Result<bool> {
        for other in (0..self.sequences.len()).filter(|&other| feeds.iter().all(|(request, _)| request.slot != other)) {
            if self.cache.reserve(&mut self.sequences[slot], tokens)? {
                return Ok(true);
            }
            self.sequences[other].clear(&mut self.cache.pages);
        }
        self.cache.reserve(&mut self.sequences[slot], tokens)
    }

    fn run(&self, mut batch: Batch) -> Result<impl Iterator<Item = TopK> + use<>> {
        // The main model may have a few tokens more.
        let last_token = self.executor.profile().vocabulary as u32 - 1;
        batch.tokens.iter_mut().for_each(|token| *token = last_token.min(*token));
        let pass = self.executor.run(batch);
        pass.failure.map_or(Ok(lists(pass.logits)), Err)
    }
}

impl Predictor for DraftModel {
    fn planned_share(&self) -> f64 {
        self.planned_share
    }

    fn begin(&mut self, slot: usize, prompt: &[u32], _: usize) {
        // A failure shows again at the first guess.
        if self.resume(slot, &prompt[..prompt.len() - 1]).is_err() {
            self.sequences[slot].clear(&mut self.cache.pages);
        }
    }

    fn behind(&self, request: &DraftRequest) -> usize {
        (request.text.len() - 1).saturating_sub(common_prefix(self.sequences[request.slot].tokens(), request.text))
    }

    /// Feeds each answer its last draft token, or else all of its text that is unread.
    fn advance(&mut self, feeds: &[Feed]) -> Result<Vec<TopK>> {
        let mut has_pages = Vec::new();
        for (DraftRequest { slot, text, .. }, drafted) in feeds {
            if drafted.is_empty() {
                self.sequences[*slot].reject_drafts(&text[..text.len() - 1], &mut self.cache.pages);
            }
            has_pages.push(self.reserve(*slot, text.len() + drafted.len(), feeds)?);
        }
        let (room, mut batch, mut found) = (self.executor.profile().capacity.rows, Batch::default(), Vec::new());
        for ((DraftRequest { slot, text, .. }, drafted), _) in feeds.iter().zip(&has_pages).filter(|(_, has)| **has) {
            let mut rest =
                if drafted.is_empty() { &text[self.sequences[*slot].len()..] } else { &drafted[drafted.len() - 1..] };
            while !rest.is_empty() {
                let tokens = rest.split_off(..rest.len().min(room - batch.rows.len())).unwrap_or_default();
                self.sequences[*slot].extend(&mut batch, tokens, text.len(), &mut self.cache.pages);
                batch.request(rest.is_empty().into(), BEST_TWO);
                if batch.rows.len() == room {
                    found.extend(self.run(std::mem::take(&mut batch))?);
                }
            }
        }
        if !batch.rows.is_empty() {
            found.extend(self.run(batch)?);
        }
        let mut found = found.into_iter();
        Ok(has_pages.into_iter().map(|has| has.then(|| found.next()).flatten().unwrap_or_default()).collect())
    }

    fn end(&mut self, slot: usize, model: &Sequence) {
        self.sequences[slot].reject_drafts(model.tokens(), &mut self.cache.pages);
        self.cache.end(&mut self.sequences[slot]);
    }
}
