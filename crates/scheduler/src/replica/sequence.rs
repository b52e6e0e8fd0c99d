//! What the stages hold of one sequence, and from where a new prompt can go on with it.
//!
//! Pages can be cut anywhere. A window's ring can be cut only as far back as it has not been overwritten. Recurrent
//! state cannot be cut at all, so it is kept at a few checkpoints. Rings and states belong to one sequence, so only a
//! model that has neither shares its pages.

use std::ops::Range;

use vkinfer_model::{Batch, Capacity, PAGE_TOKENS, STATE_SLOTS, StateKinds, Window};

use super::pages::{Pages, Prefix};

/// A checkpoint costs a pass of its own, so where prompts part it is made only if it saves this many tokens.
const MIN_SAVING: usize = 64;

#[derive(Clone, Copy, Default)]
struct RecurrentState {
    /// The tokens that its state has taken in; 0 if it has none.
    length: usize,
    is_checkpoint: bool,
}

pub(super) struct Sequence {
    index: usize,
    /// Unless pages are shared, they outlive a job, for the next one to reuse.
    tokens: Vec<u32>,
    pages: Vec<u32>,
    /// One for each of the first pages, which are published.
    prefixes: Vec<Prefix>,
    window: Option<Window>,
    /// The first position that the ring still holds.
    oldest_intact: usize,
    /// Only for a recurrent model.
    slots: Option<[RecurrentState; STATE_SLOTS]>,
    /// The lengths at which the job in hand makes checkpoints.
    marks: Vec<usize>,
}

impl Sequence {
    pub fn new(index: usize, state: StateKinds, capacity: Capacity) -> Sequence {
        Sequence {
            index,
            tokens: Vec::new(),
            pages: Vec::new(),
            prefixes: Vec::new(),
            window: state.window.map(|tokens| capacity.window(tokens)),
            oldest_intact: 0,
            slots: state.is_recurrent.then(Default::default),
            marks: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn page_count(&self) -> usize {
        self.pages.len()
    }

    fn shares_pages(&self) -> bool {
        self.window.is_none() && self.slots.is_none()
    }

    fn truncate(&mut self, length: usize, pool: &mut Pages) {
        self.tokens.truncate(length);
        self.prefixes.truncate(length / PAGE_TOKENS);
        self.pages.drain(length.div_ceil(PAGE_TOKENS)..).rev().for_each(|page| pool.release(page));
    }

    /// Skips as much of a prompt as others have read, also since the last pass. Returns how many tokens that was.
    pub fn catch_up(&mut self, prompt: &[u32], pool: &mut Pages) -> usize {
        let before = self.len();
        while self.shares_pages() && self.prefixes.len() * PAGE_TOKENS < prompt.len() {
            let (start, prefix) =
                (self.prefixes.len() * PAGE_TOKENS, self.prefixes.last().copied().unwrap_or_default());
            let tokens = &prompt[start..prompt.len().min(start + PAGE_TOKENS)];
            let Some((page, next)) = pool.share(prefix, tokens) else {
                if let Some((page, kept)) = (start == self.len()).then(|| pool.take_over(prefix, tokens)).flatten() {
                    self.pages.push(page);
                    self.tokens.extend(&tokens[..kept]);
                }
                break;
            };
            self.truncate(start, pool);
            self.pages.push(page);
            self.prefixes.push(next);
            self.tokens.extend(tokens);
        }
        self.len() - before
    }

    /// Lets others find the pages that start before `end`.
    fn publish(&mut self, end: usize, pool: &mut Pages) {
        while self.shares_pages() && self.prefixes.len() * PAGE_TOKENS < end {
            let (index, before) = (self.prefixes.len(), self.prefixes.last().copied().unwrap_or_default());
            let tokens = &self.tokens[index * PAGE_TOKENS..self.len().min((index + 1) * PAGE_TOKENS)];
            self.prefixes.push(pool.publish(self.pages[index], before, tokens));
        }
    }

    /// Ends a job. Shared pages go back to the pool, where the next job may find them.
    pub fn end(&mut self, pool: &mut Pages) {
        if self.shares_pages() {
            self.publish(self.len(), pool);
            self.truncate(0, pool);
        }
    }

    fn shared(&self, prompt: &[u32]) -> usize {
        self.tokens.iter().zip(prompt).take_while(|(a, b)| a == b).count()
    }

    /// How many of these tokens need not be read again.
    pub fn reusable(&self, prompt: &[u32]) -> usize {
        let shared = self.shared(prompt);
        let kept = |slots: [RecurrentState; STATE_SLOTS]| {
            slots.iter().map(|slot| slot.length).filter(|&length| length <= shared).max()
        };
        let length = self.slots.map_or(shared, |slots| kept(slots).unwrap_or(0));
        if Window::start(self.window, length) >= self.oldest_intact { length } else { 0 }
    }

    /// Keeps what is reusable of a text, and returns its length.
    pub fn rewind(&mut self, text: &[u32], pool: &mut Pages) -> usize {
        let length = self.reusable(text);
        self.truncate(length, pool);
        if length == 0 {
            self.oldest_intact = 0;
        }
        self.slots
            .iter_mut()
            .flatten()
            .filter(|slot| slot.length > length)
            .for_each(|slot| *slot = RecurrentState::default());
        length
    }

    /// Keeps what is reusable of a prompt, whose `landmarks` are the lengths that later prompts are likely to share.
    pub fn resume(&mut self, prompt: &[u32], landmarks: &[usize], pool: &mut Pages) {
        let (shared, length) = (self.shared(prompt), self.rewind(prompt, pool));
        self.marks.clear();
        if let Some(slots) = &mut self.slots {
            slots.iter_mut().for_each(|slot| slot.is_checkpoint = true);
            let parting = (shared >= length + MIN_SAVING).then_some(shared);
            self.marks.extend(landmarks.iter().copied().chain(parting).take(STATE_SLOTS - 1));
        }
    }

    /// Where the next run may end, if it wants to go as far as `end`.
    pub fn stop_before(&self, end: usize) -> usize {
        self.marks.iter().copied().filter(|&mark| mark > self.len()).fold(end, usize::min)
    }

    /// Adds the next tokens to a batch. Those past the length `certain` are draft tokens, which can be taken back.
    pub fn extend(&mut self, batch: &mut Batch, tokens: &[u32], certain: usize, pool: &mut Pages) {
        let lengths = self.len()..self.len() + tokens.len();
        self.pages.resize_with(lengths.end.div_ceil(PAGE_TOKENS), || pool.allocate());
        let states = self
            .advance_state(lengths.clone(), lengths.contains(&certain))
            .map(|slot| (self.index * STATE_SLOTS + slot) as u32);
        let run = batch.push(tokens, lengths.start, &self.pages);
        (run.ring, run.states) = (self.index as u32, states);
        self.tokens.extend(tokens);
        self.publish(lengths.end.min(certain) / PAGE_TOKENS * PAGE_TOKENS, pool);
        let room = self.window.map_or(usize::MAX, |window| window.pages * PAGE_TOKENS);
        self.oldest_intact = self.oldest_intact.max(lengths.end.saturating_sub(room));
    }

    /// The slots before and after. A checkpoint is kept by going on in another slot, so no state is ever copied.
    /// So is the state before a draft: after a wrong token, the right ones are read again with the next token.
    fn advance_state(&mut self, lengths: Range<usize>, starts_guessing: bool) -> [usize; 2] {
        let Some(slots) = &mut self.slots else { return [0; 2] };
        let before = slots.iter().position(|slot| slot.length == lengths.start).unwrap_or(0);
        let others =
            (0..STATE_SLOTS).filter(|&slot| slot != before && (starts_guessing || slots[before].is_checkpoint));
        let after =
            others.min_by_key(|&slot| (self.marks.contains(&slots[slot].length), slots[slot].length)).unwrap_or(before);
        slots[after] = RecurrentState { length: lengths.end, is_checkpoint: self.marks.contains(&lengths.end) };
        [before, after]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use vkinfer_gguf::Format;
    use vkinfer_model::synthetic::{Shape, Style};

    use super::*;

    /// Plays a stage that remembers the whole text that led to each place of the KV cache.
    #[test]
    fn shared_pages_hold_their_readers_text_and_all_come_back() {
        let model = Shape::awkward(Format::F32).outline(|_| Format::F32).unwrap();
        let (capacity, mut rng) = (Capacity::new(512, 400, 4), fastrand::Rng::with_seed(2));
        let (pool, mut cache, mut skipped) = (&mut Pages::new(capacity.pages(), 20), HashMap::new(), 0);
        let mut slots =
            Vec::from_iter((0..4).map(|index| (Sequence::new(index, model.state_kinds(), capacity), vec![0])));
        for _ in 0..3000 {
            let (other, mut batch) = (slots[rng.usize(..4)].1.clone(), Batch::default());
            for (sequence, prompt) in &mut slots {
                if sequence.len() == prompt.len() || rng.usize(..10) == 0 {
                    sequence.end(pool);
                    *prompt = other[..rng.usize(..=other.len()).max(rng.usize(..=other.len())).min(300)].to_vec();
                    prompt.extend((0..rng.usize(1..100)).map(|_| rng.u32(..2)));
                }
            }
            for (sequence, prompt) in &mut slots {
                skipped += sequence.catch_up(&prompt[..prompt.len() - 1], pool);
                let (start, end) = (sequence.len(), prompt.len().min(sequence.len() + rng.usize(1..100)));
                sequence.extend(&mut batch, &prompt[start..end], end, pool);
            }
            let place = |run: usize, position| batch.slot(batch.rows[batch.sequences[run].rows.start], position, None);
            for row in &batch.rows {
                let (run, position) = (row.sequence as usize, row.position as usize);
                cache.insert(place(run, position), slots[run].1[..=position].to_vec());
            }
            for (run, (sequence, prompt)) in slots.iter().enumerate() {
                assert!((0..sequence.len()).all(|position| cache[&place(run, position)] == prompt[..=position]));
            }
            assert!(batch.fits(capacity));
        }
        slots.iter_mut().for_each(|(sequence, _)| sequence.end(pool));
        assert!(pool.held() == 0 && skipped > 100_000, "{skipped}");
    }

    /// Plays a stage that remembers which tokens went into each state and each place of a ring.
    #[test]
    fn every_run_finds_the_state_and_the_window_that_it_expects() {
        for style in [Style::Qwen35, Style::GptOss] {
            let model = Shape { style, ..Shape::awkward(Format::F32) }.outline(|_| Format::F32).unwrap();
            let (capacity, mut rng) = (Capacity::new(30, 2000, 1), fastrand::Rng::with_seed(1));
            let (mut sequence, window) = (
                Sequence::new(0, model.state_kinds(), capacity),
                model.state_kinds().window.map(|tokens| capacity.window(tokens)),
            );
            let (mut states, mut ring) = (HashMap::new(), HashMap::new());
            let mut prompt = Vec::new();
            let mut reused = 0;
            let pool = &mut Pages::new(capacity.pages(), usize::MAX);
            for _ in 0..500 {
                prompt.truncate(
                    [prompt.len(), prompt.len().saturating_sub(rng.usize(..150)), rng.usize(..9)][rng.usize(..3)]
                        .min(1500),
                );
                prompt.extend((0..rng.usize(1..200)).map(|_| rng.u32(..)));
                let landmarks = Vec::from_iter((0..rng.usize(..3)).map(|_| rng.usize(..prompt.len())));
                sequence.resume(&prompt[..prompt.len() - 1], &landmarks, pool);
                reused += usize::from(sequence.len() > 0);
                // Some jobs are cancelled midway.
                while sequence.len() < prompt.len() && rng.usize(..20) > 0 {
                    let (start, mut batch) = (sequence.len(), Batch::default());
                    let end = sequence.stop_before(prompt.len().min(start + capacity.rows));
                    sequence.extend(&mut batch, &prompt[start..end], end, pool);
                    let ([before, after], place) =
                        (batch.sequences[0].states, |position| batch.slot(batch.rows[0], position, window));
                    assert!(start == 0 || window.is_some() || states[&before] == prompt[..start]);
                    states.insert(after, prompt[..end].to_vec());
                    ring.extend((start..end).map(|position| (place(position), prompt[position])));
                    assert!(
                        (Window::start(window, start)..end).all(|position| ring[&place(position)] == prompt[position])
                    );
                }
            }
            assert!(reused > 150, "{style:?}: {reused}");
        }
    }
}
