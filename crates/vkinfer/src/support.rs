//! Helpers that the `vkinfer` command and its server share with the library. Not part of the stable API.

use vkinfer_common::Result;
pub use vkinfer_common::files::{
    MAX_TEXT_BYTES, check_output, read_bounded, read_text, read_text_file, taken, write_text_file,
};
pub use vkinfer_hub::{Modelfile, write_atomically};
pub use vkinfer_plan::size;
use vkinfer_runtime::ranks::Offered;
pub use vkinfer_runtime::ranks::Ranks;
pub use vkinfer_scheduler::bound_logprobs;
use vkinfer_text::Tokenizer;

pub use crate::modelfile::modelfile;
pub use crate::sharing::check_fit_alone;
use crate::{Engine, EngineBuilder, ModelFile};

/// Calls a builder's method only if there is a value for it.
pub fn set<B, T>(builder: B, value: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}

pub fn tokenizer(engine: &Engine) -> &Tokenizer {
    &engine.service.tokenizer
}

pub fn can_infill(file: &ModelFile) -> bool {
    file.kept_tokenizer().is_ok_and(Tokenizer::can_infill)
}

/// Runs stages of these models for rank 0, until that leaves. Their settings choose this machine's devices.
pub fn work_for_leader(ranks: &Ranks, models: &[EngineBuilder]) -> Result<()> {
    let offer = |builder: &EngineBuilder| {
        let file = ModelFile::with_weights(&builder.model, builder.report())?;
        Ok(Offered {
            model: file.model()?,
            file: file.gguf,
            settings: builder.devices.clone(),
            request: builder.request()?,
        })
    };
    ranks.work(models.iter().map(offer).collect())
}
