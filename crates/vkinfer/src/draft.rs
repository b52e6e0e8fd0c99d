//! What guesses an answer's next tokens, for the model to check in one pass.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use vkinfer_gguf::Gguf;

use crate::progress::Reporter;
use crate::{Error, ModelFile, Result};

/// With the token before them they make a batch of 8, for which every backend reads the weights once.
pub(crate) const MAX_DRAFT_TOKENS: usize = 7;
/// Models of one family may name a few reserved tokens differently: up to one in so many.
const TOKENS_PER_DIFFERENCE: usize = 100;

#[derive(Clone, Debug)]
pub(crate) enum Draft {
    Context,
    Model(PathBuf),
}

/// Refuses a model whose tokens stand for other text, since it would never guess right.
pub(crate) fn open(name: &Path, main: &ModelFile, reporter: &Reporter) -> Result<Arc<Gguf>> {
    let own = ModelFile::with_weights(name, &*reporter.0)?;
    let [ours, theirs] =
        [&own, main].map(|file| file.gguf.array("tokenizer.ggml.tokens").ok().flatten().into_iter().flatten());
    let alike = Vec::from_iter(ours.zip(theirs).map(|(a, b)| a.as_bytes() == b.as_bytes()));
    let differences = alike.iter().filter(|&&is_alike| !is_alike).count();
    if alike.is_empty() || differences * TOKENS_PER_DIFFERENCE > alike.len() {
        let cause = format!("{differences} of its first {} tokens are not the model's", alike.len());
        return Err(Error::bad_file(
            name,
            format_args!("it cannot draft, because {cause}; take a smaller model of the same family, or --draft ngram"),
        ));
    }
    Ok(own.gguf)
}
