//! Asks a predictor for one token after another, for as long as each is expected to save more time than it takes.

use std::time::Instant;

use vkinfer_common::Result;
use vkinfer_model::TopK;

use super::predictor::{DraftRequest, Feed, Predictor};
use super::stats::{DraftStats, DraftToken, Odds};

/// A draft token's cue is how many of these its logit is ahead of the next best by.
const LEADS: [f32; 5] = [0.5, 1.0, 2.0, 3.5, 6.0];
/// How often it is expected to be right in a new answer. While it rests, its odds drift back to this.
const PRIOR_ODDS: f64 = 0.7;
const DRIFT: f64 = 1.0 / 256.0;
/// After so many wrong guesses in a row it rests, for a number of passes that doubles with each further one.
const MISSES_BEFORE_REST: u32 = 4;
const REST_PASSES: (usize, usize) = (16, 256);
/// Catching up must pay for itself within this many passes.
const HORIZON: usize = 64;
/// What a row adds to its pass, as a share of it, until that has been timed.
const ROW_SHARE: f64 = 0.1;

pub(super) struct Chain {
    pub predictor: Box<dyn Predictor>,
    /// The main model's.
    vocabulary: u32,
    /// Of any draft token, before it is made.
    pub odds: Odds,
    misses: u32,
    rest: usize,
    pass_seconds: Option<f64>,
    row_seconds: Option<f64>,
}

impl Chain {
    pub fn new(predictor: Box<dyn Predictor>, vocabulary: usize) -> Chain {
        Chain {
            predictor,
            vocabulary: vocabulary as u32,
            odds: Odds::new(PRIOR_ODDS),
            misses: 0,
            rest: 0,
            pass_seconds: None,
            row_seconds: None,
        }
    }

    pub fn begin(&mut self, slot: usize, prompt: &[u32], cached: usize) {
        self.predictor.begin(slot, prompt, cached);
        self.rest = 0;
        self.odds = Odds::new(self.odds.chance.midpoint(PRIOR_ODDS));
    }

    pub fn learn(&mut self, is_right: bool) {
        self.odds.learn(is_right);
        self.misses = if is_right { 0 } else { self.misses.saturating_add(1) };
        let rest = |doublings: u32| REST_PASSES.1.min(REST_PASSES.0 << doublings.min(8));
        self.rest = self.misses.checked_sub(MISSES_BEFORE_REST).map_or(0, rest);
    }

    /// With `stats`, it stops where another pass of its own is expected to cost more than it saves.
    pub fn draft(
        &mut self,
        requests: &[DraftRequest],
        rows: usize,
        stats: Option<&DraftStats>,
    ) -> Result<Vec<Vec<DraftToken>>> {
        if self.rest > 0 && stats.is_some() {
            self.rest -= 1;
            return Ok(Vec::new());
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
            let feeds = going.iter().map(|&at| (&requests[at], drafts[at].iter().map(|draft| draft.token).collect()));
            for (&at, mut list) in going.iter().zip(self.advance(&Vec::from_iter(feeds))?) {
                list.sort_by(|a, b| b.1.total_cmp(&a.1));
                if let [(token, best), (_, second), ..] = list[..]
                    && token < self.vocabulary
                {
                    let draft = DraftToken {
                        token,
                        cue: LEADS.partition_point(|&lead| lead <= best - second),
                        is_predicted: true,
                    };
                    chances[at] *= stats.map_or(1.0, |stats| stats.chance(&draft));
                    drafts[at].push(draft);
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
        let pass = self.pass_seconds.unwrap_or(self.predictor.planned_share() * plain);
        let gain = expected * plain / requests.len() as f64 - pass - (after - before).max(0.0);
        let behind = |request: &DraftRequest| if request.most > 0 { self.predictor.behind(request) } else { 0 };
        let catching_up =
            requests.iter().map(behind).sum::<usize>() as f64 * self.row_seconds.unwrap_or(ROW_SHARE * pass);
        gain * requests.iter().map(|request| request.left).fold(0, usize::max).min(HORIZON) as f64 > catching_up
    }

    fn advance(&mut self, feeds: &[Feed]) -> Result<Vec<TopK>> {
        let first_guesses = feeds.iter().filter(|(_, drafted)| drafted.is_empty());
        let more_rows: usize = first_guesses.map(|(request, _)| self.predictor.behind(request)).sum();
        let (start, lists) = (Instant::now(), self.predictor.advance(feeds)?);
        let seconds = start.elapsed().as_secs_f64();
        let blend = |old: Option<f64>, new: f64| Some(old.map_or(new, |old| old.midpoint(new.min(1.3 * old))));
        match more_rows {
            0..=1 => self.pass_seconds = blend(self.pass_seconds, seconds),
            16.. => self.row_seconds = blend(self.row_seconds, seconds / more_rows as f64),
            _ => {}
        }
        Ok(lists)
    }
}
