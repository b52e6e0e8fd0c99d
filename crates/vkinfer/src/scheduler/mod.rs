//! One replica's thread: gives jobs their sequences, keeps passes in flight, and hands out what comes back.
//! It owns indices and tokens. The stages own all the state that those refer to.

mod compose;
mod conveyor;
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

use conveyor::Conveyor;
use drafter::Drafter;
pub(crate) use pace::Pace;
use pages::Pages;
use sequence::Sequence;
use vkinfer_model::Capacity;

use crate::job::{Goal, Job};
use crate::pipeline::{Failure, Pass, Pipeline};
use crate::{EngineBuilder, Error, FinishReason, Result};

pub(crate) enum Mail {
    /// For which a seat is free.
    Job(Box<Job>),
    Returned(Box<Pass>),
    Close,
}

/// What a scheduler tells the fleet after each pass. Tokens are counted since the last report.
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

struct Seat {
    sequence: Sequence,
    active: Option<Active>,
    /// By the scheduler's clock. It tells a job from the seat's earlier ones, whose passes may still be in flight.
    admitted: u64,
}

/// A job's rows in a pass.
struct Rider {
    seat: usize,
    admitted: u64,
    rows: Range<usize>,
    positions: Range<usize>,
    /// Its rows end with these guesses, which `positions` leaves out and `picks` counts.
    draft: Vec<u32>,
    picks: usize,
    is_decoding: bool,
}

pub(crate) struct Scheduler {
    pipeline: Arc<Pipeline>,
    /// Only where there are several stations.
    conveyor: Option<Conveyor>,
    capacity: Capacity,
    seats: Vec<Seat>,
    pages: Pages,
    drafter: Option<Drafter>,
    /// The riders of each pass in flight, oldest first.
    flights: VecDeque<Vec<Rider>>,
    pace: Pace,
    tokens: Tokens,
    /// Their readers are told after the fleet, so that a reader's next request finds the seat free.
    ended: Vec<(Job, Result<FinishReason>)>,
    clock: u64,
    passes: u64,
}

impl Scheduler {
    pub fn new(pipeline: Arc<Pipeline>, settings: &EngineBuilder, own_mail: Sender<Mail>) -> Result<Scheduler> {
        let (plan, stations) = (&pipeline.plan, pipeline.stations());
        let (capacity, deliver) =
            (plan.layout.capacity, move |pass: Pass| drop(own_mail.send(Mail::Returned(pass.into()))));
        let seat =
            |index| Seat { sequence: Sequence::new(index, &pipeline.model, capacity), active: None, admitted: 0 };
        Ok(Scheduler {
            conveyor: (stations > 1)
                .then(|| Conveyor::start(&pipeline, deliver))
                .transpose()
                .map_err(Error::no_thread)?,
            capacity,
            seats: (0..capacity.sequences).map(seat).collect(),
            pages: Pages::of(plan),
            drafter: Drafter::new(&pipeline, settings),
            flights: VecDeque::new(),
            pace: Pace::planned(plan, stations),
            tokens: Tokens::default(),
            ended: Vec::new(),
            clock: 0,
            passes: 0,
            pipeline,
        })
    }

    /// Returns when it is closed, or with the failure that lost it a device. `on_loss` is told of that before any reader.
    pub fn serve(
        mut self,
        mail: &Receiver<Mail>,
        tell: impl Fn(Report),
        on_loss: impl Fn(&Failure),
    ) -> Option<Failure> {
        let mut returned = None;
        loop {
            let first = returned.take().map(Mail::Returned).or_else(|| mail.recv().ok())?;
            for letter in [first].into_iter().chain(mail.try_iter()) {
                match letter {
                    Mail::Job(job) => self.admit(*job),
                    Mail::Close => return None,
                    Mail::Returned(pass) => {
                        if let Some(failure) = self.deliver(*pass).filter(|failure| failure.lost.is_some()) {
                            on_loss(&failure);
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
        // Sharing a few tokens is no reason to destroy another chat's cache while an older one could go.
        let worth =
            |sequence: &Sequence| Some(sequence.reusable(reusable)).filter(|length| 2 * length >= sequence.len());
        let free = self.seats.iter_mut().enumerate().filter(|(_, seat)| seat.active.is_none());
        let seat = free.max_by_key(|(_, seat)| (worth(&seat.sequence), std::cmp::Reverse(seat.admitted)));
        // The context may have shrunk since the job was queued, with the loss of a device.
        let Some((index, seat)) = seat.filter(|_| job.tokens.len() <= self.capacity.context) else {
            let error = Error::too_long(job.tokens.len(), self.capacity.context);
            return self.ended.push((job, Err(error)));
        };
        seat.sequence.resume(reusable, &job.landmarks, &mut self.pages);
        if let (Some(drafter), Goal::Generate(_)) = (&mut self.drafter, &job.goal) {
            drafter.begin(index, &job.tokens);
        }
        job.completion.cached_tokens = seat.sequence.len();
        self.tokens.cached += seat.sequence.len() as u64;
        self.clock += 1;
        (seat.admitted, seat.active) = (self.clock, Some(Active { job, started: Instant::now(), last_served: 0 }));
    }

    fn end(&mut self, seat: usize, outcome: Result<FinishReason>) {
        let Seat { sequence, active, .. } = &mut self.seats[seat];
        if outcome.is_err() {
            // Its cache may hold NaNs, or lack what a failed pass should have written.
            sequence.resume(&[], &[], &mut self.pages);
            self.pages.forget_all();
        }
        sequence.end(&mut self.pages);
        self.ended.extend(active.take().map(|active| (active.job, outcome)));
    }

    /// Ends cancelled jobs, and tells the fleet and then the readers of all that have ended.
    fn settle(&mut self, tell: impl Fn(Report)) {
        for seat in 0..self.seats.len() {
            if self.seats[seat].active.as_ref().is_some_and(|active| active.job.is_cancelled()) {
                self.end(seat, Ok(FinishReason::Cancelled));
            }
        }
        self.ended.iter().for_each(|(job, _)| job.ticket.is_done.store(true, Relaxed));
        let kept: usize =
            self.seats.iter().filter(|seat| seat.active.is_none()).map(|seat| seat.sequence.page_count()).sum();
        tell(Report {
            pace: self.pace,
            pages_in_use: self.pages.held() - kept,
            tokens: std::mem::take(&mut self.tokens),
        });
        self.ended.drain(..).for_each(|(job, outcome)| job.finish(outcome));
    }

    /// Starts every pass that there is work and room for. A lone one runs here and now, since its hops then wake no thread.
    fn launch(&mut self) -> Option<Box<Pass>> {
        let first = self.compose()?;
        let more = Vec::from_iter(std::iter::from_fn(|| self.compose()));
        let Some(conveyor) = self.conveyor.as_ref().filter(|_| self.flights.len() > 1) else {
            return Some(self.pipeline.run(first).into());
        };
        [first].into_iter().chain(more).for_each(|step| conveyor.send(self.pipeline.begin(step)));
        None
    }
}
