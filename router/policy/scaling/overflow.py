"""How much of the recent traffic a backend would lose, to spill or misses, with N replicas.

Each period is replayed as a fluid. Its load is spread over the replicas, and requests get room in
order of their load limits, each up to its own. So bursts overflow before the mean does, and tight
budgets before loose ones. One factor for the capacity, fitted to what was really lost, stands for
all that this leaves out, such as KV memory that holds too few conversations.
"""

from collections.abc import Callable, Sequence
from math import exp
from typing import NamedTuple

from router.policy import tuning
from router.policy.scaling.period import LOAD_LIMITS, Period


class Observed(NamedTuple):
    period: Period
    replicas: int
    # No replica had just come or gone, so the losses say what such a fleet can do.
    is_steady: bool


class Overflow:
    """One kind of loss: dollars that spill, or budgets that are missed."""

    def __init__(
        self,
        at_stake: Callable[[Period], list[float]],
        lost: Callable[[Period], float],
        noise_share: float,
        capacity_factor: float,
    ) -> None:
        self._at_stake, self._lost, self._noise_share = at_stake, lost, noise_share
        self._capacity_factor = capacity_factor
        # From the highest load limit down: it, its share of the load, and of what is at stake.
        self._by_limit: list[tuple[float, float, float]] = []
        # For each period: its load in engines, and what is at stake.
        self._loads: list[tuple[float, float]] = []
        # The share that was lost although the model says not, or the reverse.
        self._unexplained_share = 0.0

    def fit(self, window: Sequence[Observed], total: Period) -> None:
        engine_s, at_stake = sum(total.engine_s), sum(self._at_stake(total))
        self._loads, self._unexplained_share = [], 0.0
        if not (engine_s and at_stake):
            return
        rows = zip(LOAD_LIMITS, total.engine_s, self._at_stake(total), strict=True)
        self._by_limit = [(limit, s / engine_s, it / at_stake) for limit, s, it in rows if s][::-1]
        self._loads = [
            (sum(it.period.engine_s) / tuning.SCALING_PERIOD_S, sum(self._at_stake(it.period)))
            for it in window
        ]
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

    def modelled(self, replicas: int, periods: slice) -> float:
        """What the model alone says would have been lost in these periods of the window."""
        capacity = replicas * self._capacity_factor
        return sum(stake * self._share(load, capacity) for load, stake in self._loads[periods])

    def expected(self, replicas: int, periods: slice) -> float:
        """The same, corrected by what it gets wrong of the fleet as it was."""
        at_stake = sum(stake for _, stake in self._loads[periods])
        lost = self.modelled(replicas, periods) + self._unexplained_share * at_stake
        return min(max(lost, 0.0), at_stake)

    def _believed(self, observed_share: float, modelled_share: float) -> float:
        return observed_share

    def _share(self, load: float, capacity: float) -> float:
        if not (load and capacity):
            return 0.0 if capacity else 1.0
        served = lost_share = 0.0
        for limit, load_share, stake_share in self._by_limit:
            wanted = load * load_share / capacity
            fits = min(max(limit - served, 0.0), wanted)
            served += fits
            lost_share += stake_share * (1 - fits / wanted)
        return lost_share


class Misses(Overflow):
    def _believed(self, observed_share: float, modelled_share: float) -> float:
        """A queue makes far more requests late than it lacks room for, so many say no more."""
        if observed_share < tuning.MAX_FITTED_MISS_SHARE / 2:
            return observed_share
        return max(modelled_share, min(observed_share, tuning.MAX_FITTED_MISS_SHARE))
