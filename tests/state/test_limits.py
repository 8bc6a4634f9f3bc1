"""Caps and rates. Each rule is tried on one process's own accounts, and in a real store."""

import asyncio
from random import Random

import pytest

from router.config.errors import ConfigError
from router.state.limits import Account, Rate
from tests.support.accounts import (
    Clock,
    accounts_for,
    attempt,
    config_with,
    refusal,
    request_for,
    reserve,
    serve,
    total,
)
from tests.support.valkey import Valkey, needs_valkey


@pytest.fixture(params=["alone", pytest.param("shared", marks=needs_valkey)])
def state(request):
    if request.param == "alone":
        yield {}
        return
    with Valkey() as valkey:
        yield {"url": valkey.url, "timeout_s": 30}


@pytest.mark.parametrize("scope", ["key", "backend"])
async def test_a_cap_can_be_met_exactly_and_then_says_when_it_resets(state, scope):
    async with accounts_for(
        config_with(**{scope: {"spend_usd": {"day": 0.3}}}, **state)
    ) as accounts:
        for _ in range(3):
            await serve(accounts, 0.1)
        error = await refusal(reserve(accounts, 0.000001))

    assert (error.status, error.code, error.should_retry) == (429, "spend_cap_reached", False)
    assert f"daily spend cap of {scope} " in error.message
    assert "2030-01-16T00:00:00Z" in error.message
    assert error.retry_after_s == 12 * 3600


async def test_what_is_reserved_counts_until_it_is_settled(state):
    async with accounts_for(config_with({"spend_usd": {"day": 1}}, **state)) as accounts:
        first = await reserve(accounts, 0.6)
        error = await refusal(reserve(accounts, 0.6))
        first.settle(attempt(0.1))

        assert (error.status, error.retry_after_s, error.should_retry) == (429, 1, None)
        assert "in flight" in error.message
        assert await refusal(reserve(accounts, 0.9)) is None


async def test_a_claim_that_one_limit_refuses_takes_nothing_from_the_others(state):
    backend = {"spend_usd": {"day": 0.5}, "rate": {"requests_per_minute": 2}}
    async with accounts_for(config_with({"spend_usd": {"day": 1}}, backend, **state)) as accounts:
        await reserve(accounts, 0.3)
        for _ in range(5):
            assert "backend paid" in (await refusal(reserve(accounts, 0.3))).message

        assert await refusal(reserve(accounts, 0.2)) is None


async def test_a_cap_of_zero_stops_all_spend_and_no_free_request(state):
    async with accounts_for(config_with({"spend_usd": {"day": 0}}, **state)) as accounts:
        assert (await refusal(reserve(accounts, 1e-9))).status == 429
        assert await refusal(reserve(accounts, 0)) is None


async def test_a_cost_with_no_known_limit_never_fits(state):
    async with accounts_for(config_with({"spend_usd": {"day": 1e6}}, **state)) as accounts:
        assert "Set max_tokens" in (await refusal(reserve(accounts, float("inf")))).message


async def test_the_day_and_the_month_reset_apart(state):
    clock = Clock("2030-12-30T23:59:59Z")
    config = config_with({"spend_usd": {"day": 2, "month": 3}}, **state)
    async with accounts_for(config, clock=clock) as accounts:
        await serve(accounts, 2)
        assert "daily" in (await refusal(serve(accounts, 1))).message
        assert "2031-01-01T00:00:00Z" in (await refusal(serve(accounts, 1.5))).message

        clock.set("2030-12-31T00:00:00Z")
        await serve(accounts, 1)
        assert "monthly" in (await refusal(serve(accounts, 0.5))).message

        clock.set("2031-01-01T00:00:00Z")
        await serve(accounts, 2)
        days = {labels.day: totals.cost_usd for labels, totals in await accounts.usage("0", "9")}

    assert days == {"2030-12-30": 2, "2030-12-31": 1, "2031-01-01": 2}


async def test_a_request_that_spans_midnight_counts_against_the_new_day(state):
    clock = Clock("2030-01-15T23:59:59Z")
    async with accounts_for(
        config_with({"spend_usd": {"day": 1}}, **state), clock=clock
    ) as accounts:
        spanning = await reserve(accounts, 0.8)
        clock.set("2030-01-16T00:00:01Z")
        assert await refusal(reserve(accounts, 0.8))
        spanning.settle(attempt(0.8))
        assert await refusal(reserve(accounts, 0.8))


async def test_a_cap_added_by_a_reload_counts_the_day_so_far(state):
    async with accounts_for(config_with(**state)) as accounts:
        await serve(accounts, 5)
        accounts.configure(config_with({"spend_usd": {"day": 5.5}}, **state))
        assert await refusal(serve(accounts, 1))
        accounts.configure(config_with(**state))
        assert await refusal(serve(accounts, 1)) is None


async def test_no_mix_of_claims_and_cancellations_passes_a_cap_or_leaks(state):
    rng = Random(1)

    async def one(accounts):
        for _ in range(rng.randrange(20)):
            await asyncio.sleep(0)
        worst_usd = rng.uniform(0.01, 0.2)
        reservation = await reserve(accounts, worst_usd)
        try:
            await asyncio.sleep(rng.uniform(0, 0.002))
        finally:
            reservation.settle(attempt(worst_usd * rng.random()))

    async with accounts_for(config_with({"spend_usd": {"day": 5}}, **state)) as accounts:
        for _ in range(15):
            tasks = [asyncio.create_task(one(accounts)) for _ in range(40)]
            for task in rng.sample(tasks, 20):
                await asyncio.sleep(rng.choice([0, 0, 0.0001]))
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        spent_usd = await total(accounts)

        assert 4.5 < spent_usd <= 5
        assert await refusal(reserve(accounts, 5 - spent_usd)) is None


@pytest.mark.parametrize("scope", ["key", "backend"])
async def test_a_request_rate_says_how_long_to_wait(state, scope):
    config = config_with(**{scope: {"rate": {"requests_per_minute": 2}}}, **state)
    async with accounts_for(config) as accounts:
        errors = [await refusal(serve(accounts, 0)) for _ in range(3)]

    assert errors[:2] == [None, None]
    assert (errors[2].status, errors[2].code) == (429, "rate_limit_exceeded")
    assert f"{scope} " in errors[2].message and "2 requests a minute" in errors[2].message
    assert 0 < errors[2].retry_after_s <= 30


@pytest.mark.parametrize("scope", ["key", "backend"])
async def test_a_token_rate_takes_the_limit_first_and_the_true_count_after(state, scope):
    config = config_with(**{scope: {"rate": {"tokens_per_minute": 1000}}}, **state)
    async with accounts_for(config) as accounts:
        for _ in range(10):
            await serve(accounts, 0, request_for(max_tokens=800))
        await serve(accounts, 0, request_for(), output_tokens=5000)
        error = await refusal(serve(accounts, 0, request_for(max_tokens=1)))

    assert "1000 tokens a minute" in error.message
    assert error.retry_after_s > 200


async def test_a_token_limit_that_is_never_settled_costs_a_rate_one_minute_at_most(state):
    config = config_with(backend={"rate": {"tokens_per_minute": 1000}}, **state)
    async with accounts_for(config) as accounts:
        reservation = await reserve(accounts, 0, request_for(max_tokens=2**31))
        assert (await refusal(reserve(accounts, 0))).retry_after_s <= 60

        reservation.settle(attempt(0, output_tokens=5000))
        assert 200 < (await refusal(reserve(accounts, 0))).retry_after_s <= 300


def test_a_rate_refills_steadily_and_lets_an_outsize_request_through_when_full():
    rate = Rate(Account("key", "web"), "tokens", 600).bucket(now=100)

    assert rate.wait_s(5000, now=100) == 0
    rate.take(600, now=100)
    assert rate.wait_s(100, now=100) == pytest.approx(10)
    assert rate.wait_s(100, now=110) == 0
    assert rate.wait_s(5000, now=110) == pytest.approx(50)


def test_what_a_rate_has_used_still_counts_when_its_share_changes():
    rate = Rate(Account("key", "web"), "tokens", 600)
    rate.bucket(now=100).take(200, now=100)

    assert rate.bucket(now=100, replicas=2).level(100) == 100
    assert rate.bucket(now=110, replicas=2).level(110) == 150
    rate.per_minute = 1200
    assert rate.bucket(now=110).level(110) == 1050


@pytest.mark.parametrize(
    "url",
    [
        *("", "127.0.0.1:6379", "http://127.0.0.1", "redis://h/db"),
        *("redis://:se/cret@127.0.0.1", "redis://gw:12?cret@127.0.0.1", "unix://:se/cret@/a.sock"),
    ],
)
def test_a_bad_store_url_is_refused_without_quoting_it(url):
    with pytest.raises(ConfigError, match=r"state\.url.*not a Redis or Valkey URL") as caught:
        config_with(url=url)

    assert "cret" not in str(caught.value)
