"""No request, connection or file can take the server from the others."""

import os
import shutil
import socket
import sys

import pytest
from served import ENDLESS, FIXTURES, LLAMA, until, user


def complete(server, prompt, **fields):
    body = {"model": "llama", "prompt": prompt, "max_tokens": 1, "temperature": 0, "ignore_eos": True}
    return server.http.post("/v1/completions", json=body | fields)


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def model_status(server):
    return server.http.get("/status").json()["models"][0]


def test_short_requests_share_the_memory_of_one_long_one(serve):
    server = serve(FIXTURES / "qwen35.gguf", "--alias", "llama", "--vram", "16MiB")
    status = model_status(server)
    assert status["parallel"] == 8 and status["context"] <= 64 * status["pages"] < 8 * status["context"]
    assert complete(server, [5] * (status["context"] - 1)).is_success


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/completions", ENDLESS | {"n": 64}), ("/v1/embeddings", {"input": [[n % 280] * 100_000 for n in range(8)]})],
    ids=["choices", "embeddings"],
)
def test_one_request_cannot_keep_every_slot(serve, path, body):
    server = serve(LLAMA, "-c", str(1 << 20), "--parallel", "4")
    with server.ask_unread(path, body):
        until(lambda: server.metric("requests_waiting") > 0)
        assert complete(server, [1]).is_success


def test_an_error_leaves_other_prompts_cached(serve):
    server, prompt = serve(LLAMA, "-c", "2048", "--parallel", "2"), [n * 7 % 280 for n in range(1000)]
    complete(server, prompt)
    properties = {f"p{n}": {"type": "integer"} for n in range(510)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    assert "cannot be enforced" in complete(server, "x", max_tokens=20, json_schema=schema).text
    assert cached(complete(server, prompt)) == 999


def test_a_model_that_can_never_fit_unloads_nothing(serve):
    # Only the llama has layers enough for this context to overfill the memory.
    small = [FIXTURES / "qwen2.gguf", FIXTURES / "qwen3.gguf"]
    server = serve(*small, LLAMA, "--vram", "24MiB", "-c", "65536", "-ub", "1", "--parallel", "1")
    assert complete(server, [1], model="qwen2").is_success
    before = server.loaded()
    assert complete(server, [1], model="llama").status_code == 503
    assert server.loaded() == before and server.http.get("/health").is_success


def test_devices_that_are_lost_together_stay_lost(serve):
    flags = ["--device", "cpu,cpu,cpu", "--replicas", "3", "--parallel", "1", "-c", "256"]
    server = serve(LLAMA, *flags, env={"VKINFER_LOSE": "cpu:0,cpu#2:0"})
    until(lambda: complete(server, [1], n=3, max_tokens=50) and server.log().count("the model now runs on") == 2)
    until(lambda: server.http.get("/health").is_success)
    assert [stage["device"] for stage in model_status(server)["stages"]] == ["cpu#3"]
    assert complete(server, [1], n=3).is_success


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\nHo", b"GET /health HTTP/1.1\r\n\r\n"])
def test_a_silent_connection_is_closed(serve, sent):
    server = serve(LLAMA, "--timeout", "1")
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port), timeout=120) as connection:
        connection.sendall(sent)
        assert b"".join(iter(lambda: connection.recv(4096), b"")).count(b"200 OK") == sent.count(b"GET")


def test_an_unread_stream_is_cancelled(serve):
    server = serve(LLAMA, "--timeout", "1", "-c", str(1 << 20), "--parallel", "8")
    with server.ask_unread("/v1/completions", ENDLESS | {"n": 8, "logprobs": 1}):
        until(lambda: server.metric("generated_tokens_total") > 0)
        until(server.is_idle, seconds=300)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_logprobs_take_about_the_memory_of_their_response_or_are_refused(serve):
    def peak():
        with open(f"/proc/{server.process.pid}/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    def chat(**fields):
        body = {"messages": user("x"), "n": 16, "ignore_eos": True, "logprobs": True, "top_logprobs": 100}
        return server.http.post("/v1/chat/completions", json=body | fields)

    server = serve(LLAMA, "-c", "4096", "--parallel", "2")
    chat(max_tokens=1)
    before, response = peak(), chat(max_tokens=100)
    assert response.is_success and peak() - before < 4 * len(response.content)
    refusal = chat(max_tokens=4000)
    assert refusal.status_code == 400 and "2000000 logprobs" in refusal.text


@pytest.mark.parametrize("damage", ["cut", "overwritten"])
def test_a_file_that_changes_fails_its_model_alone(serve, tmp_path, damage):
    path = shutil.copy(LLAMA, tmp_path / "llama.gguf")
    server = serve(path, FIXTURES / "qwen2.gguf", "-c", str(1 << 20), "--parallel", "1")
    with server.http.stream("POST", "/v1/completions", json=ENDLESS) as running:
        lines = running.iter_lines()
        next(lines)
        if damage == "cut":
            os.truncate(path, 20_000)
        else:
            with open(path, "r+b") as file:
                file.seek(-1000, os.SEEK_END)
                file.write(bytes(1000))
        assert "overwritten or cut short" in [line for line in lines if line][-1]
    refusal = complete(server, [1])
    assert refusal.status_code == 503 and "overwritten or cut short" in refusal.text
    assert server.http.get("/health").json()["status"] == "failed" and complete(server, [1], model="qwen2").is_success
    shutil.copy(LLAMA, path)
    server.ollama.generate("llama", keep_alive=0)
    assert complete(server, [1]).is_success and server.http.get("/health").is_success


def test_a_conversation_is_on_disk_after_sigterm(serve, tmp_path):
    flags, prompt = (FIXTURES / "qwen35.gguf", "-a", "llama", "--cache-dir", tmp_path / "kept"), list(range(280)) * 3
    first = serve(*flags, "-c", "1024")
    expected = complete(first, prompt, max_tokens=9).json()["choices"]
    first.process.terminate()
    assert first.process.wait(120) == 0
    again = complete(serve(*flags, "-c", "2048", "-cram", "0"), prompt, max_tokens=9)
    assert cached(again) == len(prompt) - 1 and again.json()["choices"] == expected
