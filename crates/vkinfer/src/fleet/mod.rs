//! A model's replicas, behind one queue.

mod dispatch;
mod recovery;
mod status;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use dispatch::{Outlook, Work};
pub use status::{Health, Status};
use vkinfer_model::PAGE_TOKENS;

use crate::job::{Job, Ticket};
use crate::load::Loader;
use crate::pipeline::Pipeline;
use crate::scheduler::{Mail, Pace, Report, Scheduler, Tokens};
use crate::{Error, FinishReason, Plan, Result, lock};

/// The length that an answer is expected to have, until some have been seen.
const FIRST_GUESS: f64 = 256.0;
/// For each seat of a replica, this many of its latest prompts are taken to be cached there.
const REMEMBERED_PROMPTS: usize = 4;

pub(crate) struct Fleet {
    pub loader: Loader,
    state: Mutex<State>,
    /// Held while planning again.
    recovery: Mutex<()>,
}

struct State {
    plan: Arc<Plan>,
    replicas: Vec<Replica>,
    queue: VecDeque<Job>,
    threads: Vec<JoinHandle<()>>,
    /// Why each replica that is being planned again was lost.
    losses: Vec<Error>,
    /// Why nothing runs any more.
    failure: Option<Error>,
    is_closing: bool,
    typical_answer: f64,
    tokens: Tokens,
}

struct Replica {
    pipeline: Arc<Pipeline>,
    mail: Sender<Mail>,
    tickets: Vec<Arc<Ticket>>,
    /// [`Job::fingerprints`], newest last.
    prompts: VecDeque<Arc<[u64]>>,
    planned_pace: Pace,
    pace: Pace,
    pages_in_use: usize,
}

impl Fleet {
    pub fn new(loader: Loader, plan: Plan) -> Arc<Fleet> {
        let state = State {
            plan: Arc::new(plan),
            replicas: Vec::new(),
            queue: VecDeque::new(),
            threads: Vec::new(),
            losses: Vec::new(),
            failure: None,
            is_closing: false,
            typical_answer: FIRST_GUESS,
            tokens: Tokens::default(),
        };
        Arc::new(Fleet { loader, state: Mutex::new(state), recovery: Mutex::new(()) })
    }

    /// Starts a scheduler for each pipeline.
    pub fn enlist(self: &Arc<Fleet>, pipelines: Vec<Pipeline>) -> Result<()> {
        let mut state = lock(&self.state);
        for pipeline in pipelines.into_iter().filter(|_| !state.is_closing).map(Arc::new).collect::<Vec<_>>() {
            let ((mail, inbox), fleet, own) = (channel(), self.clone(), pipeline.clone());
            let (scheduler, pace) = (
                Scheduler::new(pipeline.clone(), &self.loader.settings, mail.clone())?,
                Pace::planned(&own.plan, own.stations()),
            );
            let thread = std::thread::Builder::new()
                .name("vkinfer".into())
                .spawn(move || fleet.supervise(own, scheduler, inbox));
            state.threads.push(thread.map_err(Error::no_thread)?);
            let (tickets, prompts) = Default::default();
            state.replicas.push(Replica {
                pipeline,
                mail,
                tickets,
                prompts,
                planned_pace: pace,
                pace,
                pages_in_use: 0,
            });
        }
        Ok(())
    }

    pub fn plan(&self) -> Arc<Plan> {
        lock(&self.state).plan.clone()
    }

    pub fn pipelines(&self) -> Vec<Arc<Pipeline>> {
        lock(&self.state).replicas.iter().map(|replica| replica.pipeline.clone()).collect()
    }

    pub fn submit(&self, job: Job) {
        let mut state = lock(&self.state);
        state.queue.push_back(job);
        state.dispatch();
    }

    fn hear(&self, from: &Arc<Pipeline>, Report { pace, pages_in_use, tokens }: Report) {
        let state = &mut *lock(&self.state);
        state.tokens.read += tokens.read;
        state.tokens.cached += tokens.cached;
        state.tokens.generated += tokens.generated;
        if let Some(replica) = state.replicas.iter_mut().find(|replica| Arc::ptr_eq(&replica.pipeline, from)) {
            (replica.pace, replica.pages_in_use) = (pace, pages_in_use);
            let done = replica.tickets.extract_if(.., |ticket| ticket.is_done.load(Relaxed));
            for ticket in done.filter(|ticket| !ticket.reaches_limit && !ticket.is_cancelled.load(Relaxed)) {
                state.typical_answer += (ticket.produced.load(Relaxed) as f64 - state.typical_answer) / 16.0;
            }
        }
        state.dispatch();
    }

    /// Returns once every device has been closed.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closing = true;
        state.replicas.drain(..).for_each(|replica| drop(replica.mail.send(Mail::Close)));
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        // A panic there has already reached every request as an error.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

impl State {
    /// An answer that has outrun the typical one is expected to go on for half as long again.
    fn work(&self, ticket: &Ticket) -> Work {
        let (produced, limit) = (ticket.produced.load(Relaxed) as f64, ticket.limit as f64);
        let length = if ticket.reaches_limit { limit } else { self.typical_answer.max(1.5 * produced).min(limit) };
        Work { unread: ticket.unread.load(Relaxed), unwritten: length - produced }
    }

    /// Starts the queued jobs that are best started now.
    fn dispatch(&mut self) {
        let (seats, mut outlooks) = (self.plan.parallel(), None);
        for job in std::mem::take(&mut self.queue) {
            if let Some(error) = &self.failure {
                job.fail(error);
            } else if job.is_cancelled() {
                job.finish(Ok(FinishReason::Cancelled));
            } else if self.replicas.iter().all(|replica| replica.tickets.len() >= seats) {
                self.queue.push_back(job);
            } else {
                let work = self.work(&job.ticket);
                let on = |replica: usize| Work { unread: work.unread - self.replicas[replica].cached(&job), ..work };
                match dispatch::book(outlooks.get_or_insert_with(|| self.outlooks(seats)), on) {
                    Some(replica) => self.replicas[replica].start(job, seats),
                    None => self.queue.push_back(job),
                }
            }
        }
    }

    /// What was learnt under one load misleads under none, so an idle fleet goes by its plan.
    fn outlooks(&self, seats: usize) -> Vec<Outlook> {
        let is_idle = self.replicas.iter().all(|replica| replica.tickets.is_empty());
        let outlook = |replica: &Replica| {
            let running = Vec::from_iter(replica.tickets.iter().map(|ticket| self.work(ticket)));
            Outlook::new(if is_idle { replica.planned_pace } else { replica.pace }, seats, &running)
        };
        self.replicas.iter().map(outlook).collect()
    }
}

impl Replica {
    /// The tokens of a prompt that it has probably kept.
    fn cached(&self, job: &Job) -> usize {
        let shared = |prompt: &Arc<[u64]>| prompt.iter().zip(&*job.fingerprints).take_while(|(a, b)| a == b).count();
        PAGE_TOKENS * self.prompts.iter().map(shared).max().unwrap_or(0)
    }

    fn start(&mut self, job: Job, seats: usize) {
        job.ticket.unread.fetch_sub(self.cached(&job), Relaxed);
        self.prompts.retain(|prompt| !job.fingerprints.starts_with(prompt));
        self.prompts.push_back(job.fingerprints.clone());
        self.prompts.drain(..self.prompts.len().saturating_sub(REMEMBERED_PROMPTS * seats));
        self.tickets.push(job.ticket.clone());
        // Its scheduler's thread leaves the fleet before it stops listening.
        let _ = self.mail.send(Mail::Job(job.into()));
    }
}
