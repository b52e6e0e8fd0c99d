//! A model's replicas, behind one queue.

mod dispatch;
mod recovery;
mod status;
mod turns;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use dispatch::{Outlook, Work};
use parking_lot::Mutex;
pub use recovery::{Recovered, Recovery};
pub use status::{Health, Status};
use turns::Shares;
use vkinfer_common::{Error, Executor, MakeError, Reporter, Result};
use vkinfer_model::{Capacity, PAGE_TOKENS};

use crate::FinishReason;
use crate::job::{Job, JobProgress};
use crate::prompt_cache::PromptCache;
use crate::replica::{Drafting, Notice, Pace, Report, Scheduler, Tokens};

/// The length that an answer is expected to have, until some have been seen.
const INITIAL_ANSWER_TOKENS: f64 = 256.0;
/// For each slot of a replica, this many of its latest prompts are taken to be cached there.
const REMEMBERED_PROMPTS: usize = 4;

/// Closes its router when it is dropped.
pub(crate) struct Running {
    pub router: Arc<Router>,
}

pub(crate) struct Router {
    state: Mutex<State>,
    /// Held while planning again.
    recovery: Mutex<Recovery>,
    prompt_cache: Arc<PromptCache>,
    drafting: Drafting,
    reporter: Reporter,
}

struct State {
    capacity: Capacity,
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
    clock: u64,
}

struct Replica {
    executor: Arc<dyn Executor>,
    sender: Sender<Notice>,
    jobs: Vec<Arc<JobProgress>>,
    /// [`Job::fingerprints`], newest last.
    prompts: VecDeque<Arc<[u64]>>,
    planned_pace: Pace,
    pace: Pace,
    pages_in_use: usize,
    /// Of its jobs, those that wait for pages.
    waiting: usize,
}

impl Running {
    /// There is at least one executor.
    pub fn start(
        executors: Vec<Arc<dyn Executor>>,
        recovery: Recovery,
        prompt_cache: PromptCache,
        drafting: Drafting,
        reporter: Reporter,
    ) -> Result<Running> {
        let state = State {
            capacity: executors[0].profile().capacity,
            replicas: Vec::new(),
            queue: VecDeque::new(),
            threads: Vec::new(),
            losses: Vec::new(),
            failure: None,
            is_closing: false,
            typical_answer: INITIAL_ANSWER_TOKENS,
            tokens: Tokens::default(),
            clock: 0,
        };
        let router = Arc::new(Router {
            state: state.into(),
            recovery: recovery.into(),
            prompt_cache: prompt_cache.into(),
            drafting,
            reporter,
        });
        let running = Running { router };
        running.router.enlist(executors).map(|()| running)
    }
}

impl Drop for Running {
    /// Waits, so that the memory is free for whatever is loaded next.
    fn drop(&mut self) {
        self.router.close();
    }
}

impl std::fmt::Debug for Running {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Running").field("capacity", &self.router.capacity()).finish_non_exhaustive()
    }
}

impl Router {
    /// Starts a scheduler for each.
    fn enlist(self: &Arc<Router>, executors: Vec<Arc<dyn Executor>>) -> Result<()> {
        let mut state = self.state.lock();
        for executor in if state.is_closing { Vec::new() } else { executors } {
            let ((sender, inbox), router, supervised) = (channel(), self.clone(), executor.clone());
            let scheduler = Scheduler::new(
                executor.clone(),
                self.prompt_cache.clone(),
                self.drafting,
                &self.reporter,
                sender.clone(),
            );
            let thread = std::thread::Builder::new().name("vkinfer".into());
            let thread = thread.spawn(move || router.supervise(supervised, scheduler, inbox));
            state.threads.push(thread.map_err(Error::no_thread)?);
            state.capacity = executor.profile().capacity;
            let (pace, (jobs, prompts)) = (Pace::planned(executor.profile()), Default::default());
            state.replicas.push(Replica {
                executor,
                sender,
                jobs,
                prompts,
                planned_pace: pace,
                pace,
                pages_in_use: 0,
                waiting: 0,
            });
        }
        Ok(())
    }

    /// Of each replica. It can shrink when a device is lost.
    pub fn capacity(&self) -> Capacity {
        self.state.lock().capacity
    }

    pub fn submit(&self, job: Job) {
        let mut state = self.state.lock();
        state.clock += 1;
        _ = job.progress.request.last_turn.compare_exchange(0, state.clock, Relaxed, Relaxed);
        state.queue.push_back(job);
        state.dispatch();
    }

    fn hear(&self, from: &Arc<dyn Executor>, Report { pace, pages_in_use, waiting, tokens, yielded }: Report) {
        let state = &mut *self.state.lock();
        state.tokens.read += tokens.read;
        state.tokens.cached += tokens.cached;
        state.tokens.generated += tokens.generated;
        if let Some(replica) = state.replicas.iter_mut().find(|replica| Arc::ptr_eq(&replica.executor, from)) {
            (replica.pace, replica.pages_in_use, replica.waiting) = (pace, pages_in_use, waiting);
            replica.jobs.retain(|job| !yielded.iter().any(|yielded| Arc::ptr_eq(&yielded.progress, job)));
            for job in replica.jobs.extract_if(.., |job| job.is_done.load(Relaxed)) {
                state.clock += 1;
                job.request.last_turn.store(state.clock, Relaxed);
                if !job.reaches_limit && !job.is_cancelled.load(Relaxed) {
                    state.typical_answer += (job.produced.load(Relaxed) as f64 - state.typical_answer) / 16.0;
                }
            }
        }
        yielded.into_iter().for_each(|job| state.requeue(job));
        state.dispatch();
    }

    /// Returns once every device has been closed.
    fn close(&self) {
        let mut state = self.state.lock();
        state.is_closing = true;
        state.replicas.drain(..).for_each(|replica| drop(replica.sender.send(Notice::Close)));
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        // A panic there has already reached every request as an error.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

impl State {
    /// An answer that has outrun the typical one is expected to go on for half as long again.
    fn work(&self, job: &JobProgress) -> Work {
        let (produced, limit) = (job.produced.load(Relaxed) as f64, job.limit as f64);
        let length = if job.reaches_limit { limit } else { self.typical_answer.max(1.5 * produced).min(limit) };
        Work { unread: job.unread.load(Relaxed), unwritten: length - produced }
    }

    /// For a job that has had a slot.
    fn requeue(&mut self, job: Job) {
        job.progress.must_yield.store(false, Relaxed);
        job.progress.unread.store(job.tokens.len(), Relaxed);
        self.queue.push_front(job);
    }

    fn running(&self) -> impl Iterator<Item = &Arc<JobProgress>> {
        self.replicas.iter().flat_map(|replica| &replica.jobs)
    }

    /// Starts the queued jobs that are best started now.
    fn dispatch(&mut self) {
        let (slots, mut outlooks) = (self.capacity.sequences, None);
        if self.queue.len() > 1 && self.replicas.iter().any(|replica| replica.jobs.len() < slots) {
            let mut shares = Shares::of(self.running());
            let mut turns = Vec::from_iter(self.queue.drain(..).map(|job| (shares.take_turn(&job.progress), job)));
            turns.sort_by_key(|(turn, _)| *turn);
            self.queue.extend(turns.into_iter().map(|(_, job)| job));
        }
        for job in std::mem::take(&mut self.queue) {
            if let Some(error) = &self.failure {
                job.fail(error);
            } else if job.is_cancelled() {
                job.finish(Ok(FinishReason::Cancelled));
            } else if self.replicas.iter().all(|replica| replica.jobs.len() >= slots) {
                self.queue.push_back(job);
            } else {
                let work = self.work(&job.progress);
                let on = |replica: usize| Work { unread: work.unread - self.replicas[replica].cached(&job), ..work };
                match dispatch::book(outlooks.get_or_insert_with(|| self.outlooks(slots)), on) {
                    Some(replica) => self.replicas[replica].start(job, slots),
                    None => self.queue.push_back(job),
                }
            }
        }
        let is_full = self.replicas.iter().all(|replica| replica.jobs.len() >= slots);
        if is_full && !self.queue.is_empty() && !self.running().any(|job| job.must_yield.load(Relaxed)) {
            let waiting = self.queue.iter().map(|job| &job.progress);
            Shares::of(self.running())
                .displaced(self.running(), waiting)
                .inspect(|job| job.must_yield.store(true, Relaxed));
        }
    }

    /// What was learnt under one load misleads under none, so an idle router goes by its plan.
    fn outlooks(&self, slots: usize) -> Vec<Outlook> {
        let is_idle = self.replicas.iter().all(|replica| replica.jobs.is_empty());
        let outlook = |replica: &Replica| {
            let running = Vec::from_iter(replica.jobs.iter().map(|job| self.work(job)));
            Outlook::new(if is_idle { replica.planned_pace } else { replica.pace }, slots, &running)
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

    fn start(&mut self, job: Job, slots: usize) {
        job.progress.unread.fetch_sub(self.cached(&job), Relaxed);
        self.prompts.retain(|prompt| !job.fingerprints.starts_with(prompt));
        self.prompts.push_back(job.fingerprints.clone());
        self.prompts.drain(..self.prompts.len().saturating_sub(REMEMBERED_PROMPTS * slots));
        self.jobs.push(job.progress.clone());
        // Its scheduler's thread leaves the router before it stops listening.
        let _ = self.sender.send(Notice::Job(job.into()));
    }
}
