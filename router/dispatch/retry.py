"""Whether a request is tried again, when, and where not. No I/O: the simulator uses it too.

A failed request moves on at once to any other endpoint, unless the policy holds it for a second
try on a cheaper one. When none is left it waits, and goes back to one that may have recovered.
`rejections.py` says how a 400 is checked.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from random import Random

from backends.error_replies import stated_context_tokens
from backends.errors import (
    Broken,
    Busy,
    Filtered,
    Rejected,
    TimedOut,
    TooLong,
    Unreachable,
    Unsuited,
    Unsupported,
    UpstreamError,
)
from backends.features import PLAIN, Features
from backends.token_bucket import TokenBucket
from router.config.schema import Retries
from router.dispatch.rejections import FailedAttempt, Rejection
from router.fleet.health import Health
from router.policy.filter import why_rejected
from router.policy.types import Decision, EndpointSpec, Flight, Request

# The endpoints of a request's backends.
Healths = Mapping[EndpointSpec, Health]

_BACKOFF_S, _MAX_BACKOFF_S = 0.1, 1.5
# Requests that wait for the same endpoint come back spread over this range.
_RETURN_JITTER_S = (0.005, 0.025)
# An open breaker's pause is only a guess, so a request waits no longer than this for breakers.
_BREAKER_WAIT_S = 2.0
# With another model to fall back to, or a rejection to pass on, it waits this long in all, and for
# no breaker.
_SHORT_WAIT_S = 1.0
# The longest waits for a second opinion on a rejection that is probably right.
_CHECK_FIRST_TOKEN_S, _CHECK_WHOLE_ANSWER_S = 10.0, 60.0
# The retries that a quiet gateway can always make, how fast they come back, and the most that a
# busy gateway can save up besides.
_RESERVE_RETRIES, _RESERVE_REFILL_PER_S, _MAX_SAVED_RETRIES = 10, 1.0, 90.0


class RetryBudget:
    """A cap on retries across all requests.

    A limit for each request alone would still triple the load on a fleet that is already failing.
    So each request deposits a share of a retry, and each retry withdraws a whole one.
    """

    def __init__(self, jitter: Random) -> None:
        self.jitter = jitter
        self._saved = 0.0
        self._reserve = TokenBucket(_RESERVE_RETRIES, _RESERVE_REFILL_PER_S)

    def deposit(self, share: float) -> None:
        self._saved = min(self._saved + share, _MAX_SAVED_RETRIES)

    def withdraw(self, now: float) -> bool:
        if self._saved >= 1:
            self._saved -= 1
        elif self._reserve.level(now) >= 1:
            self._reserve.take(1, now)
        else:
            return False
        return True


class RetryState:
    """One request's attempts so far, and what they allow next."""

    def __init__(
        self,
        request: Request,
        config: Retries,
        budget: RetryBudget,
        has_fallback: bool = False,
        features: Features = PLAIN,
    ) -> None:
        self.features = features
        self.attempts_left = config.max_attempts if request.constraints.failover else 1
        self.failures: list[FailedAttempt] = []
        self.rejection: Rejection | None = None
        self.has_started = self.is_continuing = False
        self._request = request
        self._budget = budget
        self._attempts_made = 0
        # By endpoint name: why it is not tried again, and from when it may be.
        self._excluded: dict[str, str] = {}
        self._retry_at: dict[str, float] = {}
        self._excluded_backends: dict[str, str] = {}
        self._wait_left_s, self._breaker_wait_left_s = config.max_wait_s, _BREAKER_WAIT_S
        if has_fallback:
            self._shorten_waits()
        self._failing_over = self._over_budget = False
        self._is_new = True

    @property
    def relevant_failure(self) -> FailedAttempt | None:
        """The last failure of a backend that had the features which the request needs."""
        failures = (it for it in self.failures[::-1] if isinstance(it.error, Busy | Broken))
        return next(failures, None)

    @property
    def rejected(self) -> bool:
        return self.rejection is not None and self.rejection.is_final

    @property
    def max_queue_s(self) -> float:
        """A request that is probably bad does not queue for long to have that confirmed."""
        return _SHORT_WAIT_S if self.rejection and not self.rejection.is_doubted else inf

    @property
    def max_silence_s(self) -> float:
        """How long a second opinion on a request that is probably bad may stay silent."""
        if not (self.rejection and self.rejection.is_likely_right):
            return inf
        return _CHECK_FIRST_TOKEN_S if self._request.streamed else _CHECK_WHOLE_ANSWER_S

    def started(self) -> None:
        self.has_started = True
        self._request.retry_at.clear()
        self.attempts_left -= 1
        self._attempts_made += 1

    def capped(self, backend: str, why: str) -> None:
        """A spend cap or a rate stopped the attempt before it was sent, so it does not count."""
        self.attempts_left += 1
        self._attempts_made -= 1
        self._excluded_backends[backend] = why

    def failed(self, flight: Flight, health: Health, error: UpstreamError, now: float) -> None:
        """Call it before the flight is finished."""
        endpoint = flight.endpoint
        if isinstance(error, Busy | Broken) and not self._is_repeat(endpoint, error):
            health.failed(error, flight.sent_at, now, self.features)
        self.failures.append(FailedAttempt(endpoint, error, health, flight.sent_at))
        self._excluded[endpoint.name] = error.summary
        if isinstance(error, Rejected):
            self._note_rejection(flight, self.failures[-1], now)
        elif _is_transient(error):
            backoff_s = _BACKOFF_S * 2**self._attempts_made * self._budget.jitter.uniform(0.5, 1)
            self._retry_at[endpoint.name] = now + min(backoff_s, _MAX_BACKOFF_S)
            # A second try there must leave an attempt for another backend.
            is_first = len(self.failures) == 1 and self.attempts_left > 1
            if is_first and self._request.budget.may_hold and not isinstance(error, Unreachable):
                self._request.retry_at[endpoint.name] = self._retry_at[endpoint.name]
        if isinstance(error, Unreachable) and self._request.constraints.failover:
            self.attempts_left += 1

    def answered(self, now: float) -> list[FailedAttempt]:
        """A backend is serving the request. Returns the rejections that this shows to be wrong."""
        wrong = [it for it in self.failures if _is_doubtful(it.error)]
        for it in wrong:
            self.failures.remove(it)
            it.health.failed(it.error, it.sent_at, now, self.features)
        self.rejection = None
        return wrong

    def wait_after_failure(self, endpoints: Healths, now: float) -> float | None:
        """All attempts have failed. The wait before the next decision, or `None` to give up."""
        if self.rejected or self.attempts_left <= 0:
            return None
        error = self.failures[-1].error if self.failures else None
        # An attempt that reached no server, or that its server turned down, adds no load.
        free = error is None or isinstance(error, Unreachable | Unsuited | Rejected)
        self._failing_over = True
        self._over_budget = not (free or self._budget.withdraw(now))
        if self._over_budget:
            self._request.retry_at.clear()
        if self._over_budget and not self._any_working(endpoints, now):
            # The retries that are ahead of this one may find an endpoint that works.
            return _BACKOFF_S * self._budget.jitter.uniform(1, 2)
        return 0.0

    def wait_after_refusal(self, refusal: Decision, endpoints: Healths, now: float) -> float | None:
        """The policy sent it nowhere. The wait for an endpoint to return, or `None` to give up.

        As the request has nowhere else to go, this shortens the pauses of open breakers.
        """
        if refusal.action not in ("unavailable", "unservable"):
            return None
        unhealthy = {it.endpoint for it in refusal.candidates if it.verdict == "unhealthy"}
        returns = []
        for spec, health in endpoints.items():
            is_away = health.draining or health.asleep or spec.backend in self._excluded_backends
            if not is_away and (spec.name in unhealthy or spec.name in self._retry_at):
                health.shorten_pause()
                wait_s = max(health.back_at, self._retry_at.get(spec.name, now), now) - now
                is_open = health.state(now) == "open"
                if not is_open or wait_s <= self._breaker_wait_left_s:
                    returns.append((wait_s, spec.name, is_open))
        if not returns:
            return None

        wait_s, name, is_open = min(returns, key=lambda entry: entry[0])
        wait_s += self._budget.jitter.uniform(*_RETURN_JITTER_S)
        budget = self._request.budget
        limit_s = budget.ttft_s or budget.latency_s
        too_late = limit_s is not None and now + wait_s > self._request.arrived_at + limit_s
        if wait_s > self._wait_left_s or (too_late and budget.on_miss == "reject"):
            return None
        self._wait_left_s -= wait_s
        if is_open:
            self._breaker_wait_left_s -= wait_s
        self._retry_at.pop(name, None)
        self._excluded.pop(name, None)
        return wait_s

    def update_exclusions(self, endpoints: Healths, now: float) -> dict[str, str]:
        """Call it before each decision. Returns the endpoints to avoid, and why."""
        if self._is_new:
            self._is_new = False
            for spec, health in endpoints.items():
                health.end_pause_for(self.features, now)
                if health.fails_for(self.features, now):
                    self._keep_for_last(spec, "has been failing requests like this one", now)
        if self._failing_over:
            self._failing_over = False
            self._exclude_short_contexts(endpoints)
            if self._over_budget:
                self._exclude_failing(endpoints, now)
            self._put_suspects_last(endpoints, now)
        backends = self._excluded_backends
        whole = {it.name: backends[it.backend] for it in endpoints if it.backend in backends}
        return whole | self._excluded

    def _note_rejection(self, flight: Flight, failure: FailedAttempt, now: float) -> None:
        request, error = self._request, failure.error
        failure.health.rejected(now)
        # A backend's replicas are set up alike, so another backend's opinion is worth more.
        if self._has_other_backend(failure.endpoint) and not failure.health.may_reject_all:
            self._excluded_backends[failure.endpoint.backend] = error.summary
        request.budget = replace(request.budget, may_hold=False)
        rejections = sum(isinstance(it.error, Rejected) for it in self.failures)
        if not self.rejection or self.rejection.gives_way_to(failure):
            self.rejection = Rejection(failure)
        if not self.rejection.is_doubted:
            self._shorten_waits()
        # A continuation is the gateway's own request, and the caller is watching it stall.
        is_final = isinstance(error, Filtered) or rejections > 1 or self.is_continuing
        # If only a hedge was rejected, the first attempt may still answer.
        self.rejection.is_final = is_final and not (flight.hedge and len(request.flights) > 1)

    def _has_other_backend(self, tried: EndpointSpec) -> bool:
        request = self._request
        only, ignore = request.constraints.only, request.constraints.ignore
        others = set(request.backends).difference([tried.backend], request.ruled_out, ignore)
        return bool(others if only is None else others & only)

    def _shorten_waits(self) -> None:
        self._wait_left_s, self._breaker_wait_left_s = min(self._wait_left_s, _SHORT_WAIT_S), 0.0

    def _is_repeat(self, endpoint: EndpointSpec, error: UpstreamError) -> bool:
        """One request that breaks a server each time must not open its breaker alone."""
        return not isinstance(error, Busy | Unreachable) and any(
            it.endpoint.name == endpoint.name and it.error.code == error.code
            for it in self.failures
        )

    def _any_working(self, endpoints: Healths, now: float) -> bool:
        return any(
            health.is_working(now)
            and not (spec.name in self._excluded or spec.backend in self._excluded_backends)
            and not why_rejected(self._request, spec, health, now)
            for spec, health in endpoints.items()
        )

    def _exclude_short_contexts(self, endpoints: Healths) -> None:
        most_needed = self._request.prompt_tokens_max + (self._request.max_tokens or 0)
        for tried, error, *_ in self.failures:
            if isinstance(error, TooLong):
                self._excluded_backends[tried.backend] = error.summary
                # The error outranks the model list, which can state more than the server takes.
                listed = min(tried.context_tokens or 0, most_needed)
                too_few = stated_context_tokens(error.detail) or listed
                for spec in endpoints:
                    if 0 < (spec.context_tokens or 0) <= too_few:
                        self._excluded[spec.name] = error.summary

    def _exclude_failing(self, endpoints: Healths, now: float) -> None:
        for spec, health in endpoints.items():
            if health.is_failing(now):
                self._retry_at.pop(spec.name, None)
                self._excluded[spec.name] = "is failing, and the retry budget is spent"

    def _put_suspects_last(self, endpoints: Healths, now: float) -> None:
        """The last attempt, or the one that checks a rejection, goes where an answer is likely."""
        failed = [failure.endpoint.backend for failure in self.failures]
        rejected = {it.endpoint.backend for it in self.failures if isinstance(it.error, Rejected)}
        for spec, health in endpoints.items():
            # One backend's endpoints tend to fail alike.
            failing = health.is_failing(now) or failed.count(spec.backend) > 1
            rejecting = spec.backend in rejected or (rejected and health.is_rejecting(now))
            if rejecting or (failing and self.attempts_left == 1):
                self._keep_for_last(spec, "is kept for last, as it is likely to fail", now)

    def _keep_for_last(self, spec: EndpointSpec, why: str, now: float) -> None:
        if spec.name not in self._excluded:
            self._excluded[spec.name], self._retry_at[spec.name] = why, now


def _is_doubtful(error: UpstreamError) -> bool:
    """Backends may differ on what content they allow, with neither at fault."""
    return isinstance(error, Rejected | Unsupported) and not isinstance(error, Filtered)


def _is_transient(error: UpstreamError) -> bool:
    """Whether the same endpoint could do better a moment later."""
    if isinstance(error, Busy):
        return True
    lasting = isinstance(error, TimedOut | TooLong) or error.code == "reply_too_large"
    return not lasting and (error.status or 500) >= 500
