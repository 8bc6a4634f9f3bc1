"""The policy as the gateway runs it: a bug in it costs no request.

An exception is reported. If it came from a decision, a plain rule decides instead: the cheapest
endpoint that `why_rejected` allows and that shows no queue. Otherwise serving just goes on.
"""

from collections.abc import Callable, Iterator, Mapping
from math import inf
from random import Random
from typing import Any, TypeVar, TypeVarTuple

from backends.types import BYTES_PER_TOKEN, EngineLoad, Quota, Usage
from router.policy import tuning
from router.policy.filter import refusal_for, undiscovered, why_full, why_rejected, worst_cost_usd
from router.policy.model.endpoint import EndpointModel
from router.policy.policy import Policy
from router.policy.queue import Queue
from router.policy.scaling.advisor import Advice
from router.policy.types import (
    Candidate,
    Decision,
    EndpointSpec,
    Flight,
    FlightStatus,
    HealthView,
    Request,
    Settings,
    TeamShare,
)

Args = TypeVarTuple("Args")
T = TypeVar("T")


class SafePolicy(Policy):
    def __init__(
        self, settings: Settings, rng: Random, report: Callable[[Exception], None]
    ) -> None:
        super().__init__(settings, rng)
        self._report = report
        # Every held request, oldest first. After a bug all are routed afresh at `_reroute_at`.
        self._held: dict[Request, None] = {}
        self._reroute_at: float | None = None
        # The plain rule's flights, from which the policy learns nothing.
        self._plain_flights: dict[Flight, EndpointModel] = {}

    def route(self, request: Request, now: float) -> Decision:
        self._drop_unsent(request, now)
        decision = self._guard(super().route, request, now) or self._route_plainly(request, now)
        if decision.action == "hold":
            self._held[request] = None
        return decision

    def preview(self, request: Request, now: float) -> Decision:
        return self._guard(super().preview, request, now) or self._plain_rule(request, now)

    def count_input_tokens(self, request: Request) -> int:
        tokens = self._guard(super().count_input_tokens, request)
        return tokens or request.prompt_bytes // BYTES_PER_TOKEN

    def next_poll_at(self) -> float | None:
        due_at = self._guard(super().next_poll_at)
        return due_at if self._reroute_at is None else min(self._reroute_at, due_at or inf)

    def poll(self, now: float) -> Iterator[Decision]:
        if self._reroute_at is not None and now >= self._reroute_at:
            held, self._held, self._reroute_at = self._held, {}, None
            yield from (it for one in held if (it := self.route(one, now)).action != "hold")
        try:
            for decision in super().poll(now):
                self._held.pop(decision.request, None)
                yield decision
        except Exception as error:
            self._report(error)
            self._queue, self._reroute_at = Queue(), now + tuning.REROUTE_AFTER_BUG_S

    def advance(self, flight: Flight, chunks: int, now: float) -> None:
        # This runs for every token, where `_guard` would cost too much.
        try:
            if flight not in self._plain_flights:
                Policy.advance(self, flight, chunks, now)
        except Exception as error:
            self._report(error)

    def observe_quota(self, flight: Flight, quota: Quota) -> None:
        if flight not in self._plain_flights:
            self._guard(super().observe_quota, flight, quota)

    def finish(self, flight: Flight, status: FlightStatus, usage: Usage | None, now: float) -> None:
        if endpoint := self._plain_flights.pop(flight, None):
            endpoint.in_flight -= 1
        else:
            self._guard(super().finish, flight, status, usage, now)

    def close(self, request: Request, met: bool | None) -> None:
        self._held.pop(request, None)
        self._drop_unsent(request, request.arrived_at)
        self._guard(super().close, request, met)

    def add(self, spec: EndpointSpec, health: HealthView) -> None:
        self._guard(super().add, spec, health)

    def remove(self, name: str) -> None:
        self._guard(super().remove, name)

    def observe_load(self, name: str, load: EngineLoad, now: float) -> None:
        self._guard(super().observe_load, name, load, now)

    def team_shares(self, now: float, backend: str | None = None) -> list[TeamShare]:
        return self._guard(super().team_shares, now, backend) or []

    def scaling_advice(self, now: float) -> dict[str, Advice]:
        return self._guard(super().scaling_advice, now) or {}

    def export_shared(self, now: float) -> dict[str, Any]:
        return self._guard(super().export_shared, now) or {}

    def import_shared(self, peers: Mapping[str, Mapping[str, Any]], now: float) -> None:
        self._guard(super().import_shared, peers, now)

    def _guard(self, call: Callable[[*Args], T], *args: *Args) -> T | None:
        try:
            return call(*args)
        except Exception as error:
            self._report(error)
            return None

    def _drop_unsent(self, request: Request, now: float) -> None:
        """A decision that failed halfway may have opened a flight that no driver knows of."""
        while request.flights:
            self._guard(super().finish, flight := request.flights[0], "unsent", None, now)
            request.flights = [it for it in request.flights if it is not flight]

    def _route_plainly(self, request: Request, now: float) -> Decision:
        self._guard(self._queue.discard, request)
        self._drop_unsent(request, now)
        decision = self._plain_rule(request, now)
        if decision.chosen:
            endpoint = self._endpoints[decision.chosen.endpoint]
            spec, tokens = endpoint.spec, request.prompt_bytes // BYTES_PER_TOKEN
            decision.flight = Flight(request, spec, now, tokens, worst_cost_usd(request, spec))
            self._plain_flights[decision.flight] = endpoint
            endpoint.in_flight += 1
        elif decision.action == "hold" and self._reroute_at is None:
            self._reroute_at = now + tuning.REROUTE_AFTER_BUG_S
        return decision

    def _plain_rule(self, request: Request, now: float) -> Decision:
        """If even this fails, nothing is known to be allowed, so the request is refused."""
        refusal = Decision(request, "unavailable", "unavailable")
        return self._guard(self._cheapest_allowed, request, now) or refusal

    def _cheapest_allowed(self, request: Request, now: float) -> Decision:
        candidates, usable = undiscovered(request), []
        for endpoint in self._endpoints.values():
            spec, health = endpoint.spec, endpoint.health
            if spec.backend not in request.backends:
                continue
            full = why_full(spec, health, endpoint.in_flight, 0, now)
            verdict = why_rejected(request, spec, health, now) or (full and ("full", full))
            candidate = Candidate(spec.name, spec.backend, *verdict or ("not_preferred", ""))
            candidates.append(candidate)
            if not verdict:
                price = spec.price.input + spec.price.output
                usable.append(((endpoint.gauges_show_queue, price, endpoint.in_flight), candidate))
        if usable:
            chosen = min(usable, key=lambda entry: entry[0])[1]
            chosen.verdict = "chosen"
            return Decision(request, "send", "policy_error", candidates, chosen)
        if all(candidate.verdict != "full" for candidate in candidates):
            refusal = refusal_for(candidates)
            return Decision(request, refusal, refusal, candidates)
        if sum(it.model == request.model for it in self._held) >= self.settings.max_queue:
            return Decision(request, "overloaded", "overloaded", candidates)
        return Decision(request, "hold", "queued", candidates)
