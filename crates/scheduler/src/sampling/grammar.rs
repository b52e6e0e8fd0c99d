//! Holds an answer to a JSON Schema, with llguidance.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value as Json, json};
use vkinfer_common::{Error, MakeError, Result};
use vkinfer_text::{CALL_MARKS, OPENING_TOKENS, Tokenizer};

const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_SCHEMA_DEPTH: usize = 64;
/// Enough to indent, and too little for a small model to be lost in.
const WHITE_SPACE: &str = r"[\x20\x0A\x0D\x09]{1,16}";

/// Compiles schemas for one vocabulary, which it indexes at the first.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocabulary: u32,
    factory: OnceLock<Result<(ParserFactory, Vec<u32>)>>,
}

/// A schema, and how far an answer has come in it.
pub(crate) struct Grammar {
    matcher: Matcher,
    /// The matcher knows the first of these, and each ends the turn.
    ends: Vec<u32>,
    /// A turn may start with these, to reason first,
    pub openings: Vec<u32>,
    /// or with these, to call a tool instead.
    pub escapes: Vec<u32>,
}

/// The tokens that may come next.
pub(crate) struct Mask(SimpleVob);

fn unusable(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the schema cannot be enforced: {}", cause.to_string().lines().next().unwrap_or_default()))
}

fn depth(value: &Json) -> usize {
    match value {
        Json::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Json::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

pub(crate) fn check_schema(schema: Json) -> Result<Json> {
    match (depth(&schema), schema.to_string().len()) {
        _ if !schema.is_object() => Err(unusable("it is not a JSON object")),
        (levels, _) if levels > MAX_SCHEMA_DEPTH => {
            Err(unusable(format_args!("it is {levels} levels deep, and the limit is {MAX_SCHEMA_DEPTH}")))
        }
        (_, bytes) if bytes > MAX_SCHEMA_BYTES => {
            Err(unusable(format_args!("it has {bytes} bytes, and the limit is {MAX_SCHEMA_BYTES}")))
        }
        _ => Ok(schema),
    }
}

/// A format is only a hint, and llguidance refuses a schema with one that it cannot enforce, such as Pydantic's `path`.
fn drop_unknown_formats(schema: &mut Json) {
    const KNOWN: [&str; 10] =
        ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
    match schema {
        Json::Array(items) => items.iter_mut().for_each(drop_unknown_formats),
        Json::Object(fields) => {
            fields.retain(|key, value| key != "format" || value.as_str().is_none_or(|name| KNOWN.contains(&name)));
            let is_schema = |key: &str, value: &Json| !["const", "enum"].contains(&key) || value.get("type").is_some();
            fields
                .iter_mut()
                .filter(|(key, value)| is_schema(key, value))
                .for_each(|(_, value)| drop_unknown_formats(value));
        }
        _ => {}
    }
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize) -> Grammars {
        Grammars { tokenizer, vocabulary: vocabulary as u32, factory: OnceLock::new() }
    }

    fn index(&self) -> Result<(ParserFactory, Vec<u32>)> {
        let tokenizer = &self.tokenizer;
        let ends = Vec::from_iter((0..self.vocabulary).filter(|&token| tokenizer.ends_turn(token)));
        let end = *ends.first().ok_or_else(|| unusable("the model has no token that ends a turn"))?;
        let spelling = |token| {
            let mut bytes = Vec::new();
            match tokenizer.is_control(token) || tokenizer.ends_turn(token) {
                true => bytes.extend([TokTrie::SPECIAL_TOKEN_MARKER].into_iter().chain(format!("<{token}>").bytes())),
                false => tokenizer.decode(token, &mut bytes),
            }
            bytes
        };
        let spellings = Vec::from_iter((0..self.vocabulary).map(spelling));
        let trie = TokTrie::from(&TokRxInfo::new(self.vocabulary, end), &spellings);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(unusable)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok((factory, ends))
    }

    /// `schema` has passed [`check_schema`].
    pub fn compile(&self, schema: &Json, may_call_instead: bool) -> Result<Grammar> {
        self.build(schema, may_call_instead, false)
    }

    /// Passes over keywords that cannot be enforced, such as `uniqueItems`.
    pub fn compile_leniently(&self, schema: &Json) -> Result<Grammar> {
        self.build(schema, false, true)
    }

    fn build(&self, schema: &Json, may_call_instead: bool, is_lenient: bool) -> Result<Grammar> {
        let (factory, ends) = self.factory.get_or_init(|| self.index()).as_ref().map_err(Error::clone)?;
        let mut schema = schema.clone();
        drop_unknown_formats(&mut schema);
        schema["x-guidance"] = json!({"whitespace_pattern": WHITE_SPACE, "coerce_one_of": true, "lenient": is_lenient});
        let matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_json_schema(schema)));
        let tokens = |spellings: &[&str]| {
            let known = spellings.iter().filter_map(|spelling| self.tokenizer.token(spelling));
            known.filter(|&token| token < self.vocabulary).collect()
        };
        let escapes = tokens(if may_call_instead { &CALL_MARKS } else { &[] });
        // A model that has such a token and was never taught to reason would not close it.
        let template = self.tokenizer.chat_format.as_ref().map_or(String::new(), |format| format.source.to_lowercase());
        let reasons = ["think", "channel", "reasoning"].iter().any(|word| template.contains(word));
        let openings = tokens(if reasons { &OPENING_TOKENS } else { &[] });
        let mut grammar = Grammar { matcher, ends: ends.clone(), openings, escapes };
        grammar.mask(false).map(|_| grammar)
    }
}

impl Grammar {
    pub fn mask(&mut self, may_open: bool) -> Result<Mask> {
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(unusable)?;
        let ends = self.ends.iter().filter(|_| allowed.is_allowed(self.ends[0]));
        let starts = self.openings.iter().chain(&self.escapes).filter(|_| may_open);
        Vec::from_iter(ends.chain(starts)).into_iter().for_each(|&token| allowed.allow_token(token));
        if allowed.is_zero() { Err(unusable("no token of the model can go on with it")) } else { Ok(Mask(allowed)) }
    }

    /// Returns whether nothing more may follow.
    pub fn consume(&mut self, token: u32) -> Result<bool> {
        self.matcher.consume_token(token).map_err(unusable)?;
        Ok(self.matcher.is_stopped())
    }
}

impl Mask {
    pub fn apply(&self, logits: &mut [f32]) {
        let forbidden = (0..).zip(logits).filter(|(token, _)| !self.0.is_allowed(*token));
        forbidden.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
    }
}
