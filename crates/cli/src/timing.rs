//! Times passes at a depth, for `bench` and `sweep`.

use std::time::Duration;

use anyhow::{Result, ensure};
use vkinfer::{Completion, Engine, Sampling};

pub struct Timer<'a> {
    engine: &'a Engine,
    rng: fastrand::Rng,
    /// Random tokens. Each test follows a prefix of them, which the engine keeps cached.
    text: Vec<u32>,
    /// The first token that the last test put after its prefix.
    last_first: u32,
}

impl<'a> Timer<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Timer { engine, rng: fastrand::Rng::with_seed(0), text: Vec::new(), last_first: 0 }
    }

    /// Reads `prompt` tokens that are in no cache after `depth` cached ones, then decodes `passes` more.
    fn run(&mut self, depth: usize, prompt: usize, passes: usize) -> Result<Completion> {
        let (vocabulary, context) = (self.engine.vocabulary_size() as u32, self.engine.plan().context());
        ensure!(
            depth + prompt + passes <= context,
            "the test needs a context of {}, and has {context}",
            depth + prompt + passes
        );
        if self.text.len() < depth {
            self.text.resize_with(depth, || self.rng.u32(..vocabulary));
        }
        if depth > 0 {
            self.engine.generate(&self.text[..depth], &Sampling::greedy().max_tokens(0))?.wait()?;
        }
        self.text.truncate(depth);
        self.last_first = (self.last_first + 1) % vocabulary;
        self.text.push(self.last_first);
        self.text.resize_with(depth + prompt, || self.rng.u32(..vocabulary));
        Ok(self.engine.generate(&self.text, &Sampling::greedy().ignore_eos(true).max_tokens(passes + 1))?.wait()?)
    }

    pub fn prefill(&mut self, depth: usize, tokens: usize) -> Result<Duration> {
        Ok(self.run(depth, tokens, 0)?.prefill_time)
    }

    pub fn decode(&mut self, depth: usize, tokens: usize) -> Result<Duration> {
        Ok(self.run(depth, 1, tokens)?.decode_time)
    }
}
