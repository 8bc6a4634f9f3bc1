"""Many endpoints, models, keys and queues."""

import asyncio
import json
import signal
from contextlib import suppress

from benchmarks.overhead.client import Client
from benchmarks.overhead.gateways import KEY, started
from benchmarks.overhead.upstream import MODEL
from benchmarks.size.meters import call, cpu_per_call_us, require, with_longest_stall_ms

_IDLE_S = 10


def engines(upstream_url, numbers, **settings):
    urls = [f"{upstream_url}/engine-{number}/v1" for number in numbers]
    return {"kind": "vllm", "url": urls, "model": MODEL, "price": {"hourly": 8.18}, **settings}


def capped_keys(count):
    keys = {f"key-{n}": {"key": f"{KEY}-{n}", "spend_usd": {"month": 100}} for n in range(count)}
    return keys | {"bench": {"key": KEY}, "ops": {"key": f"{KEY}-ops", "admin": True}}


def _chat(model):
    messages = [{"role": "user", "content": "Hello"}]
    return json.dumps({"model": model, "messages": messages, "max_tokens": 8}).encode()


async def many_endpoints(upstream_url):
    for count in (5, 500):
        backends = {"gpu": engines(upstream_url, range(count))}
        config = {"backends": backends, "models": {"chat": {"backends": ["gpu"]}}}
        async with started("latency-router", upstream_url, config=config) as gateway:
            with Client(gateway.url, tokens=64) as client:
                cpu_us = await cpu_per_call_us(gateway, client.whole)
            yield f"{count} endpoints in one model: a request, µs", cpu_us
            await asyncio.sleep(1)
            line_bytes = max(map(len, gateway.log_path.read_bytes().splitlines()))
            yield f"{count} endpoints: longest log line, bytes", line_bytes
            cpu_s = gateway.cpu_s()
            await asyncio.sleep(_IDLE_S)
            yield f"{count} endpoints: idle, % of a core", 100 * (gateway.cpu_s() - cpu_s) / _IDLE_S


async def many_models(upstream_url):
    config = {
        "backends": {f"gpu-{n}": engines(upstream_url, [n]) for n in range(100)},
        "models": {
            f"model-{n}": {"backends": [f"gpu-{(n + step) % 100}" for step in range(2)]}
            for n in range(200)
        },
        "keys": capped_keys(5000),
    }
    async with started("latency-router", upstream_url, config=config) as gateway:
        for models, keys in ((10, 50), (200, 5000)):
            for number in range(keys):
                body, key = _chat(f"model-{number % models}"), f"{KEY}-{number}"
                require((await call(gateway, "/v1/chat/completions", body, key))[0] == 200, number)
            (_, text), stall_ms = await with_longest_stall_ms(gateway, call(gateway, "/metrics"))
            yield f"`/metrics` with {models} models and {keys:,} keys in use, MB", len(text) / 1e6
            yield f"`/metrics` with {models} models in use: longest stall, ms", stall_ms

        async def reload():
            gateway.process.send_signal(signal.SIGHUP)
            with open(gateway.log_path, "rb") as log:
                log.seek(0, 2)
                while b"Reloaded" not in log.read():
                    await asyncio.sleep(0.1)
            await call(gateway, "/v1/chat/completions", _chat("model-0"))

        yield "A reload: longest stall, ms", (await with_longest_stall_ms(gateway, reload()))[1]


async def many_queues(upstream_url):
    """Each model's one slot is taken by a slow stream, and two more requests wait for it."""
    backends = {f"gpu-{n}": engines(upstream_url, [n], max_in_flight=1) for n in range(200)}
    models = {f"model-{n}": {"backends": [f"gpu-{n}"]} for n in range(200)}
    config = {
        "backends": backends | {"gpu": engines(upstream_url, [200])},
        "models": models | {"chat": {"backends": ["gpu"]}},
    }
    async with started("latency-router", upstream_url, config=config) as gateway:

        async def occupy(model):
            with Client(gateway.url, 1000, gap_ms=20_000, model=model) as client:
                await client.stream()

        with Client(gateway.url, tokens=64) as client:
            yield "A request with no queues, µs", await cpu_per_call_us(gateway, client.whole)
            waiting = [asyncio.create_task(occupy(name)) for name in 3 * [*models]]
            await asyncio.sleep(2)
            cpu_us = await cpu_per_call_us(gateway, client.whole)
            require(b"\nrouter_held_requests 400" in (await call(gateway, "/metrics"))[1], "held")
            yield "The same beside queues on 200 other models, µs", cpu_us
        for task in waiting:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
