"""Shortlist: the endpoints that a decision looks at, so that its cost does not grow with the fleet.

Endpoints of one kind and price differ only in their load, speed and cache. Where there are many, a
sample is taken, and its best by a rough estimate go on to the filter and the score. So does the one
that last had the prompt's prefix.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from heapq import nsmallest
from math import inf
from random import Random

from router.policy import tuning
from router.policy.filter import context_needed, why_blocked, why_rejected
from router.policy.model.endpoint import EndpointModel
from router.policy.types import Request


class Shortlister:
    def __init__(self, endpoints: Mapping[str, EndpointModel], rng: Random) -> None:
        self._endpoints, self._rng = endpoints, rng
        # Both are by a request's backends.
        self._all: dict[tuple[str, ...], list[EndpointModel]] = {}
        self._alike: dict[Hashable, list[list[EndpointModel]]] = {}

    def reset(self) -> None:
        """The fleet has changed."""
        self._all.clear()
        self._alike.clear()

    def all_for(self, request: Request) -> list[EndpointModel]:
        if (found := self._all.get(backends := tuple(request.backends))) is None:
            names = set(backends)
            found = [it for it in self._endpoints.values() if it.spec.backend in names]
            self._all[backends] = found
        return found

    def draw(self, request: Request, now: float) -> list[EndpointModel] | None:
        """`None` if there are few enough to look at them all."""
        if len(self.all_for(request)) <= tuning.MAX_ALIKE_ENDPOINTS:
            return None
        groups = self._groups(request)
        if max(map(len, groups)) <= tuning.MAX_ALIKE_ENDPOINTS:
            return None
        warm = self._endpoints.get(request.warm_endpoint)
        found = [warm] if warm and warm.spec.backend in request.backends else []
        for group in groups:
            found += (
                group
                if len(group) <= tuning.MAX_ALIKE_ENDPOINTS
                else self._pick(request, group, now)
            )
        return list(dict.fromkeys(found))

    def _groups(self, request: Request) -> list[list[EndpointModel]]:
        # To a caller that ranks the backends, no two of them are alike.
        by_backend = bool(request.constraints.order)
        if (key := (tuple(request.backends), by_backend)) not in self._alike:
            groups: defaultdict[Hashable, list[EndpointModel]] = defaultdict(list)
            for endpoint in self.all_for(request):
                spec = endpoint.spec
                groups[spec.backend if by_backend else (spec.kind, spec.price)].append(endpoint)
            self._alike[key] = list(groups.values())
            # A sample is a run of neighbours, which in the config's order may share a fault.
            for group in groups.values():
                self._rng.shuffle(group)
        return self._alike[key]

    def _pick(
        self, request: Request, group: list[EndpointModel], now: float
    ) -> list[EndpointModel]:
        start, sample = self._rng.randrange(len(group)), []
        passed_over: defaultdict[Hashable, list[EndpointModel]] = defaultdict(list)
        for endpoint in group[start:] + group[:start]:
            if verdict := _why_passed_over(request, endpoint, now):
                passed_over[verdict].append(endpoint)
                continue
            sample.append(endpoint)
            if len(sample) == tuning.SAMPLED_ENDPOINTS:
                break

        def rough_latency(endpoint: EndpointModel) -> tuple[bool, float]:
            batch = endpoint.batch
            latency_s = batch.backlog_s(now) + request.output_tokens * batch.step_s()
            return batch.sequences >= batch.slots, latency_s

        def usable_at(endpoint: EndpointModel) -> float:
            return max(endpoint.health.resting_until, now + endpoint.quota.wait_s(request, now))

        # The request may have to wait for one that was passed over, so each reason keeps one.
        awaited = [min(alike, key=usable_at) for alike in passed_over.values()]
        # Without some at random, one that is believed slow would never be probed.
        best = nsmallest(tuning.BEST_ENDPOINTS, sample, key=rough_latency)
        return [*best, *sample[: tuning.RANDOM_ENDPOINTS], *awaited]


def _why_passed_over(request: Request, endpoint: EndpointModel, now: float) -> Hashable:
    spec = endpoint.spec
    if rejected := why_rejected(request, spec, endpoint.health, now):
        return rejected[0]
    blocked = why_blocked(request, endpoint, now)
    verdict = blocked[0] if blocked else None
    # The filter tries the longest context even if it seems too short, so keep one of each length.
    context = spec.context_tokens or inf
    return (verdict, context) if context < context_needed(request, spec) else verdict
