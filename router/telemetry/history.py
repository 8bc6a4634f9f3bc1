"""The last few minutes of the counters, a second apart, so that rates need no Prometheus."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from time import monotonic

from router.telemetry.counters import Counters

WINDOW_S = 300


@dataclass(frozen=True, slots=True)
class CounterSample:
    """Totals since start-up. A name that is missing reads as zero."""

    at: float
    # By backend.
    output_tokens: Counter[str] = field(default_factory=Counter)
    cost_usd: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    # Prompt tokens by backend: as its answers' usage gave them, and as its engines counted them.
    input_tokens: Counter[str] = field(default_factory=Counter)
    cached_tokens: Counter[str] = field(default_factory=Counter)
    cache_queries: Counter[str] = field(default_factory=Counter)
    cache_hits: Counter[str] = field(default_factory=Counter)
    # By class and result.
    results: Counter[tuple[str, str]] = field(default_factory=Counter)
    # Requests that were turned away before they had a class.
    refused: int = 0
    refused_at_limit: int = 0

    @property
    def missed(self) -> int:
        return sum(count for (_, result), count in self.results.items() if result == "missed")


def take_sample(counters: Counters) -> CounterSample:
    sample = CounterSample(
        monotonic(),
        refused=sum(counters.refused.values()),
        refused_at_limit=counters.refused_at_limit,
    )
    sample.cache_queries.update(counters.engine_caches.queries)
    sample.cache_hits.update(counters.engine_caches.hits)
    for (_, backend), route in counters.routes.items():
        sample.output_tokens[backend] += route.output_tokens
        sample.cost_usd[backend] += route.cost_usd
        sample.input_tokens[backend] += route.input_tokens
        sample.cached_tokens[backend] += route.cached_tokens
    for name, counts in counters.classes.items():
        sample.results.update({(name, result): n for result, n in counts.results.items() if n})
    return sample


class History:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self.samples = deque([take_sample(counters)])
        self.started_at = self.samples[0].at

    def add_sample(self) -> None:
        self.samples.append(sample := take_sample(self._counters))
        while sample.at - self.samples[0].at > WINDOW_S:
            self.samples.popleft()
        self._counters.callers.age(sample.at, WINDOW_S)

    def before(self, at: float) -> CounterSample:
        """The last sample that is no later than this, or else the oldest."""
        return next((it for it in reversed(self.samples) if it.at <= at), self.samples[0])
