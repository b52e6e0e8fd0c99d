use std::path::Path;
use std::sync::Arc;

use vkinfer_text::{Prompt, Reply, Tokenizer};

use crate::answer::Answer;
use crate::embedding::Pooling;
use crate::fleet::Fleet;
use crate::generation::{Watch, engine_stopped};
use crate::job::{Event, Goal, Job};
use crate::load::Loader;
use crate::pipeline::Pipeline;
use crate::sampling::{Advice, Grammar, Grammars, Sampler};
use crate::support::write_output;
use crate::{
    Canceller, ChatOptions, EngineBuilder, Error, Generation, Message, PendingEmbedding, Plan, Result, Sampling, Status,
};

/// A template opens the reasoning within this many tokens of the prompt's end, if it does.
const PROMPT_END_TOKENS: usize = 8;
/// Tokenizing this much takes some hundredths of a second.
const FIRST_LOOK_BYTES: usize = 1 << 19;

/// A loaded model. Clones share it, and it is unloaded when the last clone and the last [`Generation`] are dropped.
///
/// On each replica up to [`EngineBuilder::parallel`] requests run in the same passes. Others wait their turn.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    fleet: Arc<Fleet>,
    tokenizer: Arc<Tokenizer>,
    advice: Advice,
    grammars: Grammars,
}

fn plain(tokens: &[u32]) -> Prompt {
    Prompt { tokens: tokens.into(), landmarks: Vec::new() }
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

    pub(crate) fn start(loader: Loader, tokenizer: Tokenizer, plan: Plan, pipelines: Vec<Pipeline>) -> Result<Engine> {
        let (tokenizer, advice) = (Arc::new(tokenizer), Advice::of(&loader.file));
        let grammars = Grammars::new(tokenizer.clone(), loader.model.vocabulary);
        let engine = Engine(Arc::new(Shared { fleet: Fleet::new(loader, plan), tokenizer, advice, grammars }));
        engine.0.fleet.enlist(pipelines).map(|()| engine)
    }

    fn loader(&self) -> &Loader {
        &self.0.fleet.loader
    }

    /// Where the model runs, with the bytes that were allocated. It changes only when a device is lost.
    pub fn plan(&self) -> Arc<Plan> {
        self.0.fleet.plan()
    }

    /// Its health, its load and what it has done so far.
    pub fn status(&self) -> Status {
        self.0.fleet.status()
    }

    /// How many logits each position has. Every token is below this.
    pub fn vocabulary_size(&self) -> usize {
        self.loader().model.vocabulary
    }

    /// Whether [`Engine::chat`] can work. Base models have no template.
    pub fn has_chat_template(&self) -> bool {
        self.0.tokenizer.template.is_some()
    }

    /// The tokens of a text that starts a sequence: with a BOS if the model takes one, and no other control token.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.0.tokenizer.begin(self.0.tokenizer.encode(text))
    }

    /// As [`Engine::encode`], but the names of control tokens become those tokens.
    pub fn encode_raw(&self, text: &str) -> Vec<u32> {
        self.0.tokenizer.begin(self.0.tokenizer.encode_raw(text))
    }

    /// As [`Engine::encode`], for [`Engine::embed`]: with an EOS too, if the model was trained with one.
    pub fn encode_document(&self, text: &str) -> Vec<u32> {
        self.0.tokenizer.enclose(self.0.tokenizer.encode(text))
    }

    /// The text of tokens. Those that only give a chat its structure have none.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut bytes = Vec::new();
        tokens.iter().for_each(|&token| self.0.tokenizer.decode(token, &mut bytes));
        String::from_utf8_lossy(&bytes).into()
    }

    /// Answers a conversation, through the model's own template.
    ///
    /// # Errors
    ///
    /// `PromptTooLong`, `Template`, or `InvalidInput` for a setting out of range. A device's failure comes later, from
    /// the [`Generation`].
    pub fn chat(&self, messages: &[Message], sampling: &Sampling) -> Result<Generation> {
        self.chat_with(messages, &ChatOptions::new(), sampling)
    }

    /// As [`Engine::chat`], with tools, or with thinking switched on or off.
    pub fn chat_with(&self, messages: &[Message], options: &ChatOptions, sampling: &Sampling) -> Result<Generation> {
        // Templates may drop the reasoning in earlier answers.
        let mut kept = messages.iter().filter(|message| message.role() != "assistant");
        kept.try_for_each(|message| self.check_start(message.content()))?;
        let prompt = self.prompt(messages, options, self.loader().model.is_recurrent())?;
        let (call, end) = (options.call_schema()?, prompt.tokens.len().saturating_sub(PROMPT_END_TOKENS));
        let reply = Reply::new(&self.decode(&prompt.tokens[end..]), options.tools.clone(), call.is_some());
        let may_call_instead = call.is_none() && !options.tools.is_empty();
        let grammar = call.as_ref().or(sampling.schema.as_deref());
        let grammar = grammar.map(|schema| self.0.grammars.compile(schema, may_call_instead)).transpose()?;
        self.start_generation(prompt, sampling, grammar, Some(reply))
    }

    /// The tokens that [`Engine::chat_with`] would continue.
    pub fn encode_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        Ok(self.prompt(messages, options, false)?.tokens)
    }

    fn prompt(&self, messages: &[Message], options: &ChatOptions, with_landmarks: bool) -> Result<Prompt> {
        self.0.tokenizer.encode_chat(&options.conversation(messages)?, with_landmarks).map_err(Error::text)
    }

    /// Continues a text, with no template. The names of control tokens in it become those tokens.
    pub fn complete(&self, text: &str, sampling: &Sampling) -> Result<Generation> {
        self.check_start(text)?;
        self.generate(&self.encode_raw(text), sampling)
    }

    /// Continues tokens, exactly as given.
    ///
    /// # Errors
    ///
    /// `PromptTooLong`, or `InvalidInput` for no tokens, an unknown one or a setting out of range.
    pub fn generate(&self, tokens: &[u32], sampling: &Sampling) -> Result<Generation> {
        let grammar = sampling.schema.as_ref().map(|schema| self.0.grammars.compile(schema, false)).transpose()?;
        self.start_generation(plain(tokens), sampling, grammar, None)
    }

    /// One vector for all the tokens: the mean of their last activations, unless the model's file asks for the first or
    /// the last token's.
    pub fn embed(&self, tokens: &[u32]) -> Result<PendingEmbedding> {
        self.check(tokens)?;
        let pooling = Pooling::new(&self.loader().file, &self.loader().model, tokens.len())?;
        Ok(PendingEmbedding(self.submit(plain(tokens), Goal::Embed(pooling))))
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
            let watch = self.submit(plain(&tokens[..end]), Goal::Logits { from: position });
            loop {
                match watch.events.recv_blocking().map_err(|_| engine_stopped())? {
                    Event::Values(rows) => {
                        for logits in rows.chunks(self.vocabulary_size()) {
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

    /// Writes a timeline of stages, kernels and transfers for ui.perfetto.dev. It needs [`EngineBuilder::trace`].
    pub fn save_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let trace = self.loader().trace.as_ref();
        let trace = trace.ok_or_else(|| Error::invalid("the engine was loaded without tracing"))?;
        self.0.fleet.pipelines().iter().for_each(|pipeline| pipeline.flush_trace());
        write_output(path.as_ref(), |out| trace.write(out))
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let (context, vocabulary) = (self.plan().context(), self.vocabulary_size());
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
        let (context, mut bytes) = (self.plan().context(), FIRST_LOOK_BYTES);
        while 2 * bytes < text.len() {
            let start = (0..=bytes).rev().find_map(|end| text.get(..end)).unwrap_or_default();
            let sure = self.0.tokenizer.encode_raw(start).len() * 9 / 10;
            if sure > context {
                return Err(Error::too_long(format_args!("over {sure}"), context));
            }
            bytes *= 4;
        }
        Ok(())
    }

    fn start_generation(
        &self,
        prompt: Prompt,
        sampling: &Sampling,
        grammar: Option<Grammar>,
        reply: Option<Reply>,
    ) -> Result<Generation> {
        self.check(&prompt.tokens)?;
        let sampler = Sampler::new(sampling, &self.0.advice, self.vocabulary_size())?;
        let answer = Answer::new(self.0.tokenizer.clone(), sampler, grammar, reply);
        Ok(Generation { watch: self.submit(prompt, Goal::Generate(answer.into())), outcome: None })
    }

    fn submit(&self, prompt: Prompt, goal: Goal) -> Watch {
        let (job, events) = Job::new(prompt, goal);
        let canceller = Canceller(job.ticket.clone());
        self.0.fleet.submit(job);
        Watch { events, canceller, _engine: self.clone() }
    }
}

impl Drop for Shared {
    /// Waits, so that the memory is free for whatever is loaded next.
    fn drop(&mut self) {
        self.fleet.close();
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("plan", &self.plan()).finish_non_exhaustive()
    }
}
