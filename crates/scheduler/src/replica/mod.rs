//! One replica's thread: gives jobs their sequences, keeps passes in flight, and hands out what comes back.
//! It owns indices and tokens. The stages own all the state that those refer to.

mod compose;
mod deliver;
mod drafter;
mod pace;
mod pages;
mod sequence;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

use drafter::Drafter;
pub use drafter::{Drafting, MAX_DRAFT_TOKENS};
pub(crate) use pace::Pace;
use pages::Pages;
use sequence::Sequence;
use vkinfer_common::{Error, Executor, Finished, MakeError, Reporter, Result};
use vkinfer_model::Capacity;

use crate::FinishReason;
use crate::job::{Goal, Job};

pub(crate) enum Notice {
    /// A job for which a slot is free.
    Job(Box<Job>),
    Returned(Box<Finished>),
    Close,
}

/// What a scheduler tells the router after each pass. Tokens are counted since the last report.
#[derive(Clone, Copy)]
pub(crate) struct Report {
    pub pace: Pace,
    pub pages_in_use: usize,
    pub tokens: Tokens,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tokens {
    pub read: u64,
    pub cached: u64,
    pub generated: u64,
}

struct Active {
    job: Job,
    started: Instant,
    /// By the scheduler's clock.
    last_served: u64,
}

struct Slot {
    sequence: Sequence,
    active: Option<Active>,
    /// By the scheduler's clock. It tells a job from the slot's earlier ones, whose passes may still be in flight.
    admitted: u64,
}

/// A job's rows in a pass.
struct Scheduled {
    slot: usize,
    admitted: u64,
    rows: Range<usize>,
    positions: Range<usize>,
    /// Its rows end with these draft tokens, which `positions` leaves out and `outputs` counts.
    draft: Vec<u32>,
    outputs: usize,
    is_decoding: bool,
}

pub(crate) struct Scheduler {
    executor: Arc<dyn Executor>,
    /// Sends to itself, for the batches that come back from other threads.
    sender: Sender<Notice>,
    capacity: Capacity,
    slots: Vec<Slot>,
    pages: Pages,
    drafter: Option<Drafter>,
    /// What was scheduled in each batch in flight, oldest first.
    in_flight: VecDeque<Vec<Scheduled>>,
    pace: Pace,
    tokens: Tokens,
    /// Their readers are told after the router, so that a reader's next request finds the slot free.
    ended: Vec<(Job, Result<FinishReason>)>,
    clock: u64,
    passes: u64,
}

impl Scheduler {
    pub fn new(
        executor: Arc<dyn Executor>,
        drafting: Drafting,
        reporter: &Reporter,
        sender: Sender<Notice>,
    ) -> Scheduler {
        let (profile, capacity) = (executor.profile(), executor.profile().capacity);
        let slot = |index| Slot { sequence: Sequence::new(index, profile.state, capacity), active: None, admitted: 0 };
        Scheduler {
            sender,
            capacity,
            slots: (0..capacity.sequences).map(slot).collect(),
            pages: Pages::of(profile),
            drafter: Drafter::new(&*executor, drafting, reporter),
            in_flight: VecDeque::new(),
            pace: Pace::planned(profile),
            tokens: Tokens::default(),
            ended: Vec::new(),
            clock: 0,
            passes: 0,
            executor,
        }
    }

    /// Returns when it is closed, or with the executor's failure. `on_failure` is told of that before any reader.
    pub fn serve(
        mut self,
        inbox: &Receiver<Notice>,
        tell: impl Fn(Report),
        on_failure: impl Fn(&Error),
    ) -> Option<Error> {
        let mut returned = None;
        loop {
            let first = returned.take().map(Notice::Returned).or_else(|| inbox.recv().ok())?;
            for notice in [first].into_iter().chain(inbox.try_iter()) {
                match notice {
                    Notice::Job(job) => self.admit(*job),
                    Notice::Close => return None,
                    Notice::Returned(pass) => {
                        if let Some(failure) = self.deliver(*pass) {
                            on_failure(&failure);
                            self.settle(&tell);
                            return Some(failure);
                        }
                    }
                }
                self.settle(&tell);
            }
            returned = self.launch();
        }
    }

    fn admit(&mut self, mut job: Job) {
        let reusable = &job.tokens[..job.first_needed()];
        // Sharing a few tokens is no reason to destroy another chat's KV cache while an older one could go.
        let worth =
            |sequence: &Sequence| Some(sequence.reusable(reusable)).filter(|length| 2 * length >= sequence.len());
        let free = self.slots.iter_mut().enumerate().filter(|(_, slot)| slot.active.is_none());
        let slot = free.max_by_key(|(_, slot)| (worth(&slot.sequence), std::cmp::Reverse(slot.admitted)));
        // The context may have shrunk since the job was queued, with the loss of a device.
        let Some((index, slot)) = slot.filter(|_| job.tokens.len() <= self.capacity.context) else {
            let error = Error::too_long(job.tokens.len(), self.capacity.context);
            return self.ended.push((job, Err(error)));
        };
        slot.sequence.resume(reusable, &job.landmarks, &mut self.pages);
        if let (Some(drafter), Goal::Generate(_)) = (&mut self.drafter, &job.goal) {
            drafter.begin(index, &job.tokens);
        }
        job.completion.cached_tokens = slot.sequence.len();
        self.tokens.cached += slot.sequence.len() as u64;
        tracing::debug!(slot = index, prompt = job.tokens.len(), cached = slot.sequence.len(), "request started");
        self.clock += 1;
        (slot.admitted, slot.active) = (self.clock, Some(Active { job, started: Instant::now(), last_served: 0 }));
    }

    fn end(&mut self, slot: usize, outcome: Result<FinishReason>) {
        let Slot { sequence, active, .. } = &mut self.slots[slot];
        if outcome.is_err() {
            // Its KV cache may hold NaNs, or lack what a failed pass should have written.
            sequence.resume(&[], &[], &mut self.pages);
            self.pages.forget_all();
        }
        sequence.end(&mut self.pages);
        if let Some(Active { job, .. }) = active {
            tracing::debug!(slot = slot, generated = job.completion.tokens.len(), ?outcome, "request ended");
        }
        self.ended.extend(active.take().map(|active| (active.job, outcome)));
    }

    /// Ends cancelled jobs, and tells the router and then the readers of all that have ended.
    fn settle(&mut self, tell: impl Fn(Report)) {
        for slot in 0..self.slots.len() {
            if self.slots[slot].active.as_ref().is_some_and(|active| active.job.is_cancelled()) {
                self.end(slot, Ok(FinishReason::Cancelled));
            }
        }
        self.ended.iter().for_each(|(job, _)| job.progress.is_done.store(true, Relaxed));
        let kept: usize =
            self.slots.iter().filter(|slot| slot.active.is_none()).map(|slot| slot.sequence.page_count()).sum();
        tell(Report {
            pace: self.pace,
            pages_in_use: self.pages.held() - kept,
            tokens: std::mem::take(&mut self.tokens),
        });
        self.ended.drain(..).for_each(|(job, outcome)| job.finish(outcome));
    }

    /// Starts every pass that there is work and room for. A lone one runs on this thread, so that no other has to wake.
    fn launch(&mut self) -> Option<Box<Finished>> {
        let first = self.compose()?;
        let more = Vec::from_iter(std::iter::from_fn(|| self.compose()));
        if self.in_flight.len() == 1 {
            return Some(self.executor.run(first).into());
        }
        for batch in [first].into_iter().chain(more) {
            let sender = self.sender.clone();
            self.executor
                .enqueue(batch, Box::new(move |finished| drop(sender.send(Notice::Returned(finished.into())))));
        }
        None
    }
}
