/// How each family opens its reasoning, and what lies between that and the answer.
const MARKS: [(&str, &str); 4] = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
];
/// In gpt-oss the answer has a heading too.
const ANSWER_START: &str = "<|message|>";

/// Parts a model's turn into its reasoning and its answer. The opening mark may have been the end of the prompt.
pub fn split_reasoning(text: &str) -> (&str, &str) {
    let split = |&(open, close): &(&str, &str)| match text.trim_start().strip_prefix(open) {
        Some(rest) => Some(rest.split_once(close).unwrap_or((rest, ""))),
        None => text.split_once(close).filter(|(before, _)| !before.contains(open)),
    };
    let (reasoning, answer) =
        MARKS.iter().find_map(split).map_or(("", text), |(before, after)| (before.trim(), after.trim_start()));
    let is_headed = answer.starts_with("<|start|>") || answer.starts_with("<|channel|>");
    (reasoning, if is_headed { answer.split_once(ANSWER_START).map_or("", |(_, answer)| answer) } else { answer })
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_familys_reasoning_is_parted_from_its_answer() {
        for (text, expected) in [
            (" Plain.", ("", " Plain.")),
            ("<think>\nhm\n</think>\n\nYes", ("hm", "Yes")),
            ("hm\n</think>\n\nYes", ("hm", "Yes")),
            ("<think>cut sh", ("cut sh", "")),
            ("Write <think> and </think>.", ("", "Write <think> and </think>.")),
            ("[THINK]hm[/THINK]Yes", ("hm", "Yes")),
            ("<|channel>thought\nhm<channel|>Yes", ("hm", "Yes")),
            ("<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes", ("hm", "Yes")),
            ("<|channel|>final<|message|>Yes", ("", "Yes")),
        ] {
            assert_eq!(super::split_reasoning(text), expected);
        }
    }
}
