//! The engine's thread: gives requests their sequences, builds steps from them, and hands out the logits.
//! It owns indices and tokens. The stages own all the state that those refer to.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use vkinfer_model::{Capacity, PAGE_TOKENS, Shortlist, Step};
use vkinfer_text::{TextStream, Tokenizer};

use crate::pipeline::{Logits, Pipeline};
use crate::sampling::{Sampler, check_finite};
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
    Generate { sampler: Sampler, stream: TextStream, trim_space: bool },
    /// The logits of every position from this one on.
    Logits { from: usize },
}

pub(crate) struct Job {
    /// Not empty, within the context and within the vocabulary.
    pub tokens: Vec<u32>,
    pub goal: Goal,
    pub events: Sender<Event>,
    pub canceller: Canceller,
}

struct Active {
    job: Job,
    completion: Completion,
    started: Instant,
}

struct Sequence {
    /// The tokens whose keys and values are in `pages`. They outlive the job, for the next one to reuse.
    cached: Vec<u32>,
    pages: Vec<u32>,
    active: Option<Active>,
    last_used: u64,
}

pub(crate) struct Scheduler {
    pipeline: Arc<Pipeline>,
    tokenizer: Arc<Tokenizer>,
    capacity: Capacity,
    sequences: Vec<Sequence>,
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
        let pages: Vec<u32> = (0..capacity.pages() as u32).collect();
        let sequence = |pages: &[u32]| Sequence { cached: Vec::new(), pages: pages.into(), active: None, last_used: 0 };
        let sequences = pages.chunks(capacity.context.div_ceil(PAGE_TOKENS)).map(sequence).collect();
        Scheduler { pipeline, tokenizer, capacity, sequences, admitted: 0 }
    }

    /// Returns once every sender has gone and no work is left.
    pub fn serve(mut self, jobs: Receiver<Job>) {
        let mut waiting = std::collections::VecDeque::new();
        loop {
            if waiting.is_empty() && self.sequences.iter().all(|sequence| sequence.active.is_none()) {
                let Ok(job) = jobs.recv() else { return };
                waiting.push_back(job);
            }
            waiting.extend(jobs.try_iter());
            for _ in 0..waiting.len() {
                let refused = waiting.pop_front().and_then(|job| self.admit(job));
                waiting.extend(refused);
            }
            for sequence in &mut self.sequences {
                if let Some(active) = sequence.active.take_if(|active| active.job.canceller.is_cancelled()) {
                    active.finish(Ok(FinishReason::Cancelled));
                }
            }
            if let Err(error) = self.advance() {
                for sequence in &mut self.sequences {
                    sequence.cached.clear();
                    sequence.active.take().into_iter().for_each(|active| active.finish(Err(error.clone())));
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
        let shared = |sequence: &Sequence| sequence.cached.iter().zip(reusable).take_while(|(a, b)| a == b).count();
        // Sharing a few tokens is no reason to destroy another chat's cache while an older one could go.
        let worth = |sequence: &Sequence| Some(shared(sequence)).filter(|shared| 2 * shared >= sequence.cached.len());
        let free = self.sequences.iter_mut().filter(|sequence| sequence.active.is_none());
        let Some(sequence) = free.max_by_key(|sequence| (worth(sequence), std::cmp::Reverse(sequence.last_used)))
        else {
            return Some(job);
        };
        sequence.cached.truncate(shared(sequence));
        self.admitted += 1;
        sequence.last_used = self.admitted;
        sequence.active = Some(Active::new(job, sequence.cached.len()));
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
            let Sequence { active: slot, cached, .. } = &mut self.sequences[index];
            let Some(active) = slot else { continue };
            let ended =
                active.take_logits(own, shortlist, cached.len(), &self.tokenizer, self.capacity.context).transpose();
            if let Some((outcome, active)) = ended.and_then(|outcome| Some((outcome, slot.take()?))) {
                active.finish(outcome);
            }
        }
        Ok(())
    }

    /// Answers that are being decoded go first, and prompts fill what is left. Lists who wants how many logits.
    fn next_step(&mut self, pickers: &mut Vec<(usize, usize)>) -> Option<Step> {
        let pending = |sequence: &Sequence| Some(sequence.active.as_ref()?.job.tokens.len() - sequence.cached.len());
        let mut order: Vec<_> = (0..self.sequences.len()).collect();
        order.sort_by_key(|&index| (pending(&self.sequences[index]) != Some(1), self.sequences[index].last_used));
        let mut step = Step { top: Some(1), ..Step::default() };
        for index in order {
            let Sequence { cached, pages, active: Some(Active { job, .. }), .. } = &mut self.sequences[index] else {
                continue;
            };
            let (start, end) =
                (cached.len(), job.tokens.len().min(cached.len() + self.capacity.rows - step.rows.len()));
            if start == end || job.canceller.is_cancelled() {
                continue;
            }
            let picks = end.saturating_sub(job.first_pick().max(start));
            step.push(&job.tokens[start..end], start, pages, picks);
            cached.extend(&job.tokens[start..end]);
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
        if max_tokens == 0 {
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
            (completion.tokens.len() == max_tokens, FinishReason::Length),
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
