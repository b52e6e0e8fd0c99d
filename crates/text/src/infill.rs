//! Fill-in-the-middle prompts, with which code models write what belongs between a prefix and a suffix.

use vkinfer_gguf::Gguf;

use crate::Tokenizer;
use crate::error::{Error, Result};
use crate::vocabulary::{Kind, Vocabulary};

/// For each role: its names in a file's keys, and the spellings that families give it.
type Role = (&'static [&'static str], &'static [&'static str]);

const PREFIX: Role = (
    &["fim_pre", "prefix"],
    &[
        "<|fim_prefix|>",
        "<fim-prefix>",
        "<fim_prefix>",
        "<｜fim▁begin｜>",
        "<PRE>",
        "▁<PRE>",
        "<|code_prefix|>",
        "[PREFIX]",
    ],
);
const SUFFIX: Role = (
    &["fim_suf", "suffix"],
    &[
        "<|fim_suffix|>",
        "<fim-suffix>",
        "<fim_suffix>",
        "<｜fim▁hole｜>",
        "<SUF>",
        "▁<SUF>",
        "<|code_suffix|>",
        MISTRAL_SUFFIX,
    ],
);
const MIDDLE: Role = (
    &["fim_mid", "middle"],
    &["<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>", "<|code_middle|>"],
);
const REPOSITORY: Role = (&["fim_rep"], &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<repo_name>", "<reponame>"]);
const FILE: Role = (&["fim_sep"], &["<|file_sep|>", "<file_sep>", "<|file_separator|>"]);
const END: Role = (&["fim_pad"], &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "▁<EOT>"]);
/// Its models take the suffix first, and go on from the prefix with no token between.
const MISTRAL_SUFFIX: &str = "[SUFFIX]";

pub(crate) struct InfillTokens {
    prefix: u32,
    suffix: u32,
    middle: Option<u32>,
    repository: Option<u32>,
    file: Option<u32>,
    /// All of the above, and padding. Any of them ends the middle.
    ends: Vec<u32>,
}

impl InfillTokens {
    /// Also makes them control tokens, so that code which quotes one stays text.
    pub fn read(file: &Gguf, vocabulary: &mut Vocabulary) -> Option<InfillTokens> {
        let all = [PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE, END].map(|(keys, spellings)| {
            let named = keys.iter().find_map(|key| vocabulary.role(file, key, None));
            named.or_else(|| spellings.iter().find_map(|spelling| vocabulary.id(spelling.as_bytes())))
        });
        let [Some(prefix), Some(suffix), middle, repository, file, _] = all else { return None };
        let is_mistral = vocabulary.id(MISTRAL_SUFFIX.as_bytes()) == Some(suffix);
        let (middle, ends) = (if is_mistral { None } else { Some(middle?) }, Vec::from_iter(all.into_iter().flatten()));
        for &token in &ends {
            let kind = &mut vocabulary.kinds[token as usize];
            *kind = if *kind == Kind::UserDefined { Kind::Control } else { *kind };
        }
        Some(InfillTokens { prefix, suffix, middle, repository, file, ends })
    }
}

impl Tokenizer {
    pub fn can_infill(&self) -> bool {
        self.infill.is_some() || self.infill_by_template("", "").is_some()
    }

    /// The tokens that end an answer to this prompt, besides those that end any. There are none unless it has a suffix.
    pub fn infill_ends(&self, prompt: &[u32]) -> &[u32] {
        self.infill.as_ref().filter(|infill| prompt.contains(&infill.suffix)).map_or(&[], |infill| &infill.ends)
    }

    /// `files` are the names and the texts of other files, which the model may learn from.
    pub fn encode_infill(&self, prefix: &str, suffix: &str, files: &[(&str, &str)]) -> Result<Vec<u32>> {
        let Some(infill) = &self.infill else {
            let prompt = self.infill_by_template(prefix, suffix).ok_or(Error::NoInfill)?;
            return Ok(self.begin(self.encode_raw(&prompt?)));
        };
        let mut tokens = Vec::new();
        let mut add = |mark: Option<u32>, text: &str| tokens.extend(mark.into_iter().chain(self.encode(text)));
        // The layout is that of Qwen2.5-Coder's training on whole repositories.
        if !files.is_empty() && infill.repository.is_some() {
            add(infill.repository, "project\n");
        }
        files.iter().for_each(|(name, text)| add(infill.file, &format!("{name}\n{text}\n")));
        if !files.is_empty() && infill.file.is_some() {
            add(infill.file, "current\n");
        }
        if infill.middle.is_some() {
            add(Some(infill.prefix), prefix);
            add(Some(infill.suffix), suffix);
            add(infill.middle, "");
        } else {
            add(Some(infill.suffix), suffix);
            add(Some(infill.prefix), prefix);
        }
        Ok(self.begin(tokens))
    }

    fn infill_by_template(&self, prefix: &str, suffix: &str) -> Option<Result<String>> {
        self.chat_format
            .as_ref()
            .filter(|format| format.source.contains(".Suffix"))?
            .template()
            .ok()?
            .render_infill(prefix, suffix)
    }
}
