"""Compares vkinfer's logits with llama.cpp's, in one batch and token by token. Exits with 1 on a mismatch."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

import oracle

TEXT = (
    "A card reads every weight once for each token that it writes, so its memory sets the pace. A prompt is different: "
    "hundreds of tokens share each read, and the arithmetic becomes the limit. People who own several old cards want "
    "both to be fast, and they want a model of 20 gigabytes to fit in 22. The planner therefore counts bytes exactly, "
    "measures each device, and tries every order. It prints what it chose, and why the slowest card was left out."
)
PLAIN_FLOATS = (gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16)


def mismatches(model: Path, args: argparse.Namespace, scratch: Path) -> int:
    tokens = oracle.tokenize(model, [TEXT * (2 + args.depth // 50)])[0][: args.depth + oracle.POSITIONS]
    tensors = gguf.GGUFReader(model).tensors
    is_float = all(tensor.tensor_type in PLAIN_FLOATS for tensor in tensors)
    by_rank = is_float and args.kv == "f16" and any("_exps" in tensor.name for tensor in tensors)
    expected, tolerance = oracle.expectation(model, tokens, is_float, scratch, args.kv == "q8_0")
    count = 0
    for flags in args.flags:
        for rows in args.ubatch.split(","):
            out = scratch / "ours.npy"
            command = [args.vkinfer, "eval", model, "--tokens", ",".join(map(str, tokens)), "--logits", out]
            sizes = ["-c", str(args.depth + 128), "-ub", rows, "--kv", args.kv]
            subprocess.run([*command, *sizes, *flags.split()], check=True, capture_output=True)
            found = oracle.divergence(expected, np.load(out, mmap_mode="r")[-oracle.POSITIONS :], by_rank)
            count += not found <= tolerance
            print(
                f"{model.name} {flags} -ub {rows}: {found:.2e} of {tolerance:.2e}",
                "ok" if found <= tolerance else "WRONG",
                flush=True,
            )
    return count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument(
        "--flags", action="append", required=True, help='a placement, such as "-dev vk0 --kernels int8"'
    )
    parser.add_argument("--depth", type=int, default=0, help="tokens before the 96 that are compared")
    parser.add_argument("--ubatch", default="96,1", help="the batch sizes to try")
    parser.add_argument("--kv", choices=["f16", "q8_0"], default="f16")
    parser.add_argument("--vkinfer", default="target/release/vkinfer")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(sum(mismatches(model, arguments, Path(folder)) for model in arguments.models) > 0)
