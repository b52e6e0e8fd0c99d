"""Writes each target's first inputs, from the fixtures and from the forms that users and models write."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

MODELS = Path(__file__).parents[1] / "models"
FIXTURES = MODELS / "fixtures"
HEADER_BYTES = 20_000

MANIFEST = {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:aa"}]}
NAMES = ["ollama:small", "ollama:registry.ollama.ai/library/Small:latest", "hf:a/b:Q4_0", "https://hf.co/a/b/", "a/b"]
TURNS = [
    '<think>hm</think> so <tool_call>{"name": "f", "arguments": {"a": "x"}}</tool_call>',
    "<tool_call><function=f><parameter=b>\n12\n</parameter></function></tool_call>",
    '[THINK]hm[/THINK][TOOL_CALLS]f[CALL_ID]7[ARGS]{"b": 1}',
    '<|channel>thought hm<channel|><|tool_call>call:f{a:<|"|>x<|"|>,b:[1,{c:None}]}<tool_call|>',
    "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>so<|end|>",
    '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "x"}',
    '{"name": "f", "parameters": {}}; <|tool_call|>[{"name": "f", "arguments": "{}"}]',
]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/b"}, "c": {"type": "array", "items": {"type": "number", "minimum": 1}}},
    "required": ["a"],
    "$defs": {"b": {"anyOf": [{"type": "string", "pattern": "^a+$", "format": "date"}, {"enum": [1, None]}]}},
}
CALL = {"id": "7", "function": {"name": "f", "arguments": {"a": 1}}}
CHAT = {
    "messages": [
        {"role": "assistant", "content": None, "reasoning": "hm", "thinking": "hm", "tool_calls": [CALL]},
        {"role": "tool", "content": "1", "tool_call_id": "7", "tool_name": "f"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
}
SAMPLING = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 1, "stop": ["a"], "repeat_penalty": 2}
OPENAI = SAMPLING | {"n": 2, "max_tokens": 2, "logit_bias": {"5": 1}, "logprobs": 2, "frequency_penalty": 1}
OLLAMA = {"model": "m", "options": SAMPLING | {"num_predict": 2, "repeat_last_n": 1, "num_ctx": 9}, "keep_alive": "1h"}
RESPONSES = {
    "instructions": "a",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "b"}]},
        {"type": "reasoning", "summary": [{"text": "c"}]},
        {"type": "function_call", "call_id": "7", "namespace": "n", "name": "f", "arguments": "{"},
        {"type": "custom_tool_call_output", "call_id": "7", "output": "d"},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
    "tool_choice": "required",
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
}
MESSAGES = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking"}, {"type": "tool_use", "id": "7", "name": "f"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "7", "content": [{"type": "image"}]}]},
        {"role": "assistant", "content": "b"},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
}
# By the routes' numbers in targets/requests.rs.
REQUESTS: list[tuple[int, object]] = [
    (0, CHAT | OPENAI | {"tool_choice": "required", "stream": True, "stream_options": {"include_usage": True}}),
    (0, {"messages": [{"role": "user", "content": [{"text": "a"}]}], "reasoning_effort": "low"}),
    (1, OPENAI | {"prompt": ["a", [1]], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    (1, {"prompt": [1, 2], "echo": True, "ignore_eos": True}),
    (2, {"input": ["a", [1]], "dimensions": 2, "encoding_format": "base64"}),
    (3, CHAT | OLLAMA | {"think": "high", "format": SCHEMA}),
    (4, OLLAMA | {"prompt": "a", "system": "b", "context": [1], "raw": False, "format": "json", "stream": False}),
    (5, {"input": "a", "truncate": True, "dimensions": 2}),
    (6, {"name": "m", "verbose": True}),
    *((route, RESPONSES | {"stream": route == 7}) for route in (7, 8)),
    *((route, MESSAGES | {"stream": route == 9}) for route in (9, 10)),
    (11, OPENAI | {"prompt": "a\ud83d", "n_predict": 2, "n_probs": 1, "stream": True}),
    (12, {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": "c", "text": "d"}]}),
    (13, {"content": "a", "add_special": True, "with_pieces": True}),
    (14, {"tokens": [1, 2]}),
    (15, CHAT | {"chat_template_kwargs": {"a": 1}, "continue_final_message": True}),
]


def headers(*patterns: str) -> list[bytes]:
    return [path.read_bytes()[:HEADER_BYTES] for pattern in patterns for path in FIXTURES.glob(pattern)]


def checkpoints() -> Iterable[bytes]:
    for folder in FIXTURES.glob("*-checkpoint"):
        for index, name in enumerate(["config.json", "tokenizer.json", "tokenizer_config.json"]):
            yield bytes([index]) + (folder / name).read_bytes()
        weights = (folder / "model.safetensors").read_bytes()
        yield b"\3" + weights[8 : 8 + int.from_bytes(weights[:8], "little")]


def plans() -> Iterable[bytes]:
    """For the model and the rig of targets/rigs_and_plans.rs."""
    host, card = {"device": "cpu", "name": ""}, {"device": "vk0", "name": "P10", "driver": "x", "pci_address": "1"}
    other, whole = card | {"device": "vk1"}, {"units": [0, 5]}
    layouts: list[list[object]] = [
        [host | {"units": [0, 2]}, card | {"units": [2, 5], "streams_from_rows": 16}],
        [host | {"units": [0, 0], "experts_of_layers": 1}, card | whole, other | whole | {"replica": 1}],
        [card | whole | {"tensor_weight": 3}, other | whole | {"tensor_weight": 1}],
    ]
    shape = {"model": {"architecture": "gpt-oss", "layers": 2, "hidden": 32}, "version": 1, "kv": "f16"}
    for stages in layouts:
        yield json.dumps(shape | {"context": 99, "ubatch_size": 32, "parallel": 2, "stages": stages}).encode()


def seeds() -> dict[str, Iterable[bytes]]:
    texts = json.loads((FIXTURES / "tokens.json").read_text())["texts"]
    go_templates = [case["source"] for case in json.loads((FIXTURES / "go-templates.json").read_text())["cases"]]
    vocabularies = [path.read_bytes() for path in FIXTURES.glob("vocabulary-*")]
    return {
        "gguf": headers("*.gguf", "forms/*"),
        "tokenizers": [*headers("llama*.gguf", "qwen3.gguf"), *vocabularies, *(text.encode() for text in texts)],
        "conversion": checkpoints(),
        "rigs_and_plans": [*plans(), *(path.read_bytes() for path in MODELS.glob("*/*.toml"))],
        "references": [f"{name}\n{json.dumps(MANIFEST)}".encode() for name in NAMES],
        "tool_calls": [b"\1" + turn.encode() for turn in TURNS],
        "templates": [f"{source}\0{json.dumps(SCHEMA)}".encode() for source in ["", *go_templates]],
        "requests": [bytes([route]) + json.dumps(body).encode() for route, body in REQUESTS],
    }


if __name__ == "__main__":
    target, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()[target]):
        (folder / f"seed-{number}").write_bytes(seed)
