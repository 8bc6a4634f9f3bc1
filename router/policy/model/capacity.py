"""How much an engine runs at once before requests queue: in sequences, or in KV tokens."""

from math import inf

from router.policy import tuning


class CapacityEstimate:
    """One such limit. It shows when a request waits that would have set a new peak."""

    def __init__(self, assumed: float) -> None:
        self._assumed = assumed
        # The most that has been seen running, and the limit if the engine reports it.
        self.peak = 0.0
        self.reported: float | None = None
        self._trust_s = tuning.CAPACITY_TRUST_S
        self._trusted_until = -inf
        # Signs of a queue below the peak: how many, since when, and the most running since then.
        self._low_queues, self._low_queues_since, self._recent_peak = 0, 0.0, 0.0

    def saw_running(self, level: float) -> None:
        if level > tuning.CAPACITY_DISPROOF_FACTOR * self.peak:
            self._trusted_until, self._trust_s = -inf, tuning.CAPACITY_TRUST_S
        if level > self._recent_peak:
            self._recent_peak, self.peak = level, max(level, self.peak)

    def saw_queueing_below_peak(self, level: float, now: float) -> None:
        """If this goes on, the engine has shrunk, as after a restart with other flags."""
        if not self._low_queues:
            self._low_queues_since, self._recent_peak = now, level
        self._low_queues += 1
        if (
            self._low_queues >= tuning.SHRINK_QUEUES
            and now > self._low_queues_since + tuning.SHRINK_AFTER_S
        ):
            self.peak, self._low_queues = min(self._recent_peak, self.peak), 0

    def saw_queueing(self, now: float) -> None:
        """Take the peak for the limit, and for longer each time."""
        self._trusted_until = now + self._trust_s
        self._trust_s = min(2 * self._trust_s, tuning.MAX_CAPACITY_TRUST_S)

    def limit(self, now: float) -> float:
        """Infinite while it is unknown."""
        return self.reported or (now < self._trusted_until and self.peak) or inf

    @property
    def last_limit(self) -> float:
        """The limit as it was last seen, however long ago. Infinite if it never was."""
        return self.reported or (self._trusted_until > -inf and self.peak) or inf

    def has_room(self, level: float, spare: float, now: float) -> bool:
        """Whether this level leaves `spare` free, or half the limit if that is less."""
        limit = self.limit(now)
        if limit < inf:
            return level + min(spare, limit / 2) <= limit
        safe = self._safe_level(engine_size=1.0)
        # Half of the unproven room is enough to raise the peak, and so to find the limit.
        return level + min(spare, (safe - self.peak) / 2) <= safe

    def excess(self, level: float, engine_size: float, now: float) -> tuple[float, float]:
        """The chance that this level is over the limit, and by what share of the limit.

        `engine_size` scales the limit that is assumed of an unmeasured engine.
        """
        limit = self.limit(now)
        if limit < inf:
            return (1.0, level / limit - 1) if level > limit else (0.0, 0.0)
        growth, safe = tuning.CAPACITY_GROWTH_FACTOR, self._safe_level(engine_size)
        if level <= safe:
            return 0.0, 0.0
        return tuning.UNPROVEN_LOAD_RISK * (1 - safe / level), growth * level / safe - 1

    def _safe_level(self, engine_size: float) -> float:
        """While the limit is unknown: the most that is not expected to queue."""
        return max(self._assumed * engine_size, tuning.CAPACITY_GROWTH_FACTOR * self.peak)
