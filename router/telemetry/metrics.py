"""The counters as Prometheus metrics. `docs/metrics.md` describes each."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate, chain
from time import monotonic
from typing import get_args

from prometheus_client import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from backends.types import EngineLoad
from router.policy.policy import Policy
from router.policy.types import TeamShare
from router.record import EndpointState
from router.state.accounts import Accounts
from router.state.limits import Cap
from router.telemetry import logs
from router.telemetry.callers import NO_TEAM
from router.telemetry.counters import NO_BACKEND, RESULTS, Counters, Histogram, RouteCounters
from router.telemetry.endpoints import Endpoints
from router.telemetry.recent import RecentRequests

VERSION = version("latency-router")

# Each metric's name, less `router_`, and its help text.
_COUNTERS = {
    "requests": "Requests that have ended, by how their budget fared.",
    "refused_requests": "Requests refused before they had a model and a budget.",
    "tokens": "Tokens of the answers that callers got. Output rises while a stream runs.",
    "cached_tokens": "Input tokens that the backend reported as cached.",
    "budget": "Requests by class, and how their budget fared.",
    "decisions": "Attempts sent and requests turned away, by the policy's reason.",
    "conversation_moves": "Turns sent away from their conversation's endpoint on this backend.",
    "policy_errors": "Exceptions in the routing policy. The requests were routed by a plain rule.",
    "attempts": "Calls to a backend that have ended.",
    "backend_errors": "Failed attempts, by error code.",
    "hedges": "Second attempts raced against a late first one.",
    "failovers": "Attempts that this backend took over after a failure.",
    "fallbacks": "Requests that went to a fallback, as their own model could not answer.",
    "cost_usd": "Metered dollars of every attempt.",
    "hedge_cost_usd": "The part of the metered dollars that went on hedges.",
    "fixed_cost_usd": "Dollars of hourly prices, busy or idle. Every replica counts the same ones.",
    "fastest_cost_usd": (
        "Metered dollars that the same answers would have cost on the fastest backend."
    ),
    "energy_joules": (
        "Configured watts times time: an estimate. Every replica counts the same ones."
    ),
    "team_requests": "Requests by team, and how they ended.",
    "team_cost_usd": "Metered dollars of a team's attempts.",
    "team_owned_usd": "A team's part of hourly prices, by its share of the engines' work.",
    "team_engine_seconds": "A team's part of the time for which engines were busy.",
    "engine_cache_query_tokens": "Prompt tokens that the engine looked up in its prefix cache.",
    "engine_cache_hit_tokens": "Prompt tokens that the engine found in its prefix cache.",
    "config_reloads": "Reloads of the config.",
    "log_lines_dropped": "Log lines lost because standard output was blocked or closed.",
}
_GAUGES = {
    "in_flight_requests": "Attempts that are open on a backend.",
    "budget_target_ratio": "The share of a class's requests that should meet their budget.",
    "held_requests": "Requests waiting in the gateway now.",
    "saved_usd": "Metered dollars saved since start-up, against always using the fastest backend.",
    "team_entitled_share_ratio": "A team's weight over that of all teams that use the backend.",
    "team_used_share_ratio": "A team's part of the backend's engine time, over all replicas.",
    "desired_replicas": "The replicas at which a backend would cost least. All gateways agree.",
    "team_over_share": "1 while a team asks for more than its share, and gives way to others.",
    "backend_info": "Always 1. It gives each backend's kind.",
    "endpoint_state": (
        "1 for the state that an endpoint and its breaker are in, and 0 for the others."
    ),
    "endpoint_healthy": "1 if an endpoint is up, resting, or on trial and reachable again.",
    "endpoint_check_age_seconds": "Since a poll or a request last showed whether it works.",
    "endpoint_slowdown_ratio": "A typical answer's predicted time, over the least it has been.",
    "engine_running_requests": "Requests in the engine's batch, from every client.",
    "engine_waiting_requests": "Requests in the engine's own queue, from every client.",
    "engine_kv_usage_ratio": "The share of the engine's KV cache in use.",
    "quota_remaining": "What is left of a provider's rate limit.",
    "quota_limit": "The size of a provider's rate limit.",
    "state_up": "Whether the ledger's file or the shared store works.",
    "spend_cap_usd": "Each spend cap.",
    "spend_cap_used_usd": "What all replicas have spent of it.",
    "replicas": "Live replicas, as this one knows them.",
    "config_last_reload_successful": "0 while the config or a key file is bad.",
    "build_info": "Always 1. It gives the version.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to a stream's first token.",
    "time_per_output_token_seconds": "A stream's mean time per token after the first.",
    "output_tokens_per_second": (
        "Each answer's token rate. That of an unstreamed one includes reading its prompt."
    ),
    "request_duration_seconds": "From arrival to an answer's last token.",
    "held_seconds": "How long each request waited in the gateway for a cheaper or free backend.",
    "prediction_error_ratio": (
        "Measured time divided by predicted time. Above 1 is slower than predicted."
    ),
    "gateway_delay_seconds": (
        "From the end of an upload to its dispatch, less the time held on purpose."
    ),
    "event_loop_lag_seconds": "How late a timer ran, sampled ten times a second.",
}
_PIECE_SAMPLES = 200
# With more spend caps than this, those of keys and teams with no spend have no series.
_MAX_UNUSED_CAPS = 200
_KINDS = {"counter": _COUNTERS, "gauge": _GAUGES, "histogram": _HISTOGRAMS}

Labels = dict[str, str]
Value = float | Histogram
Series = Iterable[tuple[Labels, Value]]
Readings = Iterator[tuple[str, Series | Value]]


def _pieces(name: str, series: Series | Value) -> Iterator[Metric]:
    """A family, in pieces that are quick to make. A bare value is one series with no labels."""
    kind, about = next((kind, table[name]) for kind, table in _KINDS.items() if name in table)
    name = f"router_{name}"
    family = Metric(name, about, kind)
    for labels, value in series if isinstance(series, Iterable) else [({}, series)]:
        if len(family.samples) >= _PIECE_SAMPLES:
            yield family
            family = Metric(name, about, kind)
        if not isinstance(value, Histogram):
            family.add_sample(f"{name}_total" if kind == "counter" else name, labels, value)
            continue
        bounds = map(floatToGoString, (*value.bounds, "+Inf"))
        for bound, count in zip(bounds, accumulate(value.counts), strict=True):
            family.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
        family.add_sample(f"{name}_count", labels, sum(value.counts))
        family.add_sample(f"{name}_sum", labels, value.sum)
    yield family


def _by(label: str, values: Mapping[str, Value], labels: Labels | None = None) -> Series:
    return [({**(labels or {}), label: name}, value) for name, value in values.items()]


def _cap_labels(cap: Cap) -> Labels:
    return {"scope": cap.account.scope, "name": cap.account.name, "period": cap.period}


def _tokens(route: RouteCounters) -> dict[str, int]:
    return {"input": route.input_tokens, "output": route.output_tokens}


@dataclass(eq=False)
class GatewayCollector(Collector):
    counters: Counters
    endpoints: Endpoints
    recent: RecentRequests
    accounts: Accounts
    policy: Policy

    def collect(self) -> Iterator[Metric]:
        """Requests go on between two pieces, so no reading iterates over what they change."""
        parts = self._requests, self._teams, self._shares, self._fleet, self._state, self._process
        for read in parts:
            for name, series in read():
                yield from _pieces(name, series)

    def _routes(self, unsent: bool = False) -> Iterator[tuple[Labels, RouteCounters]]:
        for (model, backend), route in list(self.counters.routes.items()):
            if unsent or backend != NO_BACKEND or backend in self.endpoints.config.backends:
                yield {"model": model, "backend": backend}, route

    def _each(self, read: Callable[[RouteCounters], Value]) -> Series:
        return [(labels, read(route)) for labels, route in self._routes()]

    def _split(
        self, label: str, read: Callable[[RouteCounters], Mapping[str, Value]], unsent: bool = False
    ) -> Series:
        for labels, route in self._routes(unsent):
            yield from _by(label, read(route), labels)

    def _results(self) -> Series:
        """Every known route has these series, even where unused ones have no others."""
        routes = dict(self.counters.routes)
        unused: dict[str, int] = dict.fromkeys(RESULTS, 0)
        for model, backend in dict.fromkeys([*routes, *self.counters.expected_routes]):
            route = routes.get((model, backend))
            labels = {"model": model, "backend": backend}
            yield from _by("result", route.requests if route else unused, labels)

    def _requests(self) -> Readings:
        counters, each, split = self.counters, self._each, self._split
        yield "requests", self._results()
        yield "refused_requests", _by("code", counters.refused)
        yield "tokens", split("type", _tokens)
        yield "cached_tokens", each(lambda route: route.cached_tokens)
        yield "in_flight_requests", each(lambda route: route.in_flight)
        yield "time_to_first_token_seconds", each(lambda route: route.ttft)
        yield "time_per_output_token_seconds", each(lambda route: route.tpot)
        yield "output_tokens_per_second", each(lambda route: route.token_rate)
        yield "request_duration_seconds", each(lambda route: route.duration)

        classes, budgets = counters.classes.items(), self.endpoints.budgets().items()
        yield "budget", chain(*(_by("result", it.results, {"class": name}) for name, it in classes))
        yield "budget_target_ratio", _by("class", {name: it.target for name, it in budgets})
        yield "held_seconds", _by("class", {name: it.held for name, it in classes})
        yield "held_requests", self.recent.held()

        yield "decisions", split("reason", lambda route: route.decisions, unsent=True)
        yield "conversation_moves", split("reason", lambda route: route.moves)
        yield "policy_errors", counters.policy_errors
        yield "prediction_error_ratio", split("of", lambda route: route.prediction)
        yield "attempts", split("status", lambda route: route.attempts)
        yield "backend_errors", split("code", lambda route: route.errors)
        yield "hedges", split("result", lambda route: route.hedges)
        yield "failovers", split("role", lambda route: route.failovers)
        fallbacks = counters.fallbacks.items()
        yield "fallbacks", [({"model": asked, "fallback": to}, n) for (asked, to), n in fallbacks]

        yield "cost_usd", each(lambda route: route.cost_usd)
        yield "hedge_cost_usd", each(lambda route: route.hedge_cost_usd)
        yield "fixed_cost_usd", _by("backend", self.endpoints.fixed_cost_usd)
        yield "fastest_cost_usd", each(lambda route: route.fastest_cost_usd)
        yield "saved_usd", counters.saved_usd
        yield "energy_joules", _by("backend", self.endpoints.energy_joules)

    def _teams(self) -> Readings:
        if not self.endpoints.config.telemetry.key_metrics:
            return
        teams = self.counters.callers.teams_in_use().items()
        yield (
            "team_requests",
            (row for name, it in teams for row in _by("result", it.results, {"team": name})),
        )
        yield "team_cost_usd", (({"team": name}, it.cost_usd) for name, it in teams)
        yield "team_owned_usd", (({"team": name}, it.owned_usd) for name, it in teams)
        yield "team_engine_seconds", (({"team": name}, it.busy_s) for name, it in teams)

    def _shares(self) -> Readings:
        """The policy's figures already cover all replicas."""
        yield "team_entitled_share_ratio", self._each_share(lambda it: it.entitled_share)
        yield "team_used_share_ratio", self._each_share(lambda it: it.used_share)
        yield "team_over_share", self._each_share(lambda it: it.is_over)

    def _each_share(self, read: Callable[[TeamShare], float]) -> Series:
        for backend in self.endpoints.config.backends:
            for share in self.policy.team_shares(monotonic(), backend):
                yield {"team": share.team or NO_TEAM, "backend": backend}, read(share)

    def _fleet(self) -> Readings:
        endpoints, backends = self.endpoints, self.endpoints.config.backends.items()
        fleet = [({"backend": it.backend, "endpoint": it.name}, it) for it in endpoints.statuses]
        states = [
            ({**labels, "state": state}, status.state == state)
            for labels, status in fleet
            for state in get_args(EndpointState)
        ]
        ages_s = [
            (labels, it.checked_s_ago) for labels, it in fleet if it.checked_s_ago is not None
        ]
        slowdowns = [(labels, it.slowdown.ratio) for labels, it in fleet if it.slowdown]
        loads = [(labels, status.load) for labels, status in fleet if status.load]

        def engines(read: Callable[[EngineLoad], float | None]) -> Series:
            return [(labels, it) for labels, load in loads if (it := read(load)) is not None]

        quotas = [
            ({**labels, "resource": resource}, bucket)
            for labels, status in fleet
            for resource, bucket in endpoints.quota(status.name).items()
        ]
        yield "backend_info", [({"backend": name, "kind": it.kind}, 1) for name, it in backends]
        yield "endpoint_state", states
        yield "endpoint_healthy", [(labels, it.healthy) for labels, it in fleet]
        yield "endpoint_check_age_seconds", ages_s
        yield "endpoint_slowdown_ratio", slowdowns
        yield "engine_running_requests", engines(lambda load: load.running)
        yield "engine_waiting_requests", engines(lambda load: load.waiting)
        yield "engine_kv_usage_ratio", engines(lambda load: load.kv_usage)
        yield "engine_cache_query_tokens", engines(lambda load: load.cache_queries)
        yield "engine_cache_hit_tokens", engines(lambda load: load.cache_hits)
        yield "quota_remaining", [(labels, bucket.remaining) for labels, bucket in quotas]
        yield "quota_limit", [(labels, bucket.limit) for labels, bucket in quotas]
        advised = self.policy.scaling_advice(monotonic()).items()
        yield "desired_replicas", [({"backend": name}, it.desired.replicas) for name, it in advised]

    def _state(self) -> Readings:
        stores, caps = self.accounts.store_statuses.items(), self.accounts.local.caps()
        are_few = len(caps) <= _MAX_UNUSED_CAPS
        shown = [it for it in caps if are_few or it.spent_usd or it.account.scope == "backend"]
        yield "state_up", _by("store", {name: not status.problem for name, status in stores})
        yield "spend_cap_usd", ((_cap_labels(cap), cap.limit_usd) for cap in shown)
        yield "spend_cap_used_usd", ((_cap_labels(cap), cap.spent_usd) for cap in shown)
        yield "replicas", self.accounts.replicas

    def _process(self) -> Readings:
        yield "gateway_delay_seconds", self.counters.gateway_delay
        yield "event_loop_lag_seconds", self.counters.loop_lag
        yield "config_reloads", _by("result", self.counters.reloads)
        yield "config_last_reload_successful", self.counters.last_reload_ok
        yield "log_lines_dropped", logs.dropped_lines()
        yield "build_info", _by("version", {VERSION: 1})
