"""Running totals as plain numbers, read only by a scrape or the admin API.

One loop does all the counting, so nothing needs a lock. With prometheus-client's own metric
objects, a request's labels, locks and bucket scans would cost several times as much.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import get_args

from backends.types import Price
from router.record import AttemptRecord, RequestRecord, Result, backend_of
from router.telemetry.callers import Callers
from router.telemetry.engine_caches import EngineCaches

# The `backend` of a request that was sent nowhere.
NO_BACKEND = "none"

_WAIT_S = (
    *(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 0.8),
    *(1, 1.5, 2, 3, 5, 7.5, 10, 15, 30, 60),
)
_DURATION_S = (*_WAIT_S[1:], 120, 300, 600)
_TPOT_S = (
    *(0.0005, 0.001, 0.0015, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.03),
    *(0.04, 0.05, 0.06, 0.08, 0.1, 0.125, 0.15, 0.2, 0.3, 0.5, 1),
)
_TOKENS_PER_S = (1, 5, 10, 15, 20, 30, 40, 50, 75, 100, 150, 200, 300, 400, 500, 750, 1000, 2000)
_RATIOS = (0.1, 0.25, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4, 10)
_HELD_S = (0, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_OVERHEAD_S = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005),
    *(0.01, 0.025, 0.05, 0.1, 0.25, 1, 5),
)

RESULTS: tuple[Result, ...] = get_args(Result)
_SEND_REASONS = (
    *("cheapest", "waited", "spill", "best_chance"),
    *("preferred", "probe", "hedge", "policy_error"),
)
# Of a request that was sent nowhere: it was refused, or its caller left while it waited.
_UNSENT_REASONS = (
    *("overloaded", "no_quota", "unreachable", "unavailable", "unservable"),
    *("held", "queued"),
)
_MOVE_REASONS = (
    *("evicted", "removed", "dearer", "not_preferred", "too_slow", "too_risky"),
    *("would_delay_others", "would_evict_others", "over_share", "busy", "full", "no_quota"),
    *("too_long", "over_max_cost", "ruled_out", "unhealthy", "down"),
)
# Limits label cardinality: a content filter's error code is whatever the upstream sends.
_MAX_CODES = 32
# A route has about 200 series. With more routes than this, each gets them at its first use.
_MAX_UNUSED_ROUTES = 50
# An answer whose tokens all arrived within this time counts as a single chunk.
_SINGLE_CHUNK_S = 0.001


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


def _counts(*names: str) -> defaultdict[str, int]:
    """Named counts that start at zero, since `rate()` cannot see a series' first step."""
    return defaultdict(int, dict.fromkeys(names, 0))


def count_code(counts: defaultdict[str, int], code: str) -> None:
    counts[code if code in counts or len(counts) < _MAX_CODES else "other"] += 1


class RouteCounters:
    """One model on one backend."""

    def __init__(self, reasons: tuple[str, ...]) -> None:
        self.requests = _counts(*RESULTS)
        self.decisions = _counts(*reasons)
        self.attempts = _counts("completed", "failed", "cancelled")
        self.errors = _counts("backend_failed")
        self.hedges = _counts("won", "lost")
        self.failovers = _counts("failover", "continuation")
        # Conversations that left this backend's endpoints.
        self.moves = _counts(*_MOVE_REASONS)
        self.in_flight = 0
        self.input_tokens = 0
        self.cached_tokens = 0
        self.cost_usd = 0.0
        self.hedge_cost_usd = 0.0
        self.fastest_cost_usd = 0.0
        self.ttft = Histogram(_WAIT_S)
        self.tpot = Histogram(_TPOT_S)
        self.duration = Histogram(_DURATION_S)
        self.token_rate = Histogram(_TOKENS_PER_S)
        self.prediction = {"ttft": Histogram(_RATIOS), "latency": Histogram(_RATIOS)}
        self._output_tokens = 0
        self._output_shown = 0

    def count_output(self, tokens: int) -> None:
        self._output_tokens += tokens

    @property
    def output_tokens(self) -> int:
        """Never decreases, though the final usage can correct a stream's count downward."""
        self._output_shown = max(self._output_shown, self._output_tokens)
        return self._output_shown

    def attempt_ended(self, attempt: AttemptRecord) -> None:
        self.in_flight -= 1
        self.attempts[attempt.status] += 1
        self.cost_usd += attempt.cost_usd
        if attempt.delivered:
            self._output_tokens += attempt.output_tokens - attempt.deltas
        if attempt.error_code:
            count_code(self.errors, attempt.error_code)
        if attempt.role == "hedge":
            self.hedges["won" if attempt.delivered else "lost"] += 1
            self.hedge_cost_usd += attempt.cost_usd
        elif attempt.role != "first":
            self.failovers[attempt.role] += 1

    def answered(self, record: RequestRecord, attempt: AttemptRecord) -> None:
        latency_s, ttft_s, chosen = record.latency_s, record.ttft_s, attempt.chosen
        if ttft_s is not None:
            self.ttft.observe(ttft_s)
            if chosen.ttft_s:
                self.prediction["ttft"].observe(ttft_s / chosen.ttft_s)
        if attempt.throttled:
            return
        self.duration.observe(latency_s)
        if chosen.latency_s:
            self.prediction["latency"].observe(latency_s / chosen.latency_s)
        if (tpot_s := record.tpot_s) is not None:
            self.tpot.observe(max(tpot_s, 0.0))
        if rate := tokens_per_s(record, attempt):
            self.token_rate.observe(rate)


def tokens_per_s(record: RequestRecord, attempt: AttemptRecord) -> float | None:
    """The rate after the first token. An answer in a single chunk is timed from dispatch."""
    ttft_s, tokens = record.ttft_s, record.output_tokens
    if ttft_s is not None and tokens > 1 and record.latency_s - ttft_s > _SINGLE_CHUNK_S:
        return (tokens - 1) / (record.latency_s - ttft_s)
    taken_s = record.latency_s - attempt.sent_s
    return tokens / taken_s if tokens and taken_s > 0 else None


class ClassCounters:
    def __init__(self) -> None:
        self.results = _counts(*RESULTS)
        self.held = Histogram(_HELD_S)


class _CountersByRoute(dict[tuple[str, str], RouteCounters]):
    def __missing__(self, key: tuple[str, str]) -> RouteCounters:
        route = self[key] = RouteCounters(
            _UNSENT_REASONS if key[1] == NO_BACKEND else _SEND_REASONS
        )
        return route


class Counters:
    def __init__(self) -> None:
        self.routes = _CountersByRoute()
        self.expected_routes: list[tuple[str, str]] = []
        self.classes: defaultdict[str, ClassCounters] = defaultdict(ClassCounters)
        # By the model that was asked for, and the one that took its place.
        self.fallbacks: defaultdict[tuple[str, str], int] = defaultdict(int)
        self.callers = Callers()
        self.engine_caches = EngineCaches()
        self.refused = _counts("invalid_request", "invalid_api_key", "overloaded")
        # Those of them that were sound, but met a limit on open requests, or a shutdown.
        self.refused_at_limit = 0
        self.reloads = _counts("ok", "failed")
        self.last_reload_ok = True
        self.policy_errors = 0
        self.gateway_delay = Histogram(_OVERHEAD_S)
        self.loop_lag = Histogram(_OVERHEAD_S)

    @property
    def saved_usd(self) -> float:
        return sum(route.fastest_cost_usd - route.cost_usd for route in self.routes.values())

    def expect(self, routes: Iterable[tuple[str, str]], classes: Iterable[str]) -> None:
        """Create their counters, so that their series exist before the first request."""
        routes = list(routes)
        self.expected_routes = [*routes, *((model, NO_BACKEND) for model, _ in routes)]
        for route in self.expected_routes if len(routes) <= _MAX_UNUSED_ROUTES else ():
            self.routes[route]
        for name in classes:
            self.classes[name]

    def request_ended(self, record: RequestRecord, prices: Mapping[str, Price]) -> None:
        route = self.routes[record.model, record.backend or NO_BACKEND]
        route.requests[record.result] += 1
        route.input_tokens += record.input_tokens
        route.cached_tokens += record.cached_tokens
        budget_class = self.classes[record.budget.class_name]
        budget_class.results[record.result] += 1
        budget_class.held.observe(record.held_s)
        self.callers.request_ended(record)
        if record.attempts:
            self.gateway_delay.observe(record.gateway_delay_s)
        elif record.reason:
            route.decisions[record.reason] += 1
        if record.fallback_from:
            self.fallbacks[record.fallback_from, record.model] += 1
        if move := record.moved_from:
            self.routes[record.model, backend_of(move.endpoint)].moves[move.why] += 1
        if attempt := record.first_delivered:
            route.fastest_cost_usd += record.fastest_cost_usd(attempt, prices)
            # Skip an answer that another backend continued, and tokenizing, which has no input
            # tokens. Their times do not describe this backend.
            if attempt.status == "completed" and not record.error_code and record.input_tokens:
                route.answered(record, attempt)
