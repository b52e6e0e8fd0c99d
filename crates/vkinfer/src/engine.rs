use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use vkinfer_text::{Prompt, TextStream, Tokenizer};

use crate::generation::engine_stopped;
use crate::pipeline::Pipeline;
use crate::sampling::{Advice, Sampler};
use crate::scheduler::{Event, Goal, Job, Scheduler};
use crate::{Canceller, ChatOptions, EngineBuilder, Error, ErrorKind, Generation, Message, Plan, Result, Sampling};

/// A loaded model. Clones share it, and it is unloaded when the last clone and the last [`Generation`] are dropped.
///
/// Up to [`EngineBuilder::parallel`] requests run in the same passes. Others wait their turn.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    pipeline: Arc<Pipeline>,
    tokenizer: Arc<Tokenizer>,
    plan: Plan,
    advice: Advice,
    worker: Option<(Sender<Job>, JoinHandle<()>)>,
}

impl Engine {
    /// Loads a model with the default settings.
    ///
    /// `model` is a GGUF file or any of its shards, a folder of safetensors, `hf:owner/repo[:QUANT]`, which is
    /// downloaded once, or `ollama:name[:tag]`, which is read where Ollama keeps it.
    pub fn load(model: impl AsRef<Path>) -> Result<Engine> {
        Engine::builder(model).load()
    }

    /// As [`Engine::load`], with a choice of devices, sizes and more.
    pub fn builder(model: impl AsRef<Path>) -> EngineBuilder {
        EngineBuilder::new(model.as_ref())
    }

    pub(crate) fn start(pipeline: Pipeline, tokenizer: Arc<Tokenizer>, plan: Plan) -> Result<Engine> {
        let (pipeline, (jobs, inbox)) = (Arc::new(pipeline), channel());
        let scheduler = Scheduler::new(pipeline.clone(), tokenizer.clone(), plan.capacity());
        let thread = std::thread::Builder::new().name("vkinfer".into()).spawn(move || scheduler.serve(inbox));
        let thread = thread.map_err(|error| Error::new(ErrorKind::Io, format!("cannot start a thread: {error}")))?;
        let advice = Advice::of(&pipeline.file);
        Ok(Engine(Arc::new(Shared { pipeline, tokenizer, plan, advice, worker: Some((jobs, thread)) })))
    }

    /// Where the model runs, with the bytes that were allocated.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// How many logits each position has. Every token is below this.
    pub fn vocabulary_size(&self) -> usize {
        self.0.pipeline.model.vocabulary
    }

    /// Whether [`Engine::chat`] can work. Base models have no template.
    pub fn has_chat_template(&self) -> bool {
        self.0.tokenizer.template.is_some()
    }

    /// The tokens of a text that starts a sequence: with a BOS if the model takes one, and no other control token.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.0.tokenizer.begin(self.0.tokenizer.encode(text))
    }

    /// Answers a conversation, through the model's own template.
    pub fn chat(&self, messages: &[Message], sampling: &Sampling) -> Result<Generation> {
        self.chat_with(messages, &ChatOptions::new(), sampling)
    }

    /// As [`Engine::chat`], with tools, or with thinking switched on or off.
    pub fn chat_with(&self, messages: &[Message], options: &ChatOptions, sampling: &Sampling) -> Result<Generation> {
        let prompt = self.prompt(messages, options, self.0.pipeline.model.is_recurrent())?;
        self.start_generation(prompt, sampling, self.0.tokenizer.prefixes_space())
    }

    /// The tokens that [`Engine::chat_with`] would continue.
    pub fn encode_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        Ok(self.prompt(messages, options, false)?.tokens)
    }

    fn prompt(&self, messages: &[Message], options: &ChatOptions, with_landmarks: bool) -> Result<Prompt> {
        self.0
            .tokenizer
            .encode_chat(&options.conversation(messages), with_landmarks)
            .map_err(|error| Error::new(ErrorKind::BadFile, error))
    }

    /// Continues a text, with no template. The names of control tokens in it become those tokens.
    pub fn complete(&self, text: &str, sampling: &Sampling) -> Result<Generation> {
        self.generate(&self.0.tokenizer.begin(self.0.tokenizer.encode_raw(text)), sampling)
    }

    /// Continues tokens, exactly as given.
    pub fn generate(&self, tokens: &[u32], sampling: &Sampling) -> Result<Generation> {
        self.start_generation(Prompt { tokens: tokens.into(), landmarks: Vec::new() }, sampling, false)
    }

    /// Calls `each` with every position, in order, and the logits for the token after it.
    ///
    /// ```no_run
    /// # let engine = vkinfer::Engine::load("model.gguf")?;
    /// let mut last = Vec::new();
    /// engine.logits(&engine.encode("The capital of France is"), |_, logits| last = logits.to_vec())?;
    /// # Ok::<(), vkinfer::Error>(())
    /// ```
    pub fn logits(&self, tokens: &[u32], mut each: impl FnMut(usize, &[f32])) -> Result<()> {
        self.check(tokens)?;
        let mut position = 0;
        // A job for each chunk, so that unread logits cannot pile up.
        while position < tokens.len() {
            let end = tokens.len().min(position + self.plan().ubatch_size());
            let (events, _) = self.submit(
                Prompt { tokens: tokens[..end].into(), landmarks: Vec::new() },
                Goal::Logits { from: position },
            )?;
            loop {
                match events.recv().map_err(|_| engine_stopped())? {
                    Event::Logits(rows) => {
                        for logits in rows.chunks(self.vocabulary_size()) {
                            each(position, logits);
                            position += 1;
                        }
                    }
                    Event::Done(outcome) => break outcome.map(drop)?,
                    Event::Text(_) => {}
                }
            }
        }
        Ok(())
    }

    /// Writes a timeline of stages, kernels and transfers for ui.perfetto.dev. It needs [`EngineBuilder::trace`].
    pub fn save_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let Pipeline { trace, stages, .. } = &*self.0.pipeline;
        let trace = trace.as_ref().ok_or_else(|| Error::invalid("the engine was loaded without tracing"))?;
        stages.iter().enumerate().for_each(|(index, open)| trace.add(index, open.lock().take_spans()));
        let names: Vec<_> = stages.iter().map(|open| format!("{} ({})", open.device.id, open.device.name)).collect();
        vkinfer_hub::write_atomically(path.as_ref(), |out| trace.write(&names, out))
            .map_err(|error| Error::io(path.as_ref(), &error))
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let (context, vocabulary) = (self.plan().context(), self.vocabulary_size());
        if tokens.is_empty() {
            return Err(Error::invalid("the prompt is empty"));
        }
        if tokens.len() > context {
            let message = format!(
                "the prompt has {} tokens, and the context holds {context}; shorten it, or raise -c",
                tokens.len()
            );
            return Err(Error::new(ErrorKind::PromptTooLong, message));
        }
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(token) => Err(Error::invalid(format!("token {token} is outside the vocabulary of {vocabulary}"))),
            None => Ok(()),
        }
    }

    fn start_generation(&self, prompt: Prompt, sampling: &Sampling, trim_space: bool) -> Result<Generation> {
        self.check(&prompt.tokens)?;
        let sampler = Box::new(Sampler::new(sampling, &self.0.advice)?);
        let (events, canceller) =
            self.submit(prompt, Goal::Generate { sampler, stream: TextStream::new(&sampling.stops), trim_space })?;
        Ok(Generation { events, canceller, outcome: None, _engine: self.clone() })
    }

    fn submit(&self, Prompt { tokens, landmarks }: Prompt, goal: Goal) -> Result<(Receiver<Event>, Canceller)> {
        let ((events, inbox), canceller) = (channel(), Canceller(Arc::default()));
        let job = Job { tokens, landmarks, goal, events, canceller: canceller.clone() };
        self.0.worker.as_ref().and_then(|(jobs, _)| jobs.send(job).ok()).ok_or_else(engine_stopped)?;
        Ok((inbox, canceller))
    }
}

impl Drop for Shared {
    /// Waits, so that the memory is free for whatever is loaded next.
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.worker.take() {
            drop(jobs);
            // A panic there has already reached every request as an error.
            let _ = thread.join();
        }
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("plan", self.plan()).finish_non_exhaustive()
    }
}
