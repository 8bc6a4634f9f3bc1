"""What becomes of a huge request while the one worker is busy."""

import asyncio
import gc
import weakref
from contextlib import asynccontextmanager
from threading import Event

from backends.worker import run_in_worker_if
from tests.faults.rig import Client, after, assert_refused, fails, healthy, rig_of
from tests.support.gateway import HELLO, eventually, gateway_for
from tests.support.scripted import Scripted

MANY = HELLO * 4100


@asynccontextmanager
async def busy_worker():
    may_end = Event()
    job = asyncio.create_task(run_in_worker_if(True, may_end.wait, 30))
    await asyncio.sleep(0)
    try:
        yield
    finally:
        may_end.set()
        await job


def is_parsing(gateway):
    """Its values are counted, on top of its bytes, just before it is parsed."""
    return gateway.held_body_bytes > 10**6


async def test_a_caller_that_leaves_gives_up_its_turn_and_its_room():
    async with rig_of(healthy) as rig, busy_worker():
        gateway, caller = rig.served.gateway, await rig.begin(messages=MANY)
        await eventually(lambda: is_parsing(gateway))
        caller.hang_up()
        await eventually(lambda: not gateway.in_flight)
        assert (gateway.held_body_bytes, rig.a.calls) == (0, [])


async def test_a_cancelled_job_does_not_keep_its_body_alive():
    async with busy_worker():
        body = Event()
        kept, job = weakref.ref(body), asyncio.create_task(run_in_worker_if(True, id, body))
        await asyncio.sleep(0)
        job.cancel()
        await asyncio.wait([job])
        del body, job
        gc.collect()
        assert kept() is None


async def test_one_that_is_being_parsed_is_told_of_a_shutdown():
    async with busy_worker(), Scripted() as a:
        async with gateway_for({"a": a.config()}) as served:
            caller = await Client(served.url).begin(messages=MANY)
            await eventually(lambda: is_parsing(served.gateway))
        assert_refused(answer := await caller.read(), 503, "shutting_down")
        assert answer.headers["retry-after"] == "1"
        assert not served.gateway.in_flight
        caller.hang_up()


async def test_a_failure_is_acted_on_without_the_worker():
    gate = asyncio.Event()
    async with rig_of(after(gate, fails(429, headers={"retry-after": 30}))) as rig:
        caller = await rig.begin(messages=MANY)
        await eventually(lambda: rig.a.calls)
        async with busy_worker():
            gate.set()
            await eventually(lambda: rig.state("a") == "resting")
        assert_refused(await caller.read(), 429, "backend_busy")


async def test_a_wait_for_the_worker_after_a_400_is_no_timeout_of_the_backend():
    gate = asyncio.Event()
    async with rig_of(after(gate, fails(400)), timeouts={"first_token_s": 2}) as rig:
        caller = await rig.begin(messages=MANY)
        await eventually(lambda: rig.a.calls)
        async with busy_worker():
            gate.set()
            await asyncio.sleep(2)
        assert_refused(await caller.read(), 400, "backend_rejected")
