"""Teams share owned engines by weight, whatever their budgets. The engines are simulated."""

from dataclasses import replace

import pytest

from backends.sim.fleet import GPU, TPU
from backends.types import Price
from benchmarks.routing.fairness import (
    AMPLE_GROQ,
    Backlogs,
    Flood,
    of_team,
    serve,
    team_traffic,
    together,
    work_done,
)
from router.policy.demand import TeamDemand
from router.policy.policy import Policy
from tests.support.policy import HOSTED, OWNED, Desk, changed, verdicts

# These need few requests to fill them, so the tests are quick.
FEW_SLOTS = changed(GPU, max_sequences=16)
LONG = (4000, 100)
ONE_AT_A_TIME = replace(OWNED, max_in_flight=1)


@pytest.mark.parametrize(
    ("flood", "gateways"),
    [
        (Flood("batch", sizes=LONG, until_s=90), 1),
        (Flood("standard", sizes=LONG, until_s=90), 1),
        (Flood("realtime", sizes=LONG, until_s=90), 1),
        (Flood("ttft_ms:20", sizes=LONG, until_s=90), 1),
        (Flood("standard", sizes=LONG, until_s=90), 3),
        (Flood("standard", gpu=FEW_SLOTS), 1),
        (Flood("batch", sizes=(100, 3000), until_s=120), 1),
    ],
)
def test_a_team_within_its_share_meets_its_budgets_beside_a_flood(flood, gateways):
    met_share, gpu_used_share = flood.without_spill(0, gateways)
    assert met_share >= 0.95
    assert gpu_used_share > 0.5


@pytest.mark.parametrize("budgets", ["batch", "interactive"])
def test_the_flood_spills_and_pays(budgets):
    met_share, spend_alone, spend_beside = Flood(budgets, sizes=LONG, until_s=90).with_spill(0)
    assert met_share >= 0.95
    assert spend_beside <= 1.2 * spend_alone + 0.02


@pytest.mark.parametrize(
    ("budgets", "spills"),
    [(("standard", "standard"), False), (("batch", "realtime"), False), (("batch",) * 2, True)],
)
def test_backlogged_teams_get_engine_time_by_weight_and_none_is_lost(budgets, spills):
    backlogs = Backlogs(budgets, spills=spills, gpu=FEW_SLOTS, from_s=30, until_s=180)
    ratio, work = backlogs.measure(0)
    assert ratio == pytest.approx(3, rel=0.1)
    assert work >= 0.95


def test_a_flood_from_several_keys_is_seen_as_it_begins():
    met_share, _ = Flood("standard", keys=3, until_s=70).without_spill(0)
    assert met_share >= 0.95


def test_a_team_that_comes_during_a_flood_finds_no_queue_in_the_engine():
    flood = team_traffic("flood", 5, "batch", 0, 80)
    web = team_traffic("web", 0.13, "interactive", 0, 80, from_s=40)
    assert of_team(serve(together(flood, web), (GPU,), 0), "web").met_share >= 0.95


def test_a_flood_counts_on_the_dearer_owned_backend_that_it_spills_to(monkeypatch):
    route = Policy.route

    def keep_web_off_the_gpu(policy, request, now):
        request.backends = ["tpu"] if request.team == "web" else request.backends
        return route(policy, request, now)

    monkeypatch.setattr(Policy, "route", keep_web_off_the_gpu)
    flood = team_traffic("flood", 10, "batch", 0, 70, from_s=20, sizes=LONG)
    web = team_traffic("web", 0.13, "interactive", 0, 70)
    assert of_team(serve(together(flood, web), (GPU, TPU), 0), "web").met_share >= 0.95


def test_a_team_that_is_a_little_over_its_share_spills_and_keeps_its_budgets():
    small = team_traffic("small", 0.43, "realtime", 0, 60, sizes=(500, 60))
    large = team_traffic("large", 0.87, "interactive", 0, 60, sizes=(500, 60))
    run = serve(together(small, large), (GPU, AMPLE_GROQ), 0)
    assert of_team(run, "large").met_share >= 0.975
    assert of_team(run, "small").cost_usd < 0.1 * of_team(run, "large").cost_usd


def test_a_team_that_was_idle_has_no_credit():
    early = team_traffic("early", 2, "standard", 0, 90, gpu=FEW_SLOTS)
    late = team_traffic("late", 5, "standard", 0, 90, from_s=60, gpu=FEW_SLOTS)
    run = serve(together(early, late), (FEW_SLOTS, AMPLE_GROQ), 0)
    assert work_done(of_team(run, "late"), 60, 80, FEW_SLOTS) < 0.55


def test_a_budget_that_only_an_idle_engine_meets_does_not_shut_the_others_out():
    picky = team_traffic("picky", 0.02, "ttft_ms:200+tpot_ms:19", 0, 90)
    bulk = team_traffic("bulk", 1.5, "batch", 0, 90, sizes=LONG)
    assert work_done(of_team(serve(together(picky, bulk), (GPU,), 0), "bulk"), 30, 90) > 0.3


def test_capacity_is_free_again_once_a_team_has_left():
    web = team_traffic("web", 0.1, "voice", 0, 20)
    bulk = team_traffic("bulk", 1.5, "batch", 0, 170, sizes=LONG)
    assert work_done(of_team(serve(together(web, bulk), (GPU,), 0), "bulk"), 130, 170) > 0.9


def test_cached_tokens_are_cheap():
    desk = Desk(OWNED)
    blocks = tuple(range(40))
    cold = desk.route(tokens=20_480, prefix_blocks=blocks, team="agents")
    desk.answer(cold, first_s=1.6, tokens=20)
    warm = desk.route(tokens=20_480, prefix_blocks=blocks, team="agents")
    desk.answer(warm, tokens=20)
    assert 0 < warm.flight.engine_s < cold.flight.engine_s / 10


def test_one_team_is_routed_as_if_there_were_no_shares(monkeypatch):
    workload = team_traffic("web", 1.5, "reference", 0, 30)

    def outcomes():
        return [(it.backend, it.latency_s) for it in serve(workload, (GPU, AMPLE_GROQ), 0).results]

    with_shares = outcomes()
    monkeypatch.setattr(TeamDemand, "note_decision", lambda *_: None)
    assert outcomes() == with_shares


def test_a_decision_says_that_the_team_gives_way():
    desk = Desk(OWNED)
    desk.answer(desk.route(replace(desk.request().budget, ttft_s=1.0), team="web"), tokens=5)
    decisions = [desk.route(tokens=4000, team="flood") for _ in range(30)]
    assert (decisions[-1].reason, verdicts(decisions[-1])) == ("queued", {"gpu": "over_share"})
    assert desk.route(team="web").action == "send"
    desk.now += 1
    shares = {it.team: it for it in desk.policy.team_shares(desk.now)}
    assert (shares["flood"].is_over, shares["web"].is_over) == (True, False)
    assert shares["flood"].entitled_share == 0.5 < shares["flood"].used_share


def test_room_is_kept_under_max_in_flight():
    desk = Desk(replace(OWNED, max_in_flight=8))
    desk.answer(desk.route(team="web"), tokens=5)
    for _ in range(20):
        desk.now += 0.2
        desk.route(tokens=2000, team="flood")
    assert desk.route(team="web").action == "send"


def test_an_answer_that_outgrows_its_prediction_is_charged_while_it_runs():
    desk = Desk(OWNED, team_weights={"essays": 1, "web": 1})
    flight = desk.route(team="essays", max_tokens=None).flight
    predicted_s = flight.engine_s
    for _ in range(3000):
        desk.now += 0.016
        desk.policy.advance(flight, 1, desk.now)
    desk.route(team="web")
    assert flight.engine_s > 5 * predicted_s


def test_time_on_an_api_is_not_engine_time():
    desk = Desk(HOSTED)
    desk.answer(decision := desk.route(team="web"))
    assert (decision.flight.busy_s, decision.flight.owned_usd) == (0, 0)


@pytest.mark.parametrize("gateways", [1, 3])
def test_owned_dollars_add_up_to_the_time_for_which_the_engine_was_busy(gateways):
    workload = together(
        team_traffic("large", 0.03, "standard", 0, 200),
        team_traffic("small", 0.01, "standard", 0, 200),
    )
    run = serve(workload, (replace(GPU, price=Price(hourly=3600)),), 0, gateways=gateways)
    busy_s = busy_until = 0.0
    for result in run.results:
        ended_at = result.arrival.at_s + result.latency_s
        busy_s += max(ended_at - max(result.arrival.at_s, busy_until), 0)
        busy_until = max(busy_until, ended_at)
    assert 0.3 < busy_s / busy_until < 0.9
    assert sum(it.owned_usd for it in run.results) == pytest.approx(busy_s, abs=0.01 * busy_until)
    assert sum(it.owned_usd for it in of_team(run, "large").results) > busy_s / 2


def fill(desk, team, count, model="chat"):
    decisions = []
    for _ in range(count):
        desk.now += 0.001
        request = desk.request(team=team)
        request.model = model
        decisions.append(desk.policy.route(request, desk.now))
    return decisions


def test_one_models_backlog_leaves_anothers_queue_empty():
    desk = Desk(ONE_AT_A_TIME, max_queue=10)
    assert fill(desk, "", 20)[-1].action == "overloaded"
    assert {it.action for it in fill(desk, "", 10, model="other")} == {"hold"}


def test_a_full_queue_refuses_the_newest_of_the_team_with_the_most_for_its_weight():
    desk = Desk(ONE_AT_A_TIME, max_queue=12, team_weights={"web": 2})
    _, *held, refused = fill(desk, "flood", 14)
    assert refused.action == "overloaded"

    assert [it.action for it in fill(desk, "web", 9)] == ["hold"] * 8 + ["overloaded"]
    displaced = desk.wait(0)
    assert {it.action for it in displaced} == {"overloaded"}
    assert {it.request for it in displaced} == {it.request for it in held[-8:]}


def test_a_displaced_request_whose_caller_has_left_is_not_decided_again():
    desk = Desk(ONE_AT_A_TIME, max_queue=2)
    newest = fill(desk, "flood", 3)[-1].request
    assert fill(desk, "web", 1)[0].action == "hold"
    desk.policy.close(newest, None)
    assert desk.wait(0.1) == []
