//! What becomes of a replica whose executor fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use vkinfer_common::{Error, ErrorKind, Executor, MakeError, Result};

use super::Router;
use crate::job::Job;
use crate::replica::{Notice, Scheduler};

/// Loads what can take the place of an executor that has failed. It is called once for each, after that was dropped.
pub type Recovery = Box<dyn FnMut() -> Result<Recovered> + Send>;

pub struct Recovered {
    /// There may be none, if other replicas still work.
    pub executors: Vec<Arc<dyn Executor>>,
    /// Where the model now runs, for people.
    pub summary: String,
}

impl Router {
    /// The whole life of a replica's thread.
    pub(super) fn supervise(
        self: Arc<Router>,
        executor: Arc<dyn Executor>,
        scheduler: Scheduler,
        inbox: Receiver<Notice>,
    ) {
        let dismiss = |error: &Error, unstarted| self.dismiss(&executor, &inbox, error, unstarted);
        let served =
            catch_unwind(AssertUnwindSafe(|| scheduler.serve(&inbox, |report| self.hear(&executor, report), dismiss)));
        let Some(error) =
            served.unwrap_or_else(|_| Some(Error::engine_stopped()).inspect(|error| dismiss(error, Vec::new())))
        else {
            return;
        };
        // Its other devices are needed for the new plan.
        drop(executor);
        let mut recover = self.recovery.lock();
        if self.state.lock().is_closing {
            return;
        }
        if error != Error::file_changed() {
            self.reporter.note(format!("{error}; planning again"));
        }
        let outcome = recover().and_then(|Recovered { executors, summary }| self.enlist(executors).map(|()| summary));
        let mut state = self.state.lock();
        state.losses.remove(0);
        let note = match outcome {
            Ok(summary) => {
                state.failure = None;
                format!("the model now runs on {summary}")
            }
            Err(cause) => {
                let both = Error::new(ErrorKind::Device, format!("{error}, and nothing can take its place: {cause}"));
                let error = if cause == error { cause } else { both };
                state.failure = Some(error.clone()).filter(|_| state.replicas.is_empty() && state.losses.is_empty());
                error.to_string()
            }
        };
        state.dispatch();
        if !state.is_closing {
            drop(state);
            self.reporter.note(note);
        }
    }

    /// Takes a replica out, and puts the jobs that it had not begun back in the queue.
    fn dismiss(&self, executor: &Arc<dyn Executor>, inbox: &Receiver<Notice>, error: &Error, mut unstarted: Vec<Job>) {
        let mut state = self.state.lock();
        state.replicas.retain(|replica| !Arc::ptr_eq(&replica.executor, executor));
        state.losses.push(error.clone());
        unstarted.extend(
            inbox.try_iter().filter_map(|notice| if let Notice::Job(job) = notice { Some(*job) } else { None }),
        );
        unstarted.into_iter().rev().for_each(|job| state.requeue(job));
    }
}
