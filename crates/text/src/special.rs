//! Finds the tokens that are matched whole, before any other rule.

use std::collections::BTreeMap;

use aho_corasick::AhoCorasick;

use crate::error::{Error, Result};
use crate::vocabulary::{Kind, Vocabulary};

/// Room for a speech model's 130,000 codes. A matcher takes dozens of times as much memory.
const MAX_SPECIAL_BYTES: usize = 8 << 20;
/// Each further length is a further pass over the text.
const MAX_SPECIAL_TOKEN_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub(crate) enum Fragment<'a> {
    /// Never empty.
    Text(&'a str),
    Token(u32),
}

/// One matcher for each length, longest first: where two overlap, the longer token wins wherever it starts.
pub(crate) struct Matcher(Vec<(AhoCorasick, Vec<u32>)>);

impl Matcher {
    pub fn new(vocabulary: &Vocabulary, kinds: &[Kind]) -> Result<Matcher> {
        let mut by_length = BTreeMap::<_, Vec<u32>>::new();
        for ((id, spelling), kind) in (0..).zip(&vocabulary.spellings).zip(&vocabulary.kinds) {
            // Matches of valid UTF-8 start and end between characters.
            if kinds.contains(kind) && !spelling.is_empty() && std::str::from_utf8(spelling).is_ok() {
                by_length.entry(spelling.len()).or_default().push(id);
            }
        }
        if by_length.keys().any(|&len| len > MAX_SPECIAL_TOKEN_BYTES)
            || by_length.iter().map(|(len, ids)| len * ids.len()).sum::<usize>() > MAX_SPECIAL_BYTES
        {
            return Err(Error::Vocabulary(format!(
                "its special tokens pass the limit of {MAX_SPECIAL_TOKEN_BYTES} bytes each or {MAX_SPECIAL_BYTES} in all"
            )));
        }
        let build = |ids: Vec<u32>| {
            let matcher = AhoCorasick::new(ids.iter().map(|&id| &vocabulary.spellings[id as usize]));
            Ok((matcher.map_err(|error| Error::Vocabulary(error.to_string()))?, ids))
        };
        by_length.into_values().rev().map(build).collect::<Result<_>>().map(Matcher)
    }

    pub fn split<'a>(&self, text: &'a str) -> Vec<Fragment<'a>> {
        let as_text = |text: &'a str| (!text.is_empty()).then_some(Fragment::Text(text));
        let mut fragments = Vec::from_iter(as_text(text));
        for (matcher, ids) in &self.0 {
            for fragment in std::mem::take(&mut fragments) {
                let Fragment::Text(text) = fragment else {
                    fragments.push(fragment);
                    continue;
                };
                let mut at = 0;
                for found in matcher.find_iter(text) {
                    fragments.extend(as_text(&text[at..found.start()]));
                    fragments.push(Fragment::Token(ids[found.pattern()]));
                    at = found.end();
                }
                fragments.extend(as_text(&text[at..]));
            }
        }
        fragments
    }
}
