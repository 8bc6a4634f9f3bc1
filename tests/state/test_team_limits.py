"""A team's caps and rates, which hold for the sum of its keys."""

import pytest

from tests.support.accounts import (
    accounts_for,
    attempt,
    config_with,
    in_step,
    recovered,
    refusal,
    report,
    request_for,
    reserve,
    serve,
    table,
)
from tests.support.gateway import gateway_for
from tests.support.scripted import Scripted
from tests.support.valkey import needs_valkey

pytestmark = pytest.mark.usefixtures("quick_recovery")

CAPPED = {"search": {"spend_usd": {"day": 10, "month": 100}}}


def search(key, max_tokens=None):
    return request_for(max_tokens, key=key, team="search")


def spent_today(accounts):
    return {cap.account.id: cap.spent_usd for cap in accounts.local.caps() if cap.period == "day"}


async def test_a_cap_holds_for_all_its_keys_beside_their_own_and_outlives_a_restart(place):
    state, directory = place
    config = config_with({"spend_usd": {"day": 5}}, teams=CAPPED, **state)
    async with accounts_for(config, directory) as accounts:
        await serve(accounts, 4, search("web"))
        assert "of key web" in (await refusal(serve(accounts, 2, search("web")))).message
        held = await reserve(accounts, 5, search("app"))
        error = await refusal(serve(accounts, 2, search("cli")))
        assert "of team search" in error.message and "in flight" in error.message
        held.settle(attempt(5))

    async with accounts_for(config, directory) as accounts:
        error = await refusal(serve(accounts, 2, search("cli")))
        assert "daily spend cap of team search, $10.00, has $1.00 left" in error.message
        await serve(accounts, 50, request_for(key="shop", team="ads"))
        assert spent_today(accounts) == {"key:web": 4, "team:search": 9}


async def test_a_reload_counts_the_day_so_far_and_past_spend_stays_with_the_old_team(place):
    state, directory = place
    moved = config_with({"team": "ads"}, teams=CAPPED | {"ads": CAPPED["search"]}, **state)
    async with accounts_for(config_with({"team": "search"}, **state), directory) as accounts:
        await serve(accounts, 7, search("web"))
        in_flight = await reserve(accounts, 1, search("web"))
        accounts.configure(moved)
        in_flight.settle(attempt(1))
        assert await refusal(serve(accounts, 3, search("app")))
        await serve(accounts, 3, request_for(team="ads"))
        await in_step(accounts)
        assert spent_today(accounts) == {"team:search": 8, "team:ads": 3}

    async with accounts_for(moved, directory) as accounts:
        assert spent_today(accounts) == {"team:search": 8, "team:ads": 3}
        accounts.configure(config_with(**state))
        await serve(accounts, 30, search("app"))


async def test_a_request_that_one_rate_refuses_takes_nothing_from_the_other(place):
    state, _ = place
    teams = {"search": {"rate": {"requests_per_minute": 2}}}
    config = config_with({"rate": {"requests_per_minute": 1}}, teams=teams, **state)
    async with accounts_for(config) as accounts:
        errors = [await refusal(accounts.admit(search(key))) for key in ("web", "web", "a", "b")]

    assert [error and error.message.partition(",")[0] for error in errors] == [
        None,
        "The rate of key web",
        None,
        "The rate of team search",
    ]


async def test_a_key_s_small_bucket_does_not_shrink_what_its_team_is_charged(place):
    state, _ = place
    teams = {"search": {"rate": {"tokens_per_minute": 1000}}}
    config = config_with({"rate": {"tokens_per_minute": 10}}, teams=teams, **state)
    async with accounts_for(config) as accounts:
        await accounts.admit(search("web", 980))
        assert "team search" in (await refusal(accounts.admit(search("app", 980)))).message


@needs_valkey
@pytest.mark.parametrize(
    ("lost", "keeps_its_team"),
    [
        (["v1:spend"], True),
        (["v2:usage"], True),
        (["v2:seen", "v1:spend"], True),
        (["v1:"], True),
        (["v2:"], False),
    ],
)
async def test_replicas_share_a_cap_whichever_format_the_store_loses(valkey, lost, keeps_its_team):
    config = config_with(teams=CAPPED, url=valkey.url, timeout_s=30)
    async with accounts_for(config) as a, accounts_for(config) as b:
        async with accounts_for(config) as gone:
            await serve(gone, 4, search("web"))
        await serve(a, 2, search("web"))
        await serve(b, 1, search("app"))
        await in_step(a, b)
        valkey.client.delete(*(key for it in lost for key in valkey.client.keys(f"*:{it}*")))
        await recovered(a, b)

        assert spent_today(a) == spent_today(b) == {"team:search": 7}
        assert await refusal(reserve(b, 4, search("cli")))
        rows = table((await report(a, "team"))["data"], "team cost_usd")
        assert rows == ([("search", 7)] if keeps_its_team else [("", 4), ("search", 3)])


@pytest.mark.parametrize("key_metrics", [True, False])
async def test_callers_admins_and_metrics_see_a_team_s_cap(key_metrics):
    sections = {
        "keys": {
            "web": {"key": "w", "team": "search"},
            "ops": {"key": "o", "team": "ops", "admin": True},
        },
        "teams": {"search": {"spend_usd": {"day": 0}}, "ops": {"spend_usd": {"day": 5}}},
        "telemetry": {"key_metrics": key_metrics},
    }
    async with (
        Scripted() as paid,
        gateway_for({"paid": paid.config("groq", max_output_tokens=100)}, **sections) as served,
    ):
        refused, answered = [await served.chat({"x-api-key": key}) for key in "wo"]
        caps = (await served.http.get("/admin/spend", headers={"x-api-key": "o"})).json()["data"]
        shown_usd = await served.metric("router_spend_cap_usd", scope="team")

    assert refused.status_code == 429 and "cap of team search" in refused.text
    assert table(caps, "scope name spent_usd") == [
        ("team", "search", 0),
        ("team", "ops", answered.json()["usage"]["cost"]),
    ]
    assert shown_usd == (5 if key_metrics else 0)
