"""What accounting costs a request, and what sharing load costs a replica and the store.

python -m benchmarks.replicas_cost      (`valkey-server` must be on PATH)
"""

import asyncio
import tempfile
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter, process_time

import msgspec
import uvloop
from msgspec import structs

from backends.types import Price
from router.config.routing import RoutingConfig
from router.fleet.health import Health
from router.policy.policy import Policy
from router.policy.types import Flight
from router.record import RequestRecord
from tests.support.accounts import SPEC, accounts_for, attempt, config_with, request_for
from tests.support.valkey import Valkey

CAPPED = {"spend_usd": {"day": 1e6, "month": 1e6}}


async def requests(accounts, count):
    """Each goes through all four calls, on a metered backend."""
    request, done = request_for(), attempt(1e-4, delivered=True)
    flight = Flight(request, SPEC, 0, 10, 1e-3)
    record = RequestRecord("id", 0, "chat", "web", request.budget, False, None, 40)
    record.attempts, record.backend = [done], "paid"
    for _ in range(count):
        await accounts.admit(request)
        (await accounts.reserve(flight)).settle(done)
        accounts.close_request(request, record)


def store_cpu_s(valkey):
    used = valkey.client.info("cpu")
    return used["used_cpu_user"] + used["used_cpu_sys"]


async def per_request(valkey, directory):
    print(f"{'A request':<36}{'time':>10}{'CPU':>10}{'store CPU':>12}   (µs, medians of 5)")
    shared = {"url": valkey.url}
    for name, key, state, clients, each in (
        ("no cap", {}, {}, 1, 10_000),
        ("no cap, with a store", {}, shared, 1, 10_000),
        ("capped", CAPPED, {}, 1, 5000),
        ("capped, with a store", CAPPED, shared, 1, 300),
        ("capped, with a store, 32 at once", CAPPED, shared, 32, 50),
    ):
        async with accounts_for(config_with(key, **state), directory) as accounts:
            rounds = []
            for _ in range(5):
                before = store_cpu_s(valkey), process_time(), perf_counter()
                await asyncio.gather(*(requests(accounts, each) for _ in range(clients)))
                time_s, cpu_s = perf_counter() - before[2], process_time() - before[1]
                rounds.append((time_s * clients, cpu_s, store_cpu_s(valkey) - before[0]))
        time_us, cpu_us, store_us = (
            1e6 * median(column) / (clients * each) for column in zip(*rounds, strict=True)
        )
        print(f"{name:<36}{time_us:10.1f}{cpu_us:10.1f}{store_us:12.1f}")


def busy_policy(endpoints):
    """A policy with one request open on each endpoint."""
    policy = Policy(RoutingConfig().settings(), Random(0))
    for number in range(endpoints):
        name = f"gpu-{number}"
        policy.add(replace(SPEC, name=name, backend=name, kind="vllm", price=Price()), Health())
    for number in range(endpoints):
        policy.route(structs.replace(request_for(), backends=[f"gpu-{number}"]), 0.0)
    return policy


def per_report():
    print(f"\n{'Sharing load':<36}{'report':>10}{'write':>10}{'take in':>12}   (kB, CPU ms)")
    for replicas, endpoints, rounds in ((3, 3, 500), (10, 30, 50), (30, 100, 10), (100, 1000, 3)):
        policy, started_s = busy_policy(endpoints), process_time()
        for _ in range(rounds):
            report = msgspec.json.encode(policy.export_shared(0.01))
        written_s = process_time()
        peers = dict.fromkeys(map(str, range(1, replicas)), msgspec.json.decode(report))
        for _ in range(rounds):
            policy.import_shared(peers, 0.01)
        write_ms = 1000 * (written_s - started_s) / rounds
        read_ms = 1000 * (process_time() - written_s) / rounds
        name = f"{replicas} replicas, {endpoints} endpoints"
        print(f"{name:<36}{len(report) / 1000:10.1f}{write_ms:10.2f}{read_ms:12.2f}")


def per_decision():
    """As `/v1/route` makes it, scoring every endpoint. A real request scores a shortlist."""
    print(f"\n{'One decision':<36}{'CPU':>20}   (ms)")
    for endpoints in (10, 100, 1000):
        policy = busy_policy(endpoints)
        request = structs.replace(request_for(), backends=[f"gpu-{n}" for n in range(endpoints)])
        before = process_time()
        for _ in range(5000 // endpoints):
            policy.preview(request, 0.01)
        each_ms = 1000 * (process_time() - before) / (5000 // endpoints)
        print(f"{f'{endpoints} endpoints in one model':<36}{each_ms:20.2f}")


def main():
    with Valkey() as valkey, tempfile.TemporaryDirectory() as directory:
        uvloop.run(per_request(valkey, Path(directory)))
    per_report()
    per_decision()


if __name__ == "__main__":
    main()
