//! What becomes of a replica that loses a device.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use super::Fleet;
use crate::generation::engine_stopped;
use crate::pipeline::{Failure, Pipeline};
use crate::scheduler::{Mail, Scheduler};
use crate::{Error, ErrorKind, Result, lock};

impl Fleet {
    /// The whole life of a replica's thread.
    pub(super) fn supervise(self: Arc<Fleet>, pipeline: Arc<Pipeline>, scheduler: Scheduler, mail: Receiver<Mail>) {
        let dismiss = |failure: &Failure| self.dismiss(&pipeline, &mail, &failure.error);
        let served =
            catch_unwind(AssertUnwindSafe(|| scheduler.serve(&mail, |report| self.hear(&pipeline, report), dismiss)));
        let failure = served.unwrap_or_else(|_| {
            let failure = Failure { error: engine_stopped(), lost: None };
            dismiss(&failure);
            Some(failure)
        });
        let Some(Failure { error, lost }) = failure else { return };
        // Its other devices are needed for the new plan.
        drop(pipeline);
        let _turn = lock(&self.recovery);
        if !lock(&self.state).is_closing {
            self.loader.note(format!("{error}; planning again on the devices that remain"));
        }
        let outcome = self.replan(lost);
        let mut state = lock(&self.state);
        state.losses.remove(0);
        let note = match outcome {
            Ok(()) => format!("the model now runs on {}", state.plan.summary()),
            Err(cause) => {
                let error = Error::new(ErrorKind::Device, format!("{error}, and nothing can take its place: {cause}"));
                state.failure = Some(error.clone()).filter(|_| state.replicas.is_empty() && state.losses.is_empty());
                error.to_string()
            }
        };
        state.dispatch();
        if !state.is_closing {
            drop(state);
            self.loader.note(note);
        }
    }

    /// Takes a replica out, and puts the jobs that it had not begun back in the queue.
    fn dismiss(&self, pipeline: &Arc<Pipeline>, mail: &Receiver<Mail>, error: &Error) {
        let mut state = lock(&self.state);
        state.replicas.retain(|replica| !Arc::ptr_eq(&replica.pipeline, pipeline));
        state.losses.push(error.clone());
        for letter in Vec::from_iter(mail.try_iter()).into_iter().rev() {
            if let Mail::Job(job) = letter {
                job.ticket.unread.store(job.tokens.len(), std::sync::atomic::Ordering::Relaxed);
                state.queue.push_front(*job);
            }
        }
    }

    fn replan(self: &Arc<Fleet>, lost: Option<usize>) -> Result<()> {
        if lock(&self.state).is_closing {
            return Err(engine_stopped());
        }
        let survivors = Vec::from_iter(self.pipelines().iter().map(|pipeline| pipeline.replica()));
        let (plan, pipelines) = self.loader.reopen(&self.plan(), lost, survivors)?;
        lock(&self.state).plan = Arc::new(plan);
        self.enlist(pipelines)
    }
}
