"""Models in Ollama's store, with their templates, system messages and parameters."""

import hashlib
import json
import shutil

import ollama
import parrot
import pytest
from served import LLAMA, WEATHER, user

GO = "{{ range .Messages }}[{{ .Role }}: {{ .Content }}]{{ end }}[assistant: "


@pytest.fixture
def create(tmp_path):
    def layer(kind, content):
        data = (
            content
            if isinstance(content, bytes)
            else (content if isinstance(content, str) else json.dumps(content)).encode()
        )
        digest = hashlib.sha256(data).hexdigest()
        blob = tmp_path / f".ollama/models/blobs/sha256-{digest}"
        blob.parent.mkdir(parents=True, exist_ok=True)
        if not blob.exists():
            blob.write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    def write(name, jinja=None, config=None, **layers):
        weights = parrot.write(tmp_path / "new.gguf", template=jinja).read_bytes()
        manifest = tmp_path / f".ollama/models/manifests/registry.ollama.ai/library/{name}/latest"
        manifest.parent.mkdir(parents=True, exist_ok=True)
        listed = [layer(*pair) for pair in ({"model": weights} | layers).items()]
        manifest.write_text(json.dumps({"config": layer("config", config or {}), "layers": listed}))

    return write


def test_a_modelfile_is_followed_unless_the_request_says_otherwise(serve, create):
    examples = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    create("own", template=GO, system="Be brief.", messages=examples, params={"stop": [" the"], "num_ctx": 512})
    create("other", template=GO, params={"num_predict": 1})
    server = serve()
    assert server.prompt(user("hi"), model="own") == "[system: Be brief.][user: q][assistant: a][user: hi][assistant: "
    assert "brief" not in server.prompt([{"role": "system", "content": "s"}, *user("hi")], model="own")
    answers = [
        server.ollama.generate(name, "hi", options=options).response
        for name in ("own", "other")
        for options in ({}, {"stop": ["."], "num_predict": 9})
    ]
    assert answers == ["Hello from", "Hello from the parrot", "Hello", "Hello from the parrot"]
    shown = server.http.post("/api/show", json={"model": "own"}).json()
    assert (shown["system"], shown["template"], shown["model_info"]["llama.context_length"]) == ("Be brief.", GO, 512)
    assert [line.split(None, 1) for line in shown["parameters"].split("\n")] == [["stop", '" the"'], ["num_ctx", "512"]]


def test_the_template_is_the_one_that_ollama_would_take(serve, create):
    create("go", jinja="J{{ messages[0].content }}", template=GO)
    create("tools", jinja=parrot.PLAIN, template=GO)
    create("renderer", jinja="J{{ messages[0].content }}", template=GO, config={"renderer": "any"})
    create("unknown", template="{{ .Prompt }}", config={"renderer": "cogito"})
    server = serve()
    assert [server.prompt(user("a"), model=name)[0] for name in ("go", "tools", "renderer")] == ["[", "<", "J"]
    assert server.ollama.chat("tools", user("a"), tools=[WEATHER]).done
    with pytest.raises(ollama.ResponseError, match='"cogito" is built into Ollama'):
        server.ollama.generate("unknown", "a")


def test_a_model_that_is_made_anew_is_served_anew(serve, create):
    create("own", template=GO, system="first")
    server = serve("ollama:own")
    assert "first" in server.prompt(user("a"))
    create("own", template=GO, system="second")
    assert "second" in server.prompt(user("a"))


def test_show_describes_the_file_that_is_there_now(serve, tmp_path):
    path = parrot.write(tmp_path / "m.gguf")
    server = serve(path, "-c", "256")
    before = server.ollama.list().models[0].digest
    shutil.copy(LLAMA, tmp_path / "next").replace(path)
    assert server.ollama.show("m").details.quantization_level == "F32"
    assert server.ollama.list().models[0].digest != before
