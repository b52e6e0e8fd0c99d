//! A small model that guesses. It follows an answer only while its guesses are wanted, and catches up when they are.

use std::sync::Arc;

use vkinfer_model::{Shortlist, Step};

use super::Asker;
use super::ledger::{Guess, Ledger, Odds};
use crate::Result;
use crate::pipeline::Pipeline;
use crate::sampling::shorten;
use crate::scheduler::pages::Pages;
use crate::scheduler::sequence::Sequence;

/// A guess's cue is how many of these its logit is ahead of the next best by.
const LEADS: [f32; 5] = [0.5, 1.0, 2.0, 3.5, 6.0];
/// How often it is expected to be right in a new answer. While it rests, its odds drift back to this.
const PRIOR_ODDS: f64 = 0.7;
const DRIFT: f64 = 1.0 / 256.0;
/// Catching up must pay for itself within this many passes.
const HORIZON: usize = 64;
/// What a row adds to its pass, as a share of it, until that has been timed.
const ROW_SHARE: f64 = 0.1;

pub(super) struct DraftModel {
    pipeline: Arc<Pipeline>,
    /// By seat.
    sequences: Vec<Sequence>,
    pages: Pages,
    /// The main model's.
    vocabulary: u32,
    /// Of any guess, before it is made.
    pub odds: Odds,
    /// Its pass over the main model's, as planned.
    planned_share: f64,
    pass_seconds: Option<f64>,
    row_seconds: Option<f64>,
}

impl DraftModel {
    pub fn new(main: &Pipeline, pipeline: Arc<Pipeline>) -> DraftModel {
        let capacity = pipeline.plan.layout.capacity;
        DraftModel {
            sequences: (0..capacity.sequences).map(|seat| Sequence::new(seat, &pipeline.model, capacity)).collect(),
            pages: Pages::of(&pipeline.plan),
            vocabulary: main.model.vocabulary as u32,
            odds: Odds::new(PRIOR_ODDS),
            planned_share: main.plan.predicted.decode_tps / pipeline.plan.predicted.decode_tps,
            pass_seconds: None,
            row_seconds: None,
            pipeline,
        }
    }

    pub fn begin(&mut self, seat: usize, prompt: &[u32]) {
        let (sequence, known) = (&mut self.sequences[seat], &prompt[..prompt.len() - 1]);
        sequence.end(&mut self.pages);
        sequence.resume(known, &[], &mut self.pages);
        sequence.catch_up(known, &mut self.pages);
        self.odds = Odds::new(self.odds.chance.midpoint(PRIOR_ODDS));
    }

    /// With a ledger, it stops where another pass of its own is expected to cost more than it saves.
    pub fn guess(&mut self, askers: &[Asker], rows: usize, ledger: Option<&Ledger>) -> Result<Vec<Vec<Guess>>> {
        for asker in askers {
            self.sequences[asker.seat].rewind(&asker.text[..asker.text.len() - 1], &mut self.pages);
        }
        let (mut guesses, mut chances) = (vec![Vec::<Guess>::new(); askers.len()], vec![1.0; askers.len()]);
        for round in 0.. {
            let going =
                Vec::from_iter((0..askers.len()).filter(|&at| guesses[at].len() == round && round < askers[at].most));
            let expected = going.iter().map(|&at| chances[at] * self.odds.chance).sum();
            if going.is_empty()
                || ledger
                    .is_some_and(|ledger| !self.pays(askers, ledger, rows + round * going.len(), going.len(), expected))
            {
                self.odds.chance += if round == 0 { DRIFT * (PRIOR_ODDS - self.odds.chance) } else { 0.0 };
                break;
            }
            let feeds = going.iter().map(|&at| (&askers[at], guesses[at].last().map(|last| last.token)));
            for (&at, mut list) in going.iter().zip(self.advance(feeds.collect())?) {
                list.sort_by(|a, b| b.1.total_cmp(&a.1));
                if let [(token, best), (_, second), ..] = list[..]
                    && token < self.vocabulary
                {
                    let cue = LEADS.partition_point(|&lead| lead <= best - second);
                    chances[at] *= ledger.map_or(1.0, |ledger| ledger.odds[cue].chance);
                    guesses[at].push(Guess { token, cue });
                }
            }
        }
        Ok(guesses)
    }

    /// Whether `more` rows after `rows`, of which `expected` will be right, are worth a pass of its own.
    fn pays(&self, askers: &[Asker], ledger: &Ledger, rows: usize, more: usize, expected: f64) -> bool {
        let [Some(plain), Some(before), Some(after)] =
            [askers.len(), rows, rows + more].map(|rows| ledger.seconds(rows))
        else {
            return false;
        };
        let pass = self.pass_seconds.unwrap_or(self.planned_share * plain);
        let gain = expected * plain / askers.len() as f64 - pass - (after - before).max(0.0);
        let behind = |asker: &Asker| asker.text.len().saturating_sub(self.sequences[asker.seat].len() + 1);
        let catching_up =
            askers.iter().map(behind).sum::<usize>() as f64 * self.row_seconds.unwrap_or(ROW_SHARE * pass);
        gain * askers.iter().map(|asker| asker.left).fold(0, usize::max).min(HORIZON) as f64 > catching_up
    }

    /// Feeds each answer its last guess, or else all of its text that is unread. Returns what may follow each.
    fn advance(&mut self, feeds: Vec<(&Asker, Option<u32>)>) -> Result<Vec<Shortlist>> {
        let (room, mut step, mut lists) = (self.pipeline.plan.layout.capacity.rows, Step::default(), Vec::new());
        for (asker, guess) in feeds {
            let mut rest =
                if guess.is_some() { guess.as_slice() } else { &asker.text[self.sequences[asker.seat].len()..] };
            while !rest.is_empty() {
                let tokens = rest.split_off(..rest.len().min(room - step.rows.len())).unwrap_or_default();
                self.sequences[asker.seat].extend(
                    &mut step,
                    tokens,
                    rest.is_empty().into(),
                    asker.text.len(),
                    &mut self.pages,
                );
                if step.rows.len() == room {
                    lists.extend(self.run(std::mem::take(&mut step))?);
                }
            }
        }
        if !step.rows.is_empty() {
            lists.extend(self.run(step)?);
        }
        Ok(lists)
    }

    fn run(&mut self, mut step: Step) -> Result<Vec<Shortlist>> {
        let (vocabulary, more_rows) = (self.pipeline.model.vocabulary, step.rows.len() - step.runs.len());
        // The main model may have a few tokens more.
        step.tokens.iter_mut().for_each(|token| *token = (*token).min(vocabulary as u32 - 1));
        let mut pass = self.pipeline.run(Step { top: Some(2), ..step });
        if let Some(failure) = pass.failure {
            return Err(failure.error);
        }
        let (seconds, blend) = (pass.seconds.iter().sum::<f64>(), |old: Option<f64>, new: f64| {
            old.map_or(new, |old| old.midpoint(new.min(1.3 * old)))
        });
        match more_rows {
            0..=1 => self.pass_seconds = Some(blend(self.pass_seconds, seconds)),
            16.. => self.row_seconds = Some(blend(self.row_seconds, seconds / more_rows as f64)),
            _ => {}
        }
        Ok(shorten(&pass.step, pass.shortlists, &mut pass.values, vocabulary))
    }
}
