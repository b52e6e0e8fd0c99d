//! How files from Ollama's own converter differ from llama.cpp's. Each spelling is tried where the usual one is absent.

/// The architecture's start, the usual ending of a key or a tensor's name, and Ollama's.
const SPELLINGS: [(&str, &str, &str); 12] = [
    ("gemma3", "rope.freq_base", "rope.global.freq_base"),
    ("gemma3", "rope.freq_base_swa", "rope.local.freq_base"),
    ("gemma4", "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),
    ("gptoss", "attn_output.weight", "attn_out.weight"),
    ("gptoss", "attn_output.bias", "attn_out.bias"),
    ("gptoss", "attn_sinks.weight", "attn_sinks"),
    ("gptoss", "post_attention_norm.weight", "ffn_norm.weight"),
    ("mistral3", "yarn_beta_fast", "beta_fast"),
    ("mistral3", "yarn_beta_slow", "beta_slow"),
    ("mistral3", "yarn_log_multiplier", "mscale_all_dim"),
    ("mistral3", "attention.temperature_scale", "rope.scaling_beta"),
    ("qwen35", "ssm_dt.bias", "ssm_dt"),
];

pub(super) fn architecture(found: &str) -> &str {
    if found == "gptoss" { "gpt-oss" } else { found }
}

pub(super) fn respell(architecture: &str, name: &str) -> Option<String> {
    let mut spellings = SPELLINGS.iter().filter(|(family, ..)| architecture.starts_with(family));
    spellings.find_map(|(_, usual, theirs)| Some(format!("{}{theirs}", name.strip_suffix(usual)?)))
}
