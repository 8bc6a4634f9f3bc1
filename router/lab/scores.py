"""What became of each request in a simulated run, and the totals that runs are compared by."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from backends.types import Usage
from router.lab.workload import Arrival
from router.policy.budget import Budget
from router.policy.types import Candidate


@dataclass(slots=True)
class Result:
    """Times run from arrival. A refused request has no backend, and has missed its budget."""

    # Its `at_s` is when it was really sent.
    arrival: Arrival
    budget: Budget
    met: bool = False
    backend: str = ""
    endpoint: str = ""
    reason: str = ""
    predicted: Candidate | None = None
    held_s: float = 0.0
    ttft_s: float | None = None
    latency_s: float | None = None
    usage: Usage | None = None
    # Metered, over all attempts.
    cost_usd: float = 0.0
    # Its part of the hourly prices, as the policy worked it out.
    owned_usd: float = 0.0
    hedged: bool = False
    # Each attempt's endpoint, and its error code if it failed.
    attempts: list[tuple[str, str | None]] = field(default_factory=list)

    @property
    def upstream_refusals(self) -> int:
        return sum(code is not None for _, code in self.attempts)


@dataclass(frozen=True, slots=True)
class Run:
    # In order of arrival.
    results: list[Result]

    @property
    def met_share(self) -> float:
        return sum(result.met for result in self.results) / max(len(self.results), 1)

    @property
    def cost_usd(self) -> float:
        return sum(result.cost_usd for result in self.results)

    @property
    def usd_per_1k(self) -> float:
        return 1000 * self.cost_usd / max(len(self.results), 1)

    @property
    def cached_share(self) -> float:
        """Of the prompt tokens served, whether or not the backend reported it."""
        usages = [result.usage for result in self.results if result.usage]
        cached_tokens = sum(usage.cached_tokens or 0 for usage in usages)
        return cached_tokens / max(sum(usage.input_tokens for usage in usages), 1)

    @property
    def backend_shares(self) -> dict[str, float]:
        counts = Counter(result.backend for result in self.results if result.backend)
        return {backend: served / len(self.results) for backend, served in counts.items()}

    def where(self, keep: Callable[[Result], bool]) -> "Run":
        return Run([result for result in self.results if keep(result)])

    def between(self, start_s: float, end_s: float = float("inf")) -> "Run":
        """The requests that arrived in this period."""
        return self.where(lambda result: start_s <= result.arrival.at_s < end_s)
