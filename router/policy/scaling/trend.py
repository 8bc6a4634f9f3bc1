"""Whether a backend's traffic is rising by more than chance would make it.

A fall is not extrapolated: a step down looks like one, and a replica can be stopped at once.
"""

from collections import deque
from statistics import linear_regression, variance

from router.policy import tuning

_BLOCK_PERIODS = round(tuning.TREND_BLOCK_S / tuning.SCALING_PERIOD_S)


class Trend:
    def __init__(self) -> None:
        self._periods: deque[float] = deque(maxlen=tuning.TREND_BLOCKS * _BLOCK_PERIODS)

    def add(self, amount: float) -> None:
        self._periods.append(amount)

    def growth(self, ahead_s: float) -> float:
        """The traffic that a straight line expects then, as a multiple of that now."""
        periods = list(self._periods)
        starts = range(len(periods) % _BLOCK_PERIODS, len(periods), _BLOCK_PERIODS)
        blocks = [sum(periods[start : start + _BLOCK_PERIODS]) for start in starts]
        if (count := len(blocks)) < tuning.TREND_BLOCKS / 2:
            return 1.0
        slope, intercept = linear_regression(range(count), blocks)
        if slope <= 0:
            return 1.0
        scatter = variance(block - slope * number for number, block in enumerate(blocks))
        slope_variance = scatter / (count - 2) / variance(range(count))
        believed_share = max(1 - tuning.TREND_SIGMAS**2 * slope_variance / slope**2, 0.0)
        rise = believed_share * slope * ahead_s / tuning.TREND_BLOCK_S
        return min(1 + rise / (intercept + slope * count), tuning.MAX_GROWTH_FACTOR)
