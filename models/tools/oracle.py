"""llama.cpp as the source of expected values, and the distance between two sets of logits."""

import subprocess
from pathlib import Path

import numpy as np
from llama_cpp import Llama
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def logits(model: Path, tokens: list[int]) -> Floats:
    llama = Llama(str(model), n_ctx=len(tokens) + 8, logits_all=True, verbose=False)
    llama.eval(tokens)
    return np.array(llama.scores[: len(tokens)], np.float32)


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


def expectation(model: Path, tokens: list[int], is_float: bool, scratch: Path) -> tuple[Floats, float]:
    """The logits to compare with, and the largest divergence that counts as a match.

    Engines round activations differently, so a quantised file is held to its own widened copy.
    """
    if is_float:
        return logits(model, tokens), 1e-4
    widened = scratch / "widened.gguf"
    quantize(model, widened, "F32")
    exact = logits(widened, tokens)
    return exact, 1.25 * divergence(exact, logits(model, tokens)) + 1e-3
