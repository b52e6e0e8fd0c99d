"""What goes wrong around a server."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from served import ENDLESS, FIXTURES, LLAMA, until, user

# Filling it would take hours.
VAST = ("-c", str(1 << 20))


@pytest.fixture(params=["plain", "group", "draft", "recurrent", "windows and experts"])
def featured(request, serve):
    """Starts a server with each of the features that change how a request is run."""
    model, *flags = {
        "plain": [LLAMA],
        "group": [LLAMA, "--device", "cpu,cpu", "--split-mode", "tensor", "--tensor-split", "1,1"],
        "draft": [LLAMA, "--draft", FIXTURES / "llama3.gguf", "--draft-tokens", "2"],
        "recurrent": [FIXTURES / "qwen35.gguf", "--draft", "ngram"],
        "windows and experts": [FIXTURES / "gpt-oss.gguf"],
    }[request.param]
    return lambda *arguments, **options: serve(model, "--alias", "llama", *flags, *arguments, **options)


def complete(server, prompt, **options):
    request = {"model": "llama", "prompt": prompt, "temperature": 0, "extra_body": {"ignore_eos": True}}
    return server.openai.completions.create(**request | options)


def test_a_long_prompt_is_refused_with_both_numbers_and_a_long_answer_is_cut(featured):
    server = featured("-c", "1024")
    with pytest.raises(openai.BadRequestError, match="1025 tokens.* 1024") as refusal:
        complete(server, [5] * 1025)
    assert refusal.value.code == "context_length_exceeded"
    for path, body in [("/api/chat", {"messages": user("~" * 2000)}), ("/api/embed", {"input": "~" * 2000})]:
        response = server.http.post(path, json={"model": "llama", "truncate": False} | body)
        assert response.status_code == 400 and "1024" in response.json()["error"]
    cut = complete(server, [5] * 1020, max_tokens=100)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 5)


@pytest.mark.parametrize("stream", [True, False])
def test_work_stops_when_the_client_leaves_the_queue_a_prompt_or_an_answer(featured, stream):
    server = featured(*VAST, "--parallel", "1")
    for prompt, progress in [([1], "generated_tokens_total"), ([7] * 500_000, "prompt_tokens_total")]:
        before = server.metric(progress)
        with server.ask_unread("/v1/completions", ENDLESS | {"prompt": prompt, "stream": stream}):
            until(lambda: server.metric(progress) > before + 1)  # noqa: B023
            with server.ask_unread("/v1/completions", ENDLESS | {"stream": stream}):
                until(lambda: server.metric("requests_waiting") == 1)
            until(lambda: server.metric("requests_waiting") == 0)
            assert server.metric("cache_pages_in_use") > 0
        until(server.is_idle)


def test_a_client_that_reads_nothing_holds_nobody_up(featured):
    server = featured("-c", "4096", "--parallel", "1", "--timeout", "3600")
    # Over 10 MB of events, which is more than the sockets' buffers hold.
    with server.ask_unread("/v1/completions", ENDLESS | {"max_tokens": 1000, "n": 8, "logprobs": 100}):
        until(lambda: server.metric("generated_tokens_total") > 0)
        assert complete(server, [1], max_tokens=3).usage.completion_tokens == 3
        until(lambda: server.metric("generated_tokens_total") == 8003, seconds=300)


@pytest.mark.parametrize("flags", ["", "--device cpu,cpu -sm tensor -ts 1,1", "--draft ngram"])
def test_another_num_ctx_between_two_turns_costs_neither_a_load_nor_the_cache(serve, parrot_file, flags):
    server, messages = (
        serve(parrot_file, "-c", "1024", "--parallel", "1", *flags.split()),
        user("a long question " * 30),
    )
    first = server.ollama.chat("parrot", messages)
    server.ollama.generate("parrot", "Give this chat a title", options={"num_ctx": 128})
    server.ollama.chat("parrot", [*messages, first.message, *user("more")])
    assert server.metric("cached_tokens_total") > 440 and server.log().count("runs on") == 1


def test_foreign_hosts_and_origins_are_refused_with_the_flag_that_allows_them(server, serve):
    allowing = serve(LLAMA, "--allow-host", "llm.example", "--allow-origin", "*://*.example")
    for header, value, flag in [
        ("Host", "llm.example", "--allow-host"),
        ("Origin", "https://chat.example", "--allow-origin"),
    ]:
        refusal = server.http.get("/api/tags", headers={header: value})
        assert refusal.status_code == 403 and flag in refusal.json()["error"]
        assert allowing.http.get("/api/tags", headers={header: value}).is_success
        assert allowing.http.get("/api/tags", headers={header: value + ".other"}).status_code == 403
    assert server.http.get("/api/tags", headers={"Origin": "null"}).status_code == 403
    preflight = server.http.options("/api/chat", headers={"Origin": "http://localhost:3000"})
    assert preflight.headers["access-control-allow-origin"] == "http://localhost:3000"


def test_a_key_guards_all_but_health_and_the_page(serve):
    server = serve(LLAMA, "--api-key", "secret")
    for path in "/v1/models", "/api/tags", "/metrics", "/status":
        statuses = [
            server.http.get(path, headers={"Authorization": f"Bearer {key}"}).status_code
            for key in ("secret", "secreT", "s")
        ]
        assert statuses == [200, 401, 401]
    assert server.http.get("/").is_success


def nested(depth):
    return '{"type": "array", "items": ' * depth + "{}" + "}" * depth


@pytest.mark.parametrize(
    ("path", "fields", "status", "cause"),
    [
        ("/v1/chat/completions", '"max_tokens": -5', 400, "max_tokens"),
        ("/v1/chat/completions", '"temperature": "hot"', 400, "temperature"),
        ("/v1/chat/completions", '"temperature": -1', 400, "temperature"),
        ("/v1/chat/completions", '"top_p": 1e99', 400, "top"),
        ("/v1/chat/completions", '"n": 1000000000000', 400, "choices"),
        ("/v1/chat/completions", '"logprobs": true, "top_logprobs": 1000000', 400, "1000000"),
        ("/v1/chat/completions", '"logit_bias": {"99999": 1}', 400, "99999"),
        ("/v1/chat/completions", '"tools": [1]', 400, "tool"),
        (
            "/v1/chat/completions",
            '"response_format": {"type": "json_object", "schema": {"type": "thing"}}',
            400,
            "thing",
        ),
        ("/v1/chat/completions", '"grammar": "root ::= [a]"', 400, "grammar"),
        ("/v1/completions", '"prompt": []', 400, "empty"),
        ("/v1/completions", '"prompt": [4000000000]', 400, "vocabulary"),
        ("/v1/embeddings", '"input": "x", "dimensions": 0', 400, "dimensions"),
        ("/api/chat", '"options": {"num_predict": -7}', 400, "num_predict"),
        ("/api/chat", '"options": {"num_ctx": -1}', 400, "num_ctx"),
        ("/api/chat", '"keep_alive": "soon"', 400, "keep_alive"),
        ("/api/chat", "]", 400, "not valid JSON"),
        pytest.param("/api/chat", f'"format": {nested(100_000)}', 400, "recursion", id="deep"),
        pytest.param("/api/chat", f'"x": "{" " * 9_000_000}"', 413, "limit", id="large"),
        pytest.param("/api/chat", f'"tools": [{"[]," * 700_000}0]', 413, "JSON keys and values", id="many"),
        ("/api/nothing", '"x": 1', 404, "no route"),
    ],
)
def test_bad_values_get_an_error_in_that_apis_shape(server, path, fields, status, cause):
    response = server.http.post(path, content=f'{{"model": "llama", "messages": {json.dumps(user("hi"))}, {fields}}}')
    error = response.json()["error"]
    assert response.status_code == status and cause in (error if path.startswith("/api") else error["message"])


def test_llama_cpps_constraints_are_not_passed_over(server):
    def answer(**fields):
        return server.http.post("/v1/completions", json={"model": "llama", "prompt": "a", "seed": 1} | fields).json()

    assert answer(n_predict=20, ignore_eos=True)["usage"]["completion_tokens"] == 20
    assert json.loads(answer(json_schema={"const": 7}, max_tokens=99)["choices"][0]["text"]) == 7


def test_json_inside_a_calls_arguments_counts_against_the_limit(server):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": [[]] * 400_000})}}
    messages = [{"role": "assistant", "tool_calls": [call, call]}]
    response = server.http.post("/v1/chat/completions", json={"messages": messages})
    assert response.status_code == 413 and "JSON keys and values" in response.text


def test_a_full_queue_answers_503(featured):
    server = featured(*VAST, "--parallel", "1", "--max-queue", "2")
    with server.ask_unread("/v1/completions", ENDLESS), server.ask_unread("/v1/completions", ENDLESS):
        until(lambda: server.metric("requests_waiting") == 1)
        with pytest.raises(openai.InternalServerError, match="503.*--max-queue"):
            complete(server, [1])
    until(lambda: server.http.post("/v1/completions", json={"prompt": [1]}).is_success)


@pytest.mark.parametrize("prompt", [[1], [7] * 200], ids=["decoding", "prefill"])
@pytest.mark.parametrize("flags", ["--split 4,4", "-sm tensor -ts 1,1", "--split 4,4 --draft ngram"])
def test_after_a_lost_device_the_rest_take_over(server, serve, flags, prompt):
    split = serve(LLAMA, "--device", "cpu,cpu", "-ub", "2", *flags.split(), env={"VKINFER_LOSE": "cpu#2:40"})
    with pytest.raises(openai.APIError, match="cpu#2.*lost"):
        list(complete(split, prompt, stream=True, max_tokens=500))
    assert complete(split, [1]).choices[0].text == complete(server, [1]).choices[0].text
    assert [stage["device"] for stage in split.http.get("/status").json()["models"][0]["stages"]] == ["cpu"]
    assert "planning again" in split.log() and split.http.get("/health").is_success


def test_health_is_not_200_until_a_lone_device_is_back(serve):
    server = serve(LLAMA, env={"VKINFER_LOSE": "cpu:5"})
    with pytest.raises(openai.InternalServerError, match="lost"):
        complete(server, [1])
    health = server.http.get("/health")
    assert health.status_code == 503 and "lost" in health.json()["error"]
    until(lambda: server.http.get("/health").is_success)
    assert complete(server, [1], max_tokens=2).usage.completion_tokens == 2


def test_a_card_that_runs_out_of_memory_is_loaded_again(server, serve):
    names = ["VK_ICD_FILENAMES", "VK_DRIVER_FILES", "MESA_SHADER_CACHE_DIR", "GALLIVM_PERF"]
    vulkan = {name: os.environ.get(name) for name in names}
    flags = ["--device", "vk0", "--kernels", "fp32", "-ub", "1", "-c", "1024"]
    card = serve(LLAMA, *flags, env=vulkan | {"VKINFER_BREAK": "oom:600"})
    with pytest.raises(openai.APIError, match="vk0.*out of memory while submitting"):
        list(complete(card, [1], stream=True, max_tokens=1000))
    assert complete(card, [1]).choices[0].text == complete(server, [1]).choices[0].text
    assert "the model now runs on vk0" in card.log() and card.http.get("/health").is_success


def test_sigterm_ends_it_while_answering_and_while_loading(featured, serve):
    busy = featured(*VAST)
    # A hub that accepts the connection and never answers.
    hub = socket.create_server(("127.0.0.1", 0))
    loading = serve("hf:owner/repo", env={"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}, waits=False)
    with hub, busy.ask_unread("/v1/completions", ENDLESS), loading.ask_unread("/v1/completions", ENDLESS) as waiting:
        until(lambda: busy.metric("generated_tokens_total") > 0)
        assert loading.http.get("/health").json() == {"status": "loading"}
        for own in busy, loading:
            own.process.send_signal(signal.SIGTERM)
            assert own.process.wait(120) == 0
        assert waiting.recv(100).startswith(b"HTTP/1.1 503")


def test_answers_that_sigterm_cuts_short_end_in_an_error(serve):
    server = serve(LLAMA, *VAST)
    with ThreadPoolExecutor() as clients:
        whole = clients.submit(server.http.post, "/v1/completions", json=ENDLESS | {"stream": False})
        stream = complete(server, [1], max_tokens=1 << 30, stream=True)
        until(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 2)
        server.process.send_signal(signal.SIGTERM)
        assert whole.result().status_code == 503
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
    assert server.process.wait(120) == 0


def test_a_message_may_have_1024_calls(server):
    def status(calls):
        message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}] * calls}
        return server.http.post("/api/chat", json={"model": "llama", "messages": [message], "stream": False}).text

    assert "more than 1024 tool calls" in status(1025) and "tool calls" not in status(1024)


def test_no_thread_starts_under_load(serve):
    server = serve(LLAMA, "-c", "256")
    threads, body = Path(f"/proc/{server.process.pid}/task"), {"input": "the World " * 100_000, "truncate": False}
    complete(server, [1], max_tokens=1)
    before = set(threads.iterdir())
    with ThreadPoolExecutor(32) as clients:
        assert all(
            own.status_code == 400
            for own in clients.map(lambda _: server.http.post("/api/embed", json=body), range(32))
        )
    assert set(threads.iterdir()) <= before
