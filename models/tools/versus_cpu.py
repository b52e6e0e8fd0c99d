"""Times llama.cpp and vkinfer in turn on the CPU, and prints their speeds side by side.

llama.cpp is llama-cpp-python, which pip builds for the processor. Each turn is a process of its own, so the time to the
first token includes loading (but not Python's start), and the peak memory is that program's alone.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from llama_cpp import Llama, llama_synchronize

Figures = dict[str, float]
PROMPT, GENERATED = 512, 128


def llama_cpp_figures(model: Path, threads: int, depth: int) -> Figures:
    start = time.perf_counter()
    llama = Llama(
        str(model), n_ctx=depth + 1024, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )
    rng = np.random.default_rng(0)

    def rate(steps: int, batch: int) -> float:
        tokens = rng.integers(3, llama.n_vocab(), (steps, batch)).tolist()
        start = time.perf_counter()
        for step in tokens:
            llama.eval(step)
            llama_synchronize(llama.ctx)
        return steps * batch / (time.perf_counter() - start)

    rate(1, 2)
    figures = {"first token, s": time.perf_counter() - start}
    llama.reset()
    rate(1, depth)
    for name, shape in {"pp512": (1, PROMPT), "tg128": (GENERATED, 1)}.items():
        llama.n_tokens = depth
        figures[name] = rate(*shape)
    return figures


def run(command: list[str]) -> tuple[str, float]:
    """Its output, and its peak resident memory in MB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return output, usage.ru_maxrss * 1024 / 1e6


def theirs(model: Path, threads: int, depth: int) -> Figures:
    output, peak = run([sys.executable, __file__, str(model), "-t", str(threads), "-d", str(depth), "--peer-alone"])
    return {**json.loads(output), "peak memory, MB": peak}


def ours(vkinfer: str, model: Path, threads: int, depth: int) -> Figures:
    common = [str(model), "--device", "cpu", "-t", str(threads), "-c", str(depth + 1024)]
    start = time.perf_counter()
    run([vkinfer, "run", *common, "--raw", "-p", "a", "-n", "1", "--json"])
    first = time.perf_counter() - start
    output, peak = run([vkinfer, "bench", *common, "-d", str(depth), "-r", "1", "--json"])
    prefill, decode = (row["avg_ts"] for row in json.loads(output))
    return {"pp512": prefill, "tg128": decode, "first token, s": first, "peak memory, MB": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--vkinfer", default="target/release/vkinfer")
    parser.add_argument("-t", "--threads", type=int, default=os.cpu_count())
    parser.add_argument("-d", "--depth", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each program; the median is shown")
    parser.add_argument("--peer-alone", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer_alone:
        print(json.dumps(llama_cpp_figures(arguments.models[0], arguments.threads, arguments.depth)))
        return
    print("| model | test | vkinfer | llama.cpp | ratio |\n|---|---|--:|--:|--:|")
    for model in arguments.models:
        work = (model, arguments.threads, arguments.depth)
        rounds = [(ours(arguments.vkinfer, *work), theirs(*work)) for _ in range(arguments.rounds)]
        for test in rounds[0][0]:
            a, b = (statistics.median(figures[test] for figures in side) for side in zip(*rounds, strict=True))
            print(f"| {model.stem} | {test} | {a:.4g} | {b:.4g} | {a / b:.2f} |", flush=True)


if __name__ == "__main__":
    main()
