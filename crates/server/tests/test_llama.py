"""The routes of llama.cpp's server, and filling in the middle in every API."""

import json

from served import user

FILL_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


def post(server, path, **body):
    return server.http.post(path, json=body).json()


def test_a_completion_says_how_it_ended(server):
    endings = [
        post(server, "/completion", model="parrot", prompt="x", **more)
        for more in ({}, {"n_predict": 2}, {"stop": [" the"]})
    ]
    assert [(own["content"], own["stop_type"], own["stopping_word"]) for own in endings] == [
        ("Hello from the parrot.", "eos", ""),
        ("Hello from", "limit", ""),
        ("Hello from", "word", " the"),
    ]
    text = server.http.post("/completion", json={"model": "parrot", "prompt": "@result", "stream": True}).text
    chunks = [json.loads(line.removeprefix("data: ")) for line in text.split("\n\n")[:-1]]
    assert [(own["content"], own["stop"]) for own in chunks] == [("It is", False), (" snowing", False), ("", True)]
    assert post(server, "/completion", model="parrot", prompt="~" * 2000)["error"]["code"] == 400


def test_text_becomes_tokens_and_back(server):
    text = "é<|im_end|>"
    tokens = post(server, "/tokenize", model="parrot", content=text, with_pieces=True)["tokens"]
    assert [own["piece"] for own in tokens] == [[0xC3], [0xA9], "<|im_end|>"]
    assert post(server, "/detokenize", model="parrot", tokens=[own["id"] for own in tokens])["content"] == text
    assert len(post(server, "/tokenize", model="parrot", content=text, parse_special=False)["tokens"]) == 12
    plain, whole = (
        post(server, "/tokenize", model="llama", content="a", add_special=on)["tokens"] for on in (False, True)
    )
    assert whole == [1, *plain]
    assert server.prompt(user("hi"), model="parrot") == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n@hi"
    props = server.http.get("/props", params={"model": "parrot"}).json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"], props["eos_token"]) == (
        1024,
        4,
        "<|im_end|>",
    )


def test_every_api_fills_in_the_middle(scripted):
    server = scripted("MIDDLE", "<|file_sep|>", "RUNAWAY", control=FILL_TOKENS)
    # A token for each byte, since code that quotes a fill-in token stays text, and three fill-in tokens.
    prefix, suffix, length = "a <|fim_middle|>", "b", 20
    own = post(server, "/infill", input_prefix="a ", prompt="<|fim_middle|>", input_suffix=suffix)
    assert (own["content"], own["tokens_evaluated"], own["truncated"]) == ("MIDDLE", length, False)
    theirs = server.openai.completions.create(model="m", prompt=prefix, suffix=suffix)
    assert (theirs.choices[0].text, theirs.usage.prompt_tokens) == ("MIDDLE", length)
    ollamas = server.ollama.generate("m", prefix, suffix=suffix)
    assert (ollamas.response, ollamas.prompt_eval_count) == ("MIDDLE", length)
    shown = server.ollama.show("m")
    assert "insert" in shown.capabilities and ".Suffix" in shown.template

    files = [{"filename": f"{index}.py", "text": "~" * 1000} for index in range(9)]
    crowded = post(server, "/infill", input_prefix="a", input_suffix="b", input_extra=files)
    assert crowded["truncated"] and 2000 < crowded["tokens_evaluated"] < 4096


def test_a_model_without_fill_in_tokens_refuses_a_suffix(server):
    assert (
        "filling in the middle"
        in post(server, "/v1/completions", model="parrot", prompt="a", suffix="b")["error"]["message"]
    )
