"""What each shortcut in the hot path saves: `python -m benchmarks.overhead.tricks`.

A gateway with one of them undone takes turns with an unchanged one, so that both see the same
changes in the machine's speed. Arguments select the rows whose names contain one of them.
"""

import gc
import sys

import uvloop

from benchmarks.overhead.client import Client
from benchmarks.overhead.gateways import LAST_RELEASE, install, started
from benchmarks.overhead.scenarios import closed_loop, open_loop, warm_up

_PUMP_IN_A_TASK = """
from backends.http import Response
async def pump(self, consume):
    while consume(data := await self.read()) and data:
        pass
Response.pump = pump
"""
_NO_POLICY = """
from router.policy.safe import SafePolicy
SafePolicy.route = SafePolicy._route_plainly
"""
_AIOHTTP = """
import backends.upstream
from benchmarks.overhead.aiohttp_pool import AiohttpPool
backends.upstream.Pool = AiohttpPool
"""


async def requests(gateway):
    with Client(gateway.url, tokens=64) as client:
        return await closed_loop(client.whole, clients=32, duration_s=0.5)


async def tokens(gateway):
    with Client(gateway.url, tokens=75, gap_ms=20) as client:
        await open_loop(client.stream, [n / 1000 for n in range(200)])
    return 200 * 75


UNDONE = {
    "Nothing, for tokens": (tokens, 4, ""),
    "Our own HTTP client, for tokens": (tokens, 4, _AIOHTTP),
    "Writing from the socket's callback": (tokens, 4, _PUMP_IN_A_TASK),
    "The chunk fast path": (
        tokens,
        4,
        "from backends.chunk_fast_path import ChunkTemplate; ChunkTemplate.of = lambda *_: None",
    ),
    "All since the last release, for tokens": (tokens, 4, None),
    "All since the last release, for requests": (requests, 24, None),
    "The policy, for requests": (requests, 24, _NO_POLICY),
    "Nothing, for requests": (requests, 24, ""),
    "Our own HTTP client, for requests": (requests, 24, _AIOHTTP),
    "One write for head and body": (
        requests,
        24,
        "from router.api.uvicorn_internals import Wire; Wire.hold_next_write = lambda _: None",
    ),
}


async def cpu_us(upstream, load, turns, patch):
    """CPU for each request or token: unchanged, then patched. `None` runs the last release."""
    async with (
        started("latency-router", upstream.url) as whole,
        started(
            "latency-router" if patch is not None else LAST_RELEASE, upstream.url, patch
        ) as undone,
    ):
        pair = (whole, undone)
        for gateway in pair:
            await warm_up(gateway)
        began_s, counts = [gateway.cpu_s() for gateway in pair], [0, 0]
        for turn in range(turns):
            for side in (1, 0) if turn % 2 else (0, 1):
                counts[side] += await load(pair[side])
        return [1e6 * (pair[side].cpu_s() - began_s[side]) / counts[side] for side in (0, 1)]


async def main(words):
    async with started("direct") as upstream:
        for name, (load, turns, patch) in UNDONE.items():
            if any(word in name for word in words):
                whole, undone = await cpu_us(upstream, load, turns, patch)
                extra = undone / whole - 1
                print(f"{name}: {extra:+.0%} CPU without it ({whole:.1f} to {undone:.1f} µs)")


if __name__ == "__main__":
    install("latency-router")
    install(LAST_RELEASE)
    gc.disable()
    uvloop.run(main(sys.argv[1:] or [""]))
