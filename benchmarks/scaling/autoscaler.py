"""The policy with an autoscaler beside it, which starts and stops simulated engines."""

from collections import deque
from math import ceil
from random import Random
from statistics import fmean

from router.policy.policy import Policy
from router.policy.types import Settings

# As Kubernetes's HPA has them.
SYNC_S, TOLERANCE, STABILISATION_S = 15.0, 0.1, 300.0


class Autoscaled(Policy):
    """`rule(self, now)` says how many replicas of backend `gpu` it wants.

    A new one is paid for at once, serves after `scale.startup_s`, and is unknown to the policy.
    One that is stopped finishes its requests, and is paid for until it has.
    """

    def __init__(self, rule, scale, replicas, seed=0):
        super().__init__(Settings(), Random(seed))
        self.scale({"gpu": scale})
        self.serving, self.loads = [], {}
        # At each sync: the time, the replicas that are paid for, and the number wanted.
        self.history = []
        self._rule, self._startup_s, self._initial = rule, scale.startup_s, replicas
        self._stopped, self._ready_at, self._sync_at = deque(), deque(), 0.0

    def add(self, spec, health):
        if spec.backend != "gpu":
            super().add(spec, health)
            return
        self._stopped.append((spec, health))
        if len(self.serving) < self._initial:
            self._start()

    def observe_load(self, name, load, now):
        super().observe_load(name, load, now)
        self.loads[name] = load
        if now >= self._sync_at:
            self._sync_at += SYNC_S
            self._sync(now)

    def _start(self):
        spec, health = self._stopped.popleft()
        self.serving.append((spec, health))
        self._saved.pop(spec.identity, None)
        super().add(spec, health)

    def _sync(self, now):
        while self._ready_at and self._ready_at[0] <= now:
            self._ready_at.popleft()
            self._start()
        wanted = self._rule(self, now)
        while self._ready_at and len(self.serving) + len(self._ready_at) > wanted:
            self._ready_at.pop()
        while len(self.serving) > wanted:
            self._stopped.append(self.serving.pop())
            self.remove(self._stopped[-1][0].name)
        self._ready_at += [now + self._startup_s] * (wanted - self.requested)
        draining = sum(bool(health.flights) for _, health in self._stopped)
        self.history.append((now, self.requested + draining, wanted))

    @property
    def requested(self):
        return len(self.serving) + len(self._ready_at)


def by_advice(gateway, now):
    return gateway.scaling_advice(now)["gpu"].desired.replicas


def fixed(replicas):
    return lambda *_: replicas


def by_schedule(replicas, period_s, lead_s):
    """Have each period's replicas, started `lead_s` ahead."""

    def rule(_, now):
        first, last = (min(int(at / period_s), len(replicas) - 1) for at in (now, now + lead_s))
        return max(replicas[first : last + 1])

    return rule


class Hpa:
    """Kubernetes's rule, for a gauge's mean over the last minute and a target for each replica."""

    def __init__(self, gauge, target, scale):
        self._gauge, self._target, self._scale = gauge, target, scale
        self._readings = deque(maxlen=round(60 / SYNC_S))
        self._wishes = deque(maxlen=round(STABILISATION_S / SYNC_S))

    def __call__(self, gateway, _):
        self._readings.append(self._gauge(gateway))
        wish, current = fmean(self._readings) / self._target, gateway.requested
        self._wishes.append(current if abs(wish / current - 1) <= TOLERANCE else ceil(wish))
        wanted = max(self._wishes[-1], min(current, max(self._wishes)))
        return min(max(wanted, self._scale.min), self._scale.max)


def _loads(gateway):
    return [gateway.loads[spec.name] for spec, _ in gateway.serving if spec.name in gateway.loads]


def queue_length(gateway):
    """In the engines and in the gateway."""
    return sum(load.waiting for load in _loads(gateway)) + len(gateway._queue._places)


def kv_usage(gateway):
    return sum(load.kv_usage for load in _loads(gateway))
