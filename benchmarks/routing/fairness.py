"""Teams that share one simulated GPU: a team beside a flood, and two teams with backlogs."""

from dataclasses import dataclass, replace
from operator import attrgetter
from random import Random
from statistics import fmean

from backends.sim.fleet import GPU, GROQ, REFERENCE_FLEET, SimBackend
from benchmarks.routing.scenarios import CONV, Score, trace
from router.lab import virtual
from router.lab.budgets import parse_mix
from router.lab.workload import poisson_times, with_budgets, with_lengths
from router.policy.policy import Policy
from router.policy.types import Settings

CHAT = (1100, 200)
FLOOD_FACTOR = 5
# Its quota does not bind, so that the flood can spill for as long as it lasts.
AMPLE_GROQ = replace(
    GROQ, profile=replace(GROQ.profile, tokens_per_minute=10**9, requests_per_minute=10**6)
)


def engine_s(profile, input_tokens, output_tokens, cached_tokens=0):
    """What a request takes of a full engine, by the simulated engine's own speeds."""
    context = input_tokens + output_tokens / 2
    held_share = max(1 / profile.max_sequences, context / profile.kv_tokens)
    step_ms = profile.seq_ms + profile.kv_ms * context + profile.base_ms * held_share
    prefill_ms = profile.prefill_ms * (input_tokens - cached_tokens)
    return (prefill_ms + output_tokens * step_ms) / 1000 / profile.speed


def team_traffic(team, load, budgets, seed, until_s, from_s=0.0, sizes=CHAT, gpu=GPU):
    """Requests that would take `load` times the GPU's capacity."""
    rate, seed = load * gpu.replicas / engine_s(gpu.profile, *sizes), f"{team} {seed}"
    times = [from_s + at_s for at_s in poisson_times(rate, until_s - from_s, seed=seed)]
    workload = with_lengths(times, *sizes, spread=0.6, seed=seed)
    return with_budgets([replace(it, team=team) for it in workload], parse_mix(budgets), seed=seed)


def together(*workloads):
    return sorted((it for workload in workloads for it in workload), key=attrgetter("at_s"))


def serve(workload, fleet, seed, weights=None, gateways=1):
    settings = Settings(team_weights={it.team: 1 for it in workload} | (weights or {}))
    policies = [Policy(settings, Random(f"{seed} {number}")) for number in range(gateways)]
    if gateways == 1:
        return virtual.run(policies[0], workload, fleet, seed)
    return virtual.run_replicas(policies, workload, fleet, seed)


def of_team(run, team):
    return run.where(lambda result: result.arrival.team == team)


def work_done(run, from_s, until_s, gpu=GPU):
    """The share of the GPU's capacity that went to whole answers in this period."""
    total_s = 0.0
    for result in run.where(lambda result: result.backend == gpu.name).results:
        usage, at_s = result.usage, result.arrival.at_s
        began_s, ended_s = at_s + (result.ttft_s or result.held_s), at_s + result.latency_s
        sizes = gpu.profile, usage.input_tokens
        prefill_s = engine_s(*sizes, 0, usage.cached_tokens or 0)
        decode_s = engine_s(*sizes, usage.output_tokens, usage.input_tokens)
        overlap_s = max(min(ended_s, until_s) - max(began_s, from_s), 0)
        total_s += prefill_s * (from_s <= began_s < until_s)
        total_s += decode_s * overlap_s / max(ended_s - began_s, 1e-9)
    return total_s / (until_s - from_s) / gpu.replicas


@dataclass(frozen=True)
class Flood:
    """Team `web` is within its share. From `from_s` on, a flood asks for five GPUs' worth."""

    budgets: str
    web_budgets: str = "interactive"
    web_load: float = 0.13
    sizes: tuple[int, int] = CHAT
    gpu: SimBackend = GPU
    from_s: float = 30.0
    until_s: float = 210.0
    # The flood's keys, each a team of its own.
    keys: int = 1

    def web(self, seed):
        return team_traffic(
            "web", self.web_load, self.web_budgets, seed, self.until_s, gpu=self.gpu
        )

    def both(self, seed):
        period = (self.until_s, self.from_s)
        flood = team_traffic(
            "flood", FLOOD_FACTOR, self.budgets, seed, *period, self.sizes, self.gpu
        )
        flood = [replace(it, team=f"flood-{n % self.keys}") for n, it in enumerate(flood)]
        return together(self.web(seed), flood)

    def scored(self, run):
        return of_team(run, "web").between(self.from_s)

    def without_spill(self, seed, gateways=1):
        """The share of its budgets that `web` meets, and the share of the GPU that is used."""
        run = serve(self.both(seed), (self.gpu,), seed, gateways=gateways)
        return self.scored(run).met_share, work_done(run, self.from_s + 30, self.until_s, self.gpu)

    def with_spill(self, seed, gateways=1):
        """The share that `web` meets, and its spend alone and beside the flood.

        Both are shares of what Groq would bill for all of its requests.
        """
        fleet = (self.gpu, AMPLE_GROQ)
        alone = self.scored(serve(self.web(seed), fleet, seed, gateways=gateways))
        beside = self.scored(serve(self.both(seed), fleet, seed, gateways=gateways))
        all_groq_usd = all_groq_bill_usd(alone)
        return beside.met_share, alone.cost_usd / all_groq_usd, beside.cost_usd / all_groq_usd


def all_groq_bill_usd(run):
    arrivals = (result.arrival for result in run.results)
    return sum(GROQ.price.cost_usd(it.input_tokens, it.output_tokens) for it in arrivals)


@dataclass(frozen=True)
class Backlogs:
    """Teams `large` and `small`, of weights 3 and 1, each ask for twice what the GPU can do."""

    budgets: tuple[str, str]
    small_sizes: tuple[int, int] = CHAT
    spills: bool = False
    gpu: SimBackend = GPU
    from_s: float = 60.0
    until_s: float = 240.0

    def both(self, seed):
        large, small = self.budgets
        return together(
            team_traffic("large", 2, large, seed, self.until_s, gpu=self.gpu),
            team_traffic("small", 2, small, seed, self.until_s, 0, self.small_sizes, self.gpu),
        )

    def measure(self, seed, gateways=1):
        """The ratio of their engine times, and the work done against that for one team."""
        fleet = (self.gpu, AMPLE_GROQ) if self.spills else (self.gpu,)
        workload, period = self.both(seed), (self.from_s, self.until_s, self.gpu)
        two = serve(workload, fleet, seed, {"large": 3}, gateways)
        one = serve([replace(it, team="all") for it in workload], fleet, seed, gateways=gateways)
        large, small = (work_done(of_team(two, team), *period) for team in ("large", "small"))
        return large / small, (large + small) / work_done(one, *period)


_FEW_SLOTS = replace(GPU, profile=replace(GPU.profile, max_sequences=16))

FLOODS = {
    "`batch`": Flood("batch"),
    "`standard`": Flood("standard"),
    "`interactive`": Flood("interactive"),
    "`realtime`": Flood("realtime"),
    "TTFT of 200 ms": Flood("ttft_ms:200"),
    "Latency of an hour": Flood("latency_ms:3600000"),
    "`batch`, long prompts": Flood("batch", sizes=(4000, 50)),
    "`batch`, long answers": Flood("batch", sizes=(200, 1500)),
    "`batch`, very long answers": Flood("batch", sizes=(100, 3000)),
    "`standard`, from 5 keys": Flood("standard", keys=5),
    "`standard`, on 16 slots": Flood("standard", gpu=_FEW_SLOTS),
    "`standard`; `web` sends the reference mix": Flood("standard", "reference"),
    "`standard`; `web` takes 35% of the GPU": Flood("standard", web_load=0.35),
    "`batch`; `web` sends `realtime`": Flood("batch", "realtime"),
}
NEAR_SHARE = {
    "45% of the GPU, against a share of 50%": Flood("standard", web_load=0.45),
    "13%, against 17%": FLOODS["`standard`, from 5 keys"],
}
BACKLOGS = {
    "Both `batch`": Backlogs(("batch", "batch")),
    "Both `standard`": Backlogs(("standard", "standard")),
    "`batch` and `realtime`": Backlogs(("batch", "realtime")),
    "`interactive` and `batch`": Backlogs(("interactive", "batch")),
    "Both `batch`, one with long answers": Backlogs(("batch", "batch"), (200, 1000)),
    "Both `standard`, on 16 slots": Backlogs(("standard", "standard"), gpu=_FEW_SLOTS),
    "Both `standard`, with Groq": Backlogs(("standard", "standard"), spills=True),
}


def _means(measure, seeds, gateways):
    return map(fmean, zip(*(measure(seed, gateways) for seed in seeds), strict=True))


def floods(gateways, _, seeds):
    yield "The flood", "Met", "GPU used", "Met with Groq", "Spend alone", "Spend beside it"
    for name, flood in FLOODS.items():
        met, used = _means(flood.without_spill, seeds, gateways)
        spill_met, alone, beside = _means(flood.with_spill, seeds, gateways)
        yield name, f"{met:.1%}", f"{used:.0%}", f"{spill_met:.1%}", f"{alone:.1%}", f"{beside:.1%}"


def near_share(_, seeds):
    """The worst run, as what matters here is chance putting `web` over its share."""
    yield "`web` takes", "Least met", "Most spend beside the flood"
    for name, flood in NEAR_SHARE.items():
        met = min(flood.without_spill(seed)[0] for seed in seeds)
        spend = max(flood.with_spill(seed)[2] for seed in seeds)
        yield name, f"{met:.1%}", f"{spend:.1%}"


def backlogs(gateways, _, seeds):
    yield "The backlogs", "Ratio of engine time", "Work, against one team's"
    for name, teams in BACKLOGS.items():
        ratio, work = _means(teams.measure, seeds, gateways)
        yield name, f"{ratio:.2f}", f"{work:.1%}"


def split(traces, seeds):
    """What sharing costs where nobody floods: the same traffic, from more and more teams."""
    yield "Teams, by their parts of the traffic", "Met, and spend for 1,000 requests"
    traffic = trace(CONV, 1.5, slice(4000))
    for name, parts in {
        "One": [1],
        "1 : 1": [1, 1],
        "9 : 1": [9, 1],
        "Ten alike": [1] * 10,
    }.items():
        runs = []
        for seed in seeds:
            rng, teams = Random(f"teams {seed}"), [f"team-{n}" for n in range(len(parts))]
            workload = [
                replace(it, team=rng.choices(teams, parts)[0]) for it in traffic(traces, seed)
            ]
            runs.append(serve(workload, REFERENCE_FLEET, seed))
        yield name, Score.of(runs)
