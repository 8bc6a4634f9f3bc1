"""How much of the recent traffic a backend would lose, to spill or misses, with N replicas.

Each period is replayed as a fluid. Its load is spread over the replicas, and requests get room in
order of their load limits, each up to its own. So bursts overflow before the mean does, and tight
budgets before loose ones. One factor for the capacity, fitted to what was really lost, stands for
all that this leaves out, such as KV memory that holds too few conversations.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from math import exp
from statistics import median
from typing import NamedTuple

from router.policy import tuning
from router.policy.scaling.period import LOAD_LIMITS, Period


class Observed(NamedTuple):
    period: Period
    replicas: int
    # No replica had just come or gone, so the losses say what such a fleet can do.
    is_steady: bool


class Overflow(ABC):
    """One kind of loss."""

    def __init__(self, noise_share: float, capacity_factor: float) -> None:
        self._noise_share, self._capacity_factor = noise_share, capacity_factor
        # From the highest load limit down: it, its share of the load, and of what is at stake.
        self._by_limit: list[tuple[float, float, float]] = []
        # For each period: its load in engines, and what is at stake.
        self._loads: list[tuple[float, float]] = []
        # The share that was lost although the model says not, or the reverse.
        self._unexplained_share = 0.0

    def fit(self, window: Sequence[Observed], total: Period) -> None:
        self._loads, self._unexplained_share = [], 0.0
        if not (any(total.engine_s) and any(self._at_stake(total))):
            return
        self._read(window, total)
        steady = [(it, *load) for it, load in zip(window, self._loads, strict=True) if it.is_steady]
        if not (steady_stake := sum(stake for *_, stake in steady)):
            return

        def modelled(factor: float) -> float:
            shares = (stake * self._share(load, it.replicas * factor) for it, load, stake in steady)
            return sum(shares) / steady_stake

        before = self._capacity_factor
        lost = sum(self._lost(it.period) for it, *_ in steady)
        observed = self._believed(min(max(lost / steady_stake, 0.0), 1.0), modelled(before))

        def misfit(log_step: float) -> float:
            error = (modelled(before * exp(log_step)) - observed) / self._noise_share
            return error**2 + (log_step / tuning.CAPACITY_FACTOR_DRIFT) ** 2

        factor = before * exp(min(tuning.CAPACITY_FACTOR_STEPS, key=misfit))
        factor = min(max(factor, tuning.MIN_CAPACITY_FACTOR), tuning.MAX_CAPACITY_FACTOR)
        self._capacity_factor, self._unexplained_share = factor, observed - modelled(factor)

    def modelled(self, replicas: float, periods: slice) -> float:
        """What the model alone says would have been lost in these periods of the window."""
        capacity = replicas * self._capacity_factor
        return sum(stake * self._share(load, capacity) for load, stake in self._loads[periods])

    def expected(self, replicas: float, periods: slice) -> float:
        """The same, corrected by what it gets wrong of the fleet as it was."""
        at_stake = sum(stake for _, stake in self._loads[periods])
        lost = self.modelled(replicas, periods) + self._unexplained_share * at_stake
        return min(max(lost, 0.0), at_stake)

    @abstractmethod
    def _at_stake(self, period: Period) -> list[float]: ...

    @abstractmethod
    def _lost(self, period: Period) -> float: ...

    def _believed(self, observed_share: float, modelled_share: float) -> float:
        return observed_share

    def _read(self, window: Sequence[Observed], total: Period) -> None:
        engine_s, at_stake = sum(total.engine_s), sum(self._at_stake(total))
        rows = zip(LOAD_LIMITS, total.engine_s, self._at_stake(total), strict=True)
        self._by_limit = [(limit, s / engine_s, it / at_stake) for limit, s, it in rows if s][::-1]
        self._loads = [
            (sum(it.period.engine_s) / tuning.SCALING_PERIOD_S, sum(self._at_stake(it.period)))
            for it in window
        ]

    def _share(self, load: float, capacity: float) -> float:
        """The share that is lost if every engine has the same load."""
        if not (load and capacity):
            return 0.0 if capacity else 1.0
        served = lost_share = 0.0
        for limit, load_share, stake_share in self._by_limit:
            wanted = load * load_share / capacity
            fits = min(max(limit - served, 0.0), wanted)
            served += fits
            lost_share += stake_share * (1 - fits / wanted)
        return lost_share


class SpillOverflow(Overflow):
    """Dollars paid to a dearer backend. Unlike `MissOverflow`, it adds no safety margin."""

    def __init__(self) -> None:
        super().__init__(tuning.SPILL_NOISE, tuning.SPILL_CAPACITY_FACTOR)
        # Prefill of evicted or moved prompts, in engines. It hardly grows with the fleet's size.
        self._recompute_load = 0.0

    def _at_stake(self, period: Period) -> list[float]:
        return period.usd

    def _lost(self, period: Period) -> float:
        return period.spilled_usd + period.queued_usd

    def _read(self, window: Sequence[Observed], total: Period) -> None:
        super()._read(window, total)
        self._recompute_load = total.recompute_s / len(window) / tuning.SCALING_PERIOD_S
        # The policy keeps an engine within the limits of what runs on it: here, the median limit.
        shares = accumulate(load_share for _, load_share, _ in self._by_limit)
        top = next(it[0] for it, share in zip(self._by_limit, shares, strict=True) if share >= 0.5)
        self._by_limit = [(min(limit, top), load, stake) for limit, load, stake in self._by_limit]
        usual = median(load for load, _ in self._loads)
        swing = tuning.ABSORBED_LOAD_SHARE * usual
        self._loads = [
            (load - min(max(load - usual, -swing), swing), stake) for load, stake in self._loads
        ]

    def _share(self, load: float, capacity: float) -> float:
        recompute_load = min(self._recompute_load, tuning.MAX_RECOMPUTE_SHARE * capacity)
        capacity -= tuning.FIXED_RECOMPUTE_SHARE * recompute_load
        mixed_share = super()._share(load, capacity)
        if not (load and capacity):
            return mixed_share
        # If each load limit had engines of its own, tight budgets would get what is left over.
        apart_share = 0.0
        for limit, load_share, stake_share in self._by_limit:
            wanted = load * load_share / limit
            fits = min(capacity, wanted)
            capacity -= fits
            apart_share += stake_share * (1 - fits / wanted)
        return mixed_share + tuning.CLASSES_APART_SHARE * (apart_share - mixed_share)


class MissOverflow(Overflow):
    """Budgets of requests that have nowhere to spill."""

    def __init__(self) -> None:
        super().__init__(tuning.MISS_NOISE, tuning.MISS_CAPACITY_FACTOR)

    def _at_stake(self, period: Period) -> list[float]:
        return period.stuck

    def _lost(self, period: Period) -> float:
        return period.missed + period.queued_stuck

    def _believed(self, observed_share: float, modelled_share: float) -> float:
        """One queue makes many requests late, so a high share of misses overstates the overload."""
        if observed_share < tuning.MAX_FITTED_MISS_SHARE / 2:
            return observed_share
        return max(modelled_share, min(observed_share, tuning.MAX_FITTED_MISS_SHARE))
