"""Tiny models with random weights, written both as GGUF files and as the hub's checkpoints."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save_file

from oracle import Floats
from vocabularies import CHATML, Vocabulary

BASE, CONTEXT = 10000.0, 1024
HUB_NAMES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}  # fmt: skip


@dataclass
class Tiny:
    arch: str
    vocabulary: Vocabulary
    layers: int = 2
    hidden: int = 64
    ffn: int = 96
    heads: int = 4
    kv_heads: int = 2
    head: int = 32
    tied: bool = False
    dtype: type[np.floating[Any]] = np.float16
    # As config.json has it.
    rope: dict[str, Any] = field(default_factory=dict)

    def weights(self) -> dict[str, Floats]:
        """By GGUF name, with rows in the hub's order."""
        queries, keys, tokens = self.heads * self.head, self.kv_heads * self.head, len(self.vocabulary.kinds)
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm.weight": (self.hidden,), "attn_q.weight": (queries, self.hidden),
            "attn_k.weight": (keys, self.hidden), "attn_v.weight": (keys, self.hidden),
            "attn_output.weight": (self.hidden, queries), "ffn_norm.weight": (self.hidden,),
            "ffn_gate.weight": (self.ffn, self.hidden), "ffn_up.weight": (self.ffn, self.hidden),
            "ffn_down.weight": (self.hidden, self.ffn),
        }  # fmt: skip
        if self.arch == "qwen2":
            layer |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
        if self.arch == "qwen3":
            layer |= {"attn_q_norm.weight": (self.head,), "attn_k_norm.weight": (self.head,)}
        shapes = {f"blk.{index}.{name}": shape for index in range(self.layers) for name, shape in layer.items()}
        shapes |= {"token_embd.weight": (tokens, self.hidden), "output_norm.weight": (self.hidden,)}
        shapes |= {} if self.tied else {"output.weight": (tokens, self.hidden)}

        rng, weights = np.random.default_rng(0), {}
        # Weak embeddings under a strong last norm make the logits depend on every layer; strong queries, on position.
        gains = {"token_embd": 0.1, "output": 0.1, "output_norm": 20.0, "attn_q": 2.0, "attn_q_norm": 2.0}
        for name, shape in shapes.items():
            noise = rng.standard_normal(shape)
            values = (
                1 + 0.2 * noise if "norm" in name else 0.3 * noise if "bias" in name else noise / math.sqrt(shape[-1])
            )
            weights[name] = (values * gains.get(name.split(".")[-2], 1.0)).astype(self.dtype).astype(np.float32)
        return weights

    def llama3_factors(self) -> Floats:
        low, high, factor = self.rope["low_freq_factor"], self.rope["high_freq_factor"], self.rope["factor"]
        wavelengths = 2 * math.pi * BASE ** (np.arange(0, self.head, 2) / self.head)
        smooth = (self.rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)
        return np.select([smooth > 1, smooth < 0], [1, factor], 1 / ((1 - smooth) / factor + smooth)).astype(np.float32)

    def write_gguf(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self.arch)
        writer.add_block_count(self.layers)
        writer.add_context_length(CONTEXT)
        writer.add_embedding_length(self.hidden)
        writer.add_feed_forward_length(self.ffn)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head)
        writer.add_value_length(self.head)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_rope_freq_base(BASE)
        if self.rope.get("rope_type") == "llama3":
            writer.add_tensor("rope_freqs.weight", self.llama3_factors())
        elif self.rope:
            writer.add_rope_scaling_type(gguf.RopeScalingType(self.rope["rope_type"]))
            writer.add_rope_scaling_factor(self.rope["factor"])
            writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])
        self.vocabulary.write(writer)
        for name, values in self.weights().items():
            if self.arch == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
                values = values.reshape(-1, 2, self.head // 2, self.hidden).swapaxes(1, 2).reshape(values.shape)
            writer.add_tensor(name, values.astype(self.dtype) if values.ndim == 2 else values)
        finish(writer)

    def write_checkpoint(self, folder: Path) -> None:
        def hub_name(name: str) -> str:
            *layer, stem, suffix = name.split(".")
            return ".".join([*(["model.layers", layer[1]] if layer else []), HUB_NAMES[stem], suffix])

        folder.mkdir(exist_ok=True)
        save_file({hub_name(n): v.astype(self.dtype) for n, v in self.weights().items()}, folder / "model.safetensors")
        config = {
            "model_type": self.arch, "num_hidden_layers": self.layers, "max_position_embeddings": CONTEXT,
            "hidden_size": self.hidden, "intermediate_size": self.ffn, "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads, "head_dim": self.head, "rms_norm_eps": 1e-6, "rope_theta": BASE,
            "rope_scaling": self.rope or None, "vocab_size": len(self.vocabulary.kinds),
            "tie_word_embeddings": self.tied,
        }  # fmt: skip
        settings = {
            "eos_token": "<|im_end|>",
            "add_bos_token": not self.vocabulary.is_byte_level,
            "chat_template": CHATML,
        }
        for name, content in (
            ("config", config),
            ("tokenizer", self.vocabulary.tokenizer_json()),
            ("tokenizer_config", settings),
        ):
            (folder / f"{name}.json").write_text(json.dumps(content) + "\n")


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
