from dataclasses import replace
from itertools import product

import pytest

from backends.sim.fleet import GPU, GROQ, REFERENCE_FLEET, TPU
from router.lab import baselines, virtual
from router.lab.baselines_tuning import RULE_CONDITIONS, SpillTuner, tune_spill
from router.lab.workload import Arrival, poisson_times, with_budgets, with_lengths
from router.policy.budget import Budget

BURST = [Arrival(0.001 * n, 100, 100) for n in range(6)]
BUSY = with_budgets(with_lengths(poisson_times(25, 8), 1500, 60, spread=0.8))


def run(rule, workload, fleet=REFERENCE_FLEET):
    return virtual.run(rule, workload, fleet, 0, RULE_CONDITIONS)


def endpoints(*arguments):
    return " ".join(result.endpoint for result in run(*arguments).results)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (baselines.AlwaysCheapest(), "gpu gpu gpu gpu gpu gpu"),
        (baselines.AlwaysFastest({"gpu": 3, "tpu": 1, "groq": 2}), "tpu tpu tpu tpu tpu tpu"),
        (baselines.RoundRobin(), "gpu tpu groq gpu tpu groq"),
        (baselines.LeastBusy(), "gpu tpu groq gpu tpu groq"),
        (baselines.Spill({"gpu": 2, "tpu": 1}), "gpu gpu tpu groq groq groq"),
        (baselines.Spill({"gpu": 0}), "tpu tpu tpu tpu tpu tpu"),
    ],
)
def test_where_each_rule_sends_a_burst(rule, expected):
    assert endpoints(rule, BURST) == expected


def test_lowest_latency_tries_each_backend_and_keeps_to_the_quickest():
    spaced = [Arrival(10.0 * n, 100, 100) for n in range(5)]
    assert endpoints(baselines.LowestLatency(), spaced) == "gpu tpu groq groq groq"


def test_spill_limits_each_replica_and_falls_back_when_the_last_backend_refuses():
    tight = replace(GROQ, profile=replace(GROQ.profile, tokens_per_minute=250))
    served = endpoints(baselines.Spill({"gpu": 1}), BURST, [replace(GPU, replicas=2), tight])
    assert served == "gpu-1 gpu-2 groq groq gpu-1 gpu-2"


def test_tuning_finds_what_trying_every_pair_of_limits_does():
    workload = BUSY[:100]
    runs = [
        run(baselines.Spill({"gpu": gpu, "tpu": tpu}), workload)
        for gpu, tpu in product(range(14), range(26))
    ]
    tuned = tune_spill(workload, REFERENCE_FLEET, 0.99)
    assert tuned.reached
    assert tuned.run.met_share >= 0.99
    assert 0 < tuned.run.cost_usd <= min(r.cost_usd for r in runs if r.met_share >= 0.99)


def test_tuning_says_when_no_limits_reach_the_floor():
    hopeless = Budget("custom", ttft_s=0.001)
    workload = [replace(a, budget=hopeless) if n % 2 else a for n, a in enumerate(BUSY)]
    tuned = tune_spill(workload, [GPU, TPU, GROQ], 0.99)
    assert not tuned.reached
    assert tuned.run.met_share == pytest.approx(0.5, abs=0.01)


def test_a_large_fleet_is_tuned_without_trying_every_mix_of_limits():
    workload = BUSY[:100]
    fleet = [GPU, *(replace(TPU, name=f"tpu{n}") for n in range(5)), GROQ]
    tuner = SpillTuner(workload, fleet)
    tuned = tuner.cheapest(0.99)
    assert len(tuner.tried()) < 1000
    assert tuned.reached
    assert tuned.run.cost_usd <= tune_spill(workload, REFERENCE_FLEET, 0.99).run.cost_usd
