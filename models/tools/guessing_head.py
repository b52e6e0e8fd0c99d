"""Writes a Qwen 3.5 model of 0.7 GB whose draft head always guesses right, or with --wrong never.

It costs what a real model of its shape does, but its layers add nothing, so it only counts through its vocabulary.
"""

import argparse
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray

from random_gguf import Shape, add_keys, block, format_of, metadata, tensors, weights

SHAPE = Shape("qwen35", layers=24, hidden=1536, ffn=5120, heads=8, kv_heads=2, head=128, vocab=32768, quant="Q8_0")


def write(path: str, is_right: bool) -> None:
    s, rng, writer = SHAPE, np.random.default_rng(0), gguf.GGUFWriter(path, SHAPE.arch)
    add_keys(writer, metadata(s) | {"block_count": s.layers + 1, "nextn_predict_layers": 1})
    writer.add_tokenizer_model("llama")
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_token_list(words + [f"▁w{i}" for i in range(len(words), s.vocab)])
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (s.vocab - len(words)))

    # A right head passes on the token's embedding, and a wrong one the hidden state before it.
    embedding = rng.standard_normal((s.vocab, s.hidden), np.float32)
    projection = np.eye(s.hidden, 2 * s.hidden, 0 if is_right else s.hidden, dtype=np.float32)
    given: dict[str, NDArray[Any]] = {
        "token_embd": embedding,
        "output": np.roll(embedding, 1, 0) / 50,
        "nextn.eh_proj": projection,
    }
    head = [("nextn.eh_proj.weight", projection.shape), *block(s, 3)]
    head += [(f"nextn.{name}.weight", (s.hidden,)) for name in ("enorm", "hnorm")]
    for name, shape in [*tensors(s), *((f"blk.{s.layers}.{name}", shape) for name, shape in head)]:
        form, stem = format_of(s, name, shape), name.removeprefix(f"blk.{s.layers}.").removesuffix(".weight")
        values = gguf.quantize(given[stem], form) if stem in given else weights(rng, s, name, shape, form)
        if "norm" in name:
            values = np.ones(shape, np.float32)
        if name.endswith(("attn_output.weight", "ssm_out.weight", "ffn_down.weight")):
            values[:, :2] = 0  # each block's scale
        writer.add_tensor(name, values if form == Format.F32 else values.reshape(shape[0], -1), raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--wrong", action="store_true")
    arguments = parser.parse_args()
    write(arguments.out, not arguments.wrong)
