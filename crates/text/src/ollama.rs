//! What Ollama keeps in its own program, and so leaves out of the files that it converts.

use vkinfer_gguf::Gguf;

use crate::error::Result;
use crate::vocabulary::Vocabulary;

const GEMMA3_TEMPLATE: &str = "{{ bos_token }}{% for message in messages if message.role != 'system' %}\
    <start_of_turn>{{ 'model' if message.role == 'assistant' else message.role }}\n\
    {{ messages[0].content ~ '\n\n' if loop.first and messages[0].role == 'system' else '' }}\
    {{ message.content | trim }}<end_of_turn>\n{% endfor %}\
    {% if add_generation_prompt %}<start_of_turn>model\n{% endif %}";

/// The file's own, unless that is the placeholder `default` in a family that is known to have another.
pub(crate) fn pretokenizer<'a>(file: &'a Gguf, vocabulary: &Vocabulary) -> Result<&'a str> {
    Ok(match (file.string("tokenizer.ggml.pre")?.unwrap_or("default"), file.string("general.architecture")?) {
        ("default", Some("gptoss")) => "gpt-4o",
        ("default", Some("mistral3")) => "tekken",
        ("default", Some("llama")) if vocabulary.id(b"<|start_header_id|>").is_some() => "llama-bpe",
        (name, _) => name,
    })
}

pub(crate) fn template(file: &Gguf) -> Option<&'static str> {
    let is_gemma3 = file.get("general.architecture").and_then(|name| name.as_str()) == Some("gemma3");
    (is_gemma3 && file.is_from_ollama()).then_some(GEMMA3_TEMPLATE)
}
