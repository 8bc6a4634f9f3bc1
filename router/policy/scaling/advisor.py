"""How many replicas one hourly backend should have: the cheapest number that keeps the targets."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, inf
from typing import Literal

import msgspec

from router.policy import tuning
from router.policy.scaling.overflow import MissOverflow, Observed, SpillOverflow
from router.policy.scaling.period import Period
from router.policy.scaling.trend import Trend

_WINDOW_PERIODS = round(tuning.SCALING_WINDOW_S / tuning.SCALING_PERIOD_S)
_MINUTE_PERIODS = round(60 / tuning.SCALING_PERIOD_S)
_WHOLE_WINDOW = slice(None)

# measuring  there is too little to go on, so it advises what there is
# misses     more are needed for requests that have nowhere to spill
# spill      more would cost less than the spill that they would take
# idle       fewer would save more than their spill would cost
# trend      traffic is rising, so more will cost less by the time that they have started
# cheapest   no other number saves enough to pay for the change
# waiting    another number would be better, but has not been so for long enough
# limit      `scale.min` or `scale.max` decides
Reason = Literal["measuring", "misses", "spill", "idle", "trend", "cheapest", "waiting", "limit"]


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
    # What it would advise if it did not wait to see the load last.
    best: Outlook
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
        self._spill, self._misses = SpillOverflow(), MissOverflow()
        # What could spill, and the multiple of it to expect once a new replica has started.
        self._trend, self._growth = Trend(), 1.0
        self._replicas = 0
        self._has_had_traffic = False
        # When the first traffic will have been learned from, and the latest replica be warm.
        self._learned_at = self._steady_at = inf
        # The Nth replica's running net saving: at least 0 if it is not advised, at most 0 if it is.
        self._balances_usd: dict[int, float] = {}
        self._new_periods = 0
        # Since when more replicas would have been better, and when the advice last came down.
        self._too_few_since, self._shrank_at = inf, -inf
        # The load on each replica at which targets were last missed, and when.
        self._missed_load, self._missed_at = inf, -inf

    @property
    def has_full_window(self) -> bool:
        return len(self._window) == _WINDOW_PERIODS

    def current(self, replicas: int) -> Advice:
        """The latest advice, within the limits as they are now."""
        advice, hourly_usd = self.advice, self.scale.hourly_usd
        if not advice:
            now, one_more = (Outlook(it, it * hourly_usd) for it in (replicas, replicas + 1))
            advice = Advice(now, now, now, one_more, "measuring")
        if (allowed := self._allowed(advice.desired.replicas)) == advice.desired.replicas:
            return advice
        desired = Outlook(allowed, allowed * hourly_usd + advice.now.spill_usd_per_hour)
        return msgspec.structs.replace(advice, desired=desired, reason="limit")

    def add(self, period: Period, replicas: int, now: float) -> None:
        """A period has ended, with this many replicas serving."""
        if replicas != self._replicas or self._steady_at == inf:
            self._replicas, self._steady_at = replicas, now + tuning.WARM_UP_S
        if any(period.engine_s) and not self._has_had_traffic:
            # Speeds and answer lengths are only guesses at first.
            self._has_had_traffic, self._learned_at = True, now + tuning.WARM_UP_S
            self._steady_at = self._learned_at
            self._window.clear()
            self.advice, self._trend = None, Trend()
        if now >= self._learned_at or not self._has_had_traffic:
            self._window.append(
                Observed(period, replicas, bool(replicas) and now >= self._steady_at)
            )
            self._new_periods += 1
            self._trend.add(sum(period.usd))

    def advise(self, now: float) -> None:
        has_traffic = self._has_had_traffic and len(self._window) >= tuning.MIN_SCALING_PERIODS
        if not (has_traffic or self.has_full_window):
            return
        self._total = Period()
        for observed in self._window:
            self._total.add(observed.period)
        self._spill.fit(self._window, self._total)
        self._misses.fit(self._window, self._total)
        present, one_more = self._outlook(self._replicas), self._outlook(self._replicas + 1)
        like_now = (it for it in self._window if it.is_steady and it.replicas == self._replicas)
        if self._load and sum(it.period.missed for it in like_now) > 2 * self._allowed_misses:
            self._missed_load, self._missed_at = self._load / self._replicas, now
        advised = self._allowed(self.advice.desired.replicas if self.advice else self._replicas)
        self._growth = self._trend.growth(self.scale.startup_s + tuning.SCALING_WINDOW_S)
        self._update_balances(advised, now)
        best = soon_best = self._best(advised, _WHOLE_WINDOW, now)
        if self._growth > 1:
            soon_best = self._best(advised, _WHOLE_WINDOW, now, self._growth)
        desired = self._outlook(self._next(advised, soon_best.replicas, now))
        is_for_trend = max(present.replicas, best.replicas) < desired.replicas <= soon_best.replicas
        reason = "trend" if is_for_trend else self._reason(present, desired, best, one_more)
        self.advice = Advice(present, desired, best, one_more, reason)

    def _best(self, advised: int, periods: slice, now: float, growth: float = 1) -> Outlook:
        """Those that keep the targets come first. A change must pay for a start and a warm-up."""
        payback_s = max(tuning.SCALING_PAYBACK_S, tuning.PAYBACK_STARTS * self.scale.startup_s)
        change_usd = self._start_usd * 3600 / payback_s

        def rank(it: Outlook) -> tuple[float, float]:
            if it.replicas < advised and self._is_risky(it, now):
                return inf, inf
            changes = abs(it.replicas - advised)
            return max(it.miss_ratio, 1.0), it.usd_per_hour + changes * change_usd

        counts = {advised + step for step in range(-2, 4)}
        counts |= {round(advised * factor) for factor in tuning.SCALING_FACTORS}
        allowed = sorted({self._allowed(count) for count in counts})
        return min((self._outlook(count, periods, growth) for count in allowed), key=rank)

    def _is_risky(self, smaller: Outlook, now: float) -> bool:
        # A smaller fleet may use up a quota or a cap, which the replay knows nothing of.
        missed_lately = now < self._missed_at + tuning.SCALING_PAYBACK_S
        too_few = self._load / self._missed_load / tuning.SAFE_LOAD_SHARE if missed_lately else -1
        return smaller.miss_ratio > tuning.SCALE_DOWN_MISS_RATIO or smaller.replicas <= too_few

    def _update_balances(self, advised: int, now: float) -> None:
        """Add what each replica would have saved in the new periods, less its price."""
        count, self._new_periods = min(self._new_periods, len(self._window)), 0
        if not count:
            return
        # A replica that the targets need has no balance, so its loss starts again from 0.
        fewest = self._allowed(0)
        fewest += bisect_left(
            range(fewest, advised), True, key=lambda it: not self._is_risky(self._outlook(it), now)
        )
        most = self._allowed(round(max(tuning.SCALING_FACTORS) * (advised + 1)))
        latest, seconds = slice(-count, None), count * tuning.SCALING_PERIOD_S
        outlooks = (self._outlook(it, latest, self._growth) for it in range(fewest, most + 1))
        most_saved_usd = self._start_usd * seconds / tuning.LONGEST_BURST_S
        before, self._balances_usd = self._balances_usd, {}
        for fewer, it in pairwise(outlooks):
            saved_usd = min((fewer.usd_per_hour - it.usd_per_hour) * seconds / 3600, most_saved_usd)
            clip = min if it.replicas <= advised else max
            # A balance from before the replica came or went has the wrong sign, and is dropped.
            balance_usd = clip(before.get(it.replicas, 0), 0)
            self._balances_usd[it.replicas] = clip(balance_usd + saved_usd, 0)

    def _next(self, advised: int, best: int, now: float) -> int:
        """A replica comes or goes once not changing has cost about as much as changing would.

        So a large gain is taken within minutes, a small one slowly, and a brief one not at all.
        """
        self._too_few_since = min(self._too_few_since, now) if best > advised else inf
        if best == advised:
            return advised
        if best < advised:
            return self._fewer(advised, best, now)
        if (count := max(advised, self._more(advised, best, now))) > advised:
            self._too_few_since = inf
        return count

    def _more(self, advised: int, best: int, now: float) -> int:
        count, is_missing = advised, self._outlook(advised).miss_ratio > 1
        if now - self._too_few_since > 2 * tuning.SCALING_WINDOW_S:
            count = best  # One burst would have left the window by now, so these recur.
        elif is_missing or not self.has_full_window:
            count = min(best, self._wanted_in_each_minute(advised, now))
        else:
            while count < best and self._balances_usd.get(count + 1, 0) > self._start_usd:
                count += 1
        if not (is_missing and advised):
            return count
        # Misses are bought off at any price, so a fault must not be able to order a fleet.
        latest = [it.period for it in self._window][-_MINUTE_PERIODS:]
        if sum(it.missed + it.queued_stuck for it in latest) <= 1:
            return advised
        return min(count, tuning.MAX_SCALE_UP_FACTOR * (self._replicas + 1))

    def _fewer(self, advised: int, best: int, now: float) -> int:
        """Far from the fleet that was seen the model is least sure, so it comes down in steps."""
        if now < self._shrank_at + tuning.SCALING_WINDOW_S:
            return advised
        count, fewest = advised, max(best, advised - ceil(tuning.MAX_SCALE_DOWN_SHARE * advised))
        most_lost_usd = tuning.SCALE_DOWN_STARTS * self._start_usd
        while count > fewest and -self._balances_usd.get(count, 0) > most_lost_usd:
            count, self._shrank_at = count - 1, now
        return count

    def _wanted_in_each_minute(self, advised: int, now: float) -> int:
        """A burst is over before a replica has started, so a rise must hold for some minutes."""
        ends = range(len(self._window), tuning.MIN_SCALING_PERIODS - 1, -_MINUTE_PERIODS)
        slices = (slice(max(end - _MINUTE_PERIODS, 0), end) for end in ends[: tuning.RISE_MINUTES])
        return min(self._best(advised, periods, now).replicas for periods in slices)

    def _outlook(self, replicas: int, periods: slice = _WHOLE_WINDOW, growth: float = 1) -> Outlook:
        total, count = self._total, len(range(len(self._window))[periods])
        # Spill can go on to a dearer backend than the next one.
        prior_usd = tuning.SPILL_NOISE * sum(total.usd) or 1.0
        price_factor = (total.paid_usd + prior_usd) / (total.spilled_usd + prior_usd)
        hours = count * tuning.SCALING_PERIOD_S / 3600
        spill_usd = price_factor * growth * self._spill.expected(replicas / growth, periods) / hours
        allowed_misses = self._allowed_misses * count / len(self._window)
        miss_ratio = self._misses.modelled(replicas, periods) / allowed_misses
        if not replicas and total.stuck_classes:
            miss_ratio += 2  # However few they are, they have nothing else.
        usd = replicas * self.scale.hourly_usd + spill_usd
        return Outlook(replicas, usd, spill_usd, miss_ratio)

    @property
    def _start_usd(self) -> float:
        return self.scale.hourly_usd * (self.scale.startup_s + tuning.WARM_UP_S) / 3600

    @property
    def _allowed_misses(self) -> float:
        by_class, classes = self._total.allowed_misses, self._total.stuck_classes
        return max(sum(by_class.get(name, 0.0) for name in classes), tuning.MIN_ALLOWED_MISSES)

    @property
    def _load(self) -> float:
        """In engines."""
        return sum(self._total.engine_s) / len(self._window) / tuning.SCALING_PERIOD_S

    def _reason(self, present: Outlook, desired: Outlook, best: Outlook, more: Outlook) -> Reason:
        change = desired.replicas - present.replicas
        wants_more = present.miss_ratio > 1 or more.usd_per_hour < present.usd_per_hour
        if self._allowed(present.replicas) == desired.replicas != present.replicas:
            return "limit"
        if change > 0 and present.miss_ratio > 1:
            return "misses"
        if change and desired.usd_per_hour < present.usd_per_hour:
            return "spill" if change > 0 else "idle"
        if change or best.replicas != desired.replicas:
            return "waiting"
        if wants_more:
            return "limit" if desired.replicas == self.scale.max else "cheapest"
        if not 1 < desired.replicas <= self.scale.min:
            return "cheapest"
        fewer = self._outlook(desired.replicas - 1)
        wants_fewer = fewer.miss_ratio <= 1 and fewer.usd_per_hour < present.usd_per_hour
        return "limit" if wants_fewer else "cheapest"

    def _allowed(self, replicas: int) -> int:
        least = self.scale.min if self.has_seen_replica else max(self.scale.min, 1)
        return min(max(replicas, least), self.scale.max)
