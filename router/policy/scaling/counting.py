"""What one request counts for on the hourly backends that could serve it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import inf

from router.policy import tuning
from router.policy.filter import why_rejected
from router.policy.model.endpoint import EndpointModel
from router.policy.scaling.advisor import Advisor
from router.policy.scaling.period import Period, load_limit
from router.policy.score import Option, Ranking
from router.policy.types import Request


@dataclass(slots=True, eq=False)
class HourlyBackend:
    advisor: Advisor
    # The current period: this gateway's traffic, and that of the others.
    own: Period = field(default_factory=Period)
    peers: Period = field(default_factory=Period)
    # One of its endpoints, kept so that its speeds are known when it has been scaled to zero.
    last_endpoint: EndpointModel | None = None
    replicas: int = 0


@dataclass(slots=True, eq=False)
class RequestPart:
    """A request's part on one backend. It is stuck if it has no `spill_usd`: nowhere to spill."""

    backend: HourlyBackend
    # How many requests it stands for.
    weight: float
    limit_index: int
    # Both as if its conversation had always been there.
    uncached_tokens: float
    engine_s: float
    spill_usd: float
    _is_queued: bool = False
    _is_lost: bool = False

    def count(self, request: Request, sample_weight: float) -> None:
        self.weight *= sample_weight
        period, name = self.backend.own, request.budget.class_name
        period.engine_s[self.limit_index] += self.weight * self.engine_s
        period.usd[self.limit_index] += self.weight * self.spill_usd
        allowed = self.weight * (1 - request.budget.target)
        period.allowed_misses[name] = period.allowed_misses.get(name, 0.0) + allowed
        if not self.spill_usd:
            period.stuck[self.limit_index] += self.weight
            period.stuck_classes.add(name)

    def note(self, is_queued: bool, chosen: Option | None) -> None:
        """The request has been decided, or has ended."""
        if self._is_lost:
            return
        period, growth = self.backend.own, self.weight * (is_queued - self._is_queued)
        self._is_queued = is_queued
        period.queued_usd += growth * self.spill_usd
        period.queued_stuck += 0 if self.spill_usd else growth
        if self.spill_usd and chosen and _is_spill(chosen):
            self._is_lost = True
            period.spilled_usd += self.weight * self.spill_usd
            period.paid_usd += self.weight * chosen.cost_usd
        elif chosen and (forecast := chosen.forecast).uncached_tokens > self.uncached_tokens:
            recomputed_share = 1 - self.uncached_tokens / forecast.uncached_tokens
            period.recompute_s += self.weight * recomputed_share * forecast.prefill_s

    def miss(self) -> None:
        if not (self.spill_usd or self._is_lost):
            self._is_lost = True
            self.backend.own.missed += self.weight


def parts_of(
    request: Request,
    ranking: Ranking,
    chosen: Option | None,
    backends: Mapping[str, HourlyBackend],
    endpoints: Mapping[str, EndpointModel],
    now: float,
) -> Iterator[RequestPart]:
    """None on a backend where no further replica would take it."""
    cached = _cached_if_resident(request, ranking)
    uncached = request.input_tokens - cached
    for backend, options, share in _candidates(request, ranking, chosen, backends, now):
        endpoint = options[0].endpoint if options else backend.last_endpoint
        is_served = chosen in options
        if not endpoint or (chosen and not is_served and any(map(_is_idle, options))):
            continue
        spill_usd = _spill_usd(request, ranking, endpoint, endpoints, cached)
        index = load_limit(request, endpoint.speed, uncached, can_spill=bool(spill_usd))
        if index is None and is_served:
            index = 0  # The policy took the risk, so it is load, and the first that would spill.
        if index is not None:
            engine_s = endpoint.engine_time.predict_s(request, uncached)
            yield RequestPart(backend, share, index, uncached, engine_s, spill_usd)


def _candidates(
    request: Request,
    ranking: Ranking,
    chosen: Option | None,
    backends: Mapping[str, HourlyBackend],
    now: float,
) -> list[tuple[HourlyBackend, list[Option], float]]:
    """The backend that got the request, or else all that could have, each by its size."""
    found = []
    for name, backend in backends.items():
        options = [it for it in ranking.options if it.endpoint.spec.backend == name]
        if chosen in options:
            return [(backend, options, 1.0)]
        if options or _could_serve_if_up(request, backend, now):
            found.append((backend, options))
    if chosen and (request.constraints.overrides_price or not _is_spill(chosen)):
        return []
    total = sum(len(options) or 1 for _, options in found)
    return [(backend, options, (len(options) or 1) / total) for backend, options in found]


def _spill_usd(
    request: Request,
    ranking: Ranking,
    endpoint: EndpointModel,
    endpoints: Mapping[str, EndpointModel],
    cached: float,
) -> float:
    """What the next dearer backend that has room would charge, or 0 if there is none."""
    specs = [it.endpoint.spec for it in ranking.options if not it.blocked]
    specs += [endpoints[it.endpoint].spec for it in ranking.unscored]
    sizes = request.input_tokens, request.output_tokens * request.choices, cached
    own_usd = endpoint.spec.price.cost_usd(*sizes)
    extras = (price.cost_usd(*sizes) - own_usd for price in {it.price for it in specs})
    return min((usd for usd in extras if usd > 0), default=0.0)


def _cached_if_resident(request: Request, ranking: Ranking) -> float:
    """Its cached tokens, had its conversation always been where this request goes."""
    repeated_share = request.last_prompt_bytes / max(request.prompt_bytes, 1)
    repeated = request.input_tokens * min(repeated_share, tuning.MAX_CACHED_SHARE)
    return max([repeated, *(it.forecast.cache.seen_tokens for it in ranking.options)])


def _is_spill(option: Option) -> bool:
    return bool(option.cost_usd) and not option.endpoint.spec.price.hourly


def _is_idle(option: Option) -> bool:
    return option.forecast.sequences <= 1 and not (option.blocked or option.eviction)


def _could_serve_if_up(request: Request, backend: HourlyBackend, now: float) -> bool:
    if backend.replicas or not (endpoint := backend.last_endpoint):
        return False
    verdict, _ = why_rejected(request, endpoint.spec, endpoint.health, now) or ("unhealthy", "")
    return verdict == "unhealthy" and request.input_tokens < (endpoint.spec.context_tokens or inf)
