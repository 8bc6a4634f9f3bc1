"""Usage by team and class, what a team may read of it, and idle time."""

import sqlite3
from contextlib import AsyncExitStack, closing

import pytest

from backends.types import Price
from router.record import RequestRecord
from router.state import hourly_bill, ledger_file
from router.state.export import Export
from router.state.usage import Caller
from tests.support.accounts import (
    Clock,
    accounts_for,
    attempt,
    config_with,
    in_step,
    refusal,
    report,
    request_for,
    reserve,
    serve,
    table,
    until_down,
)
from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import Scripted
from tests.support.valkey import needs_valkey

pytestmark = pytest.mark.usefixtures("quick_recovery")

KEYS = {
    "web": {"key": "web", "team": "search"},
    "app": {"key": "app", "team": "search", "class": "batch"},
    "shop": {"key": "shop", "team": "ads"},
    "ops": {"key": "ops", "admin": True},
}


ADMIN = {"x-api-key": "ops"}


async def get(served, key, path, **query):
    return await served.http.get(path, params=query, headers={"x-api-key": key})


@pytest.fixture
def timer(monkeypatch):
    """The hourly bill's monotonic clock."""
    monkeypatch.setattr(hourly_bill, "monotonic", timer := Clock())
    return timer


@pytest.mark.parametrize(("only", "keys"), [({"key": "web"}, 1), ({"team": "search"}, 2)])
async def test_a_report_for_one_key_or_team_reads_only_its_rows(monkeypatch, only, keys):
    read = []

    def noting(export, usage, *others, real=Export.__init__):
        read.extend(usage)
        real(export, usage, *others)

    monkeypatch.setattr(Export, "__init__", noting)
    async with Scripted() as gpu, gateway_for({"gpu": gpu.config()}, keys=KEYS) as served:
        for key in KEYS:
            await served.chat({"x-api-key": key})
        found = (await served.http.get("/admin/usage", params=only, headers=ADMIN)).json()
    assert (found["total"]["requests"], len(read), "idle" in found) == (keys, keys, False)


async def test_savings_and_budgets_are_counted_as_the_metrics_count_them():
    async def fail(call):
        await call.reply({"error": {"message": "broken"}}, status=500)

    async with Scripted() as paid, Scripted() as gpu:
        backends = {"paid": paid.config("groq"), "gpu": gpu.config()}
        async with gateway_for(backends, keys=KEYS, retries={"max_attempts": 1}) as served:
            await served.chat({"x-api-key": "app"}, provider={"order": ["gpu"]})
            await served.chat({"x-api-key": "shop"}, provider={"order": ["paid"]})
            gpu.script = fail
            failed = await served.chat({"x-api-key": "web"}, routing={"only": ["gpu"]})
            usage = (await get(served, "ops", "/admin/usage", group_by="team,class")).json()
            batch = await get(served, "ops", "/admin/usage.csv", **{"class": "batch"})
            saved_usd = await served.metric("router_saved_usd")
            met, missed = [
                await served.metric("router_budget_total", result=it) for it in ("met", "missed")
            ]

    assert failed.status_code >= 500
    assert table(usage["data"], "team class requests met missed") == [
        ("ads", "standard", 1, 1, 0),
        ("search", "batch", 1, 1, 0),
        ("search", "standard", 0, 0, 1),
    ]
    assert (usage["total"]["met"], usage["total"]["missed"]) == (met, missed)
    assert usage["total"]["saved_usd"] == pytest.approx(saved_usd) and saved_usd > 0
    header, row = batch.text.splitlines()
    assert header.endswith(",estimated_usd,owned_usd,saved_usd,met,missed")
    assert row.endswith(",app,chat,gpu,1,10,0,3,0,0,0,0,0.000016,1,0")


async def test_savings_can_fall_and_a_request_sent_nowhere_can_miss(place):
    state, directory = place
    request = request_for()
    async with accounts_for(config_with(**state), directory) as accounts:
        await serve(accounts, 1, owned_usd=0.5)
        await in_step(accounts)
        (await reserve(accounts, 2)).settle(attempt(2, "hedge", owned_usd=0.25))
        for result in ("missed", "rejected", "cancelled"):
            record = RequestRecord("id", 0, "chat", "web", request.budget, False, None, 40)
            record.result = result
            accounts.close_request(request, record)

    async with accounts_for(config_with(**state), directory) as accounts:
        rows = (await report(accounts, "backend"))["data"]
    assert table(rows, "backend requests owned_usd saved_usd met missed") == [
        ("", 0, 0, 0, 0, 1),
        ("paid", 1, 0.75, -2, 1, 0),
    ]


async def test_a_caller_gets_its_team_s_rows_and_its_key_s_past_and_no_other_name(place):
    state, directory = place
    config, web = config_with(**state), Caller("web", "search")

    async def use(accounts):
        for usd, key, team, model in (
            (1, "web", "search", "chat"),
            (2, "app", "search", 'a"[*\\'),
            (4, "web", "ads", "chat"),
            (8, "app", "ads", "chat"),
            (16, "search", "ads", "search"),
            (32, "web2", "search2", "chat"),
        ):
            await serve(accounts, usd, request_for(model=model, key=key, team=team))

    async with accounts_for(config, directory) as accounts:
        await use(accounts)
    async with accounts_for(config, directory) as accounts:
        await use(accounts)
        own = await report(accounts, "team key", web)
        for only in ({"team": "ads"}, {"key": "search"}, {"model": "search"}, {"key": "*"}):
            assert (await report(accounts, "key", web, **only))["data"] == []
        assert (await report(accounts, "key", Caller("", "")))["data"] == []

    assert table(own["data"], "team key cost_usd") == [
        ("", "web", 8),
        ("search", "app", 4),
        ("search", "web", 2),
    ]
    assert set(own) == {"object", "data", "total"}


def test_a_team_s_report_searches_the_file_by_index(tmp_path):
    ledger_file.write(path := tmp_path / "usage.sqlite3", [])
    values = {"first_day": "0", "last_day": "9", "key": "web", "team": "search"}
    with closing(sqlite3.connect(path)) as db:
        plan = str(db.execute(f"EXPLAIN QUERY PLAN {ledger_file._OWNED}", values).fetchall())

    assert "usage_by_key" in plan and "usage_by_team" in plan


async def test_a_team_reads_its_own_at_every_path():
    server = {"root_path": "/llm", "cors_origins": ["https://app.example"]}
    async with (
        Scripted() as gpu,
        gateway_for({"gpu": gpu.config(price={"hourly": 9})}, keys=KEYS, server=server) as served,
    ):
        for key in KEYS:
            await served.chat({"x-api-key": key})
        for path in ("/v1/usage", "/openai/v1/usage", "/llm/v1/usage", "/llm/openai/v1/usage"):
            usage = (await get(served, "web", path)).json()
            assert [row["key"] for row in usage["data"]] == ["app", "web"] and "idle" not in usage
            text = (await get(served, "ops", f"{path}.csv", group_by="team")).text
            assert [line.split(",")[0] for line in text.splitlines()] == ["team", "ops"]
            assert (await get(served, "wrong", path, nonsense=1)).status_code == 401
        others, unknown = [await get(served, "web", "/v1/usage", team=it) for it in ("ads", "x")]
        misspelt = await get(served, "web", "/v1/usage", teams="ads")
        headers = {"x-api-key": "web", "origin": "https://app.example"}
        from_page = await served.http.get("/v1/usage", headers=headers)
        paths = (await served.http.get("/openapi.json")).json()["paths"]

    assert others.text == unknown.text and others.json()["data"] == []
    assert misspelt.status_code == 400
    assert from_page.headers["access-control-allow-origin"] == "https://app.example"
    assert from_page.headers["cache-control"] == "no-store"
    for path in ("/v1/usage", "/v1/usage.csv"):
        assert {"team", "class"} <= {it["name"] for it in paths[path]["get"]["parameters"]}


async def test_with_no_keys_all_callers_are_one_team_and_other_sites_are_refused():
    async with Scripted() as gpu, gateway_for({"gpu": gpu.config()}) as served:
        await served.chat()
        usage = (await served.http.get("/v1/usage?group_by=team,key")).json()
        other_site = await served.http.get("/v1/usage", headers={"origin": "https://app.example"})

    assert table(usage["data"], "team key requests") == [("", "", 1)]
    assert other_site.status_code == 403


@needs_valkey
async def test_a_team_is_not_told_the_store_s_address(valkey):
    async with accounts_for(config_with(url=valkey.url)) as accounts:
        valkey.kill()
        await until_down(accounts)
        error = await refusal(accounts.usage("0", "9", Caller("web", "search")))

    assert error.code == "state_unavailable" and str(valkey.port) not in error.message


async def test_idle_time_is_the_bill_less_what_requests_used_by_day_and_backend(place, timer):
    state, directory = place
    clock = Clock("2030-01-15T23:00:00Z")
    prices = {"paid": Price(hourly=3), "paid#2": Price(hourly=3), "tpu@a": Price(hourly=1)}
    async with accounts_for(config_with(**state), directory, clock, lambda: prices) as accounts:
        await serve(accounts, 0, owned_usd=7)
        timer.unix_s += 3 * 3600
        clock.unix_s += 3 * 3600
        await serve(accounts, 0, owned_usd=5)
        await report(accounts)
        del prices["paid#2"], prices["tpu@a"]
        # A wall clock that jumps adds nothing to the bill.
        timer.unix_s += 3600
        clock.unix_s += 10 * 3600

    async with accounts_for(config_with(**state), directory, clock) as accounts:
        whole = await report(accounts, "day key backend")
        filtered = await report(accounts, "team", backend="paid", model="other")

    assert table(whole["idle"], "day backend hourly_usd idle_usd") == [
        ("2030-01-15", "paid", 6, 0),
        ("2030-01-15", "tpu", 1, 1),
        ("2030-01-16", "paid", 15, 10),
        ("2030-01-16", "tpu", 2, 2),
    ]
    assert whole["idle_total"] == {"hourly_usd": 24, "idle_usd": 13}
    assert table(whole["data"], "key owned_usd") == [("web", 7), ("web", 5)]
    assert (filtered["data"], filtered["idle"]) == ([], [{"hourly_usd": 21, "idle_usd": 10}])


@needs_valkey
async def test_replicas_book_the_bill_once_between_them(valkey, timer):
    config, prices = config_with(url=valkey.url, timeout_s=30), {"paid": Price(hourly=6)}
    async with AsyncExitStack() as stack:
        staying = [
            await stack.enter_async_context(accounts_for(config, prices=lambda: prices))
            for _ in range(2)
        ]
        async with accounts_for(config, prices=lambda: prices) as leaving:
            await in_step(*staying, leaving)
            timer.unix_s += 3600
            for accounts in (*staying, leaving):
                await serve(accounts, 0, owned_usd=1)
                await report(accounts)
        await in_step(*staying)
        timer.unix_s += 3600
        *_, usage = [await report(accounts) for accounts in staying]

    assert usage["total"]["owned_usd"] == 3
    assert usage["idle_total"] == {"hourly_usd": 12, "idle_usd": 9}


async def test_the_bill_has_endpoints_that_are_down_or_draining_and_follows_reloads(timer):
    async def bill_after_an_hour():
        timer.unix_s += 3600
        usage = (await served.http.get("/admin/usage?group_by=backend")).json()
        assert usage["data"] == []
        return table(usage["idle"], "backend idle_usd")

    async with Scripted() as gpu, Scripted() as broken:
        broken.pages.clear()
        backends = {
            "down": broken.config(price={"hourly": 1}),
            "drained": gpu.config(price={"hourly": 2}, drain=True),
        }
        async with gateway_for(backends) as served:
            assert served.states() == {"down": "down", "drained": "drained"}
            assert await bill_after_an_hour() == [("down", 1), ("drained", 2)]
            served.reload({"drained": gpu.config(price={"hourly": 8})})
            await eventually(lambda: "down" not in served.gateway.telemetry.endpoints.prices)
            assert await bill_after_an_hour() == [("down", 1), ("drained", 10)]
