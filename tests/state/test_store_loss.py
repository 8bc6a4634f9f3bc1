"""A real store that loses some of its keys, evicts them, or fails over."""

import json
import socket
import sys
from contextlib import asynccontextmanager
from itertools import combinations, count
from pathlib import Path

import pytest

from router.cli.check_store import check_store
from router.state import shared
from router.state.connection import StoreError
from router.state.store import Store
from tests.support.accounts import (
    Clock,
    accounts_for,
    attempt,
    config_with,
    in_step,
    recovered,
    refusal,
    request_for,
    reserve,
    serve,
    spent,
    total,
    until_down,
)
from tests.support.gateway import eventually
from tests.support.valkey import Valkey, needs_valkey

pytestmark = [needs_valkey, pytest.mark.usefixtures("quick_recovery")]

CAPS = {"spend_usd": {"day": 20, "month": 100}}
CHANNEL = "latency-router:v1:load:0"
LEDGER_KEYS = ("usage", "seen", "spend", "number")
OTHER_KEYS = ("days", "leases", "reserved", "reserved:")
LOSSES = [
    *(kinds for size in (1, 2, 3) for kinds in combinations(LEDGER_KEYS, size)),
    *((kind,) for kind in OTHER_KEYS),
    ("spend:2030-01-14", "usage:2030-01-14", "seen:2030-01-14"),
    LEDGER_KEYS + OTHER_KEYS,
]


def config_for(url, **state):
    return config_with(CAPS, url=url, timeout_s=30, **state)


@asynccontextmanager
async def two_replicas(config):
    """Three requests spent $7 yesterday and three $7 today. $4 of each day's replica has left."""
    clock = Clock("2030-01-14T12:00:00Z")
    async with accounts_for(config, None, clock) as a, accounts_for(config, None, clock) as b:
        async with accounts_for(config, None, clock) as gone:
            for days in (0, 1):
                clock.jump(days)
                for accounts, usd in ((gone, 4), (b, 2), (a, 1)):
                    await serve(accounts, usd)
        await in_step(a, b)
        yield a, b


@pytest.mark.parametrize("kinds", LOSSES, ids="+".join)
async def test_whatever_keys_are_lost_nothing_counts_twice_and_no_cap_resets(valkey, kinds):
    async with two_replicas(config_for(valkey.url)) as (a, b):
        open_one = await reserve(b, 5)
        valkey.lose(*kinds)
        await serve(a, 1)
        await recovered(a, b)

        assert spent(a) == spent(b) == {"day": 8, "month": 15}
        assert "in flight" in (await refusal(reserve(a, 8))).message
        open_one.settle(attempt(0))
        await in_step(b)
        assert await refusal(reserve(a, 12)) is None
        # Only the store had the rows of the replica that left, in `usage` and again in `seen`.
        gone_days = 2 if {"usage", "seen"} <= set(kinds) else int("usage:2030-01-14" in kinds)
        assert await total(a) == 15 - 4 * gone_days
        assert await total(a, "requests") == 7 - gone_days


@pytest.mark.parametrize("kinds", [["spend"], ["seen", "spend", "number"], ["usage", "days"]])
@pytest.mark.parametrize("has_file", [False, True])
async def test_a_loss_while_no_gateway_runs_is_repaired_too(valkey, tmp_path, kinds, has_file):
    config, clock = config_for(valkey.url), Clock("2030-01-14T12:00:00Z")
    async with accounts_for(config, tmp_path, clock) as accounts:
        await serve(accounts, 2)
        clock.jump(1)
        await serve(accounts, 3)
    valkey.lose(*kinds)

    async with accounts_for(config, tmp_path if has_file else None, clock) as accounts:
        assert (spent(accounts), await total(accounts)) == ({"day": 3, "month": 5}, 5)


async def test_a_lost_list_of_days_hides_no_old_usage(valkey):
    config = config_for(valkey.url)
    async with accounts_for(config, clock=Clock("2027-01-01T00:00:00Z")) as accounts:
        await serve(accounts, 2)
        assert await total(accounts) == 2
    valkey.lose("days")

    async with accounts_for(config) as accounts:
        await serve(accounts, 3)
        assert await total(accounts) == 5


async def test_a_dead_replica_s_file_that_comes_after_a_flush_counts_once(valkey, tmp_path):
    config = config_for(valkey.url)
    async with accounts_for(config) as staying:
        async with accounts_for(config, tmp_path) as gone:
            await serve(gone, 4)
        await serve(staying, 1)
        await in_step(staying)
        valkey.client.flushall()
        await recovered(staying)

        async with accounts_for(config, tmp_path) as next_one:
            assert (spent(next_one), await total(next_one)) == ({"day": 5, "month": 5}, 5)


async def test_losses_that_overlap_a_restart_count_nothing_twice(valkey, tmp_path):
    config = config_for(valkey.url)
    async with accounts_for(config) as staying:
        for number in (1, 2):
            async with accounts_for(config, tmp_path) as restarting:
                valkey.client.flushall()
                await serve(restarting, 2)
                await serve(staying, 1)
            valkey.lose("seen", "spend")
            async with accounts_for(config, tmp_path) as restarted:
                await recovered(staying, restarted)

                assert (
                    spent(staying) == spent(restarted) == dict.fromkeys(spent(staying), 3 * number)
                )
                assert await total(staying) == 3 * number


async def test_new_spend_is_added_to_the_most_that_any_replica_knew(valkey, monkeypatch):
    async def after_more_updates():
        goals = {it: it._shared._number + 3 for it in (a, b)}
        await eventually(lambda: all(it._shared._number >= goal for it, goal in goals.items()))

    # Nothing is refreshed, and recovery takes no step, until this clock moves.
    monkeypatch.setattr(shared, "monotonic", timer := Clock())
    async with two_replicas(config_for(valkey.url)) as (a, b):
        await serve(b, 2)
        await b.refresh()
        valkey.client.flushall()
        await until_down(a, b)
        await serve(a, 1)
        assert (spent(a)["day"], spent(b)["day"]) == (8, 9)

        for step in (0.4, 0.4, 1.1):
            timer.unix_s += step * shared.RECOVERY_S
            await after_more_updates()
        await recovered(a, b)
        assert spent(a) == spent(b) == {"day": 10, "month": 17}


async def test_a_long_backlog_is_resent_whole(valkey):
    async with accounts_for(config_with(url=valkey.url, timeout_s=30)) as accounts:
        for number in range(1200):
            await serve(accounts, 0.5, request_for(model=str(number)))
        await in_step(accounts)
        valkey.lose("seen")
        await recovered(accounts)

        assert (await total(accounts), await total(accounts, "requests")) == (600, 1200)


async def test_a_backlog_does_not_read_every_cap_with_each_batch(valkey, tmp_path, monkeypatch):
    config = config_with({"spend_usd": {"day": 1000}}, url=valkey.url, timeout_s=30)
    async with accounts_for(config, tmp_path) as earlier:
        for number in range(1600):
            await serve(earlier, 0, request_for(model=str(number)))
    updates, sync = [], Store.sync
    monkeypatch.setattr(Store, "sync", lambda store, it: updates.append(it) or sync(store, it))
    monkeypatch.setattr(shared, "_REFRESH_S", 3600)

    async with accounts_for(config, tmp_path) as accounts:
        assert [len(it.watched) for it in updates[:4]] == [1, 0, 0, 1]
        updates.clear()
        valkey.client.flushall()
        await eventually(lambda: sum(bool(it.rows) for it in updates) == 4)
        assert [len(it.watched) for it in updates if it.rows] == [1, 0, 0, 0]
        await recovered(accounts)
        assert await total(accounts, "requests") == 1600


async def test_a_replica_that_stops_just_after_a_loss_restores_the_caps(
    valkey, tmp_path, monkeypatch
):
    config = config_with({"spend_usd": {"day": 1000}}, url=valkey.url, timeout_s=30)
    async with accounts_for(config, tmp_path) as earlier:
        await serve(earlier, 1)
    async with accounts_for(config) as gone:
        await serve(gone, 4)
    monkeypatch.setattr(shared, "_REFRESH_S", 3600)
    monkeypatch.setattr(shared, "RECOVERY_S", 3600)
    async with accounts_for(config, tmp_path):
        valkey.client.flushall()

    async with accounts_for(config) as fresh:
        assert spent(fresh)["day"] == 5


@pytest.mark.parametrize("failing_batch", [None, 1, 2])
async def test_a_replica_that_stops_just_after_a_loss_resends_every_row(
    valkey, monkeypatch, failing_batch
):
    config, sync, batches = config_with(url=valkey.url, timeout_s=30), Store.sync, count(1)

    async def sync_or_fail(store, update):
        if update.is_leaving and update.rows and next(batches) == failing_batch:
            raise StoreError("the connection was reset")
        return await sync(store, update)

    monkeypatch.setattr(Store, "sync", sync_or_fail)
    monkeypatch.setattr(shared, "RECOVERY_S", 3600)
    async with accounts_for(config) as accounts:
        for number in range(700):
            await serve(accounts, 0.5, request_for(model=str(number)))
        await in_step(accounts)
        valkey.client.flushall()

    async with accounts_for(config) as fresh:
        assert await total(fresh, "requests") == 700


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lru", "noeviction"])
async def test_a_store_at_maxmemory_miscounts_nothing(valkey, policy):
    valkey.client.config_set("maxmemory-policy", policy)
    async with two_replicas(config_for(valkey.url)) as (a, b):
        for _ in range(2):
            # It evicts all that it may, and is still full.
            valkey.client.config_set("maxmemory", 1)
            await serve(a, 1)
            await until_down(a, b)
            valkey.client.config_set("maxmemory", 0)
            await recovered(a, b)

        assert spent(a) == spent(b) == {"day": 9, "month": 16}
        assert await total(a) == (8 if policy.startswith("allkeys") else 16)


@pytest.fixture
def pair(monkeypatch):
    """A primary and its replica behind one name, and a function that moves the name."""
    if sys.platform != "linux":
        pytest.skip("needs all of 127.0.0.0/8")
    addresses, resolve = {"store.invalid": "127.0.0.1"}, socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest: resolve(addresses.get(host, host), *rest)
    )
    with (
        Valkey("--repl-diskless-sync", "no", "--enable-debug-command", "yes") as old,
        Valkey(host="127.0.0.2", port=old.port) as new,
    ):
        yield old, new, lambda: addresses.update({"store.invalid": new.host})


@pytest.mark.parametrize("answer", ["READONLY", "MASTERDOWN", "LOADING"])
async def test_a_failover_to_a_replica_that_lags_loses_nothing(pair, answer):
    old, new, move_name = pair
    new.client.replicaof(old.host, old.port)
    url = f"redis://store.invalid:{old.port}"
    async with two_replicas(config_for(url)) as (a, b):
        await eventually(lambda: new.client.info()["master_link_status"] == "up")
        await eventually(
            lambda: new.client.hget("latency-router:v1:spend:2030-01", "key:web") == "14"
        )
        new.client.replicaof("NO", "ONE")
        await serve(b, 2)
        await in_step(a, b)

        if answer == "LOADING":
            old.client.execute_command("DEBUG", "POPULATE", 50_000)
            old.client.config_set("key-load-delay", 1000)
            old.client.config_set("loading-process-events-interval-bytes", 1024)
            with socket.create_connection((old.host, old.port)) as admin:
                admin.sendall(b"DEBUG RELOAD\r\n")
                await until_down(a, b)
        else:
            old.client.config_set(
                "replica-serve-stale-data", "yes" if answer == "READONLY" else "no"
            )
            # The new primary turns it away, so that it stays a replica with old data.
            old.client.config_set("masterauth", "wrong")
            old.client.replicaof(new.host, new.port)
        await serve(a, 1)
        await until_down(a, b)
        move_name()
        await recovered(a, b)

        assert spent(a) == spent(b) == {"day": 10, "month": 17}
        assert (await total(a), await total(b, "requests")) == (17, 8)
        # The old primary still relays messages, and yet the subscribers leave it.
        await eventually(lambda: not old.client.publish(CHANNEL, ""))
        await eventually(lambda: new.client.publish(CHANNEL, "") == 2)


async def test_a_replica_that_stops_right_after_a_failover_still_delivers(pair):
    old, new, move_name = pair
    config = config_with(url=f"redis://store.invalid:{old.port}", timeout_s=30)
    async with accounts_for(config) as accounts:
        await serve(accounts, 1)
        old.client.replicaof(new.host, new.port)
        move_name()

    async with accounts_for(config) as accounts:
        assert await total(accounts) == 1


async def test_a_replica_of_the_first_release_shares_caps_and_usage(valkey):
    script = valkey.client.register_script(Path(__file__).with_name("sync-v1.lua").read_text())
    numbers = iter(range(1, 100))

    def old_replica(spent_usd, reserved_usd, ask_usd):
        """Whether its request is granted."""
        labels, totals = '["web","chat","paid"]', [1, 10, 0, 3, spent_usd, 0, 0]
        ask = {"usd": ask_usd, "accounts": ["key:web"], "caps": [["key:web", "day", 20]]}
        update = {
            "replica": "old",
            "number": next(numbers),
            "confirmed": 0,
            "lease_s": 60,
            "day": "2030-01-15",
            "month": "2030-01",
            "corrections": [],
            "floors": [],
            "rows": [["old", "2030-01-15", "web", "paid", labels, totals]],
            "reserved": {"key:web": reserved_usd},
            "asks": [ask | {"rates": []}],
            "watched": [],
        }
        return script(args=["latency-router:v1:", json.dumps(update)])[1] == [["none"]]

    assert old_replica(spent_usd=3, reserved_usd=0, ask_usd=4)
    async with accounts_for(config_for(valkey.url)) as new:
        await serve(new, 2)
        await reserve(new, 5)
        assert "in flight" in (await refusal(reserve(new, 7))).message
        assert not old_replica(spent_usd=4, reserved_usd=1, ask_usd=9)
        assert old_replica(spent_usd=4, reserved_usd=1, ask_usd=8)

        # The old replica makes the lost keys anew, with only its latest dollar.
        valkey.lose("spend")
        old_replica(spent_usd=5, reserved_usd=0, ask_usd=0)
        await recovered(new)
        assert (spent(new)["day"], await total(new), new.replicas) == (7, 7, 2)


@pytest.mark.parametrize(
    ("policy", "forbidden"),
    [
        ("noeviction", ["-config"]),
        ("volatile-lru", []),
        ("volatile-lru", ["-config"]),
        ("allkeys-lfu", ["-info"]),
        ("noeviction", ["-config", "-info"]),
    ],
)
async def test_check_warns_of_an_evicting_policy(valkey, policy, forbidden):
    valkey.client.config_set("maxmemory-policy", policy)
    valkey.client.execute_command("ACL", "SETUSER", "default", *forbidden)

    findings = await check_store(config_for(valkey.url))

    is_told = len(forbidden) < 2
    if is_told and policy == "noeviction":
        assert [verdict for verdict, _ in findings] == ["ok"]
    else:
        assert [verdict for verdict, _ in findings] == ["ok", "warn"]
        assert (policy if is_told else "does not tell") in findings[1][1]


async def test_check_fails_on_a_read_only_replica_and_warns_of_a_writable_one(valkey):
    with Valkey("--replicaof", valkey.host, str(valkey.port)) as replica:
        [(verdict, text)] = await check_store(config_for(replica.url))
        assert verdict == "FAIL" and "read only replica" in text

        replica.client.config_set("replica-read-only", "no")
        verdict, text = (await check_store(config_for(replica.url)))[-1]
        assert verdict == "warn" and "replica" in text


async def test_a_day_is_read_whole_only_if_its_writers_were_lost(valkey, tmp_path):
    async def whole_reads_at_start():
        with valkey.client.monitor() as monitor:
            async with accounts_for(config, tmp_path) as accounts:
                valkey.client.echo("started")
                assert await total(accounts) == 2
            commands = iter(lambda: monitor.next_command()["command"], "ECHO started")
            return sum(it.startswith("HGETALL") and ":seen:" in it for it in commands)

    config = config_for(valkey.url)
    async with accounts_for(config, tmp_path) as accounts:
        await serve(accounts, 2)
    valkey.client.flushall()
    assert not await whole_reads_at_start()
    valkey.lose("seen")
    assert await whole_reads_at_start()
