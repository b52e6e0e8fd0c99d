//! From a builder's settings to a running engine.

use std::path::Path;
use std::sync::Arc;

use vkinfer_common::{Error, MakeError, Progress, Result};
use vkinfer_gguf::Gguf;
use vkinfer_model::Model;
use vkinfer_runtime::{Loader, Weights};
use vkinfer_scheduler::Drafting;
use vkinfer_text::Tokenizer;

use crate::builder::Draft;
use crate::{Engine, EngineBuilder, ModelFile};

/// Models of one family may name a few reserved tokens differently: up to one in so many.
const TOKENS_PER_DIFFERENCE: usize = 100;

impl EngineBuilder {
    /// Plans, and loads the model.
    ///
    /// # Errors
    ///
    /// Any [`ErrorKind`](crate::ErrorKind) but `PromptTooLong`. After `OutOfMemory`, a smaller context may fit.
    pub fn load(&self) -> Result<Engine> {
        if self.devices.rig.is_some() {
            return Err(Error::invalid("a rig file describes another machine, so it can be planned for but not run"));
        }
        self.request()?;
        let file = ModelFile::with_weights(&self.model, self.report())?;
        let model = Arc::new(file.model()?);
        let tokenizer = self.tokenizer(&file, &model)?;
        let draft_file = self.draft_model().map(|name| open_draft(name, &file, self.report())).transpose()?;
        let situation = self.situation(&model, false)?.beside(&self.neighbours);
        let weights = Weights { file: file.gguf.clone(), model: model.clone(), draft_file };
        let loader = Loader::new(weights, situation, self.trace, self.devices.reporter.clone());
        let drafting = Drafting { ngram: matches!(self.draft, Some(Draft::Context)), tokens: self.draft_tokens };
        Engine::start(self, loader, (file.gguf, model, tokenizer), drafting)
    }

    fn tokenizer(&self, file: &ModelFile, model: &Model) -> Result<Tokenizer> {
        let mut tokenizer = file.tokenizer()?;
        if let Some(source) = &self.chat_template {
            vkinfer_text::Template::new(source).map_err(Error::invalid)?;
            tokenizer.template = Some(source.clone());
        }
        if tokenizer.text_token_count() > model.vocabulary {
            let (tokens, rows) = (tokenizer.token_count(), model.vocabulary);
            return Err(Error::bad_file(
                &file.name,
                format_args!("it has {tokens} tokens, but embeddings for only {rows}"),
            ));
        }
        Ok(tokenizer)
    }
}

/// Refuses a draft model whose tokens stand for other text, since its drafts would never be accepted.
fn open_draft(name: &Path, main: &ModelFile, report: &dyn Fn(Progress)) -> Result<Arc<Gguf>> {
    let draft = ModelFile::with_weights(name, report)?;
    let [ours, theirs] =
        [&draft, main].map(|file| file.gguf.array("tokenizer.ggml.tokens").ok().flatten().into_iter().flatten());
    let alike = Vec::from_iter(ours.zip(theirs).map(|(a, b)| a.as_bytes() == b.as_bytes()));
    let differences = alike.iter().filter(|&&is_alike| !is_alike).count();
    if alike.is_empty() || differences * TOKENS_PER_DIFFERENCE > alike.len() {
        let cause = format!("{differences} of its first {} tokens are not the model's", alike.len());
        return Err(Error::bad_file(
            name,
            format_args!("it cannot draft, because {cause}; take a smaller model of the same family, or --draft ngram"),
        ));
    }
    Ok(draft.gguf)
}
