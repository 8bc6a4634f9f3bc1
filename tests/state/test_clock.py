"""Caps and the ledger when a gateway's clock, or the store's, jumps and comes back."""

import pytest

from router.state.usage import KEPT_DAYS
from tests.support.accounts import (
    Clock,
    accounts_for,
    attempt,
    config_with,
    in_step,
    refusal,
    reserve,
    serve,
    spent,
    total,
)
from tests.support.gateway import eventually
from tests.support.valkey import needs_valkey

pytestmark = pytest.mark.usefixtures("quick_recovery")

CAPS = {"spend_usd": {"day": 10, "month": 15}}
DAY_S = 86_400


@pytest.fixture(params=["alone", pytest.param("shared", marks=needs_valkey)])
def config(request):
    if request.param == "alone":
        return config_with(CAPS)
    return config_with(CAPS, url=request.getfixturevalue("valkey").url, timeout_s=30)


async def assert_caps_carry_on_from_6_usd(accounts, clock):
    assert spent(accounts) == {"day": 6, "month": 6}
    await serve(accounts, 4)
    assert (await refusal(serve(accounts, 1))).retry_after_s == 12 * 3600
    clock.jump(1)
    await serve(accounts, 5)


@pytest.mark.parametrize(
    ("start", "days"), [("01-15", 400), ("01-15", -400), ("01-31", 2), ("02-01", -1)]
)
async def test_caps_follow_the_clock_back(config, start, days):
    clock = Clock(f"2030-{start}T12:00:00Z")
    async with accounts_for(config, clock=clock) as accounts:
        await serve(accounts, 6)
        clock.jump(days)
        await serve(accounts, 7)
        clock.jump(-days)
        assert spent(accounts) == {"day": 6, "month": 6}
        # The wrong day's cap is not opened anew by each jump either.
        clock.jump(days)
        assert await refusal(serve(accounts, 4))
        clock.jump(-days)

        await assert_caps_carry_on_from_6_usd(accounts, clock)
        assert await total(accounts) == 22


@pytest.mark.parametrize("days", [400, -400])
@pytest.mark.parametrize("restart", ["during the jump", "after it"])
async def test_a_restart_changes_nothing_of_that(config, tmp_path, days, restart):
    clock = Clock()
    async with accounts_for(config, tmp_path, clock) as accounts:
        await serve(accounts, 6)
        clock.jump(days)
        await serve(accounts, 7)
    if restart == "after it":
        clock.jump(-days)
    async with accounts_for(config, tmp_path, clock) as accounts:
        if restart == "during the jump":
            assert spent(accounts) == {"day": 7, "month": 7}
            clock.jump(-days)

        await assert_caps_carry_on_from_6_usd(accounts, clock)
        assert await total(accounts) == 22


async def test_a_return_to_a_forgotten_day_adds_to_its_stored_usage(tmp_path, caplog):
    clock = Clock()
    async with accounts_for(config_with(), tmp_path, clock) as accounts:
        await serve(accounts, 100)
        await eventually(lambda: not accounts._ledger._changed)
        for _ in range(KEPT_DAYS):
            clock.jump(1)
            await serve(accounts, 1)
        await eventually(lambda: not accounts._ledger._changed)
        clock.jump(-KEPT_DAYS)
        await serve(accounts, 1)

    async with accounts_for(config_with(), tmp_path, clock) as accounts:
        assert await total(accounts) == 101 + KEPT_DAYS
    assert "clock went back from 2030-02-24 to 2030-01-15" in caplog.text


@needs_valkey
@pytest.mark.parametrize("days", [400, -400])
async def test_one_replica_s_clock_disturbs_no_other(valkey, days):
    config, wrong = config_with(CAPS, url=valkey.url, timeout_s=30), Clock()
    async with accounts_for(config) as steady, accounts_for(config, clock=wrong) as jumping:
        await serve(steady, 2)
        await serve(jumping, 3)
        wrong.jump(days)
        await serve(jumping, 7)
        await serve(steady, 1)
        await in_step(steady, jumping)
        assert spent(steady) == {"day": 6, "month": 6}

        wrong.jump(-days)
        await in_step(jumping)
        assert valkey.client.ttl("latency-router:v1:seen:2030-01-15") == -1
        await assert_caps_carry_on_from_6_usd(jumping, wrong)


@needs_valkey
async def test_the_store_lets_the_working_keys_of_old_days_expire_and_keeps_their_usage(valkey):
    clock = Clock()
    async with accounts_for(config_with(CAPS, url=valkey.url, timeout_s=30), None, clock) as it:
        await serve(it, 1)
        await in_step(it)
        clock.jump(60)
        await serve(it, 1)
        await in_step(it)

    expiring = {key for key in valkey.client.keys("*2030*") if valkey.client.ttl(key) > 0}
    assert {key.removeprefix("latency-router:") for key in expiring} == {
        "v1:seen:2030-01-15",
        "v2:seen:2030-01-15",
        "v1:spend:2030-01-15",
        "v1:spend:2030-01",
    }


# A test cannot set the store's clock, so it moves all the times that the store holds instead.
MOVE_CLOCK = """
local shift_s, leases = tonumber(ARGV[1]), 'latency-router:v1:leases'
for _, replica in ipairs(redis.call('ZRANGE', leases, 0, -1)) do
  redis.call('ZINCRBY', leases, -shift_s, replica)
end
for _, key in ipairs(redis.call('KEYS', '*')) do
  if key:find(':rate:') then redis.call('HINCRBYFLOAT', key, 'at', -shift_s) end
  local ttl_s = redis.call('TTL', key)
  if ttl_s >= 0 then redis.call('EXPIRE', key, ttl_s - shift_s) end
end
"""


@needs_valkey
@pytest.mark.parametrize("days", [400, -400])
async def test_the_store_s_clock_takes_no_spend_and_no_reservation(valkey, days):
    config = config_with(CAPS, url=valkey.url, timeout_s=30)
    async with accounts_for(config) as gone:
        await serve(gone, 3)
    async with accounts_for(config) as a, accounts_for(config) as b:
        await serve(a, 2)
        open_one = await reserve(b, 4)
        for shift_s in (days * DAY_S, -days * DAY_S):
            valkey.client.eval(MOVE_CLOCK, 0, shift_s)
            assert "in flight" in (await refusal(reserve(a, 2))).message

        open_one.settle(attempt(1))
        await in_step(b, a)
        assert (await total(a), spent(a), a.replicas) == (6, {"day": 6, "month": 6}, 2)


@needs_valkey
async def test_a_rate_and_a_dead_replica_s_lease_do_not_wait_for_the_store_s_clock(valkey):
    config = config_with({"rate": {"tokens_per_minute": 60_000}}, url=valkey.url, timeout_s=30)
    async with accounts_for(config) as accounts:
        now_s = valkey.client.time()[0]
        valkey.client.hset(
            "latency-router:v1:rate:key:web:tokens", mapping={"used": 60_000, "at": now_s}
        )
        valkey.client.zadd("latency-router:v1:leases", {"dead": now_s + 30})
        valkey.client.eval(MOVE_CLOCK, 0, -400 * DAY_S)

        async def is_served():
            return not await refusal(serve(accounts, 0))

        await eventually(is_served)
        assert valkey.client.zscore("latency-router:v1:leases", "dead") < now_s + DAY_S
