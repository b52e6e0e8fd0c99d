//! The engine's thread: gives requests their sequences, builds steps from them, and hands out the logits.
//! It owns indices and tokens. The stages own all the state that those refer to.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use vkinfer_model::{Capacity, Shortlist, Step};
use vkinfer_text::{TextStream, Tokenizer};

use crate::pipeline::{Logits, Pipeline};
use crate::sampling::{Sampler, check_finite};
use crate::sequence::Sequence;
use crate::{Canceller, Completion, FinishReason, Result};

#[derive(Debug)]
pub(crate) enum Event {
    Text(String),
    /// `[rows, vocabulary]`
    Logits(Vec<f32>),
    Done(Result<Completion>),
}

pub(crate) enum Goal {
    /// With `trim_space`, a space that starts the answer is dropped.
    Generate { sampler: Box<Sampler>, stream: TextStream, trim_space: bool },
    /// The logits of every position from this one on.
    Logits { from: usize },
}

pub(crate) struct Job {
    /// Not empty, within the context and within the vocabulary.
    pub tokens: Vec<u32>,
    /// As [`Sequence::resume`] takes them.
    pub landmarks: Vec<usize>,
    pub goal: Goal,
    pub events: Sender<Event>,
    pub canceller: Canceller,
}

struct Active {
    job: Job,
    completion: Completion,
    started: Instant,
}

struct Seat {
    sequence: Sequence,
    active: Option<Active>,
    last_used: u64,
}

pub(crate) struct Scheduler {
    pipeline: Arc<Pipeline>,
    tokenizer: Arc<Tokenizer>,
    capacity: Capacity,
    seats: Vec<Seat>,
    admitted: u64,
}

impl Job {
    /// The first position that needs logits, and so cannot come from the cache.
    fn first_pick(&self) -> usize {
        match self.goal {
            Goal::Generate { .. } => self.tokens.len() - 1,
            Goal::Logits { from } => from,
        }
    }

    /// How many of the largest logits it needs, unless it needs all.
    fn top(&self) -> Option<usize> {
        match &self.goal {
            Goal::Generate { sampler, .. } => sampler.top(),
            Goal::Logits { .. } => None,
        }
    }

    fn send(&self, event: Event) {
        // A reader that has gone has also cancelled the job.
        let _ = self.events.send(event);
    }
}

impl Scheduler {
    pub fn new(pipeline: Arc<Pipeline>, tokenizer: Arc<Tokenizer>, capacity: Capacity) -> Scheduler {
        let seat =
            |index| Seat { sequence: Sequence::new(index, &pipeline.model, capacity), active: None, last_used: 0 };
        Scheduler { seats: (0..capacity.sequences).map(seat).collect(), pipeline, tokenizer, capacity, admitted: 0 }
    }

    /// Returns once every sender has gone and no work is left.
    pub fn serve(mut self, jobs: Receiver<Job>) {
        let mut waiting = std::collections::VecDeque::new();
        loop {
            if waiting.is_empty() && self.seats.iter().all(|seat| seat.active.is_none()) {
                let Ok(job) = jobs.recv() else { return };
                waiting.push_back(job);
            }
            waiting.extend(jobs.try_iter());
            for _ in 0..waiting.len() {
                let refused = waiting.pop_front().and_then(|job| self.admit(job));
                waiting.extend(refused);
            }
            for seat in &mut self.seats {
                if let Some(active) = seat.active.take_if(|active| active.job.canceller.is_cancelled()) {
                    active.finish(Ok(FinishReason::Cancelled));
                }
            }
            if let Err(error) = self.advance() {
                for seat in &mut self.seats {
                    seat.sequence.resume(&[], &[]);
                    seat.active.take().into_iter().for_each(|active| active.finish(Err(error.clone())));
                }
            }
        }
    }

    /// Gives the job a sequence, or gives it back if none is free.
    fn admit(&mut self, job: Job) -> Option<Job> {
        if job.canceller.is_cancelled() {
            Active::new(job, 0).finish(Ok(FinishReason::Cancelled));
            return None;
        }
        let reusable = &job.tokens[..job.first_pick()];
        // Sharing a few tokens is no reason to destroy another chat's cache while an older one could go.
        let worth =
            |sequence: &Sequence| Some(sequence.reusable(reusable)).filter(|length| 2 * length >= sequence.len());
        let free = self.seats.iter_mut().filter(|seat| seat.active.is_none());
        let Some(seat) = free.max_by_key(|seat| (worth(&seat.sequence), std::cmp::Reverse(seat.last_used))) else {
            return Some(job);
        };
        seat.sequence.resume(reusable, &job.landmarks);
        self.admitted += 1;
        seat.last_used = self.admitted;
        seat.active = Some(Active::new(job, seat.sequence.len()));
        None
    }

    /// Runs steps until one gives logits. Those before it need no answer, so they flow through the stages together.
    fn advance(&mut self) -> Result<()> {
        let (pipeline, mut pickers) = (self.pipeline.clone(), Vec::new());
        let Logits { mut values, shortlists } = pipeline
            .run(std::iter::from_fn(|| if pickers.is_empty() { self.next_step(&mut pickers) } else { None }))?;
        let (mut rest, mut shortlists) = (&mut values[..], shortlists.into_iter());
        for (index, picks) in pickers {
            let own;
            (own, rest) = rest.split_at_mut(rest.len().min(picks * pipeline.model.vocabulary));
            let shortlist = shortlists.next();
            let Seat { active: slot, sequence, .. } = &mut self.seats[index];
            let Some(active) = slot else { continue };
            let ended =
                active.take_logits(own, shortlist, sequence.len(), &self.tokenizer, self.capacity.context).transpose();
            if let Some((outcome, active)) = ended.and_then(|outcome| Some((outcome, slot.take()?))) {
                // Its cache may hold NaNs, which no mask would keep from the next job.
                if outcome.is_err() {
                    sequence.resume(&[], &[]);
                }
                active.finish(outcome);
            }
        }
        Ok(())
    }

    /// Answers that are being decoded go first, and prompts fill what is left. Lists who wants how many logits.
    fn next_step(&mut self, pickers: &mut Vec<(usize, usize)>) -> Option<Step> {
        let pending = |seat: &Seat| Some(seat.active.as_ref()?.job.tokens.len() - seat.sequence.len());
        let mut order: Vec<_> = (0..self.seats.len()).collect();
        order.sort_by_key(|&index| (pending(&self.seats[index]) != Some(1), self.seats[index].last_used));
        let mut step = Step { top: Some(1), ..Step::default() };
        for index in order {
            let Seat { sequence, active: Some(Active { job, .. }), .. } = &mut self.seats[index] else { continue };
            let start = sequence.len();
            let end = sequence.stop_before(job.tokens.len().min(start + self.capacity.rows - step.rows.len()));
            if start == end || job.canceller.is_cancelled() {
                continue;
            }
            let picks = end.saturating_sub(job.first_pick().max(start));
            sequence.extend(&mut step, &job.tokens[start..end], picks);
            if picks > 0 {
                pickers.push((index, picks));
                step.top = step.top.zip(job.top()).map(|(others, own)| others.max(own));
            }
        }
        (!step.rows.is_empty()).then_some(step)
    }
}

impl Active {
    fn new(job: Job, cached_tokens: usize) -> Active {
        let completion = Completion {
            text: String::new(),
            tokens: Vec::new(),
            finish_reason: FinishReason::Stop,
            prompt_tokens: job.tokens.len(),
            cached_tokens,
            prefill_time: Duration::ZERO,
            decode_time: Duration::ZERO,
            decode_passes: 0,
        };
        Active { job, completion, started: Instant::now() }
    }

    /// Uses the logits of the positions just before `cached`, or their shortlist. Returns why the job has ended, if it has.
    fn take_logits(
        &mut self,
        logits: &mut [f32],
        shortlist: Option<Shortlist>,
        cached: usize,
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<Option<FinishReason>> {
        let Active { job, completion, started } = self;
        let Goal::Generate { sampler, stream, trim_space } = &mut job.goal else {
            check_finite(logits)?;
            job.send(Event::Logits(logits.to_vec()));
            return Ok((cached == job.tokens.len()).then_some(FinishReason::Stop));
        };
        let token = match shortlist {
            Some(shortlist) => sampler.sample_shortlist(shortlist, &job.tokens)?,
            None => sampler.sample(logits, &job.tokens)?,
        };
        completion.decode_passes = completion.tokens.len();
        match completion.decode_passes {
            0 => completion.prefill_time = started.elapsed(),
            _ => completion.decode_time = started.elapsed() - completion.prefill_time,
        }
        let max_tokens = sampler.settings.max_tokens;
        if max_tokens == Some(0) {
            return Ok(Some(FinishReason::Length));
        }
        if tokenizer.ends_turn(token) && !sampler.settings.ignore_end {
            return Ok(Some(FinishReason::Stop));
        }

        job.tokens.push(token);
        completion.tokens.push(token);
        let mut bytes = Vec::new();
        tokenizer.decode(token, &mut bytes);
        let text = stream.push(bytes.strip_prefix(b" ").filter(|_| *trim_space).unwrap_or(&bytes));
        *trim_space &= bytes.is_empty();
        let ends = [
            (stream.stopped(), FinishReason::Stop),
            (Some(completion.tokens.len()) == max_tokens, FinishReason::Length),
            (job.tokens.len() > context, FinishReason::ContextFull),
        ];
        self.emit(text);
        Ok(ends.into_iter().find(|(ended, _)| *ended).map(|(_, reason)| reason))
    }

    fn emit(&mut self, text: String) {
        if !text.is_empty() {
            self.completion.text += &text;
            self.job.send(Event::Text(text));
        }
    }

    fn finish(mut self, outcome: Result<FinishReason>) {
        if let Goal::Generate { stream, .. } = &mut self.job.goal {
            let held = stream.finish();
            self.emit(held);
        }
        self.job.send(Event::Done(outcome.map(|finish_reason| Completion { finish_reason, ..self.completion })));
    }
}
