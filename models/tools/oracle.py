"""llama.cpp as the source of expected values, and the distance between two sets of logits."""

import subprocess
from pathlib import Path

import numpy as np
from llama_cpp import GGML_TYPE_Q8_0, Llama
from numpy.typing import NDArray

Floats = NDArray[np.float32]
POSITIONS = 96


def logits(model: Path, tokens: list[int], q8_0_cache: bool = False) -> Floats:
    """Those of the last positions."""
    cache = GGML_TYPE_Q8_0 if q8_0_cache else None
    llama = Llama(
        str(model), n_ctx=len(tokens) + 8, logits_all=True, verbose=False, flash_attn=q8_0_cache, type_k=cache, type_v=cache
    )
    llama.eval(tokens)
    return np.array(llama.scores[: len(tokens)][-POSITIONS:], np.float32)


def tokenize(model: Path, texts: list[str]) -> list[list[int]]:
    llama = Llama(str(model), vocab_only=True, verbose=False)
    return [llama.tokenize(text.encode(), add_bos=False, special=False) for text in texts]


def quantize(source: Path, out: Path, form: str) -> None:
    """Every matrix gets exactly this format. F32 widens a quantised file."""
    command = ["llama-quantize", "--allow-requantize", "--pure", str(source), str(out), form]
    subprocess.run(command, check=True, capture_output=True)


def divergence(reference: Floats, other: Floats) -> float:
    """Mean KL divergence over positions."""
    p, q = (
        rows.astype(np.float64) - np.logaddexp.reduce(rows.astype(np.float64), 1, keepdims=True)
        for rows in (reference, other)
    )
    return float((np.exp(p) * (p - q)).sum(1).mean())


def expectation(model: Path, tokens: list[int], is_float: bool, scratch: Path, q8_0_cache: bool = False) -> tuple[Floats, float]:
    """The logits to compare with, and the largest divergence that counts as a match.

    Engines round activations differently, so a quantised file or cache is held to the widened file with an F16 cache.
    """
    if is_float and not q8_0_cache:
        return logits(model, tokens), 1e-4
    widened = model if is_float else scratch / "widened.gguf"
    if not is_float:
        quantize(model, widened, "F32")
    exact = logits(widened, tokens)
    return exact, 1.25 * divergence(exact, logits(model, tokens, q8_0_cache)) + 1e-3
