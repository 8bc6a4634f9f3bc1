"""How many replicas one hourly backend should have: the cheapest number that keeps the targets."""

from collections import deque
from dataclasses import dataclass
from math import ceil, inf
from operator import attrgetter
from typing import Literal

import msgspec

from router.policy import tuning
from router.policy.scaling.overflow import Misses, Observed, Overflow
from router.policy.scaling.period import Period

_WINDOW_PERIODS = round(tuning.SCALING_WINDOW_S / tuning.SCALING_PERIOD_S)

# measuring  there is too little to go on, so it advises what there is
# misses     more are needed for requests that have nowhere to spill
# spill      more would cost less than the spill that they would take
# idle       fewer would save more than their spill would cost
# cheapest   no other number saves enough to pay for the change
# waiting    fewer would be cheaper, but have not been so for long enough
# limit      another number would be better, but is past `scale.min` or `scale.max`
Reason = Literal["measuring", "misses", "spill", "idle", "cheapest", "waiting", "limit"]


@dataclass(frozen=True, slots=True)
class Scale:
    """A backend's `scale` section, and the hourly price of each of its replicas."""

    hourly_usd: float
    min: int = 1
    max: int = 64
    startup_s: float = 300.0


class Outlook(msgspec.Struct, frozen=True):
    """What the last few minutes would have been like with this many replicas."""

    replicas: int
    # Their hourly prices, plus the spill.
    usd_per_hour: float
    spill_usd_per_hour: float = 0.0
    # The misses of requests with nowhere to spill, over what their classes' targets allow.
    miss_ratio: float = 0.0


class Advice(msgspec.Struct, frozen=True):
    now: Outlook
    desired: Outlook
    one_more: Outlook
    reason: Reason


class Advisor:
    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self.advice: Advice | None = None
        # Until a replica has been seen, nothing says what one could do, so one is advised.
        self.has_seen_replica = False
        self._window: deque[Observed] = deque(maxlen=_WINDOW_PERIODS)
        self._total = Period()
        self._spill = Overflow(attrgetter("usd"), attrgetter("spilled_usd"), tuning.SPILL_NOISE)
        self._misses = Misses(attrgetter("stuck"), attrgetter("missed"), tuning.MISS_NOISE)
        self._replicas = 0
        self._has_had_traffic = False
        # When the first traffic will have been learned from, and the latest replica be warm.
        self._learned_at = self._steady_at = inf
        # Since when fewer replicas than advised have been cheaper, and the most of those.
        self._too_many_since, self._most_wanted = -inf, 0

    @property
    def has_full_window(self) -> bool:
        return len(self._window) == _WINDOW_PERIODS

    def measuring(self, replicas: int) -> Advice:
        now, desired, one_more = (
            Outlook(count, count * self.scale.hourly_usd)
            for count in (replicas, self._allowed(replicas), replicas + 1)
        )
        return Advice(now, desired, one_more, "measuring")

    def add(self, period: Period, replicas: int, now: float) -> None:
        """A period has ended, with this many replicas serving."""
        if replicas != self._replicas or self._steady_at == inf:
            self._replicas, self._steady_at = replicas, now + tuning.WARM_UP_S
        if any(period.engine_s) and not self._has_had_traffic:
            # Speeds and answer lengths are only guesses at first.
            self._has_had_traffic, self._learned_at = True, now + tuning.WARM_UP_S
            self._steady_at = self._learned_at
            self._window.clear()
        if now >= self._learned_at or not self._has_had_traffic:
            self._window.append(
                Observed(period, replicas, bool(replicas) and now >= self._steady_at)
            )

    def advise(self, now: float) -> None:
        has_traffic = self._has_had_traffic and len(self._window) >= tuning.MIN_SCALING_PERIODS
        if not (has_traffic or self.has_full_window):
            return
        self._total = Period()
        for observed in self._window:
            self._total.add(observed.period)
        self._spill.fit(self._window, self._total)
        self._misses.fit(self._window, self._total)
        present = self._outlook(self._replicas)
        before = self.advice.desired.replicas if self.advice else self._replicas
        desired, is_waiting = self._choose(self._outlook(self._allowed(before)), now)
        one_more = self._outlook(self._replicas + 1)
        self.advice = Advice(present, desired, one_more, self._reason(present, desired, is_waiting))

    def follow(self, advice: Advice, now: float) -> None:
        """Take another gateway's advice, and go on from it if that gateway stops."""
        self.advice = advice
        if advice.reason != "waiting":
            self._too_many_since, self._most_wanted = now, 0

    def _choose(self, advised: Outlook, now: float) -> tuple[Outlook, bool]:
        """The number to advise next, and whether a lower one is waiting its time."""
        last = advised.replicas
        counts = {last + step for step in (-2, -1, 1, 2, 3)}
        counts |= {round(last * factor) for factor in tuning.SCALING_FACTORS}
        others = [self._outlook(it) for it in sorted({self._allowed(it) for it in counts} - {last})]
        best = min([advised, *others], key=lambda it: self._rank(it, last))
        if best.replicas >= last:
            self._too_many_since, self._most_wanted = now, 0
            return best, False
        self._most_wanted = max(self._most_wanted, best.replicas)
        if now < self._too_many_since + self.scale.startup_s + tuning.WARM_UP_S:
            return advised, True
        # Far from the fleet that was seen the model is least sure, so it comes down in steps.
        least = last - ceil(tuning.MAX_SCALE_DOWN_SHARE * last)
        desired = self._allowed(max(self._most_wanted, least))
        self._too_many_since, self._most_wanted = now, 0
        return self._outlook(desired), False

    def _rank(self, outlook: Outlook, last: int) -> tuple[float, float]:
        """Those that keep the targets come first. A change must pay for a start and a warm-up."""
        unpaid_share = (self.scale.startup_s + tuning.WARM_UP_S) / tuning.SCALING_PAYBACK_S
        change_usd = abs(outlook.replicas - last) * unpaid_share * self.scale.hourly_usd
        most_ratio = tuning.SCALE_DOWN_MISS_RATIO if outlook.replicas < last else 1.0
        excess = outlook.miss_ratio if outlook.miss_ratio > most_ratio else 0.0
        if excess and outlook.replicas < last:
            return inf, inf
        return excess, outlook.usd_per_hour + change_usd

    def _outlook(self, replicas: int) -> Outlook:
        total, hours = self._total, len(self._window) * tuning.SCALING_PERIOD_S / 3600
        # Spill can go on to a dearer backend than the next one.
        prior_usd = tuning.SPILL_NOISE * sum(total.usd) or 1.0
        price_factor = (total.paid_usd + prior_usd) / (total.spilled_usd + prior_usd)
        spill_usd = price_factor * self._spill.expected(replicas) / hours
        allowed = sum(total.allowed_misses.get(name, 0.0) for name in total.stuck_classes)
        miss_ratio = self._misses.modelled(replicas) / max(allowed, tuning.MIN_ALLOWED_MISSES)
        if not replicas and total.stuck_classes:
            miss_ratio += 1  # However few they are, they have nothing else.
        return Outlook(
            replicas, replicas * self.scale.hourly_usd + spill_usd, spill_usd, miss_ratio
        )

    def _reason(self, present: Outlook, desired: Outlook, is_waiting: bool) -> Reason:
        count = desired.replicas
        if count != present.replicas and self._allowed(present.replicas) != present.replicas:
            return "limit"
        if count > present.replicas and present.miss_ratio > 1:
            return "misses"
        if is_waiting and desired.usd_per_hour >= present.usd_per_hour:
            return "waiting"
        if count != present.replicas:
            return "spill" if count > present.replicas else "idle"
        beyond = [it for it in (count - 1, count + 1) if it >= 0 and it != self._allowed(it)]
        own_rank = self._rank(desired, count)
        is_limited = any(self._rank(self._outlook(it), count) < own_rank for it in beyond)
        return "limit" if is_limited else "cheapest"

    def _allowed(self, replicas: int) -> int:
        least = self.scale.min if self.has_seen_replica else max(self.scale.min, 1)
        return min(max(replicas, least), self.scale.max)
