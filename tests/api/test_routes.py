import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.api.json_limits import check_shape
from router.errors import ApiError
from tests.support.gateway import HELLO, eventually, gateway_for
from tests.support.scripted import MODEL, Scripted


@pytest.fixture
async def upstream():
    async with Scripted() as upstream:
        yield upstream


@pytest.fixture
async def served(upstream):
    async with gateway_for({"gpu": upstream.config()}) as served:
        yield served


async def test_models_are_listed_and_retrieved(upstream):
    async with (
        gateway_for({"gpu": upstream.config()}, models={"a/b": {"backends": "gpu"}}) as served,
        served.openai() as client,
    ):
        assert [model.id async for model in client.models.list()] == ["a/b"]
        assert (await client.models.retrieve("a/b")).id == "a/b"
        missing = await served.http.get("/v1/models/a/c")
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "model_not_found")


async def test_keys_guard_all_but_the_probes(upstream):
    keys = {"web": {"key": "web-key"}, "ops": {"key": "ops-key", "admin": True}}
    async with gateway_for({"gpu": upstream.config()}, keys=keys) as served:

        async def statuses(key):
            served.http.headers["authorization"] = f"Bearer {key}"
            paths = ("/v1/models", "/admin/backends", "/health", "/ready", "/metrics")
            replies = [await served.chat(), *[await served.http.get(path) for path in paths]]
            return [reply.status_code for reply in replies]

        assert await statuses("wrong") == [401, 401, 401, 200, 200, 200]
        assert await statuses("web-key") == [200, 200, 403, 200, 200, 200]
        assert await statuses("ops-key") == [200] * 6
    assert "authorization" not in upstream.calls[0].headers


async def test_a_backend_that_is_down_at_start_joins_when_it_answers():
    async with Scripted() as gone:
        pass
    async with gateway_for({"gpu": gone.config()}, models={}) as served:
        assert (await served.http.get("/ready")).status_code == 503
        refused = await served.chat(model=MODEL)
        assert refused.status_code == 503
        assert "gpu could not be reached" in refused.json()["error"]["message"]

        async def ready():
            return (await served.http.get("/ready")).is_success

        async with Scripted(port=gone.port):
            await eventually(ready)
            assert (await served.chat(model=MODEL)).status_code == 200


@pytest.mark.parametrize("left", ["an open breaker", "no endpoint"])
async def test_a_gateway_that_was_ready_stays_so_through_an_outage(served, monkeypatch, left):
    assert (await served.http.get("/ready")).is_success
    fleet = served.gateway.fleet
    broken = [replace(it, state="open") for it in fleet.statuses() if left == "an open breaker"]
    monkeypatch.setattr(fleet, "statuses", lambda: broken)
    assert (await served.http.get("/ready")).is_success


async def test_a_backend_that_dies_before_the_first_probe_counts_as_reached():
    up = await Scripted().__aenter__()
    async with gateway_for({"gpu": up.config()}) as served:
        fleet = served.gateway.fleet
        await fleet.wait_for_discovery(["gpu"])
        await up.__aexit__()
        await fleet.backends["gpu"].endpoints["gpu"].list_again()
        assert [it.state for it in fleet.statuses()] == ["down"]
        assert (await served.http.get("/ready")).is_success


async def test_openapi_shows_the_budget_fields(served):
    document = (await served.http.get("/openapi.json")).json()
    operation = document["paths"]["/v1/chat/completions"]["post"]
    assert "x-latency-budget-ms" in [header["name"] for header in operation["parameters"]]
    fields = document["components"]["schemas"]["Routing"]["properties"]
    assert {"latency_ms", "ttft_ms", "tpot_ms", "max_cost_usd", "class", "on_miss"} <= set(fields)


@pytest.mark.parametrize(
    ("method", "path", "code"),
    [("POST", "/v1/chat", "not_found"), ("GET", "/v1/route", "method_not_allowed")],
)
async def test_a_wrong_route_gets_an_openai_error(served, method, path, code):
    assert (await served.http.request(method, path)).json()["error"]["code"] == code


def body(**fields):
    return json.dumps({"model": "chat", "messages": HELLO, **fields}).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (body().replace(b"Hello", b"\xff"), "not UTF-8"),
        (body(model=None), "`model`"),
        (body(messages=[]), "at least one message"),
        (body(messages="private"), "Invalid messages: Expected `array`, got `str`"),
        (body(messages=[{"content": "private"}]), "messages[0] needs a role"),
        (body(messages=[{"role": "user", "content": 5}]), "messages[0].content must be a string"),
        (body(max_tokens=0), "Invalid max_tokens"),
        (body(stream="yes"), "Invalid stream: Expected `bool`"),
    ],
)
async def test_a_bad_body_is_a_400_that_names_the_cause(served, upstream, content, message):
    reply = await served.http.post("/v1/chat/completions", content=content)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]
    assert "private" not in reply.text
    assert not upstream.calls


TRICKY_TEXT = st.text('[]{}"\\a', max_size=6)
JSON_VALUES = st.recursive(
    TRICKY_TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TRICKY_TEXT, inner)
)


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@settings(derandomize=True, deadline=None)
@given(JSON_VALUES)
def test_depth_is_measured_exactly_whatever_the_strings_hold(value):
    document = {"a": value}
    encoded = json.dumps(document).encode()
    assert check_shape(encoded, depth(document)) >= 2
    with pytest.raises(ApiError, match="levels deep"):
        check_shape(encoded, depth(document) - 1)
