"""A ledger with the usage of 5,000 keys."""

import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.overhead.gateways import KEY, started
from benchmarks.size.fleets import capped_keys
from benchmarks.size.meters import call, require, with_longest_stall_ms
from router.config.state import StateConfig
from router.state import ledger_file
from router.state.store import Store
from router.state.usage import Row, Totals, UsageLabels
from tests.support.valkey import PROGRAM, Valkey

KEYS = 5000


def _fill(state_home, name, days):
    """One row for each key and day, up to today."""
    today, totals = datetime.now(UTC).date(), Totals(10, 9000, 0, 2000, 0.01, met=10)
    rows = [
        Row(f"writer-{age}", UsageLabels(day, key, "chat", "groq", key, "standard"), totals)
        for age, day in ((age, str(today - timedelta(age))) for age in range(days))
        for key in (f"key-{number}" for number in range(KEYS))
    ]
    ledger_file.write(Path(state_home, "latency-router", f"{name}.sqlite3"), rows)


def _started(upstream_url, state_home, **state):
    config = {"keys": capped_keys(KEYS), "state": state}
    return started("latency-router", upstream_url, config=config, state_home=state_home)


async def usage_of_one_key(upstream_url):
    with TemporaryDirectory() as folder:
        _fill(folder, "usage", days=60)
        async with _started(upstream_url, folder) as gateway:
            await call(gateway, "/admin/usage?from=2000-01-01&to=2000-01-01", key=f"{KEY}-ops")
            for path, key in (("/admin/usage?key=key-7", "ops"), ("/v1/usage", 7)):
                cpu_s = gateway.cpu_s()
                for _ in range(5):
                    _, reply = await call(gateway, path, key=f"{KEY}-{key}")
                    require(len(json.loads(reply)["data"]) == 60, reply)
                label = f"`{path}` among 300,000 rows"
                yield f"{label}, ms", 1000 * (gateway.cpu_s() - cpu_s) / 5
                reading = call(gateway, path, key=f"{KEY}-{key}")
                _, stall_ms = await with_longest_stall_ms(gateway, reading)
                yield f"{label}: longest stall, ms", stall_ms


async def start_with_store(upstream_url):
    if not PROGRAM:
        print("Skipped: valkey-server is not on PATH.", file=sys.stderr)
        return
    with TemporaryDirectory() as folder, Valkey() as store:

        async def start_s(**state):
            async with _started(upstream_url, folder, **state) as gateway:
                _, reply = await call(gateway, "/admin/usage?group_by=", key=f"{KEY}-ops")
                require(b'"requests":%d,' % (10 * 7 * KEYS) in reply, reply)
                return gateway.start_s

        _fill(folder, "usage", days=7)
        _fill(folder, f"usage-{Store(StateConfig(url=store.url)).id}", days=7)
        yield "Start with 5,000 capped keys and a week of usage, s", await start_s()
        yield "The same with a store that is empty, s", await start_s(url=store.url)
        yield "The same with a store that has that usage, s", await start_s(url=store.url)
