"""What agents send, and how replies are read. `crates/text/tests` has the many forms of each."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import parrot
import pytest
from served import ENDLESS, LLAMA, WEATHER, until, user

NO = "{{ raise_exception('no') }}"
LIST = {"type": "function", "function": {"name": "ls"}}
CALL = ["<tool_call>", '{"name": "ls", "arguments": {"path": ', '"a long ', 'name"}}', "</tool_call>"]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def called(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "ls", "arguments": arguments}}
    return [say("assistant", None, tool_calls=[call]), say("tool", "result", tool_call_id="call_1")]


def choice(response):
    assert response.is_success, response.text
    return response.json()["choices"][0]


def test_a_strict_template_takes_any_order_and_the_servers_own_answer(scripted):
    rules = [
        "m.role == 'system' and not loop.first",
        "not loop.first and m.role == 'user' == loop.previtem.role",
        "m.tool_calls and m.content and m.thinking",
    ]
    template = "".join(f"{{% for m in messages %}}{{% if {rule} %}}{NO}{{% endif %}}{{% endfor %}}" for rule in rules)
    template += "{% for t in tools or [] %}{{ '#' + t.function.description }}{% endfor %}" + parrot.PLAIN
    server = scripted("<think>", "Hm.", "</think>", "I will look.", *CALL, template=template)
    history = [say("system", "one"), say("developer", "two"), *user("three"), *user("four"), say("system", "five")]
    own = choice(server.chat(history, tools=[LIST]))["message"]
    history += [own, say("tool", "six", tool_call_id=own["tool_calls"][0]["id"])]
    prompt = server.prompt(history, tools=[LIST])
    assert all(text in prompt for text in ("one", "two", "three", "four", "five", "I will look.", "a long name", "six"))


def test_broken_text_in_a_history_is_kept(scripted):
    server = scripted("Fine")
    for arguments, shown in [
        ('{"path": "cut of', "cut of"),
        ("", "{}"),
        ("null", "{}"),
        ('{"a": "\\ud83d"}', "\ufffd"),
    ]:
        assert shown in server.prompt([*user("a"), *called(arguments)])
    body = json.dumps({"messages": user("cut \ud83d whole \U0001f600 \\ud83d")})
    assert "cut \ufffd whole \U0001f600 \\ud83d" in server.http.post("/apply-template", content=body).json()["prompt"]


def test_switches_reach_the_template(scripted):
    rule = f"{{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}}{NO}{{% endif %}}"
    server = scripted("Fine", template=rule + "{{ reasoning_effort }} {{ style.name if style }}|" + parrot.PLAIN)
    assert server.prompt(user("a"), reasoning_effort="high").startswith("xhigh |")
    variables = {"reasoning_effort": "minimal", "style": {"name": "terse"}}
    assert server.prompt(user("a"), chat_template_kwargs=variables).startswith("low terse|")
    assert "chat_template_kwargs" in server.chat(user("a"), chat_template_kwargs=[]).text


def test_a_last_answer_is_continued_where_the_api_says_so(server):
    history = [*user("hi"), say("assistant", "It is")]
    assert choice(server.chat(history, model="parrot"))["message"]["content"] == "Hello from the parrot."
    assert choice(server.chat(history, model="parrot", continue_final_message=True))["message"]["content"] == " snowing"
    assert server.ollama.chat("parrot", history).message.content == " snowing"


def test_calls_are_streamed_and_may_be_limited_to_one(scripted):
    server = scripted(*CALL, '<tool_call>{"name": "ls", "arguments": {}}', template=parrot.PLAIN)

    def streamed(**fields):
        chunks = list(
            server.openai.chat.completions.create(model="m", messages=user("a"), tools=[LIST], stream=True, **fields)
        )
        calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
        return [(call.index, call.function.name, call.function.arguments) for call in calls], chunks[-1].choices[
            0
        ].finish_reason

    first = [(0, "ls", "{"), (0, None, '"path":"a long '), (0, None, 'name"}')]
    assert streamed() == ([*first, (1, "ls", "{}")], "tool_calls")
    assert streamed(parallel_tool_calls=False) == (first, "tool_calls")
    assert streamed(max_tokens=3) == (first[:2], "length")


def test_a_call_in_unclosed_reasoning_is_a_call(scripted):
    message = choice(scripted("Hm.\n", *CALL, template=parrot.PLAIN + "<think>\n").chat(user("a"), tools=[LIST]))[
        "message"
    ]
    assert (message["reasoning"], message["tool_calls"][0]["function"]["name"]) == ("Hm.", "ls")


def test_a_forced_call_is_made_though_the_model_would_end_inside_its_reasoning(scripted):
    server = scripted("Hm.\n", *CALL, template=parrot.PLAIN + "<think>\n", control=["</think>"])
    other = {"type": "function", "function": {"name": "now"}}
    for name in "ls", "now":
        forced = choice(server.chat(user("a"), tools=[LIST, other], tool_choice={"function": {"name": name}}))
        assert [call["function"]["name"] for call in forced["message"]["tool_calls"]] == [name]


def test_a_start_that_opens_reasoning_replaces_the_templates_opening(scripted):
    server = scripted("Fine", template=parrot.PLAIN + "<think>\n")
    prompt = server.prompt([*user("a"), say("assistant", "<think>\nHm")], continue_final_message=True)
    assert prompt == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n<think>\nHm"


def test_stop_strings_name_control_tokens_and_spare_the_reasoning(scripted):
    server = scripted("<think>", "Q: easy", "</think>", "Four.", "<|sep|>", " Q: more", control=["<|sep|>"])
    answers = [
        choice(server.chat(user("a"), stop=stop))["message"]["content"] for stop in ("Q:", "<|sep|>", ".<|sep|> Q")
    ]
    assert answers == ["Four. ", "Four.", "Four"]
    assert server.ollama.generate("m", "a", raw=True, options={"stop": ["<|sep|>"]}).response.endswith("Four.")


def test_reasoning_ends_at_its_budget(scripted):
    server = scripted("<think>", "one", " two", " three", "</think>", "Four.", flags=["--reasoning-budget", "2"])
    budgets = [{}, {"reasoning_budget_tokens": 0}, {"thinking_budget_tokens": -1}]
    messages = [choice(server.chat(user("a"), **budget))["message"] for budget in budgets]
    assert [own.get("reasoning") for own in messages] == ["one two", None, "one two three"]
    assert {own["content"] for own in messages} == {"Four."}


@pytest.mark.parametrize(
    "hard",
    [
        {"type": "array", "items": {"const": 1}, "uniqueItems": True, "maxItems": 1},
        {"enum": ["a"], "pattern": "(?=a)a", "not": {"const": "b"}},
        {"$ref": "other.json#/thing"},
        {"$ref": "#/$defs/absent"},
    ],
)
def test_a_forced_call_goes_ahead_though_its_schema_cannot_be_enforced(server, hard):
    tool = json.loads(json.dumps(WEATHER))
    tool["function"]["parameters"]["properties"]["hard"] = hard
    # Closing braces and quotes make random weights end soon.
    bias = {3 + ord(character): 50 for character in '}"]'}
    forced = choice(server.chat(user("a"), model="llama", tools=[tool], tool_choice="required", logit_bias=bias))
    assert forced["message"]["tool_calls"][0]["function"]["name"] == "weather"


def test_clients_habits(server):
    habits = [
        {"max_tokens": -1},
        {"max_completion_tokens": 99.0},
        {"seed": 2**64 - 1},
        {"logit_bias": []},
        {"top_k": 40.0},
    ]
    for habit in habits:
        assert choice(server.chat(user("hi"), model="parrot", **habit))["finish_reason"] == "stop", habit
    old_call = say("assistant", None, function_call={"name": "n" * 257, "arguments": "{}"})
    assert "the limit is 256" in server.chat([old_call], model="parrot").text
    endless = {"model": "llama", "prompt": [1] * 1000, "max_tokens": -1, "ignore_eos": True}
    assert server.http.post("/v1/completions", json=endless).json()["usage"]["completion_tokens"] == 25


SIGNS_OF_LIFE = {
    "/v1/chat/completions": ": keep-alive",
    "/completion": ": keep-alive",
    "/v1/messages": "event: ping",
    "/v1/responses": "event: response.in_progress",
    "/api/chat": '"done":false',
}


def assert_streams_live(server):
    def wait_for_signs(path):
        body, signs = {"stream": True, "messages": user("a"), "input": "a", "prompt": "a"}, 0
        with server.http.stream("POST", path, json=body) as response:
            for line in response.iter_lines():
                signs += SIGNS_OF_LIFE[path] in line
                if signs == 2:
                    return True
        return False

    with ThreadPoolExecutor(len(SIGNS_OF_LIFE)) as pool:
        assert all(pool.map(wait_for_signs, SIGNS_OF_LIFE))


def test_a_stream_shows_life_while_it_is_queued_and_while_its_model_loads(serve):
    busy = serve(LLAMA, "-c", str(1 << 20), "--parallel", "1")
    with socket.create_server(("127.0.0.1", 0)) as silent_hub, busy.ask_unread("/v1/completions", ENDLESS):
        until(lambda: busy.metric("requests_running") == 1)
        loading = serve("hf:a/b", env={"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}, waits=False)
        with ThreadPoolExecutor() as pool:
            list(pool.map(assert_streams_live, [busy, loading]))
