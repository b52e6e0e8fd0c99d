//! Hands a finished batch's results to its jobs.

use std::sync::atomic::Ordering::Relaxed;

use vkinfer_common::{Finished, Result};
use vkinfer_model::Logits;

use super::pages::common_prefix;
use super::{Active, Scheduled, Scheduler, Slot};
use crate::FinishReason;
use crate::answer::Addition;
use crate::job::{Event, Goal, Job};
use crate::sampling::check_finite;

impl Scheduler {
    pub(super) fn deliver(
        &mut self,
        Finished { batch, activations, logits, seconds, failure }: Finished,
    ) -> Result<()> {
        let scheduled = self.in_flight.pop_front().unwrap_or_default();
        failure.map_or(Ok(()), Err)?;
        self.pace.learn(batch.rows.len(), &seconds);
        if let Some(drafter) = self.drafter.as_mut().filter(|_| scheduled.iter().all(|entry| entry.is_decoding)) {
            drafter.learn_pass(batch.rows.len(), seconds.iter().sum());
        }
        let (hidden, mut logits) = (self.executor.profile().hidden, logits.into_iter());
        for entry in scheduled {
            let states = activations.get(entry.rows.start * hidden..entry.rows.end * hidden).unwrap_or_default();
            if let Some(outcome) = self.deliver_rows(&entry, states, logits.by_ref().take(entry.outputs).collect()) {
                self.end(entry.slot, outcome);
            }
        }
        Ok(())
    }

    /// Returns how the job has ended, if it has.
    fn deliver_rows(&mut self, entry: &Scheduled, states: &[f32], logits: Vec<Logits>) -> Option<Result<FinishReason>> {
        let Slot { sequence, active, admitted, .. } = &mut self.slots[entry.slot];
        let active = active.as_mut().filter(|_| *admitted == entry.admitted)?;
        let (before, guessed) = (active.job.tokens.len(), usize::from(entry.assumed.is_some()));
        active.job.completion.drafted_tokens += guessed + entry.draft.len();
        if entry.assumed.is_some_and(|token| active.job.tokens.get(entry.positions.start..) != Some(&[token])) {
            return None;
        }
        let outcome = active.take(entry, states, logits, self.capacity.context).transpose();
        let Job { tokens: text, completion, goal, .. } = &mut active.job;
        let accepted = common_prefix(&entry.draft, &text[before..]);
        completion.accepted_tokens += guessed + accepted;
        self.tokens.generated += (text.len() - before) as u64;
        if let (Some(drafter), Goal::Generate(_), true) = (&mut self.drafter, goal, active.is_running) {
            // Further rows in flight stay if they began with the token that has just come.
            if (entry.is_decoding || text.len() > before)
                && !sequence.tokens().get(before..).is_some_and(|rest| rest.starts_with(&text[before..]))
            {
                sequence.reject_drafts(&text[..before + accepted], &mut self.cache.pages);
            }
            let right_floats = (entry.positions.len() + accepted) * self.executor.profile().hidden;
            drafter.observe(
                entry.slot,
                sequence,
                entry.positions.start,
                states.get(..right_floats).unwrap_or_default(),
            );
            drafter.learn(entry.slot, &text[before..]);
        }
        outcome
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
            match (&mut self.job.goal, logits) {
                (Goal::Logits { from }, Logits::All(logits)) => {
                    check_finite(&logits)?;
                    *from += 1;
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
        let job = &mut self.job;
        let elapsed = job.started.map(|started| started.elapsed()).unwrap_or_default();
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
