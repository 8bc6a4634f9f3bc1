"""The advice on replicas, against simulated engines in virtual time."""

from dataclasses import replace
from random import Random

import msgspec
import pytest

from backends.sim.fleet import GPU
from backends.types import EngineLoad, Price
from benchmarks.routing.fairness import AMPLE_GROQ, team_traffic, together
from benchmarks.scaling import steady
from benchmarks.scaling.autoscaler import Autoscaled, by_advice
from router.api.capacity import explain
from router.lab import virtual
from router.policy.policy import Policy
from router.policy.scaling.advisor import Advisor, Scale
from router.policy.scaling.counting import RequestPart
from router.policy.scaling.period import Period
from router.policy.scaling.trend import Trend
from router.policy.types import Constraints, Settings
from tests.support.policy import HOSTED, OWNED, Desk, changed

# Few requests fill it, so the tests are quick. Full, it saves about $2.50 an hour of Groq's bill.
SMALL = changed(GPU, max_sequences=8)
CHEAP, DEAR = Scale(hourly_usd=0.5, max=8), Scale(hourly_usd=20, max=8)


def traffic(load, until_s=120, budgets="standard", **options):
    return team_traffic("", load, budgets, 0, until_s, gpu=SMALL, **options)


def advised(workload, scale, replicas=1, spill=(AMPLE_GROQ,), gpu=SMALL):
    """The advice at the last arrival, and the run."""
    policy, advice = Policy(Settings(), Random(0)), []
    policy.scale({"gpu": scale})
    route = policy.route

    def route_and_ask(request, now):
        advice.append(policy.scaling_advice(now)["gpu"])
        return route(request, now)

    policy.route = route_and_ask
    run = virtual.run(policy, workload, (replace(gpu, replicas=replicas), *spill))
    return advice[-1], run


def test_it_advises_more_replicas_where_they_are_cheap_and_says_what_they_save():
    workload = traffic(2.6, 300)
    advice, run = advised(workload, CHEAP)
    assert (advice.reason, advice.desired.replicas) in (("spill", 3), ("spill", 4))

    spill_avoided_usd = run.cost_usd - advised(workload, CHEAP, replicas=2)[1].cost_usd
    real_usd = spill_avoided_usd * 3600 / 300 - CHEAP.hourly_usd
    assert advice.now.usd_per_hour - advice.one_more.usd_per_hour == pytest.approx(real_usd, 0.25)
    assert "more gpu replicas would save about $" in explain("gpu", advice, CHEAP)


def test_a_second_replica_takes_as_much_as_the_first_when_mixed_budgets_overload_both():
    # Three engines of load at $1 a second each, with load limits of 0.8 and 1.
    by_limit = [0.0] * 7 + [20.0, 0.0, 10.0]
    period = Period(engine_s=by_limit, usd=by_limit, spilled_usd=22, paid_usd=22)
    advisor = Advisor(CHEAP)
    for at_s in range(0, 400, 10):
        advisor.add(period, 1, at_s)
        advisor.advise(at_s)
    now, one_more = advisor.advice.now, advisor.advice.one_more
    assert now.spill_usd_per_hour - one_more.spill_usd_per_hour == pytest.approx(0.8 * 3600, 0.05)


def test_the_saving_is_right_where_agents_outgrow_the_cache():
    predicted_usd, real_usd = steady.saving("agents", 4, replicas=2, measured_s=400)
    assert predicted_usd == pytest.approx(real_usd, 0.25)


def test_it_advises_no_more_where_the_spill_costs_less():
    advice, run = advised(traffic(2.6), DEAR)
    assert run.backend_shares["groq"] > 0.5
    assert (advice.reason, advice.desired.replicas) == ("cheapest", 1)


def test_requests_that_wait_for_a_replica_count_from_their_arrival():
    assert advised(traffic(2.6, budgets="batch"), CHEAP)[0].desired.replicas >= 2


def test_it_advises_fewer_for_a_fleet_that_is_mostly_idle():
    early, _ = advised(traffic(0.5), CHEAP, replicas=3)
    assert (early.reason, early.desired.replicas, early.best.replicas) == ("waiting", 3, 1)
    advice, _ = advised(traffic(0.5, 840), CHEAP, replicas=3)
    assert (advice.reason, advice.desired.replicas) == ("idle", 2)


@pytest.mark.parametrize(
    ("budgets", "gpu"),
    [("tpot_ms:8", SMALL), ("standard", changed(SMALL, context_tokens=256))],
    ids=["too slow", "too short"],
)
def test_spill_that_no_replica_would_take_counts_for_nothing(budgets, gpu):
    advice, run = advised(traffic(3, budgets=budgets), CHEAP, gpu=gpu)
    assert run.backend_shares["groq"] > 0.9
    assert advice.desired.replicas == 1
    assert advice.now.spill_usd_per_hour < 0.05 * run.cost_usd * 30


def test_with_nowhere_to_spill_it_advises_what_keeps_the_target_at_any_price():
    workload = traffic(1.5, 200)
    advice, run = advised(workload, DEAR, spill=())
    assert (advice.reason, run.met_share < 0.9) == ("misses", True)
    assert advice.desired.replicas <= 4
    assert advised(workload, DEAR, advice.desired.replicas, spill=())[1].met_share >= 0.99


def test_misses_that_no_replica_would_prevent_buy_none():
    advice, run = advised(traffic(1, 300, "latency_ms:8000"), CHEAP, replicas=4, spill=())
    assert run.met_share < 0.98
    assert 2 <= advice.best.replicas <= 4


def test_an_idle_replica_whose_gauges_have_stopped_is_not_counted():
    desk = Desk(OWNED)
    desk.policy.scale({"gpu": CHEAP})
    desk.policy.observe_load("gpu", EngineLoad(0, 0), 100)
    assert [desk.policy.scaling_advice(at)["gpu"].now.replicas for at in (105, 115)] == [1, 0]


def test_it_stays_within_its_limits():
    advice, _ = advised(traffic(5), replace(CHEAP, max=2), replicas=2)
    assert (advice.reason, advice.desired.replicas) == ("limit", 2)


def follow(workload, scale, replicas, spill=(AMPLE_GROQ,), **conditions):
    gateway = Autoscaled(by_advice, scale, replicas)
    fleet = (replace(SMALL, replicas=8), *spill)
    virtual.run(gateway, workload, fleet, 0, virtual.Conditions(**conditions))
    wanted = [count for at, _, count in gateway.history if at < workload[-1].at_s]
    return [count for n, count in enumerate(wanted) if not n or count != wanted[n - 1]]


def test_replicas_that_are_starting_are_not_asked_for_again_and_it_does_not_flap():
    steps = follow(traffic(2.5, 1200), replace(CHEAP, hourly_usd=1), 1)
    assert steps == sorted(steps) and steps[-1] == 3


def test_a_burst_that_is_over_before_a_replica_could_start_buys_none():
    workload = together(traffic(0.5, 900), traffic(6, 520, from_s=400))
    assert follow(workload, replace(CHEAP, hourly_usd=1), 1) == [1]


def test_a_brief_slowdown_with_nowhere_to_spill_does_not_order_the_whole_fleet():
    slowdown = [(at, f"gpu-{n}", speed) for n in (1, 2) for at, speed in ((400, 0.2), (460, 1))]
    assert max(follow(traffic(1, 750), CHEAP, 2, spill=(), speed_changes=slowdown)) <= 6


@pytest.mark.parametrize(
    ("amount_at", "growth"),
    [(lambda n: 100 + n, 1.17), (lambda n: 580 - n, 1), (lambda n: 100 + n // 24 % 2 * 90, 1)],
    ids=["rising", "falling", "swinging"],
)
def test_only_a_steady_rise_is_expected_to_go_on(amount_at, growth):
    trend = Trend()
    for number in range(240):
        trend.add(amount_at(number))
    assert trend.growth(600) == pytest.approx(growth, abs=0.01)


def advice_on(engines_at, minutes, scale=CHEAP, replicas=1):
    """The advice on a fixed fleet, whose engines each save $2 an hour when full."""
    advisor = Advisor(scale)
    for at_s in range(0, 60 * minutes, 10):
        engine_s = 10 * engines_at(at_s)
        spilled_usd = max(engine_s - 10 * replicas, 0) / 1800
        by_limit = ([0.0] * 9 + [it] for it in (engine_s, engine_s / 1800))
        advisor.add(
            Period(*by_limit, spilled_usd=spilled_usd, paid_usd=spilled_usd), replicas, at_s
        )
        advisor.advise(at_s)
    return advisor.advice


def test_bursts_that_recur_buy_a_replica_that_pays_on_average():
    def engines_at(at_s):
        return 4 if at_s > 600 and at_s % 300 < 60 else 0.5

    assert advice_on(engines_at, 25, replace(CHEAP, hourly_usd=0.2)).desired.replicas > 1


def test_on_a_ramp_it_asks_for_a_replica_before_that_pays():
    advice = advice_on(lambda at_s: 4 + at_s / 400, 40, replace(CHEAP, max=20), replicas=9)
    assert advice.reason == "trend"
    assert advice.desired.replicas > advice.best.replicas


def test_after_a_step_down_it_keeps_what_the_new_load_needs():
    advice = advice_on(lambda at_s: 8 if at_s < 1800 else 3.9, 55, replicas=8)
    assert advice.desired.replicas == 4


def test_it_comes_down_however_long_a_start_takes():
    advice = advice_on(lambda _: 0.5, 140, replace(CHEAP, startup_s=3600), replicas=2)
    assert advice.desired.replicas == 1


def test_it_says_when_only_its_minimum_keeps_a_replica():
    advice = advice_on(lambda _: 0.5, 10, scale := replace(CHEAP, min=3), replicas=3)
    assert "but scale.min is 3." in explain("gpu", advice, scale)


def test_it_goes_to_zero_when_the_api_is_cheaper_and_comes_back_with_the_load():
    workload = traffic(0.1, 900) + traffic(0.9, 1300, from_s=900)
    assert follow(workload, Scale(1.0, min=0, startup_s=60), 1) == [1, 0, 1]


def test_requests_that_prefer_the_api_count_for_nothing():
    desk = Desk(OWNED, HOSTED)
    desk.policy.scale({"gpu": CHEAP})
    for _ in range(200):
        desk.answer(desk.route(constraints=Constraints(order=["groq"])), step_s=0.02)
    advice = desk.policy.scaling_advice(desk.now)["gpu"]
    assert (advice.desired.replicas, advice.now.spill_usd_per_hour) == (1, 0)


def test_gateways_advise_alike_and_for_all_of_their_traffic():
    workload, scale = traffic(2.6, 150), replace(CHEAP, hourly_usd=1)
    gateways = [Policy(Settings(), Random(number)) for number in range(3)]
    for gateway in gateways:
        gateway.scale({"gpu": scale})
    virtual.run_replicas(gateways, workload, (SMALL, AMPLE_GROQ))
    first, *others = (gateway.scaling_advice(150)["gpu"] for gateway in gateways)
    assert others == [first, first]
    assert first.desired.replicas == advised(workload, scale)[0].desired.replicas > 1


@pytest.mark.parametrize("report", [None, [], {"number": 1}, {"number": 1, "rank": [0, "x"]}])
def test_a_peer_of_another_release_is_passed_over(report):
    desk = Desk(replace(OWNED, price=Price(hourly=1)))
    desk.policy.scale({"gpu": CHEAP})
    export = desk.policy.export_shared(desk.now) | {"scaling": report}
    desk.policy.import_shared({"old": export}, desk.now)
    assert desk.policy.scaling_advice(desk.now)["gpu"].reason == "measuring"


def test_a_burst_is_sampled_and_still_counted_whole(monkeypatch):
    counted, count = [], RequestPart.count
    monkeypatch.setattr(RequestPart, "count", lambda it, *args: counted.append(count(it, *args)))
    desk = Desk(replace(OWNED, price=Price(hourly=1)))
    desk.policy.scale({"gpu": CHEAP})
    for _ in range(6000):
        desk.policy.finish(desk.route().flight, "unsent", None, desk.now)
    period = desk.policy.export_shared(desk.now + 11)["scaling"]["backends"]["gpu"]["period"]
    assert sum(msgspec.convert(period, Period).stuck) == pytest.approx(6000, rel=0.1)
    assert len(counted) < 2000
