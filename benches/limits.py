"""Times each stated limit's refusal under a memory cap of 1 GiB, and what ten times the input costs below the limits.

python benches/limits.py target/release/vkinfer
"""

import http.client
import json
import os
import re
import resource
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import gguf
import numpy as np

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "models/fixtures/llama.gguf"
PROSE = "The keeper climbed 214 steps, as he did every night, and lit the lamp. "
MIB, PROGRAM = 1 << 20, Path(sys.argv[1]).resolve()
ON_CPU = ("--device", "cpu", "-t", "1")
SUCCESSES = ("status 0", "status 200")
MISSES: list[str] = []


def start(*arguments: object) -> subprocess.Popen[str]:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (1024 * MIB, 1024 * MIB))

    # glibc would reserve 64 MiB of addresses for each thread, which the cap counts though they take no memory.
    variables = os.environ | {"MALLOC_ARENA_MAX": "1", "VK_ICD_FILENAMES": "none", "VK_DRIVER_FILES": "none"}
    command = [str(argument) for argument in (PROGRAM, *arguments)]
    with open("input", "rb") as source:
        return subprocess.Popen(
            command,
            stdin=source,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=variables,
            preexec_fn=cap,
        )


def report(case: str, began: float, outcome: str, expected: str) -> None:
    seconds = time.perf_counter() - began
    print(f"| {case} | {seconds:.3f} |", flush=True)
    if expected not in outcome:
        MISSES.append(f"{case}: {outcome[:200]}")
    elif expected not in SUCCESSES and seconds > 1:
        MISSES.append(f"{case}: the refusal took over a second")


def run(case: str, content: bytes | str, expected: str, *arguments: object) -> None:
    """The content is the file named input, and standard input."""
    Path("input").write_bytes(content if isinstance(content, bytes) else content.encode())
    began, process = time.perf_counter(), start(*arguments)
    errors = process.communicate()[1]
    report(case, began, f"status {process.returncode}: {errors}", expected)


@contextmanager
def serving(*flags: object) -> Iterator[int]:
    process = start("serve", MODEL, "--port", 0, *ON_CPU, *flags)
    assert process.stderr
    try:
        port = int(re.findall(r"\d+$", process.stderr.readline())[0])
        post(port, "/v1/completions", '{"prompt": "a", "max_tokens": 1}')
        yield port
    finally:
        process.kill()


def post(port: int, route: str, body: str) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", route, body)
    response = connection.getresponse()
    return f"status {response.status}: {response.read().decode()}"


def header(tensors: int, keys: int, rest: bytes) -> bytes:
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def repeated(text: str, length: int) -> str:
    return text * (length // len(text))


def refusals_of_files() -> None:
    array, array_kind, string_kind = struct.pack("<Q1sI", 1, b"a", 9), 9, 8
    strings = array + struct.pack("<IQ", string_kind, 30 * MIB) + struct.pack("<Q1s", 1, b"a") * (30 * MIB)
    run("A header of 270 MiB", header(0, 1, strings), "header limit", "inspect", "input")
    run("2^40 tensors", header(1 << 40, 0, b""), "the limit is", "inspect", "input")
    nested = array + struct.pack("<IQ", array_kind, 1) * MIB
    run("Arrays nested a million deep", header(0, 1, nested), "nested more", "inspect", "input")
    run("A rig file nested a million deep", "a = " + "[" * MIB, "error: input", "plan", MODEL, "--rig", "input")
    run("A rig file of 60 MiB", "a = [" + "1," * (30 * MIB) + "]", "error: input", "plan", MODEL, "--rig", "input")
    run("A plan nested a million deep", "[" * MIB, "recursion", "plan", MODEL, "--plan", "input")
    run("A plan of 60 MiB", "[" + "1," * (30 * MIB) + "1]", "error: input", "plan", MODEL, "--plan", "input")
    asking = ("run", MODEL, *ON_CPU, "-c", 4096)
    run("A prompt of 65 MiB", repeated(PROSE, 65 * MIB), "limit of 64.0 MiB", *asking)
    for kind, text in ("prose", PROSE), ("one word", "the"):
        run(f"A prompt of 63 MiB of {kind}", repeated(text, 63 * MIB), "the context holds", *asking)
    templated = (*asking, "-p", "a", "--chat-template-file", "input")
    run("A template of 2 MiB", "a" * 2 * MIB, "the limit is", *templated)
    run("A template nested 100,000 deep", "{{ " + "(" * 100_000, "template failed", *templated)
    loops = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"
    run("A template that loops", loops, "does not finish", *templated)
    pages = "{% set page = 'x' * 999999 %}{% for a in range(9999) %}{{ page }}{% endfor %}"
    run("A template that writes without end", pages, "does not finish", *templated)


def refusals_of_requests() -> None:
    def chat(**fields: object) -> str:
        return json.dumps({"messages": [{"role": "user", "content": "a"}], "stream": False} | fields)

    prose, arguments = repeated(PROSE, 8 * MIB - 99), json.dumps({"a": [[]] * 1_500_000})
    calling = [{"role": "assistant", "tool_calls": [{"id": "7", "function": {"name": "f", "arguments": arguments}}]}]
    cases = [
        ("A body of 9 MiB", "/api/chat", chat(x=" " * 9 * MIB), "status 413"),
        ("A body of 900,000 small objects", "/api/chat", chat(tools=[{"": 0}] * 900_000), "status 413"),
        ("300,000 tools", "/api/chat", chat(tools=[{"a": 0}] * 300_000), "the tools take"),
        ("A body nested a million deep", "/api/chat", '{"format": ' + "[" * MIB, "recursion"),
        ("A schema of 2 MiB", "/api/chat", chat(format={"enum": list(range(300_000))}), "status 400"),
        ("200,000 messages", "/api/chat", chat(messages=[{"role": "user"}] * 200_000), "the limit is"),
        ("A call with 1,500,000 arguments", "/v1/chat/completions", chat(messages=calling), "status 413"),
        ("A chat of 8 MiB", "/api/chat", chat(messages=[{"role": "user", "content": prose}]), "context holds"),
        ("A text of 8 MiB to complete", "/v1/completions", json.dumps({"prompt": prose}), "context holds"),
        ("A text of 8 MiB to embed", "/api/embed", json.dumps({"input": prose, "truncate": False}), "context holds"),
        ("A million token ids", "/v1/completions", json.dumps({"prompt": [5] * MIB}), "context holds"),
    ]
    with serving("-c", 4096) as port:
        for case, route, body, expected in cases:
            began = time.perf_counter()
            report(case, began, post(port, route, body), expected)


def shutdown() -> None:
    process = start("serve", MODEL, "--port", 0, *ON_CPU, "-c", 1 << 16)
    assert process.stderr
    connection = http.client.HTTPConnection("127.0.0.1", int(re.findall(r"\d+$", process.stderr.readline())[0]))
    connection.request(
        "POST", "/v1/completions", '{"prompt": "a", "max_tokens": 60000, "ignore_eos": true, "stream": true}'
    )
    connection.getresponse().readline()
    began = time.perf_counter()
    process.terminate()
    report("SIGTERM during an answer", began, f"status {process.wait()}", "status 0")
    if time.perf_counter() - began > 5:
        MISSES.append("the server took over five seconds to stop")


def write_vocabulary(tokens: int, tensors: int) -> None:
    writer = gguf.GGUFWriter("vocabulary", "llama")
    words = ("".join(letters) for length in range(1, 6) for letters in product(ascii_lowercase, repeat=length))
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(islice(words, tokens)))
    writer.add_token_scores([-float(rank) for rank in range(tokens)])
    for index in range(tensors):
        writer.add_tensor_info(f"v.{index}", (8,), np.dtype("float32"), 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate("vocabulary", Path("vocabulary").stat().st_size + 32 * (tensors + 1))


def growth() -> None:
    for factor in 1, 10:
        text = repeated(PROSE, factor * MIB)
        run(f"Tokenizing {factor} MiB", text, "status 0", "tokenize", MODEL.with_name("vocabulary-gpt-2.gguf"))
    for factor in 1, 10:
        flags = ("-p", 800 * factor, "-n", 0, "-r", 1, *ON_CPU)
        run(f"Reading {800 * factor} tokens twice", "", "status 0", "bench", MODEL.with_name("gemma3.gguf"), *flags)
    for factor in 1, 10:
        write_vocabulary(100_000 * factor, 0)
        run(f"A vocabulary of {100_000 * factor} tokens", "abc", "status 0", "tokenize", "vocabulary")
    for factor in 1, 10:
        write_vocabulary(9, 6000 * factor)
        run(f"Listing {6000 * factor} tensors", "", "status 0", "inspect", "vocabulary", "--tensors")
    body = json.dumps({"prompt": PROSE, "max_tokens": 64, "ignore_eos": True})
    with serving("-c", 512, "--parallel", 8) as port:
        for clients in 48, 480:
            with ThreadPoolExecutor(clients) as pool:
                began, answers = (
                    time.perf_counter(),
                    pool.map(lambda _: post(port, "/v1/completions", body), range(clients)),
                )
                report(f"{clients} clients at once", began, max(answers), "status 200")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print("| Case | Seconds |\n|---|--:|")
        refusals_of_files()
        refusals_of_requests()
        shutdown()
        growth()
    sys.exit("\n".join(MISSES) or None)
