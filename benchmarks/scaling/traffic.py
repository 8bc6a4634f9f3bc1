"""Chat and agents at a given load, and the fleets that serve them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import cos, exp, pi
from random import Random

from backends.sim.fleet import GPU, SimBackend
from benchmarks.routing.agents import CACHING_GROQ
from benchmarks.routing.fairness import AMPLE_GROQ, CHAT, engine_s
from benchmarks.scaling.autoscaler import SYNC_S, Autoscaled
from router.lab import conversations, virtual
from router.lab.budgets import parse_mix
from router.lab.workload import poisson_times, with_budgets, with_lengths
from router.policy.scaling.advisor import Scale

MAX_REPLICAS = 8


@dataclass(frozen=True)
class Traffic:
    # Arrivals a second that make a load of 1: about what one replica can serve.
    rate: float
    draw: Callable
    spill: tuple[SimBackend, ...]
    gpu: SimBackend = GPU

    @property
    def scale(self):
        return Scale(self.gpu.price.hourly, 1, MAX_REPLICAS, 300.0)

    def workload(self, load_at, peak, duration_s, seed):
        rng = Random(f"thinning {seed}")
        times = poisson_times(peak * self.rate, duration_s, seed=seed)
        return self.draw(
            [it for it in times if rng.random() * peak < load_at(it)], duration_s, seed
        )

    def serve(self, workload, duration_s, rule, replicas, seed):
        gateway = Autoscaled(rule, self.scale, replicas, seed)
        fleet = (replace(self.gpu, replicas=MAX_REPLICAS), *self.spill)
        conditions = virtual.Conditions(engines_report_cached=False, until_s=duration_s)
        return gateway, virtual.run(gateway, workload, fleet, seed, conditions)

    def bill_usd(self, gateway, run, from_s, until_s):
        paid = sum(count for at, count, _ in gateway.history if from_s <= at < until_s)
        return paid * SYNC_S * self.gpu.price.hourly / 3600 + run.between(from_s, until_s).cost_usd


def day(duration_s, low=1.0, high=5.0):
    """The load by the time: lowest at the start and the end, and highest in the middle."""
    return lambda at_s: (high + low) / 2 - (high - low) / 2 * cos(2 * pi * at_s / duration_s)


def chat(budgets, spill=(AMPLE_GROQ,)):
    def draw(times, _, seed):
        workload = with_lengths(times, *CHAT, spread=0.6, seed=seed)
        return with_budgets(workload, parse_mix(budgets), seed=seed)

    return Traffic(0.8 / engine_s(GPU.profile, *CHAT), draw, spill)


def _conversations(times, duration_s, seed):
    """Those of `benchmarks.routing.agents`."""
    mean = exp(0.8**2 / 2)
    sizes = {"added_tokens": round(600 * mean), "output_tokens": round(140 * mean)}
    workload = conversations.generate(
        times, **sizes, think_s=2.5 * mean, spread=0.8, until_s=duration_s, seed=seed
    )
    return with_budgets(workload, parse_mix("standard"))


TRAFFIC = {
    "chat": chat("reference"),
    "standard": chat("standard"),
    "voice": chat("voice"),
    "no-spill": chat("interactive", spill=()),
    "agents": Traffic(0.07, _conversations, (CACHING_GROQ,)),
}
