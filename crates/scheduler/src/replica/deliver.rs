//! Hands a finished batch's results to its jobs.

use std::sync::atomic::Ordering::Relaxed;

use vkinfer_common::{Error, Finished, Result};
use vkinfer_model::Logits;

use super::{Active, Scheduled, Scheduler};
use crate::FinishReason;
use crate::answer::Addition;
use crate::job::{Event, Goal};
use crate::sampling::check_finite;

impl Scheduler {
    /// A failure ends every job, since the passes behind this one built on it.
    pub(super) fn deliver(
        &mut self,
        Finished { batch, activations, logits, seconds, failure }: Finished,
    ) -> Option<Error> {
        let scheduled = self.in_flight.pop_front()?;
        if let Some(failure) = failure {
            (0..self.slots.len()).for_each(|slot| self.end(slot, Err(failure.clone())));
            return Some(failure);
        }
        self.pace.learn(batch.rows.len(), &seconds);
        if let Some(drafter) = self.drafter.as_mut().filter(|_| scheduled.iter().all(|entry| entry.is_decoding)) {
            drafter.learn_pass(batch.rows.len(), seconds.iter().sum());
        }
        let (hidden, mut logits) = (self.executor.profile().hidden, logits.into_iter());
        for entry in scheduled {
            let (rows, slot) = (Vec::from_iter(logits.by_ref().take(entry.outputs)), &mut self.slots[entry.slot]);
            let Some(active) = slot.active.as_mut().filter(|_| slot.admitted == entry.admitted) else { continue };
            let states = activations.get(entry.rows.start * hidden..entry.rows.end * hidden).unwrap_or_default();
            let before = active.job.tokens.len();
            let outcome = active.take(&entry, states, rows, self.capacity.context);
            self.tokens.generated += (active.job.tokens.len() - before) as u64;
            let (text, completion) = (&active.job.tokens, &mut active.job.completion);
            self.drafter.iter_mut().for_each(|drafter| drafter.learn(entry.slot, &text[before..]));
            if !entry.draft.is_empty() {
                let accepted =
                    entry.draft.iter().zip(&text[before..]).take_while(|(drafted, token)| drafted == token).count();
                completion.drafted_tokens += entry.draft.len();
                completion.accepted_tokens += accepted;
                slot.sequence.rewind(&text[..before + accepted], &mut self.pages);
            }
            if let Some(outcome) = outcome.transpose() {
                self.end(entry.slot, outcome);
            }
        }
        None
    }
}

impl Active {
    /// Returns why the job has ended, if it has.
    fn take(
        &mut self,
        entry: &Scheduled,
        states: &[f32],
        logits: Vec<Logits>,
        context: usize,
    ) -> Result<Option<FinishReason>> {
        let is_last = entry.positions.end == self.job.tokens.len();
        if let Goal::Embed(pooling) = &mut self.job.goal {
            pooling.add(entry.positions.start, states);
            if is_last {
                let vector = pooling.vector()?;
                self.job.send(Event::Values(vector));
            }
        }
        for (index, logits) in logits.into_iter().enumerate() {
            match (&self.job.goal, logits) {
                (Goal::Logits { .. }, Logits::All(logits)) => {
                    check_finite(&logits)?;
                    self.job.send(Event::Values(logits));
                }
                (_, logits) => {
                    let end = self.answer(logits, context)?;
                    // The next position's logits hold only if the draft token before it was right.
                    if end.is_some() || entry.draft.get(index) != self.job.tokens.last() {
                        return Ok(end);
                    }
                }
            }
        }
        Ok(is_last.then_some(FinishReason::Stop))
    }

    fn answer(&mut self, logits: Logits, context: usize) -> Result<Option<FinishReason>> {
        let (job, elapsed) = (&mut self.job, self.started.elapsed());
        let Goal::Generate(answer) = &mut job.goal else { return Ok(None) };
        let (Addition { token, piece, end }, completion) = (answer.extend(logits, &job.tokens)?, &mut job.completion);
        completion.decoded = completion.tokens.len();
        match completion.decoded {
            0 => completion.prefill_time = elapsed,
            _ => completion.decode_time = elapsed - completion.prefill_time,
        }
        completion.tokens.extend(token);
        job.tokens.extend(token);
        job.progress.produced.store(completion.tokens.len(), Relaxed);
        job.emit(piece);
        Ok(end.or((job.tokens.len() > context).then_some(FinishReason::ContextFull)))
    }
}
