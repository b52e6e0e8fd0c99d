//! A vocabulary with its template, or else a text for the fixtures' vocabularies.
#![no_main]

use std::sync::LazyLock;

use vkinfer_gguf::Gguf;
use vkinfer_text::{Conversation, Tokenizer};

static TOKENIZERS: LazyLock<[Tokenizer; 3]> = LazyLock::new(|| {
    let open = |name| Gguf::open(&vkinfer_fuzz::fixture(&format!("vocabulary-{name}.gguf"))).unwrap();
    ["gpt-2", "sentencepiece", "gemma4"].map(|name| Tokenizer::read(&open(name)).unwrap())
});

fn round_trip(tokenizer: &Tokenizer, text: &str) -> Vec<u8> {
    let (tokens, mut bytes) = (tokenizer.encode(text), Vec::new());
    assert!(tokens.iter().chain(&tokenizer.encode_raw(text)).all(|&token| (token as usize) < tokenizer.token_count()));
    tokens.iter().for_each(|&token| tokenizer.decode(token, &mut bytes));
    bytes
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(tokenizer) = Gguf::from_header(bytes.into(), 1 << 40).ok().and_then(|file| Tokenizer::read(&file).ok())
    {
        let text = "the  World's 12 né\u{2581}☃\n\t<|im_end|></s><think>";
        round_trip(&tokenizer, text);
        (0..tokenizer.token_count() as u32).for_each(|token| tokenizer.decode(token, &mut Vec::new()));
        let messages = vec![serde_json::json!({"role": "user", "content": text})];
        let _ = tokenizer.encode_chat(&Conversation { messages, ..Conversation::default() }, true);
    } else if !bytes.starts_with(b"GGUF") {
        let text = String::from_utf8_lossy(bytes);
        // SentencePiece cannot tell a space from its own sign for one.
        let [by_bytes, ..] = TOKENIZERS.each_ref().map(|tokenizer| round_trip(tokenizer, &text));
        assert_eq!(by_bytes, text.as_bytes());
    }
});
