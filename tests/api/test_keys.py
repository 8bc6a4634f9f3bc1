"""What a key's settings let a caller do, and what the log says of a refusal."""

import asyncio
from datetime import UTC, datetime

import pytest

from router.api import access
from router.telemetry import logs
from tests.support.caller import Caller, request_bytes
from tests.support.gateway import HELLO, eventually, gateway_for
from tests.support.scripted import Call, Scripted, chunk

KEYS = {
    "web": {"key": ["web", "web-next"], "max_in_flight": 1, "models": ["chat"]},
    "gone": {"key": "gone", "expires": "2020-01-31", "admin": True},
    "ops": {"key": "ops", "expires": "2999-01-31", "admin": True},
    "both": {"key": "both", "classes": ["batch", "standard"]},
    "batch": {"key": "batch", "classes": "batch"},
    "plain": {"key": "plain", "classes": "standard"},
    "live": {"key": "live", "classes": ["batch", "interactive"]},
    "own": {"key": "own", "classes": ["standard", "batch"], "class": "batch"},
    "slow": {"key": "slow", "classes": "slow"},
}
SECTIONS = {
    "keys": KEYS,
    "classes": {"slow": {"ttft_ms": 60_000, "tpot_ms": 1000, "max_cost_usd": 0}},
    "models": {
        "chat": {"backends": ["gpu"], "class": "interactive"},
        "other": {"backends": ["gpu"], "aliases": ["other-*"]},
    },
}
PROMPTS = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/route": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Hi", "documents": ["Hello"]},
    "/v1/score": {"queries": "Hi", "documents": ["Hello"]},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [1]},
}
CHAT = {"model": "chat", "messages": HELLO}


@pytest.fixture
async def upstream():
    async with Scripted() as upstream:
        yield upstream


@pytest.fixture
async def served(upstream):
    async with gateway_for({"gpu": upstream.config()}, **SECTIONS) as served:
        yield served


@pytest.fixture
def refusals(monkeypatch):
    lines = []

    def log_events(event, entries):
        if event == "refused":
            lines.extend((it["key"] or "", it["model"] or "") for it in entries)

    monkeypatch.setattr(logs, "log_events", log_events)
    return lines


def key(name):
    return {"authorization": f"Bearer {name}"}


def outcome(reply):
    return reply.status_code, reply.json().get("error", {}).get("code")


async def on_every_prompt_route(served, headers, **fields):
    return [
        await served.http.post(path, json={"model": "chat", **body, **fields}, headers=headers)
        for path, body in PROMPTS.items()
    ]


async def test_an_expired_key_is_refused_everywhere_and_named_in_the_log(served, refusals):
    replies = await on_every_prompt_route(served, key("gone"))
    for path in ("/v1/models", "/v1/models/chat", "/admin/status", "/admin/usage"):
        replies.append(await served.http.get(path, headers=key("gone")))
    assert {outcome(reply) for reply in replies} == {(401, "expired_api_key")}
    assert "expired at 2020-01-31T23:59:59Z" in replies[0].text
    assert set(refusals) == {("gone", "")}
    assert outcome(await served.chat(key("gone") | {"x-api-key": "web"})) == (200, None)


@pytest.mark.parametrize(("now", "status"), [("2999-01-31T23:59:59", 200), ("2999-02-01", 401)])
async def test_a_key_expires_while_the_gateway_runs(served, monkeypatch, now, status):
    class Clock:
        @staticmethod
        def now(_):
            return datetime.fromisoformat(now).replace(tzinfo=UTC)

    monkeypatch.setattr(access, "datetime", Clock)
    assert (await served.http.get("/admin/status", headers=key("ops"))).status_code == status


async def test_max_in_flight_counts_an_upload_and_refuses_before_the_body(served, upstream):
    whole = request_bytes(CHAT, key("web"))
    first, second = [await Caller.connect(served.url) for _ in range(2)]
    first.send(whole[:-5])
    await eventually(lambda: served.gateway.in_flight)
    second.send(whole[:-5])
    assert (await second.read()).error["code"] == "concurrency_limit_exceeded"
    second.hang_up()

    # The name's other key shares the count, and a reload keeps it.
    served.reload({"gpu": upstream.config()}, **SECTIONS)
    replies = await on_every_prompt_route(served, key("web-next"))
    assert {outcome(reply) for reply in replies} == {(429, "concurrency_limit_exceeded")}
    assert {reply.headers["retry-after"] for reply in replies} == {"1"}
    assert outcome(await served.chat(key("ops"))) == (200, None)

    first.hang_up()
    await eventually(lambda: not served.gateway.in_flight)
    assert outcome(await served.chat(key("web-next"))) == (200, None)


async def test_a_slot_is_free_as_soon_as_an_answer_or_an_error_is_sent(served, upstream):
    for body, status in (({}, 200), ({"stream": True}, 200), ({"model": "no"}, 404), ({}, 200)):
        assert (await served.chat(key("web"), **body)).status_code == status
    upstream.script = lambda call: call.reply({"error": {"message": "No."}}, 400)
    assert [(await served.chat(key("web"))).status_code for _ in range(2)] == [400, 400]


async def test_a_stream_holds_its_slot_until_its_caller_hangs_up(served, upstream):
    async def stall(call):
        await call.start()
        await call.send(chunk("Hi"))
        await asyncio.Event().wait()

    upstream.script = stall
    caller = await Caller.connect(served.url)
    caller.send(request_bytes(CHAT | {"stream": True}, key("web")))
    await caller.read(events=1)
    assert (await served.chat(key("web"))).status_code == 429
    caller.hang_up()
    upstream.script = Call.answer
    await eventually(lambda: not served.gateway.in_flight)
    assert (await served.chat(key("web"))).status_code == 200


async def budget_of(served, name, **body):
    reply = await served.route(key(name), **body)
    assert reply.status_code == 200, reply.text
    return reply.json()["budget"]


async def test_the_default_class_is_one_that_the_key_may_use(served):
    for name, model, expected in (
        ("own", "chat", "batch"),
        ("live", "chat", "interactive"),
        ("both", "chat", "standard"),
        ("live", "other", "batch"),
        ("both", "chat:batch", "batch"),
    ):
        assert (await budget_of(served, name, model=model))["class"] == expected


async def test_another_class_is_refused_however_it_is_named(served):
    replies = [
        *await on_every_prompt_route(served, key("both"), model="chat:realtime"),
        *await on_every_prompt_route(served, key("both"), routing={"class": "realtime"}),
        *await on_every_prompt_route(served, key("both") | {"x-latency-class": "realtime"}),
    ]
    assert {outcome(reply) for reply in replies} == {(403, "class_not_allowed")}
    assert "Its classes: batch, standard." in replies[0].text
    unknown = await served.route(key("both"), model="chat:realtim")
    assert outcome(unknown) == (400, "class_not_found")
    assert "use one of: batch, standard" in unknown.text


async def test_a_tighter_limit_is_refused_however_it_is_set(served):
    replies = await on_every_prompt_route(served, key("both"), routing={"ttft_ms": 4999})
    assert "no first-token limit under 5000 ms" in replies[0].text
    replies += await on_every_prompt_route(
        served, key("both"), provider={"preferred_max_latency": 1}
    )
    for header in ("latency", "ttft", "tpot"):
        replies.append(await served.route(key("both") | {f"x-{header}-budget-ms": "100"}))
    replies.append(await served.route(key("both") | {"x-llm-d-slo-ttft-ms": "100"}))
    replies.append(await served.route(key("both"), provider={"preferred_min_throughput": 7}))
    replies.append(await served.route(key("both"), routing={"class": "batch", "latency_ms": 9}))
    assert {outcome(reply) for reply in replies} == {(403, "budget_not_allowed")}


async def test_each_limit_may_be_as_tight_as_a_class_states_or_implies(served):
    for name, field, max_tokens, floor_ms in (
        ("both", "ttft_ms", None, 5000),
        ("both", "tpot_ms", None, 150),
        ("both", "latency_ms", None, 120_000),
        ("both", "latency_ms", 101, 20_000),
        ("batch", "latency_ms", 101, 120_000),
        ("batch", "ttft_ms", None, 120_000),
    ):
        budget = await budget_of(served, name, routing={field: floor_ms}, max_tokens=max_tokens)
        assert budget[field] == floor_ms
        reply = await served.route(key(name), routing={field: floor_ms - 1}, max_tokens=max_tokens)
        assert f"under {floor_ms} ms" in reply.json()["error"]["message"]
    assert "no TPOT limit" in (await served.route(key("batch"), routing={"tpot_ms": 900})).text
    assert "max_tokens" in (await served.route(key("plain"), routing={"latency_ms": 9e4})).text


async def test_a_request_cannot_get_round_a_class_by_what_it_leaves_out_or_loosens(served):
    budget = await budget_of(served, "slow", routing={"tpot_ms": 1000, "max_cost_usd": 5})
    assert (budget["ttft_ms"], budget["max_cost_usd"]) == (60_000, 0)


async def test_a_refusal_names_its_key_and_model_but_no_prompt_or_secret(served, refusals):
    await served.chat(key("unknown"))
    await served.http.post("/v1/chat/completions", content=b"{", headers=key("web"))
    await served.chat(key("web"), model="other-7:batch")
    await served.chat(key("batch"), model="chat:voice")
    assert refusals == [("", ""), ("web", ""), ("web", "other"), ("batch", "chat")]

    for name in ("gpt-4o", "claude-3-5-haiku-20241022", "NousResearch/Hermes-3-Llama-3.1-8B:x"):
        await served.chat(key("web"), model=name)
        assert refusals[-1] == ("web", name)
    for text in (
        "Summarise my diagnosis",
        "gpt\n4o",
        "web-next",
        "gsk_Zq81LmXw02PbTr7Yh3",
        "123e4567-e89b-12d3-a456-426614174000",
        "a-" * 51,
        "a-" * 5000,
    ):
        await served.chat(key("web"), model=text)
        assert refusals[-1] == ("web", "(not shown)")
