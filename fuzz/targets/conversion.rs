//! A checkpoint in which the input replaces one file. Its first byte says which; of the weights it replaces the header.
#![no_main]

use std::fs;

use vkinfer_fuzz::{fixture, scratch};
use vkinfer_gguf::{Format, Gguf};

const FILES: [&str; 4] = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, content)) = bytes.split_first() else { return };
    for (index, name) in FILES.into_iter().enumerate() {
        let mut file_bytes = fs::read(fixture("llama3-checkpoint").join(name)).unwrap();
        match index == usize::from(choice) % FILES.len() {
            true if name.ends_with(".json") => file_bytes = content.into(),
            true => {
                let end = 8 + u64::from_le_bytes(*file_bytes.first_chunk().unwrap()) as usize;
                file_bytes
                    .splice(..end, (content.len() as u64).to_le_bytes().into_iter().chain(content.iter().copied()));
            }
            false => {}
        }
        fs::write(scratch().join(name), file_bytes).unwrap();
    }
    let out = scratch().join("out.gguf");
    if vkinfer_hub::convert(scratch(), &out, Format::Q4_0, &|_| ()).is_ok() {
        let file = Gguf::open(&out).expect("what was written can be read");
        let _ = (vkinfer_model::Model::from_header(&file), vkinfer_text::Tokenizer::read(&file));
    }
});
