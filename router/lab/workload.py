"""Traffic without its text: when each request arrives, how big it is and what it asks for.

A workload is a list of arrivals in time order. Everything random here takes a seed.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from backends.types import BYTES_PER_TOKEN
from router.policy.budget import BUILT_IN_CLASSES, Budget
from router.policy.types import PREFIX_BLOCK_BYTES

BLOCK_TOKENS = PREFIX_BLOCK_BYTES // BYTES_PER_TOKEN


@dataclass(frozen=True, slots=True)
class Logged:
    """What a gateway's log says became of a request. `None` is where it does not say."""

    model: str = ""
    cost_usd: float | None = None
    ttft_s: float | None = None
    # Infinite if it got no whole answer.
    latency_s: float | None = None
    # The host and port that served it, and whether that is known to be a vLLM.
    host: str = ""
    on_vllm: bool = False
    # Only the gateway's log says this. In LiteLLM's, $0 may be a price that it does not know.
    served_free: bool = False

    @property
    def answered(self) -> bool:
        return self.latency_s != math.inf


@dataclass(frozen=True, slots=True)
class Arrival:
    # Seconds since the workload began.
    at_s: float
    input_tokens: int
    output_tokens: int
    # One id for each whole block of BLOCK_TOKENS at the start of the prompt. Two prompts share
    # text for as long as their ids agree.
    prefix_blocks: tuple[int, ...] = ()
    streamed: bool = True
    budget: Budget | None = None
    # The turns of a conversation share this number.
    conversation: int | None = None
    # A later turn is sent this long after the answer before it. Its `at_s` is only an estimate.
    think_s: float | None = None
    team: str = ""
    logged: Logged | None = None


Workload = list[Arrival]
# Each budget with its weight.
BudgetMix = Sequence[tuple[Budget, float]]

REFERENCE_MIX: BudgetMix = (
    (BUILT_IN_CLASSES["realtime"], 20),
    (BUILT_IN_CLASSES["interactive"], 40),
    (Budget("custom", latency_s=15.0), 25),
    (BUILT_IN_CLASSES["batch"], 15),
)


def host_of(url: str) -> str:
    """Its host and port, with no password. Empty if it is not a URL."""
    try:
        return urlsplit(url).netloc.rpartition("@")[2].lower()
    except ValueError:
        return ""


def with_budgets(
    workload: Workload, mix: BudgetMix = REFERENCE_MIX, *, seed: int = 0, keep: bool = True
) -> Workload:
    """Draw each request's budget from the mix. With `keep`, one that has a budget keeps it."""
    budgets, weights = zip(*mix, strict=True)
    drawn = random.Random(f"budgets {seed}").choices(budgets, weights, k=len(workload))
    return [
        arrival if keep and arrival.budget else replace(arrival, budget=budget)
        for arrival, budget in zip(workload, drawn, strict=True)
    ]


def scale_budgets(workload: Workload, s_per_1k_tokens: float = 0.2) -> Workload:
    """Allow more time to the first token, and so to the last, for each 1,000 prompt tokens."""

    def scaled(arrival: Arrival) -> Arrival:
        budget = arrival.budget
        if budget is None:
            return arrival
        extra_s = s_per_1k_tokens * arrival.input_tokens / 1000
        ttft_s = budget.ttft_s and budget.ttft_s + extra_s
        latency_s = budget.latency_s and budget.latency_s + extra_s
        return replace(arrival, budget=replace(budget, ttft_s=ttft_s, latency_s=latency_s))

    return [scaled(arrival) for arrival in workload]


def speed_up(workload: Workload, factor: float) -> Workload:
    return [
        replace(it, at_s=it.at_s / factor, think_s=it.think_s and it.think_s / factor)
        for it in workload
    ]


def has_conversations(workload: Workload) -> bool:
    return any(arrival.think_s is not None for arrival in workload)


def poisson_times(rate: float, duration_s: float, *, seed: int = 0) -> list[float]:
    """Independent arrivals, at a mean of `rate` a second."""
    return _varying_times(lambda _: rate, rate, duration_s, seed)


def ramp_times(rate: float, peak_rate: float, duration_s: float, *, seed: int = 0) -> list[float]:
    """Poisson arrivals whose rate moves in a straight line from `rate` to `peak_rate`."""
    slope = (peak_rate - rate) / duration_s
    return _varying_times(lambda at_s: rate + slope * at_s, max(rate, peak_rate), duration_s, seed)


def burst_times(
    rate: float, peak_rate: float, duration_s: float, *, period_s: float = 30.0, seed: int = 0
) -> list[float]:
    """Poisson arrivals at `rate`, and at `peak_rate` for the middle fifth of each period."""

    def rate_at(at_s: float) -> float:
        return peak_rate if 0.4 <= at_s / period_s % 1 < 0.6 else rate

    return _varying_times(rate_at, max(rate, peak_rate), duration_s, seed)


def _varying_times(
    rate_at: Callable[[float], float], top_rate: float, duration_s: float, seed: int
) -> list[float]:
    # Thinning: draw at the top rate, and keep each arrival in proportion to the rate at its time.
    rng = random.Random(f"times {seed}")
    times = []
    at_s = rng.expovariate(top_rate)
    while at_s < duration_s:
        if rng.random() * top_rate < rate_at(at_s):
            times.append(at_s)
        at_s += rng.expovariate(top_rate)
    return times


def with_lengths(
    times: Iterable[float],
    input_tokens: int,
    output_tokens: int,
    *,
    spread: float = 0.0,
    seed: int = 0,
) -> Workload:
    """A request at each time. Lengths are lognormal with these means; `spread` is their sigma."""
    rng = random.Random(f"lengths {seed}")

    def length(mean: int) -> int:
        # Cut at 2.5 sigma, so that no rare giant overflows a context that the mean suits.
        sigmas = max(-2.5, min(2.5, rng.gauss()))
        return max(1, round(mean * math.exp(spread * sigmas - spread**2 / 2)))

    return [Arrival(at_s, length(input_tokens), length(output_tokens)) for at_s in times]


def synthetic(duration_s: float = 600.0, rate: float = 6.0, *, seed: int = 0) -> Workload:
    """Chat-like traffic for when there is no trace, with a burst every two minutes."""
    times = burst_times(rate, 2.5 * rate, duration_s, period_s=120.0, seed=seed)
    return with_lengths(times, 1100, 200, spread=0.8, seed=seed)
