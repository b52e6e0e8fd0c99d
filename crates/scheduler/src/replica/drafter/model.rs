//! A draft model. It follows an answer only while drafts are wanted, and catches up when they are wanted again.

use std::sync::Arc;

use vkinfer_common::{Executor, Profile, Result};
use vkinfer_model::{Batch, Logits, TopK, Wanted};

use super::DraftRequest;
use super::stats::{DraftStats, DraftToken, Odds};
use crate::replica::pages::Pages;
use crate::replica::sequence::Sequence;

/// A draft token's cue is how many of these its logit is ahead of the next best by.
const LEADS: [f32; 5] = [0.5, 1.0, 2.0, 3.5, 6.0];
/// How often it is expected to be right in a new answer. While it rests, its odds drift back to this.
const PRIOR_ODDS: f64 = 0.7;
const DRIFT: f64 = 1.0 / 256.0;
/// Catching up must pay for itself within this many passes.
const HORIZON: usize = 64;
/// What a row adds to its pass, as a share of it, until that has been timed.
const ROW_SHARE: f64 = 0.1;

pub(super) struct DraftModel {
    executor: Arc<dyn Executor>,
    /// By slot.
    sequences: Vec<Sequence>,
    pages: Pages,
    /// The main model's.
    vocabulary: u32,
    /// Of any draft token, before it is made.
    pub odds: Odds,
    /// The planned time of its pass, as a share of the main model's.
    planned_share: f64,
    pass_seconds: Option<f64>,
    row_seconds: Option<f64>,
}

impl DraftModel {
    pub fn new(main: &Profile, executor: Arc<dyn Executor>) -> DraftModel {
        let (profile, capacity) = (executor.profile(), executor.profile().capacity);
        let token_seconds = |profile: &Profile| profile.decode_seconds.iter().sum::<f64>();
        DraftModel {
            sequences: (0..capacity.sequences).map(|slot| Sequence::new(slot, profile.state, capacity)).collect(),
            pages: Pages::of(profile),
            vocabulary: main.vocabulary as u32,
            odds: Odds::new(PRIOR_ODDS),
            planned_share: token_seconds(profile) / token_seconds(main),
            pass_seconds: None,
            row_seconds: None,
            executor,
        }
    }

    pub fn begin(&mut self, slot: usize, prompt: &[u32]) {
        let (sequence, known) = (&mut self.sequences[slot], &prompt[..prompt.len() - 1]);
        sequence.end(&mut self.pages);
        sequence.resume(known, &[], &mut self.pages);
        sequence.catch_up(known, &mut self.pages);
        self.odds = Odds::new(self.odds.chance.midpoint(PRIOR_ODDS));
    }

    /// With `stats`, it stops where another pass of its own is expected to cost more than it saves.
    pub fn draft(
        &mut self,
        requests: &[DraftRequest],
        rows: usize,
        stats: Option<&DraftStats>,
    ) -> Result<Vec<Vec<DraftToken>>> {
        for request in requests {
            self.sequences[request.slot].rewind(&request.text[..request.text.len() - 1], &mut self.pages);
        }
        let (mut drafts, mut chances) = (vec![Vec::<DraftToken>::new(); requests.len()], vec![1.0; requests.len()]);
        for round in 0.. {
            let going = Vec::from_iter(
                (0..requests.len()).filter(|&at| drafts[at].len() == round && round < requests[at].most),
            );
            let expected = going.iter().map(|&at| chances[at] * self.odds.chance).sum();
            if going.is_empty()
                || stats
                    .is_some_and(|stats| !self.pays(requests, stats, rows + round * going.len(), going.len(), expected))
            {
                self.odds.chance += if round == 0 { DRIFT * (PRIOR_ODDS - self.odds.chance) } else { 0.0 };
                break;
            }
            let feeds = going.iter().map(|&at| (&requests[at], drafts[at].last().map(|last| last.token)));
            for (&at, mut list) in going.iter().zip(self.advance(feeds.collect())?) {
                list.sort_by(|a, b| b.1.total_cmp(&a.1));
                if let [(token, best), (_, second), ..] = list[..]
                    && token < self.vocabulary
                {
                    let cue = LEADS.partition_point(|&lead| lead <= best - second);
                    chances[at] *= stats.map_or(1.0, |stats| stats.odds[cue].chance);
                    drafts[at].push(DraftToken { token, cue });
                }
            }
        }
        Ok(drafts)
    }

    /// Whether `more` rows after `rows`, of which `expected` will be right, are worth a pass of its own.
    fn pays(&self, requests: &[DraftRequest], stats: &DraftStats, rows: usize, more: usize, expected: f64) -> bool {
        let [Some(plain), Some(before), Some(after)] =
            [requests.len(), rows, rows + more].map(|rows| stats.seconds(rows))
        else {
            return false;
        };
        let pass = self.pass_seconds.unwrap_or(self.planned_share * plain);
        let gain = expected * plain / requests.len() as f64 - pass - (after - before).max(0.0);
        let behind = |request: &DraftRequest| request.text.len().saturating_sub(self.sequences[request.slot].len() + 1);
        let catching_up =
            requests.iter().map(behind).sum::<usize>() as f64 * self.row_seconds.unwrap_or(ROW_SHARE * pass);
        gain * requests.iter().map(|request| request.left).fold(0, usize::max).min(HORIZON) as f64 > catching_up
    }

    /// Feeds each answer its last draft token, or else all of its text that is unread. Returns what may follow each.
    fn advance(&mut self, feeds: Vec<(&DraftRequest, Option<u32>)>) -> Result<Vec<TopK>> {
        let (room, mut batch, mut lists) = (self.executor.profile().capacity.rows, Batch::default(), Vec::new());
        for (request, draft) in feeds {
            let mut rest =
                if draft.is_some() { draft.as_slice() } else { &request.text[self.sequences[request.slot].len()..] };
            while !rest.is_empty() {
                let tokens = rest.split_off(..rest.len().min(room - batch.rows.len())).unwrap_or_default();
                self.sequences[request.slot].extend(&mut batch, tokens, request.text.len(), &mut self.pages);
                batch.request(rest.is_empty().into(), Wanted::TopK(2));
                if batch.rows.len() == room {
                    lists.extend(self.run(std::mem::take(&mut batch))?);
                }
            }
        }
        if !batch.rows.is_empty() {
            lists.extend(self.run(batch)?);
        }
        Ok(lists)
    }

    fn run(&mut self, mut batch: Batch) -> Result<Vec<TopK>> {
        let (vocabulary, more_rows) = (self.executor.profile().vocabulary, batch.rows.len() - batch.sequences.len());
        // The main model may have a few tokens more.
        batch.tokens.iter_mut().for_each(|token| *token = (*token).min(vocabulary as u32 - 1));
        let pass = self.executor.run(batch);
        if let Some(failure) = pass.failure {
            return Err(failure);
        }
        let (seconds, blend) = (pass.seconds.iter().sum::<f64>(), |old: Option<f64>, new: f64| {
            old.map_or(new, |old| old.midpoint(new.min(1.3 * old)))
        });
        match more_rows {
            0..=1 => self.pass_seconds = Some(blend(self.pass_seconds, seconds)),
            16.. => self.row_seconds = Some(blend(self.row_seconds, seconds / more_rows as f64)),
            _ => {}
        }
        Ok(pass
            .logits
            .into_iter()
            .filter_map(|row| if let Logits::Top(top) = row { Some(top) } else { None })
            .collect())
    }
}
