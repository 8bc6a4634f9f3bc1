"""Draining, and reloads that add and remove endpoints."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from random import Random

import pytest

from backends.types import Price
from router.config.errors import ConfigError
from router.fleet.health import Health
from router.policy.budget import Budget
from router.policy.policy import Policy
from router.policy.types import EndpointSpec, Request, Settings
from tests.faults.rig import PATIENT, fails, silent
from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import Scripted


def gpu(*servers, **settings):
    return {"gpu": {"kind": "vllm", "url": [it.url for it in servers], **settings}}


@asynccontextmanager
async def one_busy(**settings):
    """Only `a` is in the config, and it has a request that it has not answered."""
    async with (
        Scripted(silent) as a,
        Scripted() as b,
        gateway_for(gpu(a, **settings), **PATIENT) as served,
    ):
        asking = asyncio.create_task(served.chat())
        await eventually(lambda: a.calls)

        async def finish():
            await a.calls[0].answer()
            assert (await asking).status_code == 200

        yield served, a, b, finish


async def test_a_drained_endpoint_finishes_its_requests_and_takes_none_until_it_is_back():
    async with one_busy() as (served, a, b, finish):
        served.reload(gpu(a, b, drain=a.url.removesuffix("/v1") + "/"), **PATIENT)
        assert {(await served.chat()).status_code for _ in range(4)} == {200}
        assert await served.metric("router_endpoint_state", endpoint="gpu", state="draining") == 1
        await finish()
        assert served.states() == {"gpu": "drained", "gpu#2": "up"}

        served.reload(gpu(a, b, drain=True), **PATIENT)
        refused = await served.chat()
        assert (refused.status_code, "(drain)" in refused.text) == (503, True)
        assert (await served.http.get("/ready")).is_success

        a.script = b.script
        served.reload(gpu(a, b, drain=[b.url]), **PATIENT)
        assert (await served.chat()).status_code == 200
    assert (len(a.calls), len(b.calls)) == (2, 4)


@pytest.mark.parametrize("also", [{}, {"api_key": "new"}])
async def test_an_endpoint_keeps_its_name_flights_and_limit_when_a_neighbour_comes(also):
    async with one_busy(max_in_flight=1) as (served, a, b, finish):
        served.reload(gpu(b, a, max_in_flight=1, **also), **PATIENT)
        await eventually(lambda: set(served.states().values()) == {"up"})
        in_flight = {it.name: it.in_flight for it in served.gateway.fleet.statuses()}
        assert in_flight == {"gpu#2": 0, "gpu": 1}
        await asyncio.gather(*(served.chat() for _ in range(6)))
        await finish()
    assert (len(a.calls), len(b.calls)) == (1, 6)


async def test_neighbours_keep_their_names_when_the_first_goes():
    async with (
        Scripted() as a,
        Scripted() as b,
        Scripted() as c,
        gateway_for(gpu(a, b, c)) as served,
    ):
        served.reload(gpu(b, c))
        assert list(served.states()) == ["gpu#2", "gpu#3"]
        served.reload(gpu(c))
        assert list(served.states()) == ["gpu#3"]


@pytest.mark.parametrize("whole_backend", [True, False])
async def test_a_removed_endpoint_shows_as_draining_until_it_is_empty(whole_backend):
    async with one_busy() as (served, _, b, finish):
        served.reload({"other": b.config()} if whole_backend else gpu(b), **PATIENT)
        backends = (await served.http.get("/admin/status")).json()["backends"]
        shown = {it["name"]: it for backend in backends for it in backend["endpoints"]}
        assert (shown["gpu"]["state"], shown["gpu"]["in_flight"], len(shown)) == ("draining", 1, 2)
        assert await served.metric("router_endpoint_state", state="draining") == 1
        await finish()
        assert "gpu" not in served.states()


async def test_one_that_is_removed_and_put_back_still_has_its_flights():
    async with one_busy(max_in_flight=1) as (served, a, b, finish):
        served.reload(gpu(b), **PATIENT)
        served.reload(gpu(a, b, max_in_flight=1), **PATIENT)
        await eventually(lambda: served.states() == {"gpu": "up", "gpu#2": "up"})
        verdicts = {
            it["endpoint"]: it["verdict"] for it in (await served.route()).json()["candidates"]
        }
        assert verdicts == {"gpu": "full", "gpu#2": "chosen"}
        await finish()


async def test_an_endpoint_with_its_backends_name_fails_over_to_its_neighbour():
    async with Scripted(fails(401)) as a, Scripted() as b, gateway_for(gpu(a)) as served:
        served.reload(gpu(a, b))
        await eventually(lambda: served.states()["gpu#2"] == "up")
        assert {(await served.chat()).status_code for _ in range(4)} == {200}
    assert a.calls


@pytest.mark.parametrize(
    ("drain", "problem"), [("http://127.0.0.1:1", "but url does not"), ("gpu#1", "give true, or")]
)
async def test_a_mistake_in_drain_is_refused(drain, problem):
    async with Scripted() as a, gateway_for(gpu(a)) as served:
        with pytest.raises(ConfigError, match=problem):
            served.reload(gpu(a, drain=drain))


def test_replicas_that_name_their_endpoints_differently_agree_on_the_load():
    spec = EndpointSpec("", "gpu", "vllm", Price(), max_in_flight=1)
    old, new = Policy(Settings(), Random(0)), Policy(Settings(), Random(0))
    old.add(replace(spec, name="gpu#2", identity="b"), Health())
    for name, identity in (("gpu#1", "b"), ("gpu#2", "c")):
        new.add(replace(spec, name=name, identity=identity), Health())

    def request():
        return Request("chat", ["gpu"], Budget("any"), 0, 100, 400)

    assert old.route(request(), 0).flight
    new.import_shared({"old": old.export_shared(0)}, 0)
    verdicts = {it.endpoint: it.verdict for it in new.preview(request(), 0).candidates}
    assert verdicts == {"gpu#1": "full", "gpu#2": "chosen"}
