//! GPT-2's kind of BPE: text is cut into words, whose bytes merge in the order of a list.

use unicode_normalization::UnicodeNormalization;
use vkinfer_gguf::Gguf;

use crate::error::Result;
use crate::merge::{Merger, Symbol};
use crate::ollama;
use crate::pretokenizer::Pretokenizer;
use crate::vocabulary::{Merges, Vocabulary};

/// The character that spells each byte in the vocabulary. Those that do not print are moved up to U+0100 and on.
const SPELLING: [char; 256] = {
    let (mut table, mut byte, mut moved) = (['\0'; 256], 0, 0x100);
    while byte < 256 {
        let prints = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
        table[byte as usize] = char::from_u32(if prints { byte } else { moved }).unwrap();
        moved += !prints as u32;
        byte += 1;
    }
    table
};

/// Appends the bytes that a token's spelling stands for.
pub(crate) fn unspell(spelling: &str, bytes: &mut Vec<u8>) {
    for character in spelling.chars() {
        match SPELLING.iter().position(|&other| other == character) {
            Some(byte) => bytes.push(byte as u8),
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
}

pub(crate) struct ByteLevel {
    pub pretokenizer: Pretokenizer,
    merges: Merges,
    byte_tokens: [Option<u32>; 256],
    composes: bool,
}

impl ByteLevel {
    pub fn read(file: &Gguf, vocabulary: &Vocabulary) -> Result<ByteLevel> {
        let (pretokenizer, merges) =
            (Pretokenizer::named(ollama::pretokenizer(file, vocabulary)?)?, vocabulary.merges(file)?);
        let byte_tokens = SPELLING.map(|character| vocabulary.id(character.encode_utf8(&mut [0; 4]).as_bytes()));
        let composes = file.flag("tokenizer.ggml.normalizer.nfc")?.unwrap_or(false);
        Ok(ByteLevel { pretokenizer, merges, byte_tokens, composes })
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<u32>) {
        let composed = self.composes.then(|| text.nfc().collect::<String>());
        let (mut merger, mut spelled) = (Merger::default(), String::new());
        self.pretokenizer.split(composed.as_deref().unwrap_or(text), &mut |word| {
            if self.pretokenizer.whole_words_first {
                spelled.clear();
                spelled.extend(word.bytes().map(|byte| SPELLING[usize::from(byte)]));
                if let Some(token) = vocabulary.text_id(spelled.as_bytes()) {
                    return tokens.push(token);
                }
            }
            let symbol =
                |(start, byte): (u32, u8)| Symbol { start, end: start + 1, token: self.byte_tokens[usize::from(byte)] };
            let join = |left: Symbol, right: Symbol| self.merges.get(&(left.token?, right.token?)).copied();
            // A byte that has no token is dropped, as it was when the model was trained.
            merger.run((0..).zip(word.bytes()).map(symbol), join, |symbol| tokens.extend(symbol.token));
        });
    }
}
