"""What one hourly backend was asked for in a few seconds, and how much of that it lost.

A request's load limit is the most that an engine can be loaded and still keep its class's target.
One that can spill has none if even an idle engine is too slow for it.
"""

from bisect import bisect_left
from typing import Annotated, Self

import msgspec

from router.policy import tuning
from router.policy.model import forecast as forecasts
from router.policy.model.speed import SpeedModel
from router.policy.types import Forecast, Request, Work

# As shares of an engine's time. Their number is part of the format of replicas' reports.
LOAD_LIMITS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_ByLimit = Annotated[
    list[_Amount], msgspec.Meta(min_length=len(LOAD_LIMITS), max_length=len(LOAD_LIMITS))
]


def _zeros() -> list[float]:
    return [0.0] * len(LOAD_LIMITS)


class Period(msgspec.Struct, array_like=True):
    # By load limit: the engine time asked for, what spilling it all would cost at the next price,
    # and the number of requests with nowhere to spill.
    engine_s: _ByLimit = msgspec.field(default_factory=_zeros)
    usd: _ByLimit = msgspec.field(default_factory=_zeros)
    stuck: _ByLimit = msgspec.field(default_factory=_zeros)
    # The part of `usd` that spilled, and what that cost where it really went.
    spilled_usd: _Amount = 0.0
    paid_usd: _Amount = 0.0
    # Of the stuck requests: how many missed their budgets, and their classes.
    missed: _Amount = 0.0
    stuck_classes: set[str] = set()
    # How much the queue grew, in `usd` and in stuck requests. What piles up there will be lost.
    queued_usd: float = 0.0
    queued_stuck: float = 0.0
    # By class, the misses that its target allows.
    allowed_misses: dict[str, _Amount] = {}
    # Engine time beyond `engine_s`, for conversations that had moved or been evicted.
    recompute_s: _Amount = 0.0

    def add(self, other: Self) -> None:
        self.engine_s = _added(self.engine_s, other.engine_s)
        self.usd = _added(self.usd, other.usd)
        self.stuck = _added(self.stuck, other.stuck)
        self.spilled_usd += other.spilled_usd
        self.paid_usd += other.paid_usd
        self.missed += other.missed
        self.recompute_s += other.recompute_s
        self.queued_usd += other.queued_usd
        self.queued_stuck += other.queued_stuck
        self.stuck_classes |= other.stuck_classes
        for name, misses in other.allowed_misses.items():
            self.allowed_misses[name] = self.allowed_misses.get(name, 0.0) + misses


def load_limit(request: Request, speed: SpeedModel, uncached: float, can_spill: bool) -> int | None:
    """Its index in LOAD_LIMITS. With nowhere to spill, only the risk that load adds counts."""
    max_risk = tuning.LOAD_LIMIT_RISK_FACTOR * max(1 - request.budget.target, tuning.MIN_LOAD_RISK)
    attention = uncached * (request.input_tokens - uncached / 2)
    idle = Forecast(uncached_tokens=uncached, work=Work(attention=attention))
    idle_ttft_s, idle_step_s = forecasts.idle_times(request, speed, idle)

    if not can_spill:
        max_risk += forecasts.risk_when_idle(request, speed, idle, request.arrived_at)

    def is_too_risky(limit: float) -> bool:
        load = limit - LOAD_LIMITS[0] / 2  # So the true limit is rounded to the nearest.
        # What is left of each second goes to the steps' fixed time, so they lengthen with load.
        step_s = idle_step_s / (1 - tuning.WORK_SHARE * load)
        ttft_s = idle_ttft_s + tuning.BUSY_FIRST_TOKEN_STEPS * (step_s - idle_step_s)
        loaded = Forecast(service_s=ttft_s, step_s=step_s, tpot_s=step_s)
        return forecasts.risk_if_sent_at(request, speed, loaded, request.arrived_at) > max_risk

    first_too_risky = bisect_left(LOAD_LIMITS, True, key=is_too_risky)
    return None if can_spill and not first_too_risky else max(first_too_risky - 1, 0)


def _added(ours: list[float], theirs: list[float]) -> list[float]:
    return [a + b for a, b in zip(ours, theirs, strict=True)]
