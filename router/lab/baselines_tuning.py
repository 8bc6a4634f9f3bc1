"""Spill limits tuned in hindsight: on the very requests and random draws that they are scored on.

Under a spill rule, what happens on a backend depends only on its own limit and on what the cheaper
ones passed over. So each backend is simulated alone, on the overflow of those before it, and that
work is shared by all the rules that begin alike. A coarse grid finds a first answer. Branch and
bound then walks the fine grid, and the winner is scored by a whole run, as the policy is.

Both grids grow exponentially with the backends, so a larger fleet is tuned one limit at a time.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from math import inf
from random import Random

from backends.sim.fleet import Fleet, SimBackend
from backends.sim.model import Job, Model, Refused
from router.lab import virtual
from router.lab.baselines import Spill, typical_cost_usd
from router.lab.scores import Run
from router.lab.workload import Arrival, Workload
from router.policy.budget import BUILT_IN_CLASSES

# Every limit to 48, then steps of about 4%, then none.
UNLIMITED = 1_000_000
FINE = (*range(48), *sorted({round(48 * 1.04**step) for step in range(61)}), UNLIMITED)
COARSE = (0, 1, 2, 4, 8, 16, 32, 67, UNLIMITED)
# Misses and spend move with a limit only roughly, so a walk goes this far past each boundary.
_PATIENCE = 3
_MOST_BACKENDS_FOR_GRID = 3

# What a rule needs to see: first and last tokens, and which conversation a turn is of.
RULE_CONDITIONS = virtual.Conditions(every_token=False, load_period_s=None, name_conversations=True)

Limits = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TunedSpill:
    # Requests in flight on each endpoint, by backend. One that is left out has no limit.
    limits: dict[str, int]
    run: Run
    # False if no limits meet enough budgets. These are then the ones that came closest.
    reached: bool


@dataclass(frozen=True, slots=True)
class _Stage:
    """Totals over the backends so far, and the requests that all of them passed over."""

    misses: int
    cost_usd: float
    overflow: Workload
    # Of the latest backend alone.
    peak_in_flight: int = 0


def tune_spill(workload: Workload, fleet: Fleet, min_met_share: float, seed: int = 0) -> TunedSpill:
    """The cheapest spill rule that meets at least `min_met_share` of the budgets."""
    return SpillTuner(workload, fleet, seed).cheapest(min_met_share)


class SpillTuner:
    """Caches its runs, so that tuning for a second share of budgets met is faster."""

    def __init__(
        self,
        workload: Workload,
        fleet: Fleet,
        seed: int = 0,
        on_trial: Callable[[], None] = lambda: None,
    ) -> None:
        self._workload = workload
        self._fleet = fleet
        self._seed = seed
        self._on_trial = on_trial
        self._tiers = sorted(fleet, key=lambda backend: typical_cost_usd(backend.price))
        self._stages: dict[Limits, _Stage] = {(): _Stage(0, 0.0, workload)}
        self._runs: dict[Limits, Run] = {}
        # Misses and spend of each whole rule that has been tried.
        self._tried: dict[Limits, tuple[int, float]] = {}

    def tried(self) -> list[tuple[float, float]]:
        """The share of budgets met and the spend of every rule tried so far."""
        total = len(self._workload)
        return [(1 - misses / total, cost_usd) for misses, cost_usd in self._tried.values()]

    def cheapest(self, min_met_share: float) -> TunedSpill:
        wanted = int((1 - min_met_share) * len(self._workload) + 1e-6)

        def merit(limits: Limits) -> tuple[int, float]:
            misses, cost_usd = self._tried[limits]
            return max(misses, wanted), cost_usd

        def descend(
            score: Callable[[Limits], None], around: Callable[[Limits], list[Limits]]
        ) -> Limits:
            """Score the best rule and those around it, until it stays best."""
            best = None
            while best != (best := min(self._tried, key=merit)):
                score(best)
                for limits in around(best):
                    score(limits)
            return best

        limited_tiers = len(self._tiers) - 1
        if len(self._tiers) <= _MOST_BACKENDS_FOR_GRID:
            for limits in product(COARSE, repeat=limited_tiers):
                self._try(limits)
            start = descend(self._try, _neighbours)
            self._walk((), merit(start)[0])
        else:
            for limit in COARSE:
                self._try((limit,) * limited_tiers)
            descend(self._try, _coarse_changes)
            descend(self._try, _neighbours)
        # Stages count the last backend's refusals as misses, where a whole run fails over.
        best = descend(self._run, lambda it: _neighbours(it) if self._was_refused(it) else [])
        return TunedSpill(self._named(best), self._runs[best], self._tried[best][0] <= wanted)

    def _was_refused(self, limits: Limits) -> bool:
        return any(result.upstream_refusals for result in self._runs[limits].results)

    def _walk(self, prefix: Limits, allowed: int) -> None:
        """Try the rules that begin with `prefix` and could beat the best so far."""
        if len(prefix) == len(self._tiers) - 1:
            self._try(prefix)
            return
        top = bisect_left(FINE, True, key=lambda n: self._stage((*prefix, n)).misses > allowed)
        peak = self._stage((*prefix, UNLIMITED)).peak_in_flight
        dearer = [backend.price for backend in self._tiers[len(prefix) + 1 :]]
        strikes = 0
        for limit in reversed(FINE[: top + _PATIENCE]):
            stage = self._stage((*prefix, limit))
            if stage.misses > allowed or peak <= limit < UNLIMITED:
                continue
            best_usd = min((usd for n, usd in self._tried.values() if n <= allowed), default=inf)
            least_usd = stage.cost_usd + sum(
                min(price.cost_usd(a.input_tokens, a.output_tokens) for price in dearer)
                for a in stage.overflow
            )
            strikes = strikes + 1 if least_usd >= best_usd else 0
            if strikes == _PATIENCE:
                return
            if not strikes:
                self._walk((*prefix, limit), allowed)

    def _try(self, limits: Limits) -> None:
        if limits not in self._tried:
            stage = self._stage((*limits, UNLIMITED))
            self._tried[limits] = (stage.misses + len(stage.overflow), stage.cost_usd)

    def _run(self, limits: Limits) -> None:
        if limits in self._runs:
            return
        rule = Spill(self._named(limits))
        run = virtual.run(rule, self._workload, self._fleet, self._seed, RULE_CONDITIONS)
        self._runs[limits] = run
        self._tried[limits] = (sum(not result.met for result in run.results), run.cost_usd)
        self._on_trial()

    def _named(self, limits: Limits) -> dict[str, int]:
        pairs = zip(self._tiers, limits, strict=False)
        return {backend.name: limit for backend, limit in pairs if limit < UNLIMITED}

    def _stage(self, limits: Limits) -> _Stage:
        if limits not in self._stages:
            *prefix, limit = limits
            unlimited = self._stages.get((*prefix, UNLIMITED))
            if unlimited and limit >= unlimited.peak_in_flight:
                return unlimited
            backend = self._tiers[len(prefix)]
            self._stages[limits] = _serve(self._stage(tuple(prefix)), backend, limit, self._seed)
            self._on_trial()
        return self._stages[limits]


def _coarse_changes(limits: Limits) -> list[Limits]:
    return [
        (*limits[:tier], limit, *limits[tier + 1 :])
        for tier in range(len(limits))
        for limit in COARSE
    ]


def _neighbours(limits: Limits) -> list[Limits]:
    return [
        (*limits[:tier], FINE[position], *limits[tier + 1 :])
        for tier, limit in enumerate(limits)
        for step in (-8, -3, -1, 1, 3, 8)
        if 0 <= (position := bisect_left(FINE, limit) + step) < len(FINE)
    ]


def _serve(before: _Stage, backend: SimBackend, limit: int, seed: int) -> _Stage:
    """Offer one backend the overflow of those before it."""
    names = backend.endpoint_names
    models: list[Model] = [backend.model(Random(f"{name} {seed}")) for name in names]
    in_flight = [0] * len(models)
    jobs, overflow, peak = [], [], 0
    for arrival in before.overflow:
        now = arrival.at_s
        for replica, model in enumerate(models):
            while model.next_at < now:
                in_flight[replica] -= len(model.step().finished)
        least = min(in_flight)
        if least >= limit:
            overflow.append(arrival)
            continue
        job = Job(arrival.input_tokens, arrival.output_tokens, arrival.prefix_blocks, tag=arrival)
        replica = in_flight.index(least)
        try:
            models[replica].submit(job, now)
        except Refused:
            overflow.append(arrival)
            continue
        jobs.append(job)
        in_flight[replica] += 1
        peak = max(peak, least + 1)
    for model in models:
        while model.next_at < inf:
            model.step()
    cost_usd = backend.price.cost_usd(
        sum(job.input_tokens for job in jobs),
        sum(job.output_tokens for job in jobs),
        sum(job.cached_tokens for job in jobs),
    )
    misses = len(jobs) - sum(map(_met, jobs))
    return _Stage(before.misses + misses, before.cost_usd + cost_usd, overflow, peak)


def _met(job: Job) -> bool:
    arrival: Arrival = job.tag
    assert job.first_token_at is not None and job.finished_at is not None
    ttft_s = job.first_token_at - arrival.at_s if arrival.streamed else None
    budget = arrival.budget or BUILT_IN_CLASSES["standard"]
    return budget.met(ttft_s, job.finished_at - arrival.at_s, job.output_tokens)
