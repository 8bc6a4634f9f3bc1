"""An endpoint's circuit breaker and cooldown. No I/O: the simulator uses it too.

A failure is one of four things:

- The endpoint is broken. Failures in a row open the breaker. After a pause it is half open: one
  attempt is let through, and each answer doubles that number until there is no limit. A failure
  before any answer has come whole opens it again, for twice as long.
- The endpoint is busy. It cools down for as long as it asked, or briefly. Its state is then
  `resting`, and its breaker is not touched.
- The endpoint serves others, but fails requests with a set of `Features` that it has never served.
  Those requests then avoid it for a while, and its breaker is not touched.
- The request is at fault, or its caller left. That changes nothing.

An attempt that was sent before the breaker last opened changes nothing when it ends.

An operator can also drain the endpoint, which keeps it out of rotation whatever its health.
So does an engine that is asleep.
"""

from math import inf

from backends.errors import (
    Blocked,
    Busy,
    Rejected,
    TimedOut,
    Unreachable,
    Unsupported,
    UpstreamError,
)
from backends.features import PLAIN, Features
from router.policy.model.lru import LruDict
from router.policy.types import Flight
from router.record import EndpointState

FAILURES_TO_OPEN = 5
# A wrong rejection is quick and free, and is more often about one request than about the server.
_WRONG_REJECTION_WEIGHT = 0.5
_MAX_FEATURE_SETS, _MAX_SUSPECT_SETS = 256, 2
_SERVES_OTHERS_FOR_S = 60.0
# No request's content can cause these statuses, so they count against the whole endpoint.
_FOR_ALL = (401, 403, 404)
# A rate limit that asks for a longer wait is a quota by the hour or the day.
_SPENT_QUOTA_WAIT_S = 60.0
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.5, 10.0
# The pause for a request with nowhere else to go, so that a lone backend is soon used again.
_LAST_RESORT_PAUSE_S = 1.0
_FIRST_COOLDOWN_S, _MAX_COOLDOWN_S = 0.1, 1.0
_MAX_RETRY_AFTER_S = 3600.0
# A half-open breaker closes when it would let this many attempts through.
_ATTEMPTS_TO_CLOSE = 32
# For how long the latest answer, or the latest failure, predicts the next attempt.
_WORKING_FOR_S, _FAILING_FOR_S = 2.0, 10.0


class Health:
    def __init__(self) -> None:
        self.draining = self.asleep = False
        # It has rejected a request that another backend served, and has not answered since.
        self.rejects_wrongly = False
        self.flights: set[Flight] = set()
        self.opened_at = -inf
        # The breaker last opened because no connection could be made.
        self.was_unreachable = False
        self._last_failure = ""
        self.answered_at = self.failed_at = self._rejected_at = -inf
        self._failures = 0.0
        self._served: LruDict[Features, None] = LruDict(_MAX_FEATURE_SETS)
        self._rejections = 0
        self._is_rate_limited = False
        # The feature sets behind `_failures`. `None` is a failure that any request would have met.
        self._failed_features: set[Features | None] = set()
        # By feature set, since it last served one: how many failures, and when the last was.
        self._feature_failures: LruDict[Features, tuple[float, float]] = LruDict(_MAX_FEATURE_SETS)
        # After this, `fails_for` and `end_pause_for` treat all feature sets alike.
        self.depends_on_features_until = -inf
        self._open_until = -inf
        self._pause_s = _FIRST_PAUSE_S
        self._half_open_limit: int | None = None
        self._cooldown_from = self._cooldown_until = -inf
        self._cooldown_s = _FIRST_COOLDOWN_S

    @property
    def why(self) -> str:
        """What last took it out of rotation."""
        if self.draining:
            return "is out of service (drain)"
        return "is asleep" if self.asleep else self._last_failure

    @property
    def back_at(self) -> float:
        return max(self._open_until, self._cooldown_until)

    @property
    def resting_until(self) -> float:
        return self._cooldown_until

    def state(self, now: float) -> EndpointState:
        if now < self._open_until:
            return "open"
        if now < self._cooldown_until or self.asleep:
            return "resting"
        return "up" if self._half_open_limit is None else "half_open"

    def limit(self, now: float) -> int | None:
        """How many attempts may be in flight: 0 is out of rotation, and `None` is no limit."""
        if self.draining or self.asleep or now < self._open_until or now < self._cooldown_until:
            return 0
        if self._half_open_limit is None:
            return None
        # Attempts from before the breaker opened may hang for long, and must not block a trial.
        return self._half_open_limit + sum(it.sent_at < self.opened_at for it in self.flights)

    def is_working(self, now: float) -> bool:
        """Whether it answered just now, and has not failed since."""
        return self.answered_at > max(self.failed_at, now - _WORKING_FOR_S)

    def is_failing(self, now: float) -> bool:
        """Whether it failed lately, and has not answered since."""
        return self.failed_at > max(self.answered_at, now - _FAILING_FOR_S)

    def is_rejecting(self, now: float) -> bool:
        """Whether it rejected a request lately, rightly or not, and has not answered since."""
        return self._rejected_at > max(self.answered_at, now - _FAILING_FOR_S)

    @property
    def may_reject_all(self) -> bool:
        return self.rejects_wrongly or self._rejections >= FAILURES_TO_OPEN

    def is_out_of_quota(self, now: float) -> bool:
        return self._is_rate_limited and self._cooldown_until > now + _SPENT_QUOTA_WAIT_S

    def fails_for(self, features: Features, now: float) -> bool:
        """Whether it works, but requests with just these features should avoid it for now."""
        failures, last_at = self._feature_failures.get(features, (0, -inf))
        works = self.answered_at >= self.opened_at
        return works and failures >= FAILURES_TO_OPEN and now < last_at + _FAILING_FOR_S

    def end_pause_for(self, features: Features, now: float) -> None:
        """If only one or two feature sets opened the breaker, any other may have a trial now."""
        failed = self._failed_features
        if None not in failed and len(failed) <= _MAX_SUSPECT_SETS and features not in failed:
            self._open_until = min(self._open_until, now)

    def shorten_pause(self) -> None:
        """A request has nowhere else to go. A cooldown stays, as the endpoint asked for it."""
        self._open_until = min(self._open_until, self.opened_at + _LAST_RESORT_PAUSE_S)

    def answered(self, sent_at: float, now: float) -> None:
        """An attempt got its first token."""
        if sent_at < self.opened_at:
            return
        self.answered_at, self._rejections, self.rejects_wrongly = now, 0, False
        self._cooldown_s = _FIRST_COOLDOWN_S
        if self._half_open_limit is not None:
            self._half_open_limit *= 2
            if self._half_open_limit >= _ATTEMPTS_TO_CLOSE:
                self._half_open_limit = None

    def completed(self, sent_at: float, features: Features = PLAIN) -> None:
        """Only a whole answer resets the failures, or a server that cuts streams looks well."""
        if sent_at >= self.opened_at:
            self._failures = 0
            self._failed_features.clear()
            self._pause_s = _FIRST_PAUSE_S
        self._served.put(features, None)
        self._feature_failures.pop(features, None)

    def rejected(self, now: float) -> None:
        """It says that a request is at fault. If another backend serves that, call `failed`."""
        self._rejected_at = now
        self._rejections += 1

    def failed(
        self, error: UpstreamError, sent_at: float, now: float, features: Features = PLAIN
    ) -> None:
        if isinstance(error, Busy):
            self._cool_down(error, sent_at, now)
            return
        weight = _WRONG_REJECTION_WEIGHT if isinstance(error, Rejected | Unsupported) else 1
        self.rejects_wrongly |= isinstance(error, Rejected)
        is_for_all = isinstance(error, Unreachable | Blocked | TimedOut) or error.status in _FOR_ALL
        if not is_for_all:
            failures, _ = self._feature_failures.get(features, (0, now))
            self._feature_failures.put(features, (failures + weight, now))
            self.depends_on_features_until = now + max(_FAILING_FOR_S, _MAX_PAUSE_S)
            serves_others = self._served and self.answered_at > now - _SERVES_OTHERS_FOR_S
            if serves_others and features and features not in self._served:
                return
        if sent_at >= self.opened_at:
            self.failed_at = now
            self._failures += weight
            if len(self._failed_features) <= _MAX_SUSPECT_SETS:
                self._failed_features.add(None if is_for_all else features)
            if self._failures >= FAILURES_TO_OPEN or isinstance(error, Unreachable | Blocked):
                self._open(error, now)

    def _open(self, error: UpstreamError, now: float) -> None:
        if isinstance(error, Blocked):
            self._pause_s = _MAX_PAUSE_S
        self._last_failure = error.summary
        self.opened_at, self.was_unreachable = now, isinstance(error, Unreachable)
        self._open_until = now + self._pause_s
        self._pause_s = min(2 * self._pause_s, _MAX_PAUSE_S)
        self._half_open_limit = 1
        self._failures = FAILURES_TO_OPEN

    def _cool_down(self, error: Busy, sent_at: float, now: float) -> None:
        if error.retry_after_s:
            cooldown_s = min(error.retry_after_s, _MAX_RETRY_AFTER_S)
        elif sent_at >= self._cooldown_from:
            cooldown_s = self._cooldown_s
            self._cooldown_s = min(2 * cooldown_s, _MAX_COOLDOWN_S)
        else:
            return
        self._last_failure = error.summary
        self._is_rate_limited = error.status == 429
        self.failed_at = self._cooldown_from = now
        self._cooldown_until = max(self._cooldown_until, now + cooldown_s)
