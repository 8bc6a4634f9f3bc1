"""The miss penalty: what a missed budget adds to a score. Each class has its own.

Teams that are over their share have another for each class, so that a flood's misses do not make
the other teams pay for more safety.

A miss raises it and a met budget lowers it, in steps that cancel out when the class runs just
inside its target. So the class pays for as much safety as its target needs, and no more.
"""

from math import exp, sqrt

from router.policy import tuning
from router.policy.model.lru import LruDict
from router.policy.types import Request

_MAX_CLASSES = 256
# A replica's report could hold any number, and `exp` overflows.
_MAX_STEP = 10.0


class MissPenalties:
    def __init__(self) -> None:
        # All are by class name. A level is the penalty times the allowed miss rate.
        self.levels: LruDict[str, float] = LruDict(_MAX_CLASSES)
        # The sum of this replica's own steps, which the other replicas take too.
        self.own_steps: LruDict[str, float] = LruDict(_MAX_CLASSES)
        self._allowed_since_miss: LruDict[str, float] = LruDict(_MAX_CLASSES)

    def of(self, request: Request) -> float:
        level = self.levels.get(_name(request), tuning.MISS_LEVEL_SCORE)
        allowed = max(1 - request.budget.target, tuning.MIN_ALLOWED_MISS_SHARE)
        return max(level / allowed, tuning.MIN_MISS_PENALTY_SCORE)

    def learn(self, request: Request, met: bool) -> None:
        name, allowed = _name(request), 1 - request.budget.target
        allowed_since_miss = self._allowed_since_miss.get(name, 1.0) + allowed
        self._allowed_since_miss.put(name, allowed_since_miss if met else 0.0)
        missed = 0.0 if met else min(allowed_since_miss / tuning.MISS_BURST_SHARE, 1.0)
        gain = min(tuning.MISS_PENALTY_GAIN, tuning.MISS_PENALTY_RATE / max(allowed, 1e-9))
        aim = max(allowed - tuning.MISS_MARGIN_SIGMAS * sqrt(allowed / 100), allowed / 2)
        step = gain * (missed - aim)
        self.own_steps.put(name, self.own_steps.get(name, 0.0) + step)
        self.move(name, step)

    def move(self, class_name: str, step: float) -> None:
        level = self.levels.get(class_name, tuning.MISS_LEVEL_SCORE) * exp(min(step, _MAX_STEP))
        level = min(max(level, tuning.MIN_MISS_LEVEL_SCORE), tuning.MAX_MISS_LEVEL_SCORE)
        self.levels.put(class_name, level)


def _name(request: Request) -> str:
    class_name = request.budget.class_name
    return f"{class_name}, over share" if request.over_share else class_name
