import asyncio

import pytest

from router.telemetry import history
from router.telemetry.counters import Counters
from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import Scripted, chunk
from tests.telemetry.teams import KEYS, bearer

PAID = {"input": 1, "output": 2}


async def ids(served, **query):
    reply = await served.http.get("/admin/decisions", params=query)
    return [decision["request_id"] for decision in reply.json()["data"]]


async def test_status_adds_up_what_was_served():
    async def status_once_sampled():
        status = (await served.http.get("/admin/status")).json()
        return any(status["history"]["missed"]) and status

    async with Scripted() as up:
        backends = {"paid": up.config(price=PAID), "gpu": up.config(price={"hourly": 8})}
        async with gateway_for(backends) as served:
            await served.chat(model="chat:batch", stream=True, routing={"only": ["paid"]})
            await served.chat(routing={"only": ["paid"], "latency_ms": 0.001})
            status = await eventually(status_once_sampled)

    paid, gpu = status["backends"]
    results = {it["class"]: (it["met"], it["missed"]) for it in status["classes"]}
    assert (results["batch"], results["custom"], results["voice"]) == ((1, 0), (0, 1), (0, 0))
    assert paid["cost_usd"] == pytest.approx(32e-6)
    assert 0 < paid["ttft_ms"]["p50"] <= paid["latency_ms"]["p95"]
    assert (gpu["fixed_cost_usd_per_hour"], gpu["cost_usd"], gpu["ttft_ms"]) == (8, 0, None)
    assert gpu["endpoints"][0]["state"] == "up"
    assert (status["models"], status["demo"]) == (["chat"], False)


async def test_decisions_are_filtered_and_the_oldest_forgotten():
    async with Scripted() as up:
        backends = {"gpu": up.config(), "paid": up.config(price=PAID)}
        async with gateway_for(backends, telemetry={"recent_requests": 3}) as served:
            await served.chat({"x-request-id": "a"})
            await served.chat({"x-request-id": "b"}, routing={"only": ["paid"]})
            await served.chat({"x-request-id": "c"}, routing={"only": ["gpu"], "latency_ms": 0.001})
            await served.chat({"x-request-id": "d"}, routing={"only": ["gpu"]})

            assert await ids(served) == ["d", "c", "b"]
            assert await ids(served, limit=1) == ["d"]
            assert await ids(served, result="missed") == ["c"]
            assert await ids(served, backend="paid") == await ids(served, request_id="b") == ["b"]
            decision = (await served.http.get("/admin/decisions/b")).json()
            forgotten = await served.http.get("/admin/decisions/a")
            mistaken = await served.http.get("/admin/decisions?result=late")

    verdicts = {it["backend"]: it["verdict"] for it in decision["candidates"]}
    assert verdicts == {"paid": "chosen", "gpu": "ruled_out"}
    assert decision["attempts"][0]["candidates"] == decision["candidates"]
    assert (forgotten.status_code, forgotten.json()["error"]["code"]) == (404, "request_not_found")
    assert (mistaken.status_code, mistaken.json()["error"]["param"]) == (400, "result")


async def test_decisions_are_filtered_by_caller_and_paged_without_gaps_under_traffic():
    async with Scripted() as up, gateway_for({"gpu": up.config()}, keys=KEYS) as served:
        served.http.headers.update(bearer("ops"))
        for request_id, key in (("a", "web"), ("b", "indexer"), ("c", "ops"), ("d", "web")):
            await served.chat(bearer(key) | {"x-request-id": request_id})
        first = (await served.http.get("/admin/decisions?team=search&limit=2")).json()
        await served.chat(bearer("indexer") | {"x-request-id": "e"}, model="chat:batch")
        query = {"team": "search", "limit": 1, "before": first["next_before"]}
        last = (await served.http.get("/admin/decisions", params=query)).json()

        assert [it["request_id"] for it in first["data"] + last["data"]] == ["d", "b", "a"]
        assert last["next_before"] is None
        assert await ids(served, key="web") == ["d", "a"]
        assert await ids(served, model="chat", **{"class": "batch"}) == ["e"]
        assert await ids(served, model="other") == []
        assert await ids(served, key="web", cache_buster="1") == ["d", "a"]


async def test_an_open_request_can_be_watched_until_its_caller_leaves():
    async def two_tokens(call):
        await call.start()
        await call.send(chunk("one"), chunk(" two"))
        await call.hang()

    async def progress():
        decision = (await served.http.get("/admin/decisions/mine")).json()
        return decision.get("output_tokens") == 2 and decision

    async with Scripted(two_tokens) as up, gateway_for({"gpu": up.config()}) as served:
        caller = asyncio.create_task(served.chat({"x-request-id": "mine"}, stream=True))
        decision = await eventually(progress)
        assert (decision["result"], decision["attempts"][0]["status"]) == ("open", "running")
        assert (await ids(served), await ids(served, result="open")) == ([], ["mine"])

        caller.cancel()
        await eventually(lambda: ids(served, result="cancelled"))
        assert await ids(served, result="open") == []


async def test_only_the_empty_page_is_served_without_an_admin_key():
    keys = {"web": {"key": "web-key"}, "ops": {"key": "ops-key", "admin": True}}
    async with Scripted() as up, gateway_for({"gpu": up.config()}, keys=keys) as served:
        await served.chat({"authorization": "Bearer web-key", "x-request-id": "a"})
        for path in ("status", "backends", "teams", "keys", "decisions", "decisions/a"):
            for key, status in (("wrong", 401), ("web-key", 403), ("ops-key", 200)):
                headers = {"authorization": f"Bearer {key}"}
                reply = await served.http.get(f"/admin/{path}", headers=headers)
                assert reply.status_code == status
                assert "web-key" not in reply.text and "Hello" not in reply.text

        page = await served.http.get("/")
        assert "default-src 'self'" in page.headers["content-security-policy"]
        assert "gpu" not in page.text
        for path in ("/page/other.js", "/page/..%2Fviews.py", "/admin/demo"):
            assert (await served.http.get(path)).status_code == 404


def test_history_keeps_five_minutes(monkeypatch):
    clock = iter(range(1001))
    monkeypatch.setattr(history, "monotonic", lambda: next(clock))
    counters = Counters()
    kept = history.History(counters)
    for _ in range(1000):
        counters.routes["chat", "gpu"].count_output(7)
        kept.add_sample()

    assert [kept.before(at).output_tokens["gpu"] for at in (0, 995.5)] == [7 * 700, 7 * 995]
