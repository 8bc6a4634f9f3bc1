"""The policy under load, against simulated backends in virtual time."""

from dataclasses import replace
from random import Random
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.sim.fleet import GPU, GROQ, REFERENCE_FLEET, TPU
from router.lab import virtual
from router.lab.baselines_tuning import tune_spill
from router.lab.workload import Arrival, synthetic, with_budgets
from router.policy.budget import Budget
from router.policy.model.miss_penalty import MissPenalties
from router.policy.policy import Policy
from router.policy.types import Settings
from tests.support.policy import Desk, changed, simulate, traffic


@pytest.mark.parametrize("streamed", [True, False])
def test_it_spends_less_than_spill_tuned_in_hindsight(streamed):
    workload, fleet = traffic(8, 100, streamed=streamed), (GPU, GROQ)
    run = simulate(workload, fleet)
    # The target is 99%, and 800 requests from a cold start fall either side of it.
    assert run.met_share >= 0.985
    assert run.cost_usd < 0.85 * tune_spill(workload, fleet, 0.99).run.cost_usd


def test_light_traffic_stays_on_owned_hardware():
    run = simulate(traffic(1, 100, "standard", (500, 100)))
    assert (run.met_share, run.cost_usd) == (1, 0)


def test_it_leaves_a_gpu_that_turns_slow_and_comes_back():
    changes = [(30, "gpu", 0.1), (80, "gpu", 1.0)]
    run = simulate(traffic(3, 160, "interactive", (800, 80)), speed_changes=changes)
    assert run.between(50, 80).met_share >= 0.97
    assert run.between(50, 80).backend_shares.get("gpu", 0) < 0.1
    assert run.between(130).backend_shares["gpu"] > 0.8


@pytest.mark.parametrize("load_period_s", [0.5, None])
def test_it_makes_way_for_load_that_bypasses_it(load_period_s):
    workload, outside = traffic(4, 80, "interactive"), traffic(3.5, 80)
    run = simulate(workload, bypass={"gpu": outside}, load_period_s=load_period_s).between(30)
    assert run.met_share >= 0.97
    assert run.backend_shares["gpu"] < 0.7


def test_it_finds_the_limit_of_an_engine_with_few_slots():
    fleet = (changed(GPU, max_sequences=4), GROQ)
    run = simulate(traffic(6, 60, "ttft_ms:800", (100, 60)), fleet).between(10)
    assert run.met_share >= 0.97
    assert run.backend_shares["gpu"] > 0.35


def test_an_engine_that_its_prior_rules_out_is_tried():
    fleet = (changed(GPU, speed=4), GROQ)
    run = simulate(traffic(5, 40, "ttft_ms:1500+tpot_ms:12", (300, 100)), fleet)
    assert run.between(25).backend_shares["gpu"] > 0.8


def test_overload_keeps_many_budgets_and_answers_everyone():
    run = simulate(traffic(9, 50, "interactive"), [GPU])
    assert run.met_share > 0.5
    assert run.backend_shares == {"gpu": 1}


def test_overload_refuses_only_what_the_queue_cannot_hold():
    workloads = [traffic(12, 30, "interactive", seed=seed) for seed in range(4)]
    runs = [simulate(workload, [GPU], Settings(max_queue=20)) for workload in workloads]
    assert {it.reason for run in runs for it in run.results if not it.backend} == {"overloaded"}
    assert fmean(run.met_share for run in runs) > 0.25


def test_overload_protects_the_default_class_too():
    assert simulate(traffic(9, 100, "standard"), [GPU]).met_share > 0.75


def test_it_stays_inside_a_tight_quota():
    fleet = (GPU, changed(GROQ, tokens_per_minute=100_000))
    run = simulate(traffic(8, 60), fleet, exact_max_tokens=True)
    assert run.backend_shares["groq"] > 0.1
    assert sum(result.upstream_refusals for result in run.results) <= 3


def test_gateways_that_share_their_load_keep_budgets():
    def met_share(seed):
        replicas = [Policy(Settings(), Random(number)) for number in range(3)]
        return virtual.run_replicas(replicas, traffic(9, 60, seed=seed), REFERENCE_FLEET).met_share

    assert fmean(map(met_share, range(4))) >= 0.98


@pytest.mark.parametrize(("miss_every", "rises"), [(30, True), (1000, False)])
def test_the_miss_penalty_follows_the_share_that_is_met(miss_every, rises):
    penalties, request = MissPenalties(), Desk().request(Budget("custom", target=0.99))
    before = penalties.of(request)
    for number in range(1, 2000):
        penalties.learn(request, met=bool(number % miss_every))
    assert (penalties.of(request) > before) == rises


def limits(low, high):
    return st.none() | st.floats(low, high)


BUDGETS = st.builds(
    Budget,
    st.sampled_from("ab"),
    limits(0.001, 100),
    limits(0.001, 10),
    limits(0.001, 1),
    limits(0, 0.01),
    st.sampled_from([0.5, 0.99, 1.0]),
    st.booleans(),
    st.sampled_from(["best_effort", "reject"]),
)
ARRIVALS = st.builds(
    Arrival,
    st.floats(0, 3),
    st.integers(1, 40_000),
    st.integers(1, 100),
    st.sampled_from([(), (1,), (1, 2, 3)]),
    st.booleans(),
    BUDGETS,
)
FLEETS = [REFERENCE_FLEET, [replace(changed(GPU, max_sequences=2), replicas=2)], [TPU, GROQ]]


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.lists(ARRIVALS, min_size=1, max_size=25), st.sampled_from(FLEETS), st.booleans())
def test_any_request_is_answered_within_its_money_or_refused_for_cause(arrivals, fleet, exact):
    run = simulate(sorted(arrivals, key=lambda it: it.at_s), fleet, exact_max_tokens=exact)
    for result in run.results:
        limit_usd = result.budget.max_cost_usd
        assert limit_usd is None or result.cost_usd <= limit_usd
        if not result.backend:
            assert result.budget.on_miss == "reject" or limit_usd is not None


def test_a_lenient_target_is_used_and_costs_clearly_less():
    def run(target):
        workload = with_budgets(synthetic(300))
        lenient = [replace(it, budget=replace(it.budget, target=target)) for it in workload]
        return simulate(lenient, (GPU, GROQ)).between(40)

    strict, lenient = run(0.99), run(0.9)
    assert 0.88 <= lenient.met_share <= 0.93
    assert lenient.cost_usd < 0.8 * strict.cost_usd


def test_standard_is_protected_under_overload():
    workload = traffic(9, 150, "standard")
    unprotected = simulate(workload, [GPU], Settings(hold=False))
    assert simulate(workload, [GPU]).met_share > 2 * unprotected.met_share
