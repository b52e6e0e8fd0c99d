//! Seeded runs of a scheduler, with a pool that is too small, cancels, errors, yields and lost devices.

mod device;

use std::cell::RefCell;
use std::sync::mpsc::channel;

use device::{Device, POISON, hash_after, next_token};
use vkinfer_common::Profile;
use vkinfer_gguf::Gguf;
use vkinfer_model::StateKinds;
use vkinfer_text::{Prompt, Tokenizer};

use super::*;
use crate::answer::Answer;
use crate::job::{Event, Goal, JobProgress};
use crate::sampling::{Advice, Sampler};
use crate::{CacheLimits, Sampling};

const CONTEXT: usize = 448;
const REQUESTS: usize = 40;

struct Client {
    /// The prompt, and the answer that it must get.
    text: Vec<u32>,
    prompt: usize,
    events: async_channel::Receiver<Event>,
    progress: Arc<JobProgress>,
}

#[derive(Debug, Default)]
struct Tally {
    answered: usize,
    cancelled: usize,
    poisoned: usize,
    lost: usize,
    cached_tokens: usize,
    accepted_tokens: usize,
    pauses: usize,
    yields: usize,
    restores: usize,
    batches_ahead: usize,
}

fn profile(rng: &mut fastrand::Rng) -> Profile {
    let (sections, pool) = (rng.usize(1..4), Some(CONTEXT + rng.usize(..400)));
    Profile {
        capacity: Capacity { pool, ..Capacity::new(rng.usize(16..100), CONTEXT, rng.usize(1..6)) },
        hidden: 0,
        vocabulary: 288,
        state: StateKinds {
            window: rng.choice([None, None, Some(20), Some(100)]).unwrap(),
            is_recurrent: rng.usize(..3) == 0,
        },
        has_cache_on_host: false,
        sections,
        queues_ahead: sections > 1,
        decode_seconds: vec![0.01; sections],
        prefill_seconds: 0.001,
        copy_seconds: 1e-9,
        state_version: Vec::new(),
        draft_head: None,
    }
}

/// It often continues an earlier text, or starts as one did.
fn request(rng: &mut fastrand::Rng, earlier: &[Client], file: &Gguf, tokenizer: &Arc<Tokenizer>) -> (Job, Client) {
    let mut tokens = rng.choice(earlier).map_or(Vec::new(), |client| client.text.clone());
    tokens.truncate([0, rng.usize(..300), 300][rng.usize(..3)]);
    let landmarks = Vec::from_iter(rng.bool().then_some(tokens.len()));
    tokens.extend((0..rng.usize(1..60)).map(|_| rng.u32(..9)));
    tokens.extend((rng.usize(..15) == 0).then_some(POISON));
    let (mut text, length) = (tokens.clone(), rng.usize(1..CONTEXT - tokens.len()).min(rng.usize(1..200)));
    let mut hash = tokens.iter().fold(0, |hash, &token| hash_after(hash, token));
    for _ in 0..length {
        text.push(next_token(hash, text[text.len() - 1]));
        hash = hash_after(hash, text[text.len() - 1]);
    }
    let sampler =
        Sampler::new(&Sampling::greedy().ignore_eos(true).max_tokens(length), &Advice::of(file), 288).unwrap();
    let (goal, prompt) =
        (Goal::Generate(Answer::new(tokenizer.clone(), sampler, Default::default()).into()), tokens.len());
    let shared = rng.choice(earlier).filter(|_| rng.bool()).map(|client| client.progress.request.clone());
    let (job, events) = Job::new(Prompt { tokens, landmarks }, goal, shared.unwrap_or_default());
    let progress = job.progress.clone();
    (job, Client { text, prompt, events, progress })
}

fn assert_pages_are_conserved(scheduler: &Scheduler) {
    let mut holders = vec![0; scheduler.capacity.pages()];
    scheduler.slots.iter().flat_map(|slot| &slot.sequence.pages).for_each(|&page| holders[page as usize] += 1);
    assert!((0..).zip(&holders).all(|(page, &count)| scheduler.cache.pages.holders(page) == count));
    assert_eq!(scheduler.cache.pages.available(), holders.iter().filter(|&&count| count == 0).count());
}

/// Plays the router for one scheduler, until every request has ended or the device is lost.
fn serve(
    mut scheduler: Scheduler,
    (device, inbox): (&Device, &Receiver<Notice>),
    queue: &RefCell<VecDeque<Job>>,
    rng: &mut fastrand::Rng,
    tally: &mut Tally,
) {
    let (mut returned, yields) = (None, RefCell::new(0));
    let requeue = |job: Job| {
        job.progress.must_yield.store(false, Relaxed);
        queue.borrow_mut().push_front(job);
    };
    let tell = |report: Report| {
        *yields.borrow_mut() += report.yielded.len();
        report.yielded.into_iter().for_each(requeue);
    };
    let is_busy = |scheduler: &Scheduler| scheduler.slots.iter().any(|slot| slot.active.is_some());
    for round in 0.. {
        assert!(round < 100_000, "it makes no progress");
        let has_slot = scheduler.slots.iter().any(|slot| slot.active.is_none());
        if has_slot && (!is_busy(&scheduler) || rng.usize(..8) == 0) {
            let job = queue.borrow_mut().pop_front();
            job.into_iter().for_each(|job| scheduler.admit(job));
        }
        if !is_busy(&scheduler) {
            break;
        }
        match (rng.choice(&scheduler.slots).and_then(Slot::job), rng.usize(..300)) {
            (Some(job), 0) => job.progress.is_cancelled.store(true, Relaxed),
            (Some(job), 1 | 2) => job.progress.must_yield.store(true, Relaxed),
            _ => {}
        }
        let delivery = device.deliveries.lock().pop_front();
        delivery.into_iter().for_each(|deliver| deliver());
        let queued =
            inbox.try_iter().filter_map(|notice| if let Notice::Returned(pass) = notice { Some(pass) } else { None });
        let delivered = returned.take().into_iter().chain(queued).try_for_each(|pass| scheduler.deliver(*pass));
        match delivered.and_then(|()| scheduler.advance(&tell)) {
            Ok(pass) => returned = pass,
            Err(failure) => {
                scheduler.abandon(&failure, &tell, |_, unstarted| unstarted.into_iter().for_each(requeue));
                break;
            }
        }
        assert_pages_are_conserved(&scheduler);
        // With nothing in flight the real thread would sleep for ever.
        let lengths = || {
            scheduler.slots.iter().map(|slot| {
                (
                    slot.is_running(),
                    slot.job().map(|job| job.tokens.len()),
                    slot.sequence.len(),
                    slot.sequence.room(),
                    &slot.sequence.marks,
                )
            })
        };
        assert!(
            !is_busy(&scheduler) || !scheduler.in_flight.is_empty(),
            "jobs wait for nothing: {:?}",
            Vec::from_iter(lengths())
        );
        let is_paused = |slot: &&Slot| !slot.is_running() && slot.job().is_some_and(|job| job.started.is_some());
        tally.pauses += scheduler.slots.iter().filter(is_paused).count();
        tally.batches_ahead += scheduler.in_flight.iter().flatten().filter(|entry| entry.assumed.is_some()).count();
    }
    tally.yields += yields.into_inner();
    tally.restores += *device.restores.lock();
}

fn judge(client: &Client, tally: &mut Tally) {
    let mut events = std::iter::from_fn(|| client.events.try_recv().ok());
    let outcome = events.find_map(|event| if let Event::Done(outcome) = event { Some(outcome) } else { None });
    match outcome.expect("every request ends") {
        Ok(completion) if completion.finish_reason == FinishReason::Cancelled => {
            assert!(
                client.progress.is_cancelled.load(Relaxed)
                    && client.text[client.prompt..].starts_with(&completion.tokens)
            );
            tally.cancelled += 1;
        }
        Ok(completion) => {
            assert!(completion.tokens == client.text[client.prompt..] && completion.cached_tokens < client.prompt);
            tally.answered += 1;
            tally.cached_tokens += completion.cached_tokens;
            tally.accepted_tokens += completion.accepted_tokens;
        }
        Err(error) if error.to_string() == "lost" => tally.lost += 1,
        Err(error) => {
            assert_eq!(client.text[client.prompt - 1], POISON, "{error}");
            tally.poisoned += 1;
        }
    }
}

#[test]
fn pages_are_conserved_and_every_request_ends_with_its_own_answer() {
    let file = Gguf::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../models/fixtures/llama.gguf").as_ref()).unwrap();
    let (tokenizer, mut tally) = (Arc::new(Tokenizer::read(&file).unwrap()), Tally::default());
    for seed in 0..std::env::var("SEEDS").map_or(40, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        let (rng, folder) = (&mut fastrand::Rng::with_seed(seed), tempfile::tempdir().unwrap());
        let limits = CacheLimits {
            ram_bytes: rng.choice([0, 8_000, 30_000, 1 << 30]).unwrap(),
            folder: (seed % 5 == 0).then(|| (folder.path().into(), 50_000)),
        };
        let (store, profile) =
            (Arc::new(PromptCache::open(&limits, &file, &Reporter::default()).unwrap()), profile(rng));
        let (mut clients, queue) = (Vec::new(), RefCell::new(VecDeque::new()));
        for _ in 0..REQUESTS {
            let (job, client) = request(rng, &clients, &file, &tokenizer);
            queue.borrow_mut().push_back(job);
            clients.push(client);
        }
        let drafting =
            Drafting { ngram: rng.usize(..4) > 0, tokens: rng.bool().then(|| rng.usize(1..=MAX_DRAFT_TOKENS)) };
        while !queue.borrow().is_empty() {
            let (device, (sender, inbox)) = (Arc::new(Device::new(profile.clone(), rng.usize(1..2000))), channel());
            let scheduler = Scheduler::new(device.clone(), store.clone(), drafting, &Reporter::default(), sender);
            serve(scheduler, (&device, &inbox), &queue, rng, &mut tally);
            assert!(store.ram_bytes() <= limits.ram_bytes);
        }
        clients.iter().for_each(|client| judge(client, &mut tally));
    }
    let Tally {
        answered,
        cancelled,
        poisoned,
        lost,
        cached_tokens,
        accepted_tokens,
        pauses,
        yields,
        restores,
        batches_ahead,
    } = tally;
    let counts =
        [answered, cancelled, poisoned, lost, cached_tokens, accepted_tokens, pauses, yields, restores, batches_ahead];
    assert!(counts.iter().all(|&count| count > 20), "each kind of event has happened: {tally:?}");
}
