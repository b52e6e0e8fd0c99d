//! Turns a conversation into tokens, such that only the template can write control tokens.

use std::collections::{HashMap, HashSet};

use crate::error::{Error, Result};
use crate::special::Fragment;
use crate::vocabulary::Kind;
use crate::{Message, Template, Tokenizer};

/// Private-use characters stand in for the control tokens that messages quote, while the template runs.
const STAND_INS: std::ops::RangeInclusive<char> = '\u{F0000}'..='\u{10FFFD}';

impl Tokenizer {
    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// The prompt that asks for the next answer in a conversation.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let source = self.template.as_deref().ok_or(Error::NoTemplate)?;
        let [bos, eos] = [self.bos, self.eos].map(|token| token.map(|token| self.spelling(token)).unwrap_or_default());

        let texts = messages.iter().flat_map(|message| [message.role.as_str(), &message.content]).chain([source]);
        let taken: HashSet<char> =
            texts.flat_map(str::chars).filter(|character| STAND_INS.contains(character)).collect();
        let mut free = STAND_INS.filter(|character| !taken.contains(character));
        let mut stand_ins = HashMap::new();
        let mut hide =
            |text: &str| -> Result<String> {
                let mut hidden = String::with_capacity(text.len());
                for fragment in self.special.split(text) {
                    match fragment {
                        Fragment::Text(text) => hidden.push_str(text),
                        Fragment::Token(token) if self.vocabulary.kinds[token as usize] != Kind::Control => {
                            hidden.push_str(&self.spelling(token));
                        }
                        Fragment::Token(token) => {
                            let stand_in = stand_ins.entry(token).or_insert_with(|| free.next());
                            hidden.push(stand_in.ok_or_else(|| {
                                Error::Template("the messages use every private-use character".into())
                            })?);
                        }
                    }
                }
                Ok(hidden)
            };
        let hidden =
            messages.iter().map(|message| Ok(Message { role: hide(&message.role)?, content: hide(&message.content)? }));
        let prompt = Template::new(source)?.render(&hidden.collect::<Result<Vec<_>>>()?, &bos, &eos)?;

        let quoted: HashMap<char, u32> =
            stand_ins.into_iter().filter_map(|(token, stand_in)| Some((stand_in?, token))).collect();
        let tokens = self.encode_fragments(self.special.split(&prompt), |text, tokens| {
            let mut shown = String::with_capacity(text.len());
            for character in text.chars() {
                match quoted.get(&character) {
                    Some(&token) => shown.push_str(&self.spelling(token)),
                    None => shown.push(character),
                }
            }
            self.encode_plain(&shown, tokens);
        });
        Ok(self.begin(tokens))
    }
}
