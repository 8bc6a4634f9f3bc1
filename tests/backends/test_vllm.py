"""vLLM and llama-server, from recordings of their real replies."""

import json
from pathlib import Path

import pytest

from backends.error_replies import ErrorReply
from backends.errors import TooLong
from backends.types import EngineLoad
from backends.upstream import Target
from backends.urls import api_root
from backends.vllm import Vllm, parse_load
from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import Scripted, events_of

CAPTURES = Path(__file__).parent / "captures"
ENGINES = [("vllm", "vllm"), ("llama.cpp", "openai")]


def replaying(engine, name):
    async def script(call):
        call.writer.write((CAPTURES / engine / f"{name}.http").read_bytes())
        call.close()

    return script


@pytest.mark.parametrize(("engine", "kind"), ENGINES)
async def test_recorded_answers_are_relayed_with_their_unknown_fields(engine, kind):
    async with Scripted() as upstream, gateway_for({"a": upstream.config(kind)}) as served:
        upstream.script = replaying(engine, "chat")
        whole = (await served.chat()).json()
        upstream.script = replaying(engine, "chat_stream_usage")
        *chunks, last = events_of(
            await served.chat(stream=True, stream_options={"include_usage": True})
        )
    assert whole["choices"][0]["message"]["content"] == "Hello!"
    assert "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks) == "Hello!"
    assert whole["usage"]["total_tokens"] == last["usage"]["total_tokens"] == 40
    assert whole["system_fingerprint"] == last["system_fingerprint"]


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        ("vllm", "error_context_prompt_stream"),
        ("vllm", "error_context_max_tokens"),
        ("llama.cpp", "error_context_prompt_stream"),
    ],
)
async def test_recorded_overflows_are_recognised(engine, name):
    async with (
        Scripted(replaying(engine, name)) as upstream,
        gateway_for({"a": upstream.config()}) as served,
    ):
        reply = await served.chat(stream=True)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert "2048" in reply.json()["error"]["message"]


@pytest.mark.parametrize(("engine", "kind"), ENGINES)
async def test_model_and_context_are_discovered(engine, kind):
    async with Scripted() as upstream:
        recorded = (CAPTURES / engine / "v1_models.http").read_bytes()
        upstream.pages["/models"] = recorded[recorded.index(b"{") :]
        async with gateway_for({"a": upstream.config(kind)}) as served:
            await served.chat()
            refused = await served.chat(max_tokens=2049)
    assert upstream.calls[0].body["model"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert "at most 2048 output tokens" in refused.json()["error"]["message"]


async def test_a_model_that_the_server_lacks_keeps_it_out_of_rotation():
    async with Scripted() as upstream, gateway_for({"a": upstream.config(model="m")}) as served:
        reply = await served.chat()
    assert reply.status_code == 503
    assert "does not serve m; it offers upstream-model" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "bad value", "type": "BadRequestError", "code": 400}},
        {"object": "error", "message": "bad value", "type": "BadRequestError", "code": 400},
    ],
)
async def test_both_error_shapes_reach_the_caller(body):
    async with (
        Scripted(lambda call: call.reply(body, 400)) as upstream,
        gateway_for({"a": upstream.config()}) as served,
    ):
        error = (await served.chat()).json()["error"]
    assert (error["code"], error["message"]) == (
        "backend_rejected",
        "Backend a answered 400: bad value.",
    )


async def test_fields_that_reach_into_the_server_need_the_operators_word():
    fields = {"chat_template": "{{ messages }}", "priority": -5, "top_k": 4}
    async with Scripted() as upstream:
        backends = {"shut": upstream.config(), "open": upstream.config(pass_fields=list(fields))}
        async with gateway_for(backends) as served:
            assert (await served.chat(**fields)).headers["x-router-backend"] == "open"
            await served.chat(priority=-5, top_k=4, routing={"only": ["shut"]})
    assert fields.items() <= upstream.calls[0].body.items()
    assert upstream.calls[1].body.keys() == {"model", "messages", "top_k"}


async def test_load_is_read_from_a_real_engines_metrics():
    async with Scripted() as upstream:
        upstream.pages["/metrics"] = (CAPTURES / "vllm" / "metrics.txt").read_bytes()
        async with gateway_for({"a": upstream.config()}) as served:
            load = await eventually(lambda: served.gateway.fleet.statuses()[0].load)
    assert load == EngineLoad(8, 4, pytest.approx(0.0442, abs=1e-4), 23296)
    assert "/metrics" in [call.path for call in upstream.gets]


def test_load_is_read_under_old_names_and_summed_over_engines():
    metrics = b"".join(
        b'vllm:%b{engine="%d",model_name="a b"} %b\n' % (name, engine, value)
        for engine in (0, 1)
        for name, value in (
            (b"num_requests_running", b"3.0"),
            (b"num_requests_waiting", b"1.0"),
            (b"gpu_cache_usage_perc", b"0.5"),
        )
    )
    assert parse_load(metrics) == EngineLoad(6, 2, 0.5)
    assert parse_load(b"<html>") is None


@pytest.mark.parametrize(
    "prefixes", [["prefix_cache"], ["gpu_prefix_cache"], ["gpu_prefix_cache", "prefix_cache"]]
)
def test_cache_counters_are_summed_over_engines_and_counted_under_one_name(prefixes):
    series = {"num_requests_running": 0, "external_prefix_cache_hits_total": 9}
    for prefix in prefixes:
        series |= {f"{prefix}_queries_total": 704, f"{prefix}_hits_total": 128}
        series |= {f"{prefix}_queries_created": 1.8e9, f"{prefix}_hits_created": 1.8e9}
    lines = [f'vllm:{name}{{engine="{n}"}} {it}' for name, it in series.items() for n in (0, 1)]

    load = parse_load("\n".join(lines).encode())
    assert (load.cache_queries, load.cache_hits) == (1408, 256)


@pytest.mark.parametrize("value", [b"NaN", b"-1", b"1e308"])
def test_an_impossible_cache_counter_is_left_out(value):
    metrics = b"vllm:num_requests_running 1\n" + 2 * (b"vllm:prefix_cache_hits_total %b\n" % value)
    assert parse_load(metrics) == EngineLoad(1, 0)


@pytest.mark.parametrize(
    ("typed", "root"),
    [
        ("http://a:8000", "http://a:8000/v1"),
        ("http://a/v1/", "http://a/v1"),
        ("http://a/v1/chat/completions", "http://a/v1"),
        ("http://a/llm", "http://a/llm/v1"),
        ("https://a/v1beta/openai", "https://a/v1beta/openai"),
    ],
)
def test_a_url_may_be_typed_in_any_of_its_forms(typed, root):
    assert api_root(typed, "/v1") == root


async def test_settings_that_ask_for_nothing_are_not_sent_to_be_refused():
    replayed = {"role": "assistant", "content": "Hi", "tool_calls": [], "refusal": None}
    async with Scripted() as upstream, gateway_for({"a": upstream.config()}) as served:
        await served.chat(
            messages=[replayed], tools=[], tool_choice="auto", parallel_tool_calls=True
        )
        refused = await served.chat(tools=[], tool_choice="required")
    (call,) = upstream.calls
    assert call.body.keys() == {"model", "messages"}
    assert call.body["messages"] == [{"role": "assistant", "content": "Hi"}]
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tool_choice")


@pytest.mark.parametrize(("size", "tokens"), [(b"", 3200), (b',kv_cache_size_tokens="1500"', 3000)])
def test_data_parallel_engines_blocks_are_counted_once(size, tokens):
    engine = b'vllm:cache_config_info{block_size="16",num_gpu_blocks="200"%b} 1\n' % size
    assert parse_load(2 * engine + b"vllm:num_requests_running 0\n").kv_capacity_tokens == tokens


async def test_an_engine_is_out_of_rotation_while_it_sleeps():
    def gauges(awake):
        return b"vllm:num_requests_running 0\n" + b"".join(
            b'vllm:engine_sleep_state{engine="0",sleep_state="%b"} %d.0\n' % state
            for state in ((b"awake", awake), (b"weights_offloaded", not awake), (b"discard_all", 0))
        )

    async with Scripted() as a, Scripted() as b:
        a.pages["/metrics"] = gauges(awake=False)
        backends = {"a": a.config(), "b": b.config(price={"input": 1, "output": 1})}
        async with gateway_for(backends) as served:
            await eventually(lambda: served.states()["a"] == "resting")
            assert (await served.chat()).headers["x-router-backend"] == "b"
            refused = await served.chat(routing={"only": ["a"]})
            assert (refused.status_code, "a: is asleep" in refused.text) == (503, True)

            a.pages["/metrics"] = gauges(awake=True)
            await eventually(lambda: served.states()["a"] == "up")
            assert (await served.chat()).headers["x-router-backend"] == "a"


@pytest.mark.parametrize(
    ("status", "body", "serves"),
    [
        (200, [{"id": "m"}, {"id": "other"}], True),
        (200, {"models": [{"name": "m"}]}, True),
        (403, {"error": "This key may not list models."}, True),
        (401, {"error": "No such key."}, False),
    ],
)
async def test_a_hosted_api_with_its_model_set_needs_no_list(status, body, serves):
    class Hosted(Scripted):
        async def _answer(self, call):
            await (call.reply(body, status) if call.method == "GET" else super()._answer(call))

    async with Hosted() as api, gateway_for({"a": api.config("openai", model="m")}) as served:
        assert (await served.chat()).status_code == (200 if serves else 503)


@pytest.mark.parametrize(("key", "label"), [("x", " "), ("token", "密钥"), ("sk-123", "Bearer%20")])
def test_a_short_key_is_hidden_and_does_not_garble_an_error(key, label):
    words = "This model's maximum context length is 8 tokens. However, you requested 9 tokens."
    reply = ErrorReply.from_http(400, {}, json.dumps({"message": f"{words}{label}{key}"}).encode())
    error = Vllm(Target("http://127.0.0.1:1", api_key=key)).classify(reply)
    assert isinstance(error, TooLong)
    assert error.detail == f"{words}{label}[key]"
