"""The ways in which routing rules have gone wrong: herds, cold starts, old samples and prices."""

import asyncio
import sys
import time
from collections import Counter

import pytest

from router.config.errors import ConfigError
from router.config.load import validate
from router.policy.tuning import MAX_RECHECK_S
from tests.faults.rig import FINISH, after, assert_whole, healthy, in_turn, rig_of, streams
from tests.support.gateway import eventually
from tests.support.scripted import DONE, USAGE, Scripted, chunk

OWNED = {"price": {"hourly": 1}}


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves the gateway's clock on, by so many seconds."""
    skipped = []
    for name, module in list(sys.modules.items()):
        if name.startswith("router.") and vars(module).get("monotonic") is time.monotonic:
            monkeypatch.setattr(module, "monotonic", lambda: time.monotonic() + sum(skipped))
    return skipped.append


async def burst(rig, gate, count, **body):
    """Where each request goes while none has yet been answered."""
    answers = asyncio.create_task(rig.ask_many(count, **body))
    await eventually(lambda: len(rig.a.calls) + len(rig.b.calls) == count)
    gate.set()
    assert all(answer.looks_whole for answer in await answers)
    return Counter(answer.backend for answer in await answers)


async def test_a_burst_counts_as_load_from_the_moment_of_choice():
    gate, equal = asyncio.Event(), {"a": OWNED, "b": OWNED}
    async with rig_of(after(gate), after(gate), backends=equal, routing={"hold": False}) as rig:
        shares = await burst(rig, gate, 64, routing={"ttft_ms": 60_000})
        assert shares == {"a": 32, "b": 32}, "no queue is longer than round robin's"


async def test_an_unmeasured_backend_is_not_flooded():
    gate, sections = asyncio.Event(), {"routing": {"hold": False, "hedge_share": 0}}
    backends = {"a": OWNED, "b": {"kind": "groq"}}
    async with rig_of(after(gate), after(gate), backends=backends, **sections) as rig:
        shares = await burst(rig, gate, 100, routing={"class": "interactive"})
        assert shares["a"] <= 50


async def test_an_answer_of_no_tokens_breaks_nothing():
    empty = streams(FINISH, chunk(choices=[], usage=USAGE | {"completion_tokens": 0}), DONE)
    async with rig_of(in_turn(empty, healthy), healthy) as rig:
        assert_whole(await rig.ask(), "a", "")
        assert_whole(await rig.ask(), "a")


async def test_a_backend_that_was_slow_wins_traffic_back_within_a_minute(skip_ahead):
    async def slow(call):
        skip_ahead(20)
        await call.answer()

    async def next_backend():
        skip_ahead(1)
        return (await rig.ask(routing={"ttft_ms": 5000})).backend

    async with rig_of(slow, healthy, backends={"a": OWNED}) as rig:
        assert "b" in [await next_backend() for _ in range(6)]
        rig.a.script = healthy
        for _ in range(60):
            await next_backend()
        assert [await next_backend() for _ in range(10)] == ["a"] * 10


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize(
    ("cheap", "dear"),
    [
        pytest.param({"input": 0, "output": 0}, {"input": 0.01, "output": 0.01}, id="zero"),
        pytest.param({"input": "9", "output": "9"}, {"input": "10", "output": "10"}, id="quoted"),
        pytest.param(None, {"input": 0.01, "output": 0.01}, id="owned"),
    ],
)
async def test_the_cheapest_wins_in_either_order(names, cheap, dear):
    backends = {names[0]: {"price": cheap}, names[1]: {"price": dear}}
    async with rig_of(healthy, healthy, backends=backends) as rig:
        assert {answer.backend for answer in await rig.ask_many(10)} == {names[0]}


async def test_a_missing_price_is_never_made_up():
    async with rig_of(healthy, healthy, backends={"a": {"kind": "groq", "price": None}}) as rig:
        assert_whole(await rig.ask(), "b")
        assert rig.state("a") == "down"
        with pytest.raises(ConfigError, match="add price"):
            validate({"backends": {"a": {"kind": "openai", "url": rig.a.url}}}, "test")


async def test_a_backend_discovered_during_a_hold_does_not_get_a_request_it_was_not_checked_for():
    gate, late = asyncio.Event(), Scripted()
    models = late.pages.pop("/models")
    backends = {"a": {"max_in_flight": 1}}
    async with rig_of(after(gate), late, backends=backends) as rig:
        answers = asyncio.create_task(rig.ask_many(2))
        await eventually(lambda: rig.metric("held_requests") == 1)
        late.pages["/models"] = models
        await eventually(lambda: rig.state("b") == "up")
        await asyncio.sleep(2 * MAX_RECHECK_S)
        gate.set()
        assert [answer.backend for answer in await answers] == ["a", "a"]
