//! Requests take turns at the slots, so that one with many jobs cannot hold up the others.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::job::{JobProgress, Request};

/// How many slots each request has.
pub(super) struct Shares(HashMap<*const Request, usize>);

impl Shares {
    pub fn of<'a>(running: impl Iterator<Item = &'a Arc<JobProgress>>) -> Shares {
        let mut shares = Shares(HashMap::new());
        running.for_each(|job| _ = shares.take_turn(job));
        shares
    }

    fn slots(&self, job: &JobProgress) -> usize {
        self.0.get(&Arc::as_ptr(&job.request)).copied().unwrap_or(0)
    }

    /// Counts a slot for a job, and returns its place in the queue: by the slots that its request has before it, and
    /// then by how long that has waited.
    pub fn take_turn(&mut self, job: &JobProgress) -> (usize, u64) {
        let slots = self.0.entry(Arc::as_ptr(&job.request)).or_default();
        *slots += 1;
        (*slots - 1, job.request.last_turn.load(Relaxed))
    }

    /// The running job that should give its slot to one of those waiting. That is the newest of the request with most
    /// slots, if it has two more than the other.
    pub fn displaced<'a>(
        &self,
        running: impl Iterator<Item = &'a Arc<JobProgress>>,
        waiting: impl Iterator<Item = &'a Arc<JobProgress>>,
    ) -> Option<&'a Arc<JobProgress>> {
        let richest = running.max_by_key(|job| self.slots(job)).filter(|job| self.slots(job) > 1)?;
        waiting.map(|job| self.slots(job)).min().filter(|least| least + 2 <= self.slots(richest)).map(|_| richest)
    }
}
