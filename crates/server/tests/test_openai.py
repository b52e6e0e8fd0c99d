"""The `openai` package. It reads leniently, so bodies are also held to its types, which are made from OpenAI's spec."""

import json

import jsonschema
import numpy as np
import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from served import FIXTURES, WEATHER, user

GREETING = "Hello from the parrot."


def chat(server, text, **options):
    raw = server.openai.chat.completions.with_raw_response.create(
        **{"model": "parrot", "messages": user(text)} | options
    )
    return ChatCompletion.model_validate_json(raw.text, strict=True)


def chunks(server, text, **options):
    response = server.http.post(
        "/v1/chat/completions", json={"model": "parrot", "messages": user(text), "stream": True} | options
    )
    *events, done, rest = response.text.split("\n\n")
    assert (response.headers["content-type"], done, rest) == ("text/event-stream", "data: [DONE]", "")
    return [ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True) for event in events]


def test_models_are_listed_and_an_unknown_one_names_them(server):
    assert [Model.model_validate(own.to_dict()).id for own in server.openai.models.list()] == ["parrot", "llama"]
    assert server.openai.models.retrieve("llama").id == "llama"
    with pytest.raises(openai.NotFoundError, match="offers parrot, llama"):
        chat(server, "hi", model=str(FIXTURES / "llama.gguf"))


def test_an_answer_has_usage_and_timings(server):
    chat(server, "a long question " * 20)
    whole = chat(server, "a long question " * 20)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (GREETING, "stop")
    assert (whole.usage.completion_tokens, whole.usage.total_tokens) == (5, whole.usage.prompt_tokens + 5)
    assert whole.usage.prompt_tokens_details.cached_tokens == whole.timings["cache_n"] > 300
    assert whole.timings["predicted_n"] == 5 and whole.timings["predicted_per_second"] > 0


def test_a_stream_has_a_role_pieces_a_reason_and_usage(server):
    *pieces, last, usage = chunks(server, "hi", stream_options={"include_usage": True})
    assert [piece.choices[0].delta.content for piece in pieces] == ["Hello", " from", " the", " parrot", "."]
    assert (pieces[0].choices[0].delta.role, last.choices[0].finish_reason) == ("assistant", "stop")
    assert (usage.choices, usage.usage.completion_tokens) == ([], 5)
    assert [piece.choices[0].delta.content for piece in chunks(server, "snowman")[:-1]] == ["☃"]


def test_stop_strings_and_limits_end_an_answer(server):
    ended = [chat(server, "hi", **options).choices[0] for options in ({"stop": ["m th"]}, {"max_completion_tokens": 2})]
    assert [(own.message.content, own.finish_reason) for own in ended] == [
        ("Hello fro", "stop"),
        ("Hello from", "length"),
    ]


def test_reasoning_is_kept_apart_and_can_be_switched_off(server):
    message = chat(server, "think").choices[0].message
    assert (message.reasoning_content, message.content) == ("Two and two.", "Four!!")
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks(server, "think")]
    assert ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")] == [
        "Two and two.",
        "Four!!",
    ]
    assert chat(server, "think", reasoning_effort="none").choices[0].message.content == GREETING


def test_a_tool_is_called_and_its_result_is_read(server):
    with server.openai.chat.completions.stream(model="parrot", messages=user("weather"), tools=[WEATHER]) as stream:
        streamed = stream.get_final_completion()
    for whole in streamed, chat(server, "weather", tools=[WEATHER]):
        choice = whole.choices[0]
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
            "tool_calls",
            "weather",
            {"city": "Oslo"},
        )
        assert not choice.message.content
    history = [*user("weather"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "-3"}]
    assert chat(server, "", messages=history, tools=[WEATHER]).choices[0].message.content == "It is snowing"
    assert chat(server, "weather", tools=[WEATHER], tool_choice="none").choices[0].message.tool_calls is None


def test_a_call_can_be_required_of_any_model(server):
    assert WEATHER["function"]["description"] in server.prompt(user("hi"), model="llama", tools=[WEATHER])
    (call,) = (
        chat(server, "hi", model="llama", tools=[WEATHER], tool_choice="required", seed=1).choices[0].message.tool_calls
    )
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])


def test_random_weights_keep_to_a_schema(server):
    properties = {
        "name": {"type": "string", "maxLength": 8, "format": "path"},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "b", None]}, "minItems": 1, "maxItems": 3},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    answers = [
        own.message.content
        for own in chat(server, "hi", model="llama", response_format=form, n=20, seed=1, temperature=1.5).choices
    ]
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema)
    assert len(set(answers)) > 10


def test_seeds_penalties_and_biases_reach_the_sampler(server):
    def text(**options):
        return (
            server.openai.completions.create(
                model="llama", prompt="hi", max_tokens=60, extra_body={"ignore_eos": True}, **options
            )
            .choices[0]
            .text
        )

    assert text(seed=1, temperature=2) == text(seed=1, temperature=2) != text(seed=2, temperature=2)
    assert (
        len({text(temperature=0), text(temperature=0, presence_penalty=2), text(temperature=0, frequency_penalty=2)})
        == 3
    )
    assert text(temperature=0, logit_bias={3 + ord("z"): 100}) == "z" * 60


def test_logprobs_are_llama_cpps(server):
    tokens = json.loads((FIXTURES / "models.json").read_text())["tokens"]
    logits = np.fromfile(FIXTURES / "llama.logits", np.float32).reshape(96, -1)[-1]
    expected = np.sort(logits - np.logaddexp.reduce(logits))[::-1]
    raw = server.openai.completions.with_raw_response.create(
        model="llama", prompt=tokens, max_tokens=1, temperature=0, logprobs=1
    )
    assert Completion.model_validate_json(raw.text, strict=True).choices[0].logprobs.token_logprobs == pytest.approx(
        expected[:1], abs=0.02
    )

    content = chat(server, "snowman", logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert bytes(byte for own in content for byte in own.bytes).decode() == "☃"
    assert all(len(own.top_logprobs) == 3 and own.logprob > -0.01 > own.top_logprobs[1].logprob for own in content)


def test_completions_take_several_prompts_and_stream(server):
    request = {"model": "parrot", "prompt": ["@result", "x"], "echo": True}
    expected = ["@resultIt is snowing", f"x{GREETING}"]
    assert [own.text for own in server.openai.completions.create(**request).choices] == expected
    pieces = [chunk.choices[0] for chunk in server.openai.completions.create(**request, stream=True)]
    assert ["".join(own.text for own in pieces if own.index == index) for index in (0, 1)] == expected


def test_embeddings_are_llama_cpps(server):
    manifest = json.loads((FIXTURES / "embedding.json").read_text())
    expected, request = np.array(manifest["mean"]), {"model": "llama", "input": [manifest["tokens"], [1, 2]]}
    floats = CreateEmbeddingResponse.model_validate_json(
        server.http.post("/v1/embeddings", json=request).text, strict=True
    )
    assert floats.data[0].embedding == pytest.approx(expected / np.linalg.norm(expected), abs=1e-3)
    assert floats.usage.prompt_tokens == len(manifest["tokens"]) + 2
    # The package asks for base64.
    assert server.openai.embeddings.create(**request).data[1].embedding == pytest.approx(floats.data[1].embedding)
    short = server.openai.embeddings.create(model="llama", input="hi", dimensions=8).data[0].embedding
    assert (len(short), np.linalg.norm(short)) == (8, pytest.approx(1))
