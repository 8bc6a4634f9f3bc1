"""Measuring a running gateway from outside."""

import asyncio
from contextlib import closing
from http.client import HTTPConnection
from threading import Event
from time import monotonic

from backends.http import Pool
from benchmarks.overhead.gateways import KEY
from benchmarks.overhead.scenarios import closed_loop


async def call(gateway, path, body=b"", key=KEY):
    """The status and the body of one reply."""
    with closing(Pool(gateway.url)) as pool:
        headers = {"authorization": f"Bearer {key}"}
        response = await pool.request("POST" if body else "GET", path, headers, body, connect_s=60)
        pieces = []
        while piece := await response.read():
            pieces.append(piece)
        return response.status, b"".join(pieces)


async def cpu_per_call_us(gateway, send, clients=32, duration_s=2.0):
    await closed_loop(send, clients, duration_s / 4)
    cpu_s = gateway.cpu_s()
    count = await closed_loop(send, clients, duration_s)
    return 1e6 * (gateway.cpu_s() - cpu_s) / count


async def with_longest_stall_ms(gateway, work):
    """The result of `work`, and the longest that /health took meanwhile, asked every 2 ms."""
    done = Event()

    def ping():
        longest_s = 0.0
        with closing(HTTPConnection(gateway.url.removeprefix("http://"))) as connection:
            while not done.wait(0.002):
                asked_at = monotonic()
                connection.request("GET", "/health")
                connection.getresponse().read()
                longest_s = max(longest_s, monotonic() - asked_at)
        return 1000 * longest_s

    await call(gateway, "/health")
    pinging = asyncio.create_task(asyncio.to_thread(ping))
    try:
        result = await work
        # Freeing what the work made can stall the loop too.
        await asyncio.sleep(0.2)
    finally:
        done.set()
    return result, await pinging


def require(condition, what):
    if not condition:
        raise SystemExit(f"The gateway's reply is wrong: {what!r:.300}")
