"""Count requests towards the hourly backends that could serve them, and keep the advice current.

Replicas of the gateway tell each other their latest period, so each sees all the traffic. They all
give the advice of one of them, so that they never disagree.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from random import Random
from typing import Any

import msgspec

from router.policy import tuning
from router.policy.filter import why_rejected
from router.policy.model.endpoint import EndpointModel
from router.policy.scaling.advisor import Advice, Advisor, Scale
from router.policy.scaling.period import Period, load_limit
from router.policy.score import Option, Ranking
from router.policy.types import Decision, Request


class _BackendReport(msgspec.Struct):
    period: Period
    advice: Advice | None


class _ScalingReport(msgspec.Struct):
    # It counts the periods. A report is repeated until the next one ends.
    number: int
    # The lowest leads: one that has measured a whole window, and then by lot.
    rank: tuple[bool, float]
    backends: dict[str, _BackendReport]


@dataclass(slots=True, eq=False)
class _HourlyBackend:
    advisor: Advisor
    own: Period = field(default_factory=Period)
    peers: Period = field(default_factory=Period)
    # One of its endpoints, kept so that its speeds are known when it has been scaled to zero.
    last_endpoint: EndpointModel | None = None
    replicas: int = 0


class Scaling:
    def __init__(self, endpoints: Mapping[str, EndpointModel], rng: Random) -> None:
        self._endpoints, self._rng = endpoints, rng
        self._backends: dict[str, _HourlyBackend] = {}
        self._period_ends_at = -inf
        self._report = _ScalingReport(0, (True, rng.random()), {})
        self._exported: dict[str, Any] = {}
        self._peers: dict[str, _ScalingReport] = {}
        # Under heavy traffic only a sample is counted, each for `_weight` requests.
        self._requests, self._weight = 0, 1.0
        # The open requests that are counted, or passed over. With each that has nowhere to spill
        # and has not missed yet: its backends, and what it counts for on them.
        self._seen: dict[Request, list[tuple[_HourlyBackend, float]]] = {}

    def configure(self, scales: Mapping[str, Scale]) -> None:
        known = self._backends
        self._backends = {
            name: known.get(name) or _HourlyBackend(Advisor(scale))
            for name, scale in scales.items()
        }
        for name, scale in scales.items():
            self._backends[name].advisor.scale = scale

    def advice(self, now: float) -> dict[str, Advice]:
        self._catch_up(now)
        self._count_replicas(now)
        return {
            name: backend.advisor.advice or backend.advisor.measuring(backend.replicas)
            for name, backend in self._backends.items()
        }

    def note_decision(
        self, decision: Decision, ranking: Ranking, chosen: Option | None, now: float
    ) -> None:
        request = decision.request
        if not (self._backends and request.runs_model):
            return
        self._catch_up(now)
        # One that could spill is counted once it is known whether it does.
        if request not in self._seen and not (decision.reason == "held" and ranking.has_choice):
            self._requests += 1
            is_sampled = self._rng.random() * self._weight < 1
            self._seen[request] = self._count(request, ranking, chosen, now) if is_sampled else []
        if request.late or decision.action not in ("send", "hold"):
            self._miss(request)

    def close(self, request: Request, met: bool | None) -> None:
        if met is False:
            self._miss(request)
        self._seen.pop(request, None)

    def export(self, now: float) -> dict[str, Any]:
        self._catch_up(now)
        return self._exported

    def merge(self, peers: Mapping[str, Any], now: float) -> None:
        """Take the other replicas' latest exports. A release that has none is passed over."""
        self._catch_up(now)
        known, self._peers = self._peers, {}
        for peer, export in peers.items():
            number = export.get("number") if isinstance(export, dict) else None
            if peer in known and number == known[peer].number:
                self._peers[peer] = known[peer]
                continue
            try:
                report = self._peers[peer] = msgspec.convert(export, _ScalingReport)
            except msgspec.ValidationError:
                continue
            for name in report.backends.keys() & self._backends.keys():
                self._backends[name].peers.add(report.backends[name].period)
            if report is self._leader_among(known | self._peers):
                self._follow(report, now)

    def _count(
        self, request: Request, ranking: Ranking, chosen: Option | None, now: float
    ) -> list[tuple[_HourlyBackend, float]]:
        """Add the request to this period. Returns the backends on which it cannot spill."""
        stuck_on = []
        cached = _cached_if_resident(request, ranking)
        for backend, options, share in self._hourly_options(request, ranking, chosen, now):
            endpoint = options[0].endpoint if options else backend.last_endpoint
            assert endpoint
            weight, period, budget = share * self._weight, backend.own, request.budget
            spill_usd = self._spill_usd(request, ranking, endpoint, cached)
            has_spilled = bool(spill_usd and chosen and chosen not in options)
            if has_spilled and any(_is_idle(option) for option in options):
                continue  # A further replica would be no more use to it.
            uncached = request.input_tokens - cached
            limit = load_limit(request, endpoint.speed, uncached)
            if limit is None and not (chosen and chosen in options and spill_usd):
                continue
            limit = limit or 0
            period.engine_s[limit] += weight * endpoint.engine_time.predict_s(request, uncached)
            period.usd[limit] += weight * spill_usd
            allowed = period.allowed_misses.get(budget.class_name, 0.0)
            period.allowed_misses[budget.class_name] = allowed + weight * (1 - budget.target)
            if has_spilled and chosen:
                period.spilled_usd += weight * spill_usd
                period.paid_usd += weight * chosen.cost_usd
            elif not spill_usd:
                period.stuck[limit] += weight
                period.stuck_classes.add(budget.class_name)
                stuck_on.append((backend, weight))
        return stuck_on

    def _hourly_options(
        self, request: Request, ranking: Ranking, chosen: Option | None, now: float
    ) -> list[tuple[_HourlyBackend, list[Option], float]]:
        """The one that got the request, or else all that could have, each by its part of them."""
        found = []
        for name in request.backends:
            if not (backend := self._backends.get(name)):
                continue
            options = [it for it in ranking.options if it.endpoint.spec.backend == name]
            if chosen in options:
                return [(backend, options, 1.0)]
            if options or _could_serve_if_up(request, backend, now):
                found.append((backend, options))
        if chosen and (request.constraints.overrides_price or not chosen.cost_usd):
            return []
        endpoints = sum(len(options) or 1 for _, options in found)
        return [(backend, options, (len(options) or 1) / endpoints) for backend, options in found]

    def _spill_usd(
        self, request: Request, ranking: Ranking, endpoint: EndpointModel, cached: float
    ) -> float:
        """What the next dearer backend that has room would charge, or 0 if there is none."""
        specs = [it.endpoint.spec for it in ranking.options if not it.blocked]
        specs += [self._endpoints[it.endpoint].spec for it in ranking.unscored]
        sizes = request.input_tokens, request.output_tokens * request.choices, cached
        own_usd = endpoint.spec.price.cost_usd(*sizes)
        extras = (price.cost_usd(*sizes) - own_usd for price in {it.price for it in specs})
        return min((usd for usd in extras if usd > 0), default=0.0)

    def _miss(self, request: Request) -> None:
        stuck_on = self._seen.get(request, [])
        while stuck_on:
            backend, weight = stuck_on.pop()
            backend.own.missed += weight

    def _catch_up(self, now: float) -> None:
        """End the periods that are over. Nothing but a call moves this clock."""
        if now < self._period_ends_at:
            return
        period_s = tuning.SCALING_PERIOD_S
        if self._period_ends_at == -inf:
            self._period_ends_at = now + period_s
            return
        self._count_replicas(now)
        self._weight, self._requests = max(self._requests / tuning.SAMPLED_REQUESTS, 1.0), 0
        ended_at, latest = max(self._period_ends_at, now - tuning.SCALING_WINDOW_S), {}
        while ended_at <= now:
            for name, backend in self._backends.items():
                backend.peers.add(backend.own)
                backend.advisor.add(backend.peers, backend.replicas, ended_at)
                latest[name], backend.own, backend.peers = backend.own, Period(), Period()
            ended_at += period_s
        self._period_ends_at = ended_at
        self._advise(latest, now)

    def _advise(self, latest: Mapping[str, Period], now: float) -> None:
        advisors = {name: backend.advisor for name, backend in self._backends.items()}
        report = self._report
        # A follower works it out too, so that its fit is ready when it has to lead.
        for advisor in advisors.values():
            advisor.advise(now)
        report.number += 1
        report.rank = not any(it.has_full_window for it in advisors.values()), report.rank[1]
        if (leader := self._leader_among(self._peers)) is not report:
            self._follow(leader, now)
        report.backends = {
            name: _BackendReport(latest[name], advisor.advice) for name, advisor in advisors.items()
        }
        self._exported = msgspec.to_builtins(report)

    def _leader_among(self, peers: Mapping[str, _ScalingReport]) -> _ScalingReport:
        return min([self._report, *peers.values()], key=lambda report: report.rank)

    def _follow(self, leader: _ScalingReport, now: float) -> None:
        for name in leader.backends.keys() & self._backends.keys():
            if advice := leader.backends[name].advice:
                self._backends[name].advisor.follow(advice, now)

    def _count_replicas(self, now: float) -> None:
        for backend in self._backends.values():
            backend.replicas = 0
        for endpoint in self._endpoints.values():
            if hourly := self._backends.get(endpoint.spec.backend):
                # One that is on trial after failures may be a dead address.
                limit = endpoint.health.limit(now)
                hourly.replicas += limit is None or (limit > 0 and endpoint.has_gauges(now))
                hourly.last_endpoint, hourly.advisor.has_seen_replica = endpoint, True


def _cached_if_resident(request: Request, ranking: Ranking) -> float:
    """Its cached tokens, had its conversation always been where this request goes."""
    repeated_share = request.last_prompt_bytes / max(request.prompt_bytes, 1)
    repeated = request.input_tokens * min(repeated_share, tuning.MAX_CACHED_SHARE)
    return max([repeated, *(it.forecast.cache.seen_tokens for it in ranking.options)])


def _is_idle(option: Option) -> bool:
    return option.forecast.sequences <= 1 and not (option.blocked or option.eviction)


def _could_serve_if_up(request: Request, backend: _HourlyBackend, now: float) -> bool:
    if backend.replicas or not (endpoint := backend.last_endpoint):
        return False
    verdict, _ = why_rejected(request, endpoint.spec, endpoint.health, now) or ("unhealthy", "")
    return verdict == "unhealthy" and request.input_tokens < (endpoint.spec.context_tokens or inf)
