"""Runs the serving policy on a fleet, once. What the fleet is paid does not enter into a run, so
one run serves every set of prices."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from random import Random

from backends.sim.engine import EngineProfile
from backends.sim.fleet import SimBackend
from backends.sim.hosted import HostedProfile
from backends.types import Price
from router.lab import virtual
from router.lab.plan.demand import Demand, engine_seconds
from router.lab.plan.offers import Offer, Offers
from router.lab.scores import Run
from router.lab.workload import Workload
from router.policy.policy import Policy
from router.policy.types import Request, Settings

# Each option in a fleet with its replicas in one cell, in order of name.
Mix = tuple[tuple[str, int], ...]


@dataclass(slots=True)
class Served:
    """What one option served, as means over all requests."""

    share: float = 0.0
    input_tokens: float = 0.0
    cached_tokens: float = 0.0
    output_tokens: float = 0.0
    engine_s: float = 0.0

    @property
    def tokens(self) -> float:
        return self.input_tokens + self.output_tokens

    def cost_usd(self, price: Price) -> float:
        return price.cost_usd(self.input_tokens, self.output_tokens, self.cached_tokens)


@dataclass(frozen=True, slots=True)
class Trial:
    met_share: float
    served: dict[str, Served]
    # What was billed over the price of what was served. Hedges that lost raise it.
    overage: float
    # Whether it ran on the whole of the traffic, or on the sample.
    whole: bool
    # It was stopped once it had missed too many budgets. Its figures are of the part that ran.
    cut_short: bool

    def metered_usd(self, offers: Offers) -> float:
        """For one request."""
        listed = (served.cost_usd(offers[name].token_price) for name, served in self.served.items())
        return self.overage * sum(listed)


class Trials:
    """`on_progress` is told how many more requests have been simulated, and on which fleet."""

    def __init__(
        self,
        demand: Demand,
        seed: int = 0,
        on_progress: Callable[[int, Mix], None] = lambda requests, mix: None,
        settings: Settings | None = None,
    ) -> None:
        self.demand = demand
        self.runs = 0
        self._seed = seed
        self._settings = settings or Settings()
        self._on_progress = on_progress
        self._trials: dict[Hashable, Trial] = {}
        # How the whole differed from the sample: in the share met, and as a ratio of spend.
        self._biases: dict[Mix, tuple[float, float]] = {}

    def get(self, mix: Mix, offers: Offers, min_met_share: float = 0.0) -> Trial:
        """The best that is known of this fleet, after a run on the sample if nothing is.

        The run stops when it can no longer meet `min_met_share` of the budgets.
        """
        key = _key(mix, offers)
        if key not in self._trials:
            # For the same fleet at other speeds, assume that the sample has the same bias.
            met_bias, spend_bias = self._biases.get(mix, (0.0, 1.0))
            trial = self.run(mix, offers, self.demand.sample, min_met_share - met_bias)
            self._trials[key] = replace(
                trial,
                met_share=min(trial.met_share + met_bias, 1.0),
                overage=trial.overage * spend_bias,
            )
        return self._trials[key]

    def confirm(self, mix: Mix, offers: Offers, min_met_share: float = 0.0) -> None:
        """Run the fleet on the whole of the traffic."""
        sampled = self.get(mix, offers)
        whole = self._trials[_key(mix, offers)] = self.run(
            mix, offers, self.demand.whole, min_met_share
        )
        if sampled.whole or sampled.cut_short:
            return
        sampled_usd = sampled.metered_usd(offers)
        spend_bias = min(whole.metered_usd(offers) / sampled_usd, 2.0) if sampled_usd else 1.0
        self._biases[mix] = (whole.met_share - sampled.met_share, spend_bias)

    def run(
        self, mix: Mix, offers: Offers, workload: Workload, min_met_share: float = 0.0
    ) -> Trial:
        """One run, which is not remembered."""
        fleet = [self._backend(offers[name], count, len(workload)) for name, count in mix]
        policy = _CountingPolicy(self._settings, Random(self._seed))
        reported = 0

        def progress(arrived: int) -> bool:
            nonlocal reported
            self._on_progress(arrived - reported, mix)
            reported = arrived
            return policy.misses > (1 - min_met_share) * len(workload) + 1e-6

        run = virtual.run(policy, workload, fleet, self._seed, progress=progress)
        self.runs += 1
        served = _served(run, fleet)
        listed_usd = len(run.results) * sum(served[b.name].cost_usd(b.price) for b in fleet)
        overage = run.cost_usd / listed_usd if listed_usd else 1.0
        whole = workload is self.demand.whole
        borrowed = sum(self._over_quota(served[name], offers[name]) for name, _ in mix)
        met_share = max(run.met_share - borrowed, 0.0)
        return Trial(met_share, served, overage, whole, len(run.results) < len(workload))

    def _over_quota(self, served: Served, offer: Offer) -> float:
        """The share of requests that got through only because a run starts with a full quota."""
        if not isinstance(offer.profile, HostedProfile):
            return 0.0
        used = max(
            60 * self.demand.rate * served.tokens / offer.profile.tokens_per_minute,
            60 * self.demand.rate * served.share / offer.profile.requests_per_minute,
        )
        return served.share * (1 - 1 / max(used, 1))

    def _backend(self, offer: Offer, replicas: int, requests: int) -> SimBackend:
        demand, profile = self.demand, offer.profile
        if isinstance(profile, HostedProfile):
            # A run is one cell, for part of a day, and gets that share of each quota.
            days = requests / (demand.rate * 3600 * demand.hours_a_day)
            profile = replace(
                profile,
                tokens_per_minute=max(profile.tokens_per_minute // demand.cells, 1),
                requests_per_minute=max(profile.requests_per_minute // demand.cells, 1),
                requests_per_day=max(round(profile.requests_per_day * days), 1),
            )
        return replace(offer.backend(replicas), profile=profile)


class _CountingPolicy(Policy):
    misses = 0

    def close(self, request: Request, met: bool | None) -> None:
        self.misses += not met
        super().close(request, met)


def _key(mix: Mix, offers: Offers) -> Hashable:
    # With several metered options, their prices affect routing.
    prices = [offers[name].token_price for name, _ in mix if offers[name].metered]
    return mix, *(offers[name].profile for name, _ in mix), *(prices if len(prices) > 1 else ())


def _served(run: Run, fleet: list[SimBackend]) -> dict[str, Served]:
    totals = {backend.name: Served() for backend in fleet}
    profiles = {backend.name: backend.profile for backend in fleet}
    weight = 1 / len(run.results)
    for result in run.results:
        if usage := result.usage:
            served, cached = totals[result.backend], usage.cached_tokens or 0
            served.share += weight
            served.input_tokens += weight * usage.input_tokens
            served.cached_tokens += weight * cached
            served.output_tokens += weight * usage.output_tokens
            if isinstance(profile := profiles[result.backend], EngineProfile):
                work_s = engine_seconds(profile, usage.input_tokens, cached, usage.output_tokens)
                served.engine_s += weight * work_s
    return totals
