//! SentencePiece's BPE: neighbours merge into the vocabulary's best-scoring token. Gemma 4 spells its text in the
//! same way, but merges in the order of a list, and never across the edge of a run of line ends.

use rustc_hash::FxHashSet;
use vkinfer_gguf::Gguf;

use crate::error::Result;
use crate::merge::{Merger, Symbol};
use crate::vocabulary::{Merges, Vocabulary};

pub(crate) const SPACE: &str = "▁";

enum Order {
    /// A rank for each token.
    Scores(Vec<u32>),
    List(Merges),
}

pub(crate) struct SentencePiece {
    order: Order,
    /// Characters that stand side by side in some token. Between any other two, text can be cut without changing its
    /// tokens, which keeps the merge queue short however long the text is.
    neighbours: FxHashSet<(char, char)>,
    byte_tokens: Vec<Option<u32>>,
    pub space_prefix: bool,
}

/// Orders scores from best to worst.
fn rank(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { !bits & (u32::MAX >> 1) }
}

impl SentencePiece {
    pub fn read(file: &Gguf, vocabulary: &Vocabulary, is_gemma4: bool) -> Result<SentencePiece> {
        let spellings = vocabulary.spellings.iter().filter_map(|spelling| std::str::from_utf8(spelling).ok());
        let pairs = spellings.flat_map(|text| text.chars().zip(text.chars().skip(1)));
        let unknown = vocabulary.role(file, "unknown", Some(0));
        let byte_token =
            |byte: u8| vocabulary.id(format!("<0x{byte:02X}>").as_bytes()).or(vocabulary.id(&[byte])).or(unknown);
        Ok(SentencePiece {
            order: match is_gemma4 {
                true => Order::List(vocabulary.merges(file)?),
                false => Order::Scores(vocabulary.per_token(file, "tokenizer.ggml.scores", rank)?),
            },
            neighbours: pairs
                .filter(|pair| !is_gemma4 || pair.0 != '\n' && pair.1 != '\n')
                .chain(is_gemma4.then_some(('\n', '\n')))
                .collect(),
            byte_tokens: (0..=255).map(byte_token).collect(),
            space_prefix: !is_gemma4
                && file.flag("tokenizer.ggml.add_space_prefix")?.unwrap_or(!crate::ollama::adds_no_space(file)),
        })
    }

    /// `text` is not empty, and starts the input or follows a special token.
    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<u32>) {
        let text = format!("{}{}", if self.space_prefix { SPACE } else { "" }, text.replace(' ', SPACE));
        let (mut merger, mut start) = (Merger::default(), 0);
        for (previous, (at, current)) in text.chars().zip(text.char_indices().skip(1)) {
            if !self.neighbours.contains(&(previous, current)) {
                self.encode_run(vocabulary, &text[start..at], &mut merger, tokens);
                start = at;
            }
        }
        self.encode_run(vocabulary, &text[start..], &mut merger, tokens);
    }

    fn encode_run(&self, vocabulary: &Vocabulary, run: &str, merger: &mut Merger, tokens: &mut Vec<u32>) {
        if matches!(self.order, Order::List(_))
            && run.starts_with('\n')
            && let Some(token) = vocabulary.text_id(run.as_bytes())
        {
            return tokens.push(token);
        }
        let bytes = |start: u32, end: u32| &run.as_bytes()[start as usize..end as usize];
        let symbols = run.char_indices().map(|(at, character)| {
            let (start, end) = (at as u32, (at + character.len_utf8()) as u32);
            Symbol { start, end, token: vocabulary.text_id(bytes(start, end)) }
        });
        let join = |left: Symbol, right: Symbol| match &self.order {
            Order::Scores(ranks) => vocabulary.text_id(bytes(left.start, right.end)).map(|id| (ranks[id as usize], id)),
            Order::List(merges) => merges.get(&(left.token?, right.token?)).copied(),
        };
        merger.run(symbols, join, |symbol| match symbol.token {
            Some(token) => tokens.push(token),
            None => tokens
                .extend(bytes(symbol.start, symbol.end).iter().filter_map(|&byte| self.byte_tokens[usize::from(byte)])),
        });
    }
}
