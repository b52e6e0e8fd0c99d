"""The Responses API, through the `openai` package. Bodies are also held to its types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from served import WEATHER, events, user

TOOL = {"type": "function", "strict": False} | WEATHER["function"]
EVENT = TypeAdapter(ResponseStreamEvent)


def ask(server, given, **fields):
    """The same answer whole and streamed."""
    fields = {"model": "parrot", "input": given} | fields
    whole = Response.model_validate_json(server.http.post("/v1/responses", json=fields).text)
    sent = [
        EVENT.validate_json(data) for data in events(server.http.post("/v1/responses", json=fields | {"stream": True}))
    ]
    assert [event.sequence_number for event in sent] == list(range(len(sent)))
    assert (sent[0].type, sent[-1].type) == ("response.created", f"response.{whole.status}")
    done = [event.item for event in sent if event.type == "response.output_item.done"]
    assert done == sent[-1].response.output
    assert [[item.model_dump(exclude={"id", "call_id"}) for item in own] for own in (done, whole.output)] == 2 * [
        [item.model_dump(exclude={"id", "call_id"}) for item in done]
    ]
    return whole


def test_reasoning_and_text_are_items(server):
    answer = ask(server, "think")
    assert (answer.output[0].content[0].text, answer.output_text) == ("Two and two.", "Four!!")
    assert (answer.usage.output_tokens, answer.usage.output_tokens_details.reasoning_tokens) == (6, 3)
    assert (
        answer.usage.input_tokens
        == server.openai.responses.input_tokens.count(model="parrot", input="think").input_tokens
    )
    assert ask(server, "think", reasoning={"summary": "auto"}).output[0].summary[0].text == "Two and two."
    with server.openai.responses.stream(model="parrot", input="think") as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == "Four!!"
        assert stream.get_final_response().output_text == "Four!!"


def test_a_cut_answer_is_incomplete_and_a_repeated_prompt_is_cached(server):
    ask(server, "hi", instructions="rule " * 60)
    cut = ask(server, "hi", instructions="rule " * 60, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == (
        "incomplete",
        "max_output_tokens",
        "Hello from",
    )
    assert cut.usage.input_tokens_details.cached_tokens >= 256


def test_a_tool_is_called_and_its_result_is_read(server):
    with server.openai.responses.stream(model="parrot", input="weather", tools=[TOOL]) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
    (call,) = ask(server, "weather", tools=[TOOL, {"type": "web_search"}]).output
    assert len(deltas) > 1 and "".join(deltas) == call.arguments and json.loads(call.arguments) == {"city": "Oslo"}
    history = [
        *user("weather"),
        call.to_dict(),
        {"type": "function_call_output", "call_id": call.call_id, "output": "-3"},
    ]
    assert ask(server, history, tools=[TOOL]).output_text == "It is snowing"


def test_namespaces_and_custom_tools_come_back_as_they_were_offered(scripted):
    server = scripted("<tool_call>", '{"name": "files__patch", "arguments": {"input": "a\\nb"}}')
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    (call,) = ask(server, "hi", model="m", tools=tools).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", "a\nb")
    history = [
        *user("hi"),
        call.to_dict(),
        {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"},
    ]
    assert ask(server, history, model="m", tools=tools).status == "completed"


def test_a_schema_is_kept_to(server):
    form = {"type": "json_schema", "name": "place", "schema": TOOL["parameters"]}
    answer = server.openai.responses.create(model="llama", input="hi", text={"format": form})
    assert json.loads(answer.output_text)["city"] in ("Oslo", "Lima")


def test_what_needs_stored_state_or_more_context_is_refused(server):
    for fields, words in [
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, r"input\[0\].*stores no responses"),
        ({"input": "~" * 2000}, "the context holds 1024"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as caught:
            server.openai.responses.create(**{"model": "parrot", "input": "hi"} | fields, stream=True)
    assert caught.value.code == "context_length_exceeded"
