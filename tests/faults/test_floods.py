"""One team's or one model's backlog, as the callers of a real gateway see it."""

import asyncio

import pytest

from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import Scripted

KEYS = {name: {"key": name, "admin": name == "ops"} for name in ("web", "flood", "ops")}
WEB, FLOOD, OPS = ({"x-api-key": name} for name in KEYS)


def answers_after(event):
    async def script(call):
        await event.wait()
        await call.answer()

    return script


async def send_in_order(served, count, headers, **body):
    tasks = []
    for _ in range(count):
        before = len(served.gateway.exchanges)
        tasks.append(asyncio.create_task(served.chat(headers, **body)))
        await eventually(lambda n=before: len(served.gateway.exchanges) > n)
    return tasks


async def test_a_full_queue_refuses_the_floods_newest_request_to_admit_another_teams():
    released = asyncio.Event()
    async with Scripted(answers_after(released)) as gpu:
        backends = {"gpu": gpu.config(max_in_flight=1)}
        async with gateway_for(backends, keys=KEYS, routing={"max_queue": 3}) as served:
            *earlier, newest = await send_in_order(served, 4, FLOOD)
            web = asyncio.create_task(served.chat(WEB))
            refused = await newest
            released.set()
            answered = await asyncio.gather(web, *earlier)

    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "overloaded")
    assert int(refused.headers["retry-after"]) >= 1
    assert [reply.status_code for reply in answered] == [200] * 4


async def test_one_models_full_queue_leaves_room_in_anothers():
    released = asyncio.Event()
    async with Scripted(answers_after(released)) as one, Scripted(answers_after(released)) as two:
        backends = {"one": one.config(max_in_flight=1), "two": two.config(max_in_flight=1)}
        models = {"chat": {"backends": ["one"]}, "other": {"backends": ["two"]}}
        async with gateway_for(backends, models=models, routing={"max_queue": 2}) as served:
            parked = await send_in_order(served, 3, None)
            refused = await served.chat()
            others = await send_in_order(served, 3, None, model="other")
            released.set()
            answered = await asyncio.gather(*parked, *others)

    assert refused.status_code == 503
    assert [reply.status_code for reply in answered] == [200] * 6


async def test_the_ledger_and_the_metrics_charge_a_team_for_owned_time():
    async with Scripted() as gpu:
        backends = {"gpu": gpu.config(price={"hourly": 3600})}
        async with gateway_for(backends, keys=KEYS) as served:
            await served.chat(WEB, stream=True)
            usage = await served.http.get("/admin/usage?group_by=team", headers=OPS)
            counted_usd = await served.metric("router_team_owned_usd_total", team="web")

    (row,) = usage.json()["data"]
    assert (row["team"], row["cost_usd"], row["met"]) == ("web", 0, 1)
    assert 0 < row["owned_usd"] == pytest.approx(counted_usd, abs=1e-6)
