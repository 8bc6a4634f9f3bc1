"""The traffic that a plan is for, cut down to sizes that can be simulated many times.

Heavy traffic is split at random into equal cells, each with a fleet of its own, and one cell is
simulated. Fleets are then screened on a sample of that.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import ceil
from random import Random
from statistics import fmean

from backends.sim.engine import EngineProfile
from router.lab.errors import LabError
from router.lab.plan.costs import DAYS_A_MONTH
from router.lab.sampling import stretches, without_silences
from router.lab.workload import BLOCK_TOKENS, Workload, poisson_times, with_lengths

_CELL_RATE = 40.0
_CELL_REPLICAS = 8
_WHOLE_REQUESTS = 25_000
_SAMPLE_REQUESTS, _SAMPLE_S = 2400, 120.0


@dataclass(frozen=True, slots=True)
class Demand:
    # Of all cells together: requests a second in the busy hours, and their mean lengths.
    rate: float
    hours_a_day: float
    input_tokens: float
    output_tokens: float
    # Tokens in each minute that has any, by the minute's number.
    minutes: dict[int, float]
    cells: int
    # Of one cell. They are one list where the traffic is short.
    whole: Workload
    sample: Workload

    @property
    def requests_a_month(self) -> float:
        return self.rate * 3600 * self.hours_a_day * DAYS_A_MONTH

    def load(self, profile: EngineProfile) -> float:
        """How many replicas the mean traffic of one cell would fill."""
        return self.rate / self.cells * fmean(_work_s(self.sample, profile))

    def peak_load(self, profile: EngineProfile) -> float:
        """The same, for the sample's busiest second."""
        seconds: defaultdict[int, float] = defaultdict(float)
        for arrival, work_s in zip(self.sample, _work_s(self.sample, profile), strict=True):
            seconds[int(arrival.at_s)] += work_s
        return max(seconds.values())


def measure_demand(
    workload: Workload,
    hours_a_day: float,
    engines: Iterable[EngineProfile],
    *,
    copies: int = 1,
    in_cells: bool = True,
    seed: int = 0,
) -> Demand:
    """The traffic is `copies` streams like `workload`."""
    start_s, span_s = workload[0].at_s, workload[-1].at_s - workload[0].at_s
    if span_s <= 0:
        raise LabError(
            "The requests all arrive at one moment, so they have no rate. "
            "Give a longer trace, or describe the traffic with --rate."
        )
    rate = (len(workload) - 1) / span_s
    minutes: defaultdict[int, float] = defaultdict(float)
    for arrival in workload:
        tokens = arrival.input_tokens + arrival.output_tokens
        minutes[int((arrival.at_s - start_s) // 60)] += copies * tokens
    least_load = rate * min((fmean(_work_s(workload, engine)) for engine in engines), default=0)
    parts = ceil(max(rate / _CELL_RATE, least_load / _CELL_REPLICAS) - 1e-9) or 1
    # A short trace must leave each cell something to serve.
    parts = min(parts, ceil(len(workload) / 100)) if in_cells else 1
    kept = Random(f"cell {seed}").sample(range(len(workload)), len(workload) // parts)
    cell = [workload[index] for index in sorted(kept)]
    whole = without_silences(stretches(cell, _WHOLE_REQUESTS))
    sample = stretches(whole, max(_SAMPLE_REQUESTS, _SAMPLE_S * rate / parts))
    return Demand(
        rate * copies,
        hours_a_day,
        fmean(arrival.input_tokens for arrival in workload),
        fmean(arrival.output_tokens for arrival in workload),
        dict(minutes),
        parts * copies,
        whole,
        sample,
    )


def steady_traffic(
    rate: float, input_tokens: int, output_tokens: int, spread: float, seed: int
) -> tuple[Workload, int]:
    """Poisson arrivals with exactly these means, and how many such streams make up `rate`."""
    copies = ceil(rate / _CELL_RATE)
    rate /= copies
    times = poisson_times(rate, max(6000 / rate, 300), seed=seed)
    stretch = (len(times) - 1) / (times[-1] - times[0]) / rate
    drawn = with_lengths(times, input_tokens, output_tokens, spread=spread, seed=seed)
    input_scale = input_tokens / fmean(arrival.input_tokens for arrival in drawn)
    output_scale = output_tokens / fmean(arrival.output_tokens for arrival in drawn)
    workload = [
        replace(
            arrival,
            at_s=arrival.at_s * stretch,
            input_tokens=max(1, round(arrival.input_tokens * input_scale)),
            output_tokens=max(1, round(arrival.output_tokens * output_scale)),
        )
        for arrival in drawn
    ]
    return workload, copies


def engine_seconds(profile: EngineProfile, prompt: int, cached: int, answer: int) -> float:
    """The time that a request takes from an engine whose batches are full."""
    fresh, context = prompt - cached, prompt + answer / 2
    prefill_ms = profile.prefill_ms * fresh * (1 + (prompt - fresh / 2) / profile.attention_tokens)
    decode_ms = (answer - 1) * (profile.seq_ms + profile.kv_ms * context)
    # Each step's fixed time is shared out by whichever limit fills the batch first.
    steps = max(
        answer / profile.max_sequences,
        answer * context / profile.kv_tokens,
        (fresh + answer) / profile.step_tokens,
    )
    return (prefill_ms + decode_ms + profile.base_ms * steps) / 1000 / profile.speed


def _work_s(workload: Workload, profile: EngineProfile) -> Iterator[float]:
    """Each request's engine time, if no prefix were ever dropped from the cache."""
    seen: set[int] = set()
    for arrival in workload:
        cached = BLOCK_TOKENS * sum(block in seen for block in arrival.prefix_blocks)
        seen.update(arrival.prefix_blocks)
        prompt = arrival.input_tokens
        yield engine_seconds(profile, prompt, min(cached, prompt), arrival.output_tokens)
