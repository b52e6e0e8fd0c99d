"""The KL divergence of each KV cache format from f16, over the second half of a text of 512 tokens.

llama-perplexity measures the same for llama.cpp, with --kl-divergence and -c 512.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

TOKENS = 512
FORMATS = [("q8_0", "q8_0"), ("q8_0", "q4_0"), ("q4_0", "f16"), ("f16", "q4_0"), ("q4_0", "q4_0")]


def log_chances(model: str, tokens: list[int], keys: str, values: str) -> NDArray[np.float64]:
    with tempfile.NamedTemporaryFile() as out:
        flags = ["--tokens", ",".join(map(str, tokens)), "-ctk", keys, "-ctv", values, "--device", "cpu"]
        subprocess.run(["vkinfer", "eval", model, "--logits", out.name, *flags], check=True, capture_output=True)
        rows = np.load(out.name)[TOKENS // 2 :].astype(np.float64)
    return np.asarray(rows - np.logaddexp.reduce(rows, 1, keepdims=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    ids = subprocess.check_output(["vkinfer", "tokenize", arguments.model], input=arguments.text.read_bytes())
    start = json.loads(ids)[:TOKENS]
    exact = log_chances(arguments.model, start, "f16", "f16")
    for pair in FORMATS:
        rounded = log_chances(arguments.model, start, *pair)
        print(*pair, f"{(np.exp(exact) * (exact - rounded)).sum(1).mean():.4f}")
