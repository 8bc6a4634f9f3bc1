"""Caps, rates and the ledger, as callers and admins see them."""

import asyncio
import csv
import io
import sys
from contextlib import asynccontextmanager

import openai
import pytest

from router.state.export import Export
from router.state.usage import Totals, UsageLabels
from tests.support.accounts import accounts_for, attempt, config_with, reserve
from tests.support.gateway import HELLO, eventually, gateway_for
from tests.support.scripted import Scripted, chunk, completion, events_of

WEB, OPS = ({"authorization": f"Bearer {name}-key"} for name in ("web", "ops"))
PAID_FIRST = {"order": ["paid"]}
# Ten tokens in at $1 a million, and three out at $2.
ANSWER_USD = 16e-6


@asynccontextmanager
async def team(web=None, owned=False, **paid_settings):
    async with Scripted() as paid, Scripted() as gpu:
        backends = {"paid": paid.config("groq", max_output_tokens=100, **paid_settings)}
        backends |= {"gpu": gpu.config()} if owned else {}
        keys = {"web": {"key": "web-key", **(web or {})}, "ops": {"key": "ops-key", "admin": True}}
        async with gateway_for(backends, keys=keys) as served:
            yield served, paid


async def admin(served, path, **query):
    return await served.http.get(f"/admin/{path}", params=query, headers=OPS)


async def test_at_a_cap_traffic_goes_on_over_owned_backends():
    async with team(owned=True, spend_usd={"day": 0.0006}) as (served, paid):
        replies = [await served.chat(WEB, provider=PAID_FIRST) for _ in range(12)]
        route = (await served.route(WEB, provider=PAID_FIRST)).json()

    used = [reply.headers["x-router-backend"] for reply in replies]
    assert {reply.status_code for reply in replies} == {200}
    assert 0 < len(paid.calls) < 12
    assert "daily spend cap of backend paid" in route["candidates"][1]["detail"]
    assert used == ["paid"] * len(paid.calls) + ["gpu"] * (12 - len(paid.calls))


@pytest.mark.parametrize("setting", ["max_output_tokens", "context_tokens"])
async def test_a_limit_that_only_the_gateway_knows_does_not_shrink_the_worst_case(setting):
    async with Scripted(max_model_len=100_000) as paid:
        price, cap = {"input": 1, "output": 2}, {"day": 0.01}
        backend = paid.config(price=price, spend_usd=cap, **{setting: 1000})
        async with gateway_for({"paid": backend}) as served:
            unlimited, limited = await served.chat(), await served.chat(max_tokens=1000)

    assert (unlimited.status_code, limited.status_code) == (429, 200)
    assert "could cost $0.200" in unlimited.json()["error"]["message"]


async def test_no_other_field_asks_for_more_than_was_reserved():
    async with Scripted() as paid:
        backend = paid.config("openai", price={"input": 1, "output": 2}, spend_usd={"day": 0.01})
        async with gateway_for({"paid": backend}) as served:
            await served.chat(max_completion_tokens=5, max_tokens=100_000)
            for name in ("n_predict", "best_of"):
                reply = await served.chat(max_tokens=5, **{name: 100_000})
                assert reply.status_code == 400 and name in reply.text

    assert [(c.body["max_tokens"], c.body["max_completion_tokens"]) for c in paid.calls] == [(5, 5)]


async def test_with_no_owned_backend_the_sdk_gets_a_429_and_does_not_retry():
    async with team({"spend_usd": {"month": 0.0001}}) as (served, paid):
        async with served.openai("web-key").with_options(max_retries=2) as client:
            with pytest.raises(openai.RateLimitError, match="monthly spend cap of key web") as cap:
                await client.chat.completions.create(model="chat", messages=HELLO, stream=True)

        assert await served.metric("router_budget_total", result="rejected") == 1
        assert (await served.chat(OPS)).status_code == 200
    assert cap.value.code == "spend_cap_reached"
    assert int(cap.value.response.headers["retry-after"]) > 0
    assert len(paid.calls) == 1


async def test_a_backend_at_its_rate_passes_traffic_on_and_a_key_at_its_rate_is_refused():
    web = {"rate": {"requests_per_minute": 2}}
    async with team(web, owned=True, rate={"requests_per_minute": 1}) as (served, _):
        replies = [await served.chat(WEB, provider=PAID_FIRST) for _ in range(3)]

    assert [reply.headers.get("x-router-backend") for reply in replies] == ["paid", "gpu", None]
    assert replies[2].json()["error"]["code"] == "rate_limit_exceeded"


async def test_the_ledger_and_the_caps_show_what_callers_were_told():
    async with team({"spend_usd": {"day": 5}}, owned=True) as (served, _):
        whole = await served.chat(WEB, provider=PAID_FIRST)
        options = {"stream": True, "stream_options": {"include_usage": True}}
        streamed = await served.chat(WEB, provider=PAID_FIRST, **options)
        await served.chat(OPS, routing={"only": ["gpu"]})
        await served.chat(WEB, model="no-such-model")
        usage = (await admin(served, "usage")).json()
        table = await admin(served, "usage.csv", group_by="backend")
        filtered = (await admin(served, "usage", key="ops", group_by="")).json()
        before = (await admin(served, "usage", to="2000-01-01")).json()
        [cap] = (await admin(served, "spend")).json()["data"]
        used_usd = await served.metric("router_spend_cap_used_usd", scope="key", period="day")

    told_usd = whole.json()["usage"]["cost"] + events_of(streamed)[-1]["usage"]["cost"]
    assert [
        (row["key"], row["model"], row["backend"], row["requests"]) for row in usage["data"]
    ] == [
        ("ops", "chat", "gpu", 1),
        ("web", "chat", "paid", 2),
    ]
    assert usage["total"]["cost_usd"] == cap["spent_usd"] == used_usd == told_usd == 2 * ANSWER_USD
    assert (cap["cap_usd"], cap["reserved_usd"]) == (5, 0)
    assert [line.rsplit(",", 4)[0] for line in table.text.splitlines()] == [
        "backend,requests,input_tokens,cached_tokens,output_tokens,cost_usd,hedged_usd,estimated_usd",
        "gpu,1,10,0,3,0,0,0",
        "paid,2,20,0,6,0.000032,0,0",
    ]
    assert [row["requests"] for row in filtered["data"]] == [1]
    assert (before["data"], before["total"]["requests"]) == ([], 0)


async def test_an_abandoned_stream_is_an_estimate_and_frees_its_reservation():
    async def stall(call):
        await call.start()
        await call.send(chunk("Hi"))
        await call.hang()

    async def total():
        found = (await admin(served, "usage")).json()["total"]
        return found["requests"] and found

    async with team({"spend_usd": {"day": 5}}) as (served, paid):
        paid.script = stall
        body = {"model": "chat", "messages": HELLO, "stream": True}
        async with served.http.stream("POST", "/v1/chat/completions", json=body, headers=WEB):
            assert (await admin(served, "spend")).json()["data"][0]["reserved_usd"] > 0
        found = await eventually(total)

        assert found["cost_usd"] == found["estimated_usd"] > 0
        assert (await admin(served, "spend")).json()["data"][0]["reserved_usd"] == 0


async def test_hedged_and_estimated_dollars_are_parts_of_the_cost():
    async with accounts_for(config_with()) as accounts:
        for record in (attempt(1), attempt(2, "hedge"), attempt(4, "hedge", estimated=True)):
            (await reserve(accounts, 5)).settle(record)
        [(_, totals)] = await accounts.usage("0", "9")

    assert totals == Totals(cost_usd=7, hedged_usd=6, estimated_usd=4)


async def test_an_absurd_token_count_is_replaced_by_an_estimate():
    usage = {"prompt_tokens": 10, "completion_tokens": 2**63}
    async with team() as (served, paid):
        paid.script = lambda call: call.reply(completion(usage=usage))
        await served.chat(WEB)
        found = (await admin(served, "usage")).json()["total"]

    assert 0 < found["cost_usd"] == found["estimated_usd"] < 0.001


async def test_only_admins_may_read_and_a_bad_query_names_its_parameter():
    async with team() as (served, _):
        for path in ("usage", "usage.csv", "spend", "state"):
            assert (await served.http.get(f"/admin/{path}", headers=WEB)).status_code == 403
        for param, query in (
            ("from", {"from": "yesterday"}),
            ("from", {"from": "2030-02-01", "to": "2030-01-01"}),
            ("group_by", {"group_by": "key,prompt"}),
            ("keys", {"keys": "web"}),
        ):
            reply = await admin(served, "usage", **query)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("name", "mark"),
    [(f"{start}1+1", "'") for start in ("=", "+", "-", "@", "\t", "\r", "\n", " =", "\uff1d")]
    + [('a,"b"\nc', ""), ("模型", "")],
)
def test_a_name_stays_text_in_csv(name, mark):
    usage = [(UsageLabels("2030-01-15", "web", name, "paid"), Totals(requests=10))]

    rows = list(csv.reader(io.StringIO(Export(usage, {}, ["model"]).csv().decode())))

    assert [row[:2] for row in rows[1:]] == [[mark + name, "10"]]


async def test_redis_is_needed_only_with_a_store_and_its_absence_names_the_extra():
    program = (
        "import sys; sys.modules['redis'] = None\n"
        "from router.gateway import Gateway\n"
        "from tests.support.accounts import config_with\n"
        "Gateway(config_with()); print('alone')\n"
        "Gateway(config_with(url='redis://127.0.0.1:1'))"
    )
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, **pipes)
    out, err = await process.communicate()

    assert out == b"alone\n"
    assert b"uv tool install '.[redis]' or pipx install --force '.[redis]', naming every" in err
