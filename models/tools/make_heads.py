"""Writes models/fixtures/heads: random draft heads for the tiny models, with llama.cpp's logits.

LLAMA_LIB=FOLDER python models/tools/make_heads.py
"""

import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import head_oracle

FIXTURES = Path(__file__).parents[1] / "fixtures"
STEPS = 4
ASSISTANT_HIDDEN, ASSISTANT_FFN, ASSISTANT_HEADS = 24, 40, 2
ASSISTANT_WINDOWED = [True, True, True, False]


@dataclass
class Model:
    arch: str
    keys: dict[str, Any]  # without the architecture's prefix
    tokenizer: list[gguf.ReaderField]
    weights: dict[str, NDArray[Any]]

    @staticmethod
    def read(path: Path) -> "Model":
        reader = gguf.GGUFReader(path)
        fields = reader.fields
        arch = fields["general.architecture"].contents()
        keys = {k.removeprefix(f"{arch}."): f.contents() for k, f in fields.items() if k.startswith(f"{arch}.")}
        tokenizer = [f for k, f in fields.items() if k.startswith("tokenizer.")]
        return Model(arch, keys, tokenizer, {t.name: np.array(t.data) for t in reader.tensors})

    def add(self, name: str, *shape: int, scale: float = 1.0) -> None:
        """The row length comes last. Norms and scales lie around `scale`; matrices multiply a vector's size by it."""
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        values = 1 + 0.2 * values if "norm" in name or "scale" in name else values / math.sqrt(shape[-1])
        is_f32 = len(shape) == 1 or "gate_inp" in name
        self.weights[name] = (scale * values).astype(np.float32 if is_f32 else np.float16)

    def write(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self.arch)
        setters: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        for key, value in self.keys.items():
            setters[type(value)](f"{self.arch}.{key}", value)
        for field in self.tokenizer:
            writer.add_key_value(field.name, field.contents(), *field.types)
        for name, values in self.weights.items():
            writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def with_head(fixture: str, optional: list[str]) -> Model:
    """The head's block has the tensors of the last block, which attends."""
    model = Model.read(FIXTURES / f"{fixture}.gguf")
    layers = model.keys["block_count"]
    vocab, hidden = model.weights["token_embd.weight"].shape
    last, head = f"blk.{layers - 1}.", f"blk.{layers}."
    model.keys |= {"block_count": layers + 1, "nextn_predict_layers": 1}
    for name, values in list(model.weights.items()):
        if name.startswith(last):
            model.add(name.replace(last, head), *values.shape, scale=2.0 if "q_norm" in name else 1.0)
    model.add(f"{head}nextn.eh_proj.weight", hidden, 2 * hidden)
    model.add(f"{head}nextn.enorm.weight", hidden)
    model.add(f"{head}nextn.hnorm.weight", hidden)
    for name in optional:
        shape, scale = ((hidden,), 20.0) if name.endswith("norm") else ((vocab, hidden), 0.1)
        model.add(f"{head}nextn.{name}.weight", *shape, scale=scale)
    return model


def assistant(fixture: str) -> Model:
    main = Model.read(FIXTURES / f"{fixture}.gguf")
    vocab, backbone = main.weights["token_embd.weight"].shape
    hidden, layers = ASSISTANT_HIDDEN, len(ASSISTANT_WINDOWED)
    keys = {k: v for k, v in main.keys.items() if k.startswith(("attention.", "rope.", "context_length"))}
    if isinstance(kv_heads := keys["attention.head_count_kv"], list):
        keys["attention.head_count_kv"] = [kv_heads[-2 if own else -1] for own in ASSISTANT_WINDOWED]
    keys |= {
        "block_count": layers,
        "nextn_predict_layers": layers,
        "embedding_length": hidden,
        "embedding_length_out": backbone,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": ASSISTANT_FFN,
        "attention.head_count": ASSISTANT_HEADS,
        "attention.sliding_window_pattern": ASSISTANT_WINDOWED,
        "attention.shared_kv_layers": layers,
    }
    model = Model("gemma4-assistant", keys, main.tokenizer, {"rope_freqs.weight": main.weights["rope_freqs.weight"]})
    model.add("token_embd.weight", vocab, hidden, scale=0.1)
    model.add("output_norm.weight", hidden, scale=20.0)
    # The fixtures' final norm is about 20 and their scaled embeddings 0.1: make each half count alike.
    model.add("nextn.pre_projection.weight", hidden, 2 * backbone)
    model.weights["nextn.pre_projection.weight"] *= np.repeat(np.array([10, 0.05], np.float16), backbone)
    model.add("nextn.post_projection.weight", backbone, hidden)
    for layer, windowed in enumerate(ASSISTANT_WINDOWED):
        block, head = f"blk.{layer}.", keys["attention.key_length_swa" if windowed else "attention.key_length"]
        for norm in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
            model.add(f"{block}{norm}.weight", hidden)
        model.add(f"{block}attn_q.weight", ASSISTANT_HEADS * head, hidden)
        model.add(f"{block}attn_q_norm.weight", head, scale=0.4)
        model.add(f"{block}attn_output.weight", hidden, ASSISTANT_HEADS * head)
        model.add(f"{block}ffn_gate.weight", ASSISTANT_FFN, hidden)
        model.add(f"{block}ffn_up.weight", ASSISTANT_FFN, hidden)
        model.add(f"{block}ffn_down.weight", hidden, ASSISTANT_FFN)
        model.add(f"{block}layer_output_scale.weight", 1)
    return model


if __name__ == "__main__":
    tokens = json.loads((FIXTURES / "models.json").read_text())["tokens"]
    heads = [
        ("qwen35-mtp", with_head("qwen35", ["shared_head_norm"]), None),
        ("qwen35moe-mtp", with_head("qwen35moe-fused", ["shared_head_head", "embed_tokens"]), None),
        *((f"mtp-{main}", assistant(main), FIXTURES / f"{main}.gguf") for main in ("gemma4-e", "gemma4-26b")),
    ]
    for name, made, main in heads:
        made.write(path := FIXTURES / f"heads/{name}.gguf")
        head_oracle.logits(main or path, main and path, tokens, STEPS).tofile(path.with_suffix(".logits"))
