"""Starts `vkinfer serve` on a free port of the loopback address."""

import json
import os
import re
import socket
import subprocess
import time
from pathlib import Path

import anthropic
import httpx
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[3]
FIXTURES = ROOT / "models/fixtures"
# Its weights are random, so its answer depends on every token of the prompt.
LLAMA = FIXTURES / "llama.gguf"
PROGRAM = os.environ.get("VKINFER", ROOT / "target/debug/vkinfer")
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
ENDLESS = {"model": "llama", "prompt": [1], "max_tokens": 1 << 30, "ignore_eos": True, "stream": True}


def user(text):
    return [{"role": "user", "content": text}]


def events(response):
    """Of a stream whose events are named by their types."""
    found = [re.fullmatch(r"event: (.*)\ndata: (.*)", text).groups() for text in response.text.split("\n\n")[:-1]]
    assert all(name == json.loads(data)["type"] for name, data in found)
    return [data for _, data in found]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, home, *arguments, env=None, waits=True):
        own = {"HOME": str(home), "VK_ICD_FILENAMES": "none", "VK_DRIVER_FILES": "none"}
        devices = [] if "--device" in arguments else ["--device", "cpu"]
        self.log_path = home / f"{time.monotonic_ns()}.log"
        with self.log_path.open("w") as log:
            command = [PROGRAM, "serve", "--port", "0", "-t", "1", *devices, *arguments]
            variables = {name: value for name, value in (own | (env or {})).items() if value is not None}
            self.process = subprocess.Popen(command, stderr=log, env=variables)
        self.url = until(lambda: re.search(r"http://\S+(?=\n)", self.log()))[0]
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=self.http)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=120)
        self.ollama = ollama.Client(self.url, trust_env=False)
        if waits:
            until(lambda: self.http.get("/health").is_success)

    def log(self):
        assert self.process.poll() in (None, 0), self.log_path.read_text()
        return self.log_path.read_text()

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        values = [own.value for family in families for own in family.samples if own.name == f"vkinfer_{name}"]
        assert values, name
        return sum(values)

    def chat(self, messages, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": messages, "temperature": 0} | fields)

    def prompt(self, messages, **fields):
        return self.http.post("/apply-template", json={"messages": messages} | fields).json()["prompt"]

    def is_idle(self):
        return not any(self.metric(name) for name in ("requests_running", "requests_waiting", "cache_pages_in_use"))

    def loaded(self):
        return [model.model for model in self.ollama.ps().models]

    def ask_unread(self, path, body):
        """Returns the connection, from which nothing has been read."""
        connection, content = (
            socket.create_connection((self.http.base_url.host, self.http.base_url.port)),
            json.dumps(body),
        )
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        return connection

    def stop(self):
        self.process.kill()
        self.process.wait()
        assert "panicked" not in self.log_path.read_text()
