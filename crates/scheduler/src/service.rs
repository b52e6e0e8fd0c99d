//! Turns what a program asks for into jobs: checks it, renders and tokenizes it, and hands it to the router.

use std::sync::Arc;

use vkinfer_common::{Error, Executor, MakeError, Reporter, Result};
use vkinfer_gguf::Gguf;
use vkinfer_model::Model;
use vkinfer_text::{Conversation, Prompt, Reply, Tokenizer};

use crate::answer::{Answer, Form};
use crate::generation::Watch;
use crate::job::{Event, Goal, Job, Request};
use crate::pooling::Pooling;
use crate::prompt_cache::{CacheLimits, PromptCache};
use crate::router::Running;
use crate::sampling::{Advice, Grammars, Sampler};
use crate::{
    Canceller, ChatOptions, Drafting, Generation, Health, Message, PendingEmbedding, Recovery, Sampling, Status,
    forced_call,
};

/// A template opens the reasoning within this many tokens of the prompt's end, if it does.
const PROMPT_END_TOKENS: usize = 8;
/// Tokenizing this much takes some hundredths of a second.
const FIRST_LOOK_BYTES: usize = 1 << 19;

/// The model stays loaded until this and every job's reader have been dropped. `vkinfer::Engine` documents its methods.
#[derive(Clone)]
pub struct Service {
    running: Arc<Running>,
    file: Arc<Gguf>,
    model: Arc<Model>,
    pub tokenizer: Arc<Tokenizer>,
    advice: Arc<Advice>,
    presets: Arc<Presets>,
    grammars: Arc<Grammars>,
    /// Without one, each job takes its own turn.
    request: Option<Arc<Request>>,
}

/// What an Ollama model's Modelfile adds to each request.
#[derive(Default)]
pub struct Presets {
    /// For a chat that does not start with its own.
    pub system: Option<Message>,
    /// They come before the chat's first question.
    pub messages: Vec<Message>,
    pub sampling: Sampling,
}

fn plain(tokens: &[u32]) -> Prompt {
    Prompt { tokens: tokens.into(), landmarks: Vec::new() }
}

impl Service {
    pub fn start(
        (file, model): (Arc<Gguf>, Arc<Model>),
        (tokenizer, presets): (Tokenizer, Presets),
        (executors, recovery): (Vec<Arc<dyn Executor>>, Recovery),
        (drafting, cache_limits): (Drafting, &CacheLimits),
        reporter: Reporter,
    ) -> Result<Service> {
        let (tokenizer, advice) = (Arc::new(tokenizer), Advice::of(&file).into());
        let grammars = Grammars::new(tokenizer.clone(), model.vocabulary).into();
        let prompt_cache = PromptCache::open(cache_limits, &file, &reporter)?;
        let running = Arc::new(Running::start(executors, recovery, prompt_cache, drafting, reporter)?);
        Ok(Service { running, file, model, tokenizer, advice, presets: presets.into(), grammars, request: None })
    }

    pub fn status(&self) -> Status {
        let status = self.running.router.status();
        if self.file.has_changed() {
            Status { health: Health::Failed(Error::file_changed()), ..status }
        } else {
            status
        }
    }

    pub fn grouped(&self) -> Service {
        Service { request: Some(Arc::default()), ..self.clone() }
    }

    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut bytes = Vec::new();
        tokens.iter().for_each(|&token| self.tokenizer.decode(token, &mut bytes));
        String::from_utf8_lossy(&bytes).into()
    }

    pub fn chat_with(&self, messages: &[Message], options: &ChatOptions, sampling: &Sampling) -> Result<Generation> {
        let (sampling, functions) = (sampling.or(&self.presets.sampling), options.required_functions()?);
        // Templates may drop the reasoning in earlier answers.
        let mut kept = messages.iter().filter(|message| message.role() != "assistant");
        kept.try_for_each(|message| self.check_start(message.content()))?;
        let mut conversation = self.conversation(messages, options)?;
        conversation.continues &= sampling.schema.is_none();
        let with_landmarks = !self.model.state_kinds().is_paged_alone();
        let prompt = self.tokenizer.encode_chat(&conversation, with_landmarks).map_err(Error::text)?;
        let end = prompt.tokens.len().saturating_sub(PROMPT_END_TOKENS);
        let reply = match messages.last().filter(|_| conversation.continues) {
            Some(start) => Reply::continuing(start.content(), options.calling(), &sampling.stops),
            None => Reply::new(&self.decode(&prompt.tokens[end..]), options.calling(), &sampling.stops),
        };
        let grammar = match &sampling.schema {
            _ if !functions.is_empty() => Some(forced_call::grammar(&self.grammars, &functions)?),
            Some(schema) => Some(self.grammars.compile(schema, !options.tools.is_empty())?),
            None => None,
        };
        let trims_space = !conversation.continues && self.tokenizer.prefixes_space();
        let form = Form { reply, grammar, trims_space, ends: Vec::new(), reasoning_budget: options.reasoning_budget };
        self.start_generation(prompt, &sampling, form)
    }

    pub fn encode_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_chat(&self.conversation(messages, options)?, false).map_err(Error::text)?.tokens)
    }

    fn conversation(&self, messages: &[Message], options: &ChatOptions) -> Result<Conversation> {
        let (systems, rest) =
            messages.split_at(messages.iter().take_while(|message| message.role() == "system").count());
        let systems = if systems.is_empty() { self.presets.system.as_slice() } else { systems };
        options.conversation(&Vec::from_iter(systems.iter().chain(&self.presets.messages).chain(rest)))
    }

    pub fn complete(&self, text: &str, sampling: &Sampling) -> Result<Generation> {
        self.check_start(text)?;
        self.generate(&self.tokenizer.begin(self.tokenizer.encode_raw(text)), sampling)
    }

    pub fn generate(&self, tokens: &[u32], sampling: &Sampling) -> Result<Generation> {
        let grammar = sampling.schema.as_ref().map(|schema| self.grammars.compile(schema, false)).transpose()?;
        let (sampling, ends) = (sampling.or(&self.presets.sampling), self.tokenizer.infill_ends(tokens).into());
        let form = Form { reply: Reply::plain(&sampling.stops), grammar, ends, ..Form::default() };
        self.start_generation(plain(tokens), &sampling, form)
    }

    pub fn embed(&self, tokens: &[u32]) -> Result<PendingEmbedding> {
        self.check(tokens)?;
        let pooling = Pooling::new(&self.file, &self.model, tokens.len())?;
        Ok(PendingEmbedding(self.submit(plain(tokens), Goal::Embed(pooling))))
    }

    pub fn logits(&self, tokens: &[u32], each: &mut dyn FnMut(usize, &[f32])) -> Result<()> {
        self.check(tokens)?;
        let mut position = 0;
        // A job for each chunk, so that unread logits cannot pile up.
        while position < tokens.len() {
            let end = tokens.len().min(position + self.running.router.capacity().rows);
            let watch = self.submit(plain(&tokens[..end]), Goal::Logits { from: position });
            loop {
                match watch.events.recv_blocking().map_err(|_| Error::engine_stopped())? {
                    Event::Values(rows) => {
                        for logits in rows.chunks(self.model.vocabulary) {
                            each(position, logits);
                            position += 1;
                        }
                    }
                    Event::Done(outcome) => break outcome.map(drop)?,
                    Event::Piece(_) => {}
                }
            }
        }
        Ok(())
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let (context, vocabulary) = (self.running.router.capacity().context, self.model.vocabulary);
        if tokens.is_empty() {
            return Err(Error::invalid("the prompt is empty"));
        }
        if tokens.len() > context {
            return Err(Error::too_long(tokens.len(), context));
        }
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(token) => Err(Error::invalid(format!("token {token} is outside the vocabulary of {vocabulary}"))),
            None => Ok(()),
        }
    }

    /// Refuses a vast text without tokenizing all of it. What follows a start changes only its last few tokens.
    fn check_start(&self, text: &str) -> Result<()> {
        let (context, mut bytes) = (self.running.router.capacity().context, FIRST_LOOK_BYTES);
        while 2 * bytes < text.len() {
            let start = (0..=bytes).rev().find_map(|end| text.get(..end)).unwrap_or_default();
            let sure = self.tokenizer.encode_raw(start).len() * 9 / 10;
            if sure > context {
                return Err(Error::too_long(format_args!("over {sure}"), context));
            }
            bytes *= 4;
        }
        Ok(())
    }

    fn start_generation(&self, prompt: Prompt, sampling: &Sampling, form: Form) -> Result<Generation> {
        self.check(&prompt.tokens)?;
        let sampler = Sampler::new(sampling, &self.advice, self.model.vocabulary)?;
        let answer = Answer::new(self.tokenizer.clone(), sampler, form);
        let prompt_tokens = prompt.tokens.len();
        Ok(Generation { watch: self.submit(prompt, Goal::Generate(answer.into())), prompt_tokens, outcome: None })
    }

    fn submit(&self, prompt: Prompt, goal: Goal) -> Watch {
        let (job, events) = Job::new(prompt, goal, self.request.clone().unwrap_or_default());
        let canceller = Canceller(job.progress.clone());
        self.running.router.submit(job);
        Watch { events, canceller, _running: self.running.clone() }
    }
}
