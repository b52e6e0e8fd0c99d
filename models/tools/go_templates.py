"""Writes fixtures/go-templates.json: the prompts that Ollama renders from a few Go templates.

Usage: go_templates.py OLLAMA_PROGRAM
"""

import hashlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEMPLATES = [
    "{{ if .System }}S: {{ .System }}\n{{ end }}{{ if .Prompt }}U: {{ .Prompt }}\n{{ end }}A: {{ .Response }}.\n",
    "{{ .System }} [{{ .Prompt }}] ",
    """{{- $name := "" }}{{ if or .System .Tools }}<sys>{{ .System }}{{ range .Tools }}
{{ json . }} {{ json .Function.Parameters }}{{ range $key, $own := .Function.Parameters.Properties }}
{{ $key }}: {{ toTypeScriptType $own }} {{ $own.Description }}{{ end }}{{ end }}</sys>{{ end }}
{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "system" }}{{ continue }}{{ end }}<{{ .Role }}>{{ .Content }}
{{- range .ToolCalls }}{{ $name = .Function.Name }}{{ printf "%s!" $name }}{{ .Function.Arguments }}{{ end }}
{{- if eq .Role "tool" }} from {{ $name }}{{ end }}</>
{{- if and $last (ne .Role "assistant") }}<assistant>{{ end }}{{ end }}""",
]
PROPERTIES = {"to": {"description": "A <city>", "type": "string"}, "days": {"type": ["integer", "null"]}}
PARAMETERS = {"properties": PROPERTIES, "required": ["to"], "type": "object"}
TOOL = {"type": "function", "function": {"name": "go", "description": "Goes", "parameters": PARAMETERS}}
CALL = {"function": {"name": "go", "arguments": {"to": "A & B", "days": 2}}}


def say(role: str, content: str, **more: object) -> dict[str, object]:
    return {"role": role, "content": content, **more}


CONVERSATIONS: list[dict[str, Any]] = [
    {"messages": [say("user", "a")]},
    {"messages": [say("system", "s"), say("user", "a"), say("assistant", "b"), say("user", "c")]},
    {"messages": [say("system", "s"), say("system", "t"), say("user", "a"), say("user", "b")]},
    {"messages": [say("user", "a"), say("assistant", "b"), say("system", "s"), say("user", "c")]},
    {"messages": [say("user", "a"), say("assistant", "", tool_calls=[CALL]), say("tool", "r")], "tools": [TOOL]},
]


def store_model(store: Path, name: str, template: str) -> None:
    def layer(kind: str, data: bytes) -> dict[str, object]:
        digest = hashlib.sha256(data).hexdigest()
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    manifest = store / "manifests/registry.ollama.ai/library" / name / "latest"
    for folder in manifest.parent, store / "blobs":
        folder.mkdir(parents=True, exist_ok=True)
    weights = layer("ollama.image.model", (FIXTURES / "llama.gguf").read_bytes())
    layers = [weights, layer("ollama.image.template", template.encode())]
    config = layer("docker.container.image.v1+json", b'{"model_format": "gguf"}')
    manifest.write_text(json.dumps({"schemaVersion": 2, "config": config, "layers": layers}))


def prompt(host: str, name: str, conversation: dict[str, Any]) -> str | None:
    """None if Ollama refuses, as it does tools for a template without them."""
    body = conversation | {"model": name, "stream": False, "_debug_render_only": True, "truncate": False}
    try:
        with urllib.request.urlopen(f"http://{host}/api/chat", json.dumps(body).encode()) as response:
            return str(json.load(response)["_debug_info"]["rendered_template"])
    except urllib.error.HTTPError as error:
        if error.code != 400:
            raise
        return None


def main(program: str) -> None:
    with tempfile.TemporaryDirectory() as home, socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
        probe.close()
        for index, template in enumerate(TEMPLATES):
            store_model(Path(home), f"m{index}", template)
        host = f"{address[0]}:{address[1]}"
        env = os.environ | {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
        server = subprocess.Popen([program, "serve"], env=env)
        try:
            while subprocess.run([program, "list"], env=env, capture_output=True).returncode:
                time.sleep(0.2)
            cases = [
                {"source": template, "expected": [prompt(host, f"m{index}", own) for own in CONVERSATIONS]}
                for index, template in enumerate(TEMPLATES)
            ]
        finally:
            server.terminate()
            server.wait()
    text = json.dumps({"conversations": CONVERSATIONS, "cases": cases}, indent=1)
    (FIXTURES / "go-templates.json").write_text(text + "\n")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
