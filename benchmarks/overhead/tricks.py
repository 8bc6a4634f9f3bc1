"""What each shortcut in the hot path saves: `python -m benchmarks.overhead.tricks`.

A gateway with the shortcut and one without take turns, so that both see the same changes in the
machine's speed. Even identical processes differ by several percent. So where it can be, a shortcut
is switched on and off inside one process. Arguments select the rows whose names contain one.
"""

import gc
import signal
import sys
from contextlib import AsyncExitStack
from statistics import median
from typing import NamedTuple

import uvloop

from benchmarks.overhead.client import Client
from benchmarks.overhead.gateways import LAST_RELEASE, install, started
from benchmarks.overhead.scenarios import closed_loop, open_loop, warm_up

_ROUNDS = 3
_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# It runs in the gateway. The first signal puts the method back, and the second replaces it.
_SWITCH = """
import signal
from {module} import {owner}
{setup}
with_it = vars({owner})["{method}"]
signal.signal(signal.SIGUSR1, lambda *_: setattr({owner}, "{method}", with_it))
signal.signal(signal.SIGUSR2, lambda *_: setattr({owner}, "{method}", without))
"""
_PUMP_IN_A_TASK = """
async def without(self, consume):
    while consume(data := await self.read()) and data:
        pass
"""
_AIOHTTP = """
import backends.upstream
from benchmarks.overhead.aiohttp_pool import AiohttpPool
backends.upstream.Pool = AiohttpPool
"""


class Switch(NamedTuple):
    """A method to replace with the function `without`, which `setup` defines."""

    module: str
    owner: str
    method: str
    setup: str = "without = lambda *_: None"


class Other(NamedTuple):
    """A second gateway to compare with."""

    name: str
    patch: str = ""


async def requests(gateway):
    with Client(gateway.url, tokens=64) as client:
        return await closed_loop(client.whole, clients=32, duration_s=0.2)


async def tokens(gateway):
    """A light load. Near a full core, slower code gets more tokens a wake-up, which hides it."""
    with Client(gateway.url, tokens=150, gap_ms=4) as client:
        await open_loop(client.stream, [n / 4000 for n in range(16)])
    return 16 * 150


_TURNS = {requests: 20, tokens: 14}
# The control: this method never runs under load, so its rows show the noise.
_NOTHING = Switch("router.gateway", "Gateway", "drain")
_PLAIN_RULE = "without = SafePolicy._route_plainly"
UNDONE = [
    ("Nothing", tokens, _NOTHING),
    ("Our own HTTP client", tokens, Other("latency-router", _AIOHTTP)),
    (
        "Writing from the socket's callback",
        tokens,
        Switch("backends.http", "Response", "pump", _PUMP_IN_A_TASK),
    ),
    ("The chunk fast path", tokens, Switch("backends.chunk_fast_path", "ChunkTemplate", "of")),
    ("All since the last release", tokens, Other(LAST_RELEASE)),
    ("Nothing", requests, _NOTHING),
    ("Our own HTTP client", requests, Other("latency-router", _AIOHTTP)),
    ("The policy", requests, Switch("router.policy.safe", "SafePolicy", "route", _PLAIN_RULE)),
    ("All since the last release", requests, Other(LAST_RELEASE)),
]


async def extra_cpu(upstream, load, change):
    """What the change adds to the CPU for each request or token, as a share."""
    async with AsyncExitStack() as stack:

        async def start(name, patch=""):
            gateway = await stack.enter_async_context(started(name, upstream.url, patch))
            await warm_up(gateway)
            return gateway

        if is_switch := isinstance(change, Switch):
            sides = 2 * [await start("latency-router", _SWITCH.format(**change._asdict()))]
        else:
            sides = [await start("latency-router"), await start(*change)]
        cpu_s, counts = [0, 0], [0, 0]
        for turn in range(_TURNS[load]):
            for side in (1, 0) if turn % 2 else (0, 1):
                if is_switch:
                    sides[side].process.send_signal(_SIGNALS[side])
                cpu_s[side] -= sides[side].cpu_s()
                counts[side] += await load(sides[side])
                cpu_s[side] += sides[side].cpu_s()
        return (cpu_s[1] / counts[1]) / (cpu_s[0] / counts[0]) - 1


async def main(words):
    async with started("direct") as upstream:
        for shortcut, load, change in UNDONE:
            name = f"{shortcut}, for {load.__name__}"
            if any(word in name for word in words):
                extras = [await extra_cpu(upstream, load, change) for _ in range(_ROUNDS)]
                spread = f"{min(extras):+.0%} to {max(extras):+.0%}"
                print(f"{name}: {median(extras):+.0%} CPU without it ({spread})", flush=True)


if __name__ == "__main__":
    install("latency-router")
    install(LAST_RELEASE)
    gc.disable()
    uvloop.run(main(sys.argv[1:] or [""]))
