"""What the policy reports to the advisors, and the clock that ends their periods.

Replicas of the gateway tell each other their latest period, so each sees all the traffic. They all
give the advice of one of them, so that they never disagree.
"""

from collections.abc import Mapping
from math import inf
from random import Random
from typing import Any

import msgspec

from backends.types import Usage
from router.policy import tuning
from router.policy.model import forecast as forecasts
from router.policy.model.endpoint import EndpointModel
from router.policy.scaling.advisor import Advice, Advisor, Scale
from router.policy.scaling.counting import HourlyBackend, RequestPart, parts_of
from router.policy.scaling.period import Period
from router.policy.score import Option, Ranking
from router.policy.types import Decision, Flight, Request


class _BackendReport(msgspec.Struct):
    period: Period
    advice: Advice | None


class _ScalingReport(msgspec.Struct):
    # It counts the periods. A report is repeated until the next one ends.
    number: int
    # The lowest leads: one that has advice, a whole window, an hour's memory, and then by lot.
    rank: tuple[bool, bool, bool, float]
    backends: dict[str, _BackendReport]


class Scaling:
    def __init__(self, endpoints: Mapping[str, EndpointModel], rng: Random) -> None:
        self._endpoints, self._rng = endpoints, rng
        self._backends: dict[str, HourlyBackend] = {}
        self._period_ends_at = -inf
        self._report = _ScalingReport(0, (True, True, True, rng.random()), {})
        self._exported: dict[str, Any] = {}
        self._peers: dict[str, _ScalingReport] = {}
        # Under heavy traffic only a sample is counted, each for `_weight` requests.
        self._requests, self._weight = 0, 1.0
        # Each open request's parts. It has none if it is not counted, or could not be in time.
        self._parts: dict[Request, list[RequestPart]] = {}

    def configure(self, scales: Mapping[str, Scale]) -> None:
        known = self._backends
        self._backends = {
            name: known.get(name) or HourlyBackend(Advisor(scale)) for name, scale in scales.items()
        }
        for name, scale in scales.items():
            self._backends[name].advisor.scale = scale

    def advice(self, now: float) -> dict[str, Advice]:
        self._catch_up(now)
        self._count_replicas(now)
        return {
            name: backend.advisor.current(backend.replicas)
            for name, backend in self._backends.items()
        }

    def note_decision(
        self, decision: Decision, ranking: Ranking, chosen: Option | None, now: float
    ) -> None:
        request = decision.request
        if not (self._backends and request.runs_model):
            return
        self._catch_up(now)
        if (parts := self._parts.get(request)) is None:
            self._requests += 1
            if self._requests > 2 * tuning.SAMPLED_REQUESTS * self._weight:
                self._weight *= 2  # Traffic has jumped since the last period.
            parts = self._parts[request] = []
            if self._rng.random() * self._weight < 1:
                backends = {
                    it: self._backends[it] for it in request.backends if it in self._backends
                }
                parts += parts_of(request, ranking, chosen, backends, self._endpoints, now)
                for part in parts:
                    part.count(request, self._weight)
        is_given_up = request.late or decision.action not in ("send", "hold")
        for part in parts:
            part.note(is_queued=not (chosen or is_given_up), chosen=chosen)
            if is_given_up:
                part.miss()

    def note_answer(self, flight: Flight, endpoint: EndpointModel, usage: Usage) -> None:
        """An answer too long for its budget even on an idle engine is no reason for a replica."""
        request = flight.request
        # Only the misses of requests with nowhere to spill are counted.
        if (parts := self._parts.get(request)) and not all(part.spill_usd for part in parts):
            ttft_s, step_s = forecasts.idle_times(request, endpoint.speed, flight.forecast)
            tokens = usage.output_tokens // request.choices
            latency_s = ttft_s + step_s * (tokens - 1)
            if not request.budget.met(ttft_s if request.streamed else None, latency_s, tokens):
                self._parts[request] = []

    def close(self, request: Request, met: bool | None) -> None:
        for part in self._parts.pop(request, ()):
            part.note(is_queued=False, chosen=None)
            if met is False:
                part.miss()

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
                self._follow(report)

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
                total = backend.peers
                total.add(backend.own)
                backend.advisor.add(total, backend.replicas, ended_at)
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
        has_advice = any(it.advice for it in advisors.values())
        has_window = any(it.has_full_window for it in advisors.values())
        is_new = report.number * tuning.SCALING_PERIOD_S < tuning.SCALING_PAYBACK_S
        report.rank = not has_advice, not has_window, is_new, report.rank[-1]
        if (leader := self._leader_among(self._peers)) is not report:
            self._follow(leader)
        report.backends = {
            name: _BackendReport(latest[name], advisor.advice) for name, advisor in advisors.items()
        }
        self._exported = msgspec.to_builtins(report)

    def _leader_among(self, peers: Mapping[str, _ScalingReport]) -> _ScalingReport:
        return min([self._report, *peers.values()], key=lambda report: report.rank)

    def _follow(self, leader: _ScalingReport) -> None:
        """Take its advice, and go on from that if it stops."""
        for name in leader.backends.keys() & self._backends.keys():
            if advice := leader.backends[name].advice:
                self._backends[name].advisor.advice = advice

    def _count_replicas(self, now: float) -> None:
        for backend in self._backends.values():
            backend.replicas = 0
        for endpoint in self._endpoints.values():
            if hourly := self._backends.get(endpoint.spec.backend):
                hourly.replicas += endpoint.is_serving(now)
                hourly.last_endpoint, hourly.advisor.has_seen_replica = endpoint, True
