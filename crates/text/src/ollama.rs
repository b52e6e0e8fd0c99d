//! What Ollama keeps in its own program, and so leaves out of the files that it converts.

use vkinfer_gguf::Gguf;

use crate::error::Result;
use crate::vocabulary::Vocabulary;
use crate::{ChatFormat, Language, Tokenizer};

/// A Go template that adds nothing, which Ollama gives to base models and to those whose format is in its code.
const PASS_THROUGH: &str = "{{.Prompt}}";

/// The file's own, unless that is the placeholder `default` in a family that is known to have another.
pub(crate) fn pretokenizer<'a>(file: &'a Gguf, vocabulary: &Vocabulary) -> Result<&'a str> {
    Ok(match (file.string("tokenizer.ggml.pre")?.unwrap_or("default"), file.string("general.architecture")?) {
        ("default", Some("gptoss")) => "gpt-4o",
        ("default", Some("mistral3")) => "tekken",
        ("default", Some("llama")) if vocabulary.id(b"<|start_header_id|>").is_some() => "llama-bpe",
        (name, _) => name,
    })
}

/// Ollama's own engine adds no space before Gemma's text, so its converter writes no key to say so.
pub(crate) fn adds_no_space(file: &Gguf) -> bool {
    file.is_from_ollama() && architecture(file).starts_with("gemma")
}

fn architecture(file: &Gguf) -> &str {
    file.get("general.architecture").and_then(|name| name.as_str()).unwrap_or_default()
}

fn builtin_template(file: &Gguf, renderer: Option<&str>) -> Option<String> {
    Some(match architecture(file) {
        _ if renderer == Some("qwen3-coder") => {
            format!("{{%- set is_coder = true -%}}\n{}", include_str!("template/builtin/qwen35.jinja"))
        }
        "gemma3" => include_str!("template/builtin/gemma3.jinja").into(),
        "gemma4" => {
            let per_layer_width =
                file.get("gemma4.embedding_length_per_layer_input").and_then(|width| width.as_usize());
            let is_large = per_layer_width.unwrap_or(0) == 0;
            format!("{{%- set is_large = {is_large} -%}}\n{}", include_str!("template/builtin/gemma4.jinja"))
        }
        "gptoss" | "gpt-oss" => include_str!("template/builtin/gpt-oss.jinja").into(),
        "qwen35" | "qwen35moe" => include_str!("template/builtin/qwen35.jinja").into(),
        _ => return None,
    })
}

/// For a file that has no template. One from any other converter is a base model.
pub(crate) fn missing_template(file: &Gguf) -> Option<String> {
    builtin_template(file, None).filter(|_| file.is_from_ollama() || architecture(file) == "gptoss")
}

impl Tokenizer {
    /// Takes the chat format that Ollama would, given a manifest's Go template and the name of its renderer, which is a
    /// format in Ollama's code.
    pub fn follow_manifest(&mut self, file: &Gguf, go_template: Option<&str>, renderer: Option<&str>) {
        let in_file = self.chat_format.take();
        let go = go_template.map(|source| ChatFormat::new(source, Language::Go));
        let builtin = || builtin_template(file, renderer).map(|source| ChatFormat::new(&source, Language::Jinja));
        self.chat_format = match (in_file, go) {
            (None, _) if renderer.is_some() => builtin().or_else(|| {
                let name = renderer.unwrap_or_default();
                Some(ChatFormat::unusable(format!(
                    "the format {name:?} is built into Ollama, and not into vkinfer; give one with --chat-template-file"
                )))
            }),
            (None, go) if architecture(file) == "gpt-oss" => builtin().or(go),
            (Some(jinja), Some(go)) => {
                let is_built_in = renderer.is_some() || ["gptoss", "gpt-oss"].contains(&architecture(file));
                Some(if is_built_in || can_do_more(&jinja, &go) { jinja } else { go })
            }
            (in_file, go) => in_file.or(go),
        };
    }
}

/// Ollama too prefers the file's template if that alone has tools or reasoning, and nothing is lost by it.
fn can_do_more(jinja: &ChatFormat, go: &ChatFormat) -> bool {
    let has_only = |word: &str, field: &str| jinja.source.contains(word) && !go.source.contains(field);
    go.source.replace(char::is_whitespace, "") == PASS_THROUGH
        || go.template().is_err()
        || !go.source.contains(".Suffix") && (has_only("tools", ".Tools") || has_only("enable_thinking", ".Think"))
}
