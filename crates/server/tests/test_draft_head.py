"""A draft head that can be right only if it is given the hidden state of the right position."""

import numpy as np
import pytest
from served import FIXTURES

import gguf

WIDTH = 32


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """Its layers add nothing, and it counts from 0 to 31 in a circle. Its head looks at the hidden state alone."""
    source, path = gguf.GGUFReader(FIXTURES / "heads/qwen35-mtp.gguf"), tmp_path_factory.mktemp("head") / "counter.gguf"
    writer, step = gguf.GGUFWriter(path, "qwen35"), np.roll(np.eye(WIDTH), 1, 0)
    for name, field in source.fields.items():
        if name.startswith(("qwen35.", "tokenizer.")):
            writer.add_key_value(name, field.contents(), *field.types)
    given = {
        "token_embd": np.eye(288, WIDTH),
        "output": 9 * np.eye(288, WIDTH) @ step,
        "eh_proj": np.hstack([0 * step, step]),
    }
    for tensor in source.tensors:
        stem = tensor.name.split(".")[-2]
        factor = 0 if stem in ("attn_output", "ssm_out", "ffn_down") else 1
        values = given.get(stem, np.ones(tensor.data.shape) if "norm" in stem else factor * tensor.data)
        writer.add_tensor(tensor.name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("flags", ["", "--device cpu,cpu --split 2,2"])
def test_every_guess_is_accepted(serve, counter, flags):
    server = serve(counter, "--draft", "mtp", "--draft-tokens", "3", "-c", "1024", "-ub", "24", *flags.split())
    for length in 150, 190:
        prompt = [token % WIDTH for token in range(length)] + [7, 8]
        body = {"prompt": prompt, "max_tokens": 201, "temperature": 0, "ignore_eos": True}
        timings = server.http.post("/v1/completions", json=body).json()["timings"]
        assert timings["draft_n"] == timings["draft_n_accepted"] == 150
