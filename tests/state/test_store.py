"""Replicas' accounts against a real store that stalls, dies, fills up and forgets."""

import asyncio
import logging
from contextlib import AsyncExitStack, asynccontextmanager
from time import monotonic

import pytest

from router.cli.check_store import check_store
from router.cli.findings import show
from router.config.errors import ConfigError
from router.state import shared
from router.state.store import Store
from tests.support.accounts import (
    accounts_for,
    attempt,
    config_with,
    in_step,
    refusal,
    request_for,
    reserve,
    serve,
    total,
    until_down,
    until_up,
)
from tests.support.gateway import eventually
from tests.support.valkey import Valkey, needs_valkey

pytestmark = needs_valkey

CAP = {"spend_usd": {"day": 10}}


@pytest.fixture
def valkey(monkeypatch):
    monkeypatch.setattr(shared, "RECOVERY_S", 0.3)
    monkeypatch.setattr(shared, "_INTERVAL_S", 0.02)
    with Valkey() as server:
        yield server


@asynccontextmanager
async def replicas(valkey, count, key=CAP, **state):
    config = config_with(key, **{"url": valkey.url, "timeout_s": 30, **state})
    async with AsyncExitStack() as stack:
        group = [await stack.enter_async_context(accounts_for(config)) for _ in range(count)]
        await in_step(*group)
        yield group


async def test_spend_reservations_and_rates_are_shared(valkey):
    async with replicas(valkey, 2, CAP | {"rate": {"requests_per_minute": 2}}) as (a, b):
        await serve(a, 4)
        await reserve(a, 4)

        assert "in flight" in (await refusal(reserve(b, 3))).message
        await serve(b, 2)
        assert (await refusal(b.admit(request_for()))).code == "rate_limit_exceeded"
        assert (await total(a), a.replicas) == (6, 2)


async def test_another_prefix_is_another_gateway(valkey):
    async with replicas(valkey, 1) as [a], replicas(valkey, 1, prefix="staging") as [b]:
        await serve(a, 10)
        await serve(b, 1)

        assert (await total(a), await total(b), a.replicas) == (10, 1, 1)


async def test_a_request_with_no_cap_never_waits_for_the_store(valkey):
    async with replicas(valkey, 1, key={}) as [uncapped], replicas(valkey, 1) as [capped]:
        for accounts, usd in ((uncapped, 1), (capped, 0)):
            # It runs to its end without once giving way to the event loop.
            with pytest.raises(StopIteration):
                serve(accounts, usd).send(None)


async def test_calls_to_the_store_follow_the_clock_and_not_the_requests(valkey):
    def calls():
        stats = valkey.client.info("commandstats")
        return stats["cmdstat_publish"]["calls"] + stats["cmdstat_evalsha"]["calls"]

    async with replicas(valkey, 2, key={}) as (a, _):
        await asyncio.sleep(0.5)
        before, started_at = calls(), monotonic()
        for _ in range(5000):
            await serve(a, 1)
            await asyncio.sleep(0)

        # Each of the two syncs 50 times a second here, and reports at most 40 times.
        assert calls() - before <= 20 + 180 * (monotonic() - started_at)


async def test_a_user_who_may_not_use_the_channel_is_told_and_still_shares_caps(valkey, caplog):
    valkey.client.execute_command(
        "ACL", "SETUSER", "gw", "on", ">pw", "~*", "+@all", "resetchannels"
    )
    async with replicas(valkey, 2, url=valkey.url.replace("//", "//gw:pw@")) as (a, b):
        await eventually(lambda: "Sharing load through" in caplog.text)
        await serve(a, 10)

        assert await refusal(serve(b, 1))


async def test_a_replica_that_leaves_takes_its_reservations_and_leaves_its_usage(valkey):
    async with replicas(valkey, 1) as [staying]:
        async with replicas(valkey, 1) as [leaving]:
            await reserve(leaving, 8)
            await serve(leaving, 2)

        await serve(staying, 8)
        assert (await total(staying), staying.replicas) == (10, 1)


@pytest.mark.parametrize(("when_down", "each_usd"), [("share", 2), ("refuse", 0), ("allow", 6)])
async def test_while_the_store_is_down_caps_follow_the_setting(valkey, when_down, each_usd):
    async with replicas(valkey, 3, when_down=when_down) as group:
        await serve(group[0], 4)
        await in_step(*group)
        valkey.kill()

        for accounts in group:
            errors = [await refusal(serve(accounts, 1)) for _ in range(8)]
            assert errors.count(None) == each_usd
            assert errors[-1].status == (429 if when_down == "allow" else 503)
            assert await refusal(serve(accounts, 0)) is None
        assert (await refusal(total(group[0]))).code == "state_unavailable"

        valkey.start()
        await until_up(*group)
        await in_step(*group)
        assert await total(group[0]) == 4 + 3 * each_usd


async def test_while_the_store_is_down_each_replica_has_its_share_of_a_rate(valkey):
    async with replicas(valkey, 2, {"rate": {"requests_per_minute": 4}}) as (a, _):
        valkey.kill()

        assert [await refusal(serve(a, 0)) for _ in range(4)].count(None) == 2


async def test_a_replica_that_starts_without_the_store_serves_but_spends_under_no_cap(valkey):
    valkey.kill()
    async with replicas(valkey, 1) as [accounts]:
        await serve(accounts, 0)
        assert (await refusal(serve(accounts, 1))).code == "state_unavailable"

        valkey.start()
        await until_up(accounts)
        await serve(accounts, 1)
        assert await total(accounts, "requests") == 2


async def test_a_reply_that_never_came_counts_nothing_twice(valkey):
    async with replicas(valkey, 1, timeout_s=0.3) as [accounts]:
        await until_up(accounts)
        await serve(accounts, 1)
        valkey.freeze()
        await serve(accounts, 2)
        await until_down(accounts)
        valkey.thaw()
        await until_up(accounts)

        assert await total(accounts) == 3
        assert await refusal(reserve(accounts, 7)) is None


async def test_a_store_that_restarts_empty_resets_no_cap(valkey):
    async with replicas(valkey, 2) as (a, b):
        async with replicas(valkey, 1) as [gone]:
            await serve(gone, 3)
        await serve(a, 2)
        open_one = await reserve(a, 4)
        await in_step(a, b)

        valkey.kill()
        valkey.start()
        await until_down(a, b)
        await until_up(a, b)

        assert await refusal(reserve(b, 1.5))
        open_one.settle(attempt(1))
        await in_step(a, b)
        assert await refusal(reserve(b, 4.5))
        await serve(b, 4)


async def test_a_store_that_restarts_empty_counts_what_each_replica_spent_meanwhile(valkey):
    async with replicas(valkey, 2) as (a, b):
        async with replicas(valkey, 1) as [gone]:
            await serve(gone, 4)
        await in_step(a, b)

        valkey.kill()
        await serve(a, 1)
        await serve(b, 2)
        valkey.start()
        await until_up(a, b)

        assert await refusal(reserve(a, 3.5))
        await serve(a, 3)


async def test_a_store_that_fails_while_a_start_refills_it_resets_no_cap(
    valkey, tmp_path, monkeypatch
):
    config = config_with(CAP, url=valkey.url, when_down="allow", timeout_s=30)
    async with accounts_for(config, tmp_path) as accounts:
        await serve(accounts, 4)
        await serve(accounts, 5, request_for(model="other"))
    valkey.client.flushall()
    real_sync = Store.sync

    async def sync_then_die(store, update):
        result = await real_sync(store, update)
        valkey.kill()
        return result

    monkeypatch.setattr(Store, "sync", sync_then_die)
    monkeypatch.setattr("router.state.delivery._BATCH_ROWS", 1)
    async with accounts_for(config, tmp_path) as accounts:
        assert await refusal(reserve(accounts, 2))


async def test_a_store_that_goes_back_to_a_snapshot_is_brought_up_to_date(valkey):
    async with replicas(valkey, 1) as [accounts]:
        await serve(accounts, 1)
        await in_step(accounts)
        valkey.client.save()
        await serve(accounts, 2)
        await in_step(accounts)

        valkey.kill()
        valkey.start()
        await until_down(accounts)
        await until_up(accounts)

        assert await total(accounts) == 3


async def test_usage_that_a_stopped_replica_could_not_deliver_goes_with_the_next(valkey, tmp_path):
    config = config_with(url=valkey.url, timeout_s=30)
    async with accounts_for(config_with(), tmp_path) as alone:
        await serve(alone, 1000)
    async with accounts_for(config, tmp_path) as accounts:
        valkey.kill()
        for number in range(1200):
            await serve(accounts, 0.5, request_for(model=f'modèle "{number}"'))
    valkey.start()

    for _ in range(2):
        async with accounts_for(config, tmp_path) as accounts:
            assert (await total(accounts), await total(accounts, "requests")) == (600, 1200)


async def test_a_store_out_of_memory_counts_as_down(valkey):
    async with replicas(valkey, 1) as [accounts]:
        valkey.client.config_set("maxmemory", 1)
        await serve(accounts, 1)
        assert "maxmemory" in accounts.store_statuses["shared"].problem

        valkey.client.config_set("maxmemory", 0)
        await until_up(accounts)
        assert await total(accounts) == 1


async def test_a_caller_that_leaves_as_the_store_answers_leaks_nothing(valkey):
    async with replicas(valkey, 1) as [accounts]:
        for turns in range(40):
            task = asyncio.create_task(reserve(accounts, 10))
            for _ in range(turns):
                await asyncio.sleep(0)
            if task.cancel():
                await asyncio.wait([task])
            else:
                task.result().settle(attempt(0))

        assert await refusal(reserve(accounts, 10)) is None


async def test_a_password_is_used_and_never_shown(caplog):
    caplog.set_level(logging.DEBUG)
    with Valkey("--requirepass", "right/one") as valkey:
        url = valkey.url.replace("redis://", "valkey://:{}@")
        async with replicas(valkey, 1, url=url.format("right%2Fone")) as [accounts]:
            await serve(accounts, 1)
            assert await total(accounts) == 1
        async with replicas(valkey, 1, url=url.format("wrong-one")) as [accounts]:
            error = await refusal(total(accounts))

    assert "password" in error.message
    assert "wrong-one" not in error.message + caplog.text
    assert f"127.0.0.1:{valkey.port}" in caplog.text


async def test_check_tries_the_store(valkey, capsys):
    config = config_with(url=valkey.url, timeout_s=30)

    assert show(await check_store(config))
    valkey.kill()
    assert not show(await check_store(config))
    assert f"FAIL  state.url: {valkey.url} fails" in capsys.readouterr().out


async def test_an_option_that_the_client_does_not_know_stops_start_up(valkey):
    with pytest.raises(ConfigError, match=r"state\.url.*colour"):
        async with replicas(valkey, 1, url=f"{valkey.url}?colour=red"):
            pass
