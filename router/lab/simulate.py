"""The serving policy beside the baselines, on the same requests and the same simulated fleet."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random
from statistics import fmean, median

from backends.sim.fleet import Fleet, SimBackend
from backends.sim.model import Job, Refused
from router.lab import baselines, virtual
from router.lab.baselines_tuning import RULE_CONDITIONS, SpillTuner, TunedSpill
from router.lab.bound import spend_bound
from router.lab.closed_loop_tuning import RuleBench, Tuned, tune_spill_closed_loop, tune_sticky
from router.lab.scores import Run
from router.lab.sticky import StickySetting
from router.lab.workload import Workload, has_conversations
from router.policy.policy import Policy
from router.policy.types import Settings

POLICY = "latency-router"
SPILL = "spill, tuned in hindsight"
STICKY = "sticky, tuned in hindsight"

# Called with the share of the work that is done, and the name of the current step.
OnProgress = Callable[[float, str], None]


@dataclass(frozen=True, slots=True)
class Comparison:
    fleet: Fleet
    duration_s: float
    target: float
    # The share of budgets that spill and the bound are held to: the target, or less if the policy
    # fell short of it, so that neither is asked for more than the policy gave.
    min_met_share: float
    # By the router's name, the policy first.
    runs: dict[str, Run]
    spill: TunedSpill
    # The share met and the spend of each spill rule that was tried.
    spill_tried: list[tuple[float, float]]
    bound_usd: float | None
    # Only for conversations.
    sticky: Tuned[StickySetting] | None = None

    @property
    def hourly_usd(self) -> float:
        """What the hardware that is paid by the hour costs over the run, whoever routes."""
        return sum(b.price.hourly * b.replicas for b in self.fleet) * self.duration_s / 3600


def compare(
    workload: Workload,
    fleet: Fleet,
    seed: int = 0,
    on_progress: OnProgress = lambda share, status: None,
    settings: Settings | None = None,
) -> Comparison:
    policy = virtual.run(
        Policy(settings or Settings(), Random(seed)),
        workload,
        fleet,
        seed,
        progress=lambda arrived: on_progress(0.35 * arrived / len(workload), POLICY),
    )
    target = round(fmean(result.budget.target for result in policy.results), 6)
    min_met_share = min(target, policy.met_share)

    trials = 0

    def on_trial() -> None:
        nonlocal trials
        trials += 1
        # How many the search will need is not known: a few hundred, as a rule.
        on_progress(0.85 - 0.5 * 0.993**trials, f"tuning the rules, trial {trials}")

    sticky = None
    if has_conversations(workload):
        bench = RuleBench(workload, fleet, min_met_share, seed, on_run=on_trial)
        tuned, sticky = tune_spill_closed_loop(bench), tune_sticky(bench)
        spill, spill_tried = TunedSpill(tuned.setting, tuned.run, tuned.reached), tuned.tried
    else:
        tuner = SpillTuner(workload, fleet, seed, on_trial)
        spill, spill_tried = tuner.cheapest(min_met_share), tuner.tried()
    runs = {POLICY: policy, SPILL: spill.run} | ({STICKY: sticky.run} if sticky else {})
    rules = {
        "always cheapest": baselines.AlwaysCheapest(),
        "always fastest": baselines.AlwaysFastest({b.name: _idle_latency_s(b) for b in fleet}),
        "round robin": baselines.RoundRobin(),
        "least busy": baselines.LeastBusy(),
        "lowest recent latency": baselines.LowestLatency(),
    }
    for position, (name, rule) in enumerate(rules.items()):
        on_progress(0.85 + 0.015 * position, name)
        runs[name] = virtual.run(rule, workload, fleet, seed, RULE_CONDITIONS)
    on_progress(0.93, "lower bound")
    # The bound needs every arrival time in advance, and a turn's depends on the router.
    bound_usd = None if sticky else spend_bound(workload, fleet, min_met_share)
    duration_s = policy.results[-1].arrival.at_s - policy.results[0].arrival.at_s
    return Comparison(
        fleet, duration_s, target, min_met_share, runs, spill, spill_tried, bound_usd, sticky
    )


def _idle_latency_s(backend: SimBackend) -> float:
    latencies_s = []
    for seed in range(9):
        model, job = backend.model(Random(seed)), Job(*baselines.TYPICAL_REQUEST)
        try:
            model.submit(job, 0)
        except Refused:
            return inf
        while job.finished_at is None:
            model.step()
        latencies_s.append(job.finished_at)
    return median(latencies_s)
