//! Hands out what a pass brought back.

use std::sync::atomic::Ordering::Relaxed;

use super::{Active, Rider, Scheduler};
use crate::answer::{Addition, Scores};
use crate::job::{Event, Goal};
use crate::pipeline::{Failure, Pass};
use crate::sampling::check_finite;
use crate::{FinishReason, Result};

impl Scheduler {
    /// A failure ends every job, since the passes behind this one built on it.
    pub(super) fn deliver(&mut self, Pass { step, mut values, shortlists, seconds, failure }: Pass) -> Option<Failure> {
        let riders = self.flights.pop_front()?;
        if let Some(failure) = failure {
            (0..self.seats.len()).for_each(|seat| self.end(seat, Err(failure.error.clone())));
            return Some(failure);
        }
        self.pace.learn(step.rows.len(), &seconds);
        if let Some(drafter) = self.drafter.as_mut().filter(|_| riders.iter().all(|rider| rider.is_decoding)) {
            drafter.learn_pass(step.rows.len(), seconds.iter().sum());
        }
        let (hidden, vocabulary) = (self.pipeline.model.hidden, self.pipeline.model.vocabulary);
        let (states, logits) = values.split_at_mut(if step.keeps_states { step.rows.len() * hidden } else { 0 });
        let mut scores =
            logits.chunks_mut(vocabulary).map(Scores::All).chain(shortlists.into_iter().map(Scores::Largest));
        for rider in riders {
            let (own, seat) = (Vec::from_iter(scores.by_ref().take(rider.picks)), &mut self.seats[rider.seat]);
            let Some(active) = seat.active.as_mut().filter(|_| seat.admitted == rider.admitted) else { continue };
            let states = states.get(rider.rows.start * hidden..rider.rows.end * hidden).unwrap_or_default();
            let before = active.job.tokens.len();
            let outcome = active.take(&rider, states, own, self.capacity.context);
            self.tokens.generated += (active.job.tokens.len() - before) as u64;
            let (text, completion) = (&active.job.tokens, &mut active.job.completion);
            self.drafter.iter_mut().for_each(|drafter| drafter.learn(rider.seat, &text[before..]));
            if !rider.draft.is_empty() {
                let accepted =
                    rider.draft.iter().zip(&text[before..]).take_while(|(guess, token)| guess == token).count();
                completion.drafted_tokens += rider.draft.len();
                completion.accepted_tokens += accepted;
                seat.sequence.rewind(&text[..before + accepted], &mut self.pages);
            }
            if let Some(outcome) = outcome.transpose() {
                self.end(rider.seat, outcome);
            }
        }
        None
    }
}

impl Active {
    /// Returns why the job has ended, if it has.
    fn take(
        &mut self,
        rider: &Rider,
        states: &[f32],
        scores: Vec<Scores>,
        context: usize,
    ) -> Result<Option<FinishReason>> {
        let is_last = rider.positions.end == self.job.tokens.len();
        if let Goal::Embed(pooling) = &mut self.job.goal {
            pooling.add(rider.positions.start, states);
            if is_last {
                let vector = pooling.vector()?;
                self.job.send(Event::Values(vector));
            }
        }
        for (index, scores) in scores.into_iter().enumerate() {
            match (&self.job.goal, scores) {
                (Goal::Logits { .. }, Scores::All(logits)) => {
                    check_finite(logits)?;
                    self.job.send(Event::Values(logits.into()));
                }
                (_, scores) => {
                    let end = self.answer(scores, context)?;
                    // The next position's scores hold only if the guess before it was right.
                    if end.is_some() || rider.draft.get(index) != self.job.tokens.last() {
                        return Ok(end);
                    }
                }
            }
        }
        Ok(is_last.then_some(FinishReason::Stop))
    }

    fn answer(&mut self, scores: Scores, context: usize) -> Result<Option<FinishReason>> {
        let (job, elapsed) = (&mut self.job, self.started.elapsed());
        let Goal::Generate(answer) = &mut job.goal else { return Ok(None) };
        let (Addition { token, piece, end }, completion) = (answer.extend(scores, &job.tokens)?, &mut job.completion);
        completion.decoded = completion.tokens.len();
        match completion.decoded {
            0 => completion.prefill_time = elapsed,
            _ => completion.decode_time = elapsed - completion.prefill_time,
        }
        completion.tokens.extend(token);
        job.tokens.extend(token);
        job.ticket.produced.store(completion.tokens.len(), Relaxed);
        job.emit(piece);
        Ok(end.or((job.tokens.len() > context).then_some(FinishReason::ContextFull)))
    }
}
