use std::collections::BTreeMap;
use std::time::Duration;

use vkinfer_common::Error;

use super::Router;

/// An engine at one moment.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Status {
    /// Whether it can answer.
    pub health: Health,
    /// Requests that have a sequence.
    pub running: usize,
    /// Requests that wait for one.
    pub waiting: usize,
    /// Pages of the cache, of 64 tokens each, in all replicas.
    pub pages: usize,
    /// How many of them running requests hold. The others are free, or keep old prompts until they are needed.
    pub pages_in_use: usize,
    /// Tokens of prompts that were read, since it was loaded.
    pub prompt_tokens: u64,
    /// Tokens of prompts that were found in the cache instead.
    pub cached_tokens: u64,
    /// Tokens of answers.
    pub generated_tokens: u64,
    /// For each `Stage::device`, how long it has worked since it was opened.
    pub busy: BTreeMap<String, Duration>,
}

/// Whether an engine can answer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Health {
    /// It can.
    Ready,
    /// A device has failed or run out of memory, and it is planning again. New requests wait.
    Recovering(Error),
    /// It has lost a device, and the others cannot hold the model. Every request fails.
    Failed(Error),
}

impl Router {
    pub fn status(&self) -> Status {
        let state = self.state.lock();
        let (replicas, recovering) = (|| state.replicas.iter(), state.losses.first().cloned().map(Health::Recovering));
        Status {
            health: state.failure.clone().map(Health::Failed).or(recovering).unwrap_or(Health::Ready),
            running: replicas().map(|replica| replica.jobs.len()).sum(),
            waiting: state.queue.len(),
            pages: replicas().map(|replica| replica.executor.profile().capacity.pages()).sum(),
            pages_in_use: replicas().map(|replica| replica.pages_in_use).sum(),
            prompt_tokens: state.tokens.read,
            cached_tokens: state.tokens.cached,
            generated_tokens: state.tokens.generated,
            busy: replicas().flat_map(|replica| replica.executor.busy()).collect(),
        }
    }
}
