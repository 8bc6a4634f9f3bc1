"""Teams and keys in the metrics and the admin API."""

import pytest

from router.errors import ApiError
from router.policy.types import TeamShare
from router.telemetry.callers import Callers
from tests.support.gateway import gateway_for
from tests.support.scripted import Scripted
from tests.telemetry.teams import (
    ANSWER_USD,
    BUSY_S,
    KEYS,
    METERED,
    OWNED_USD,
    TEAMS,
    bearer,
    fix_owned_use,
    fix_shares,
    many_keys,
)


@pytest.fixture
async def backends():
    async with Scripted() as up:
        yield {"gpu": up.config(price=METERED, spend_usd={"day": 9})}


@pytest.fixture
async def served(backends, monkeypatch):
    """Team search has met one budget and missed one. Evals has met one, and passed its rate."""
    fix_owned_use(monkeypatch)
    async with gateway_for(backends, teams=TEAMS, keys=KEYS) as served:
        fix_shares(served)
        await served.chat(bearer("web"), max_tokens=5)
        await served.chat(bearer("indexer"), max_tokens=5, routing={"latency_ms": 0.001})
        for status in (200, 429, 429):
            assert (await served.chat(bearer("evals"), max_tokens=5)).status_code == status
        yield served


async def listed(served, what, **query):
    return (await served.http.get(f"/admin/{what}", params=query, headers=bearer("ops"))).json()


async def names(served, what, **query):
    return [row["name"] for row in (await listed(served, what, **query))["data"]]


async def test_metrics_count_each_team_in_use(served):
    expected = {
        "cost_usd_total": 2 * ANSWER_USD,
        "owned_usd_total": 2 * OWNED_USD,
        "engine_seconds_total": 2 * BUSY_S,
        "entitled_share_ratio": 0.75,
        "used_share_ratio": 0.6,
        "over_share": 0,
    }
    shown = {name: await served.metric(f"router_team_{name}", team="search") for name in expected}

    assert shown == pytest.approx(expected)
    assert await served.metric("router_team_over_share", team="evals", backend="gpu") == 1
    assert await served.metric("router_team_requests_total", team="search", result="missed") == 1
    assert await served.metric("router_team_requests_total", team="evals", result="rejected") == 2
    text = (await served.http.get("/metrics")).text
    assert 'team="ops"' not in text and 'team="unstaffed"' not in text


async def test_a_refusal_counts_for_its_keys_team_and_a_bad_key_for_none(served):
    served.gateway.telemetry.request_refused("id", ApiError(503, "overloaded", ""), "web")
    await served.chat(bearer("wrong"))

    assert await served.metric("router_team_requests_total", result="refused") == 1
    for what, name in (("teams", "search"), ("keys", "web")):
        assert (await listed(served, what, search=name))["data"][0]["refused"] == 1


async def test_with_no_keys_all_requests_are_of_the_team_none(backends):
    async with gateway_for(backends) as served:
        fix_shares(served, [TeamShare("", "gpu", 1, 1, False)])
        await served.chat(max_tokens=5)
        await served.chat(model="unknown")

        assert await served.metric("router_team_requests_total", team="none") == 2
        assert await served.metric("router_team_used_share_ratio", team="none") == 1
        assert await listed(served, "teams") == {"data": [], "matched": 0, "total": 0}


async def test_without_key_metrics_no_series_names_a_team(served, backends):
    teams = {"search": {"spend_usd": {"day": 5}}}
    served.reload(backends, teams=teams, keys=KEYS, telemetry={"key_metrics": False})

    text = (await served.http.get("/metrics")).text
    assert '"search"' not in text and '"evals"' not in text
    assert await served.metric("router_spend_cap_usd", scope="backend") == 9
    assert (await listed(served, "teams", search="search"))["data"][0]["met"] == 1


async def test_a_long_family_is_written_in_pieces_that_join_up(served, monkeypatch):
    async def team_lines():
        text = (await served.http.get("/metrics")).text
        return [line for line in text.splitlines() if "router_team_" in line]

    whole = await team_lines()
    monkeypatch.setattr("router.telemetry.metrics._PIECE_SAMPLES", 3)
    assert await team_lines() == whole


async def test_a_reload_keeps_the_teams_that_remain_and_forgets_the_rest(served, backends):
    served.reload(backends, keys={name: KEYS[name] for name in ("web", "ops")})

    assert await names(served, "teams") == ["search", "ops"]
    assert await served.metric("router_team_requests_total") == 2


async def test_every_team_and_key_is_listed_whether_or_not_it_is_used_or_capped(served):
    teams = {row["name"]: row for row in (await listed(served, "teams"))["data"]}
    keys = {row["name"]: row for row in (await listed(served, "keys"))["data"]}

    assert list(teams) == ["evals", "search", "ops", "unstaffed"]
    assert teams["search"] == {
        "name": "search",
        "weight": 3,
        "keys": 2,
        "shares": [{"backend": "gpu", "entitled_share": 0.75, "used_share": 0.6, "is_over": False}],
        "met": 1,
        "missed": 1,
        "rejected": 0,
        "cancelled": 0,
        "refused": 0,
        "refused_at_limit": 0,
        "cost_usd": pytest.approx(2 * ANSWER_USD),
        "owned_usd": 2 * OWNED_USD,
        "busy_s": 2 * BUSY_S,
        "caps": [],
    }
    assert [cap["cap_usd"] for cap in teams["evals"]["caps"]] == [0.01]
    assert (teams["unstaffed"]["weight"], teams["unstaffed"]["keys"]) == (1, 0)
    assert keys.keys() == KEYS.keys() and "-key" not in str(keys)
    assert (keys["web"]["team"], keys["web"]["met"], keys["web"]["missed"]) == ("search", 1, 0)
    assert keys["web"]["caps"][0]["spent_usd"] == pytest.approx(ANSWER_USD)
    assert [cap["name"] for cap in (await listed(served, "status"))["backend_caps"]] == ["gpu"]


async def test_lists_are_searched_sorted_and_paged(served, backends):
    assert await names(served, "teams", search=" INDEX") == ["search"]
    assert await names(served, "keys", search="search") == ["indexer", "web"]
    assert await names(served, "teams", sort="spend", limit=2) == ["search", "evals"]
    assert await names(served, "keys", sort="cap") == ["evals", "web", "indexer", "ops"]

    served.reload(backends, keys=KEYS | many_keys(120) | {"p": {"key": "p-key"}})
    assert await names(served, "keys", search="p", limit=2) == ["p", "app-0000"]
    page = await listed(served, "keys", search="app", sort="name", offset=100)
    assert (page["matched"], page["total"]) == (120, 125)
    assert [row["name"] for row in page["data"]] == list(many_keys(120))[100:]
    for name, value in (("offset", -1), ("limit", 501), ("sort", "age"), ("serach", "web")):
        assert (await listed(served, "keys", **{name: value}))["error"]["param"] == name


async def test_a_decision_names_its_team_and_its_owned_dollars(served):
    first = (await listed(served, "decisions"))["data"][-1]

    assert (first["key"], first["team"]) == ("web", "search")
    assert first["owned_usd"] == first["attempts"][0]["owned_usd"] == OWNED_USD


def test_recent_results_age_and_an_idle_team_returns_with_its_totals():
    callers = Callers()
    for now in range(1000):
        callers.request_refused("search", "web")
        callers.age(now, window_s=300)

    for caller in (callers.teams["search"], callers.keys["web"]):
        assert caller.results["refused"] == 1000
        assert 300 <= caller.recent_results["refused"] <= 310
    for now in range(1000, 1320):
        callers.age(now, window_s=300)
    assert callers.teams["search"].recent_results["refused"] == 0
    assert "search" in callers.teams_in_use()

    callers.age(5000, window_s=300)
    assert not callers.teams_in_use()
    callers.request_refused("search", "web")
    assert callers.teams_in_use()["search"].results["refused"] == 1001
