"""The gateway's state at one moment, as the JSON values of the admin API."""

from collections import defaultdict
from dataclasses import asdict
from itertools import islice, pairwise
from math import ceil
from time import time

from backends.replies import Json
from router.record import AttemptRecord, EndpointStatus
from router.telemetry.counters import RESULTS
from router.telemetry.history import WINDOW_S, take_sample
from router.telemetry.metrics import VERSION
from router.telemetry.telemetry import Telemetry
from router.telemetry.views import describe_budget, ms

# A live rate is the mean over this long.
_LIVE_S = 5
# Percentiles cover only a backend's latest answers, so that a change of speed soon shows.
_PERCENTILE_SAMPLES = 50
# How many recent requests are searched for those answers.
_MAX_SEARCHED = 2000


class Status:
    def __init__(self, telemetry: Telemetry) -> None:
        telemetry.refresh()
        self._telemetry = telemetry
        self._endpoints = telemetry.endpoints
        self._now = take_sample(telemetry.counters)
        self._start = telemetry.history.samples[0]
        self._just_now = telemetry.history.before(self._now.at - _LIVE_S)
        # No rate is taken over less than a second.
        self._window_s = max(self._now.at - self._start.at, 1.0)

    def overview(self) -> Json:
        telemetry, counters = self._telemetry, self._telemetry.counters
        return {
            "version": VERSION,
            "uptime_s": round(self._now.at - telemetry.history.started_at, 1),
            "window_s": round(self._window_s, 1),
            "config_ok": counters.last_reload_ok,
            "models": list(self._endpoints.models()),
            "open_requests": len(telemetry.recent.open),
            "held_requests": telemetry.recent.held(),
            "saved_usd": counters.saved_usd,
            "classes": self._classes(),
            "refused": self._now.refused - self._start.refused,
            "refused_at_limit": self._now.refused_at_limit - self._start.refused_at_limit,
            "backends": self.backends(),
            "history": self._history(),
        }

    def backends(self) -> list[Json]:
        answers = self._answers()
        kinds = {name: it.kind for name, it in self._endpoints.config.backends.items()}
        # A backend that was removed stays for as long as it drains.
        kinds |= {it.backend: it.kind for it in self._endpoints.statuses if it.backend not in kinds}
        return [
            self._backend(name, kind, answers[name][:_PERCENTILE_SAMPLES])
            for name, kind in kinds.items()
        ]

    def _classes(self) -> list[Json]:
        results = self._now.results - self._start.results
        return [
            describe_budget(budget) | {result: results[name, result] for result in RESULTS}
            for name, budget in self._endpoints.budgets().items()
        ]

    def _answers(self) -> defaultdict[str, list[AttemptRecord]]:
        answers, since_unix_s = defaultdict(list), time() - WINDOW_S
        for record in islice(reversed(self._telemetry.recent.ended), _MAX_SEARCHED):
            if record.arrived_unix_s + record.latency_s < since_unix_s:
                break
            for attempt in record.attempts:
                if attempt.status == "completed" and not attempt.throttled:
                    answers[attempt.backend].append(attempt)
        return answers

    def _backend(self, name: str, kind: str, answers: list[AttemptRecord]) -> Json:
        now, just_now, endpoints = self._now, self._just_now, self._endpoints
        statuses = [status for status in endpoints.statuses if status.backend == name]
        new_tokens = now.output_tokens[name] - just_now.output_tokens[name]
        new_usd = now.cost_usd[name] - self._start.cost_usd[name]
        streams = [(it, first_s) for it in answers if (first_s := it.first_token_s)]
        tpots_s = [
            (it.ended_s - first_s) / (it.output_tokens - 1)
            for it, first_s in streams
            if it.output_tokens > 1
        ]
        return {
            "name": name,
            "kind": kind,
            "in_flight": sum(status.in_flight for status in statuses),
            "output_tokens_per_s": round(new_tokens / max(now.at - just_now.at, 1.0), 1),
            # From dispatch, since time held in the gateway is not the backend's doing.
            "ttft_ms": _percentiles([first_s - it.sent_s for it, first_s in streams]),
            "tpot_ms": _percentiles(tpots_s),
            "latency_ms": _percentiles([it.ended_s - it.sent_s for it in answers]),
            "cache_hits": self._cache_hits(name),
            "cost_usd": now.cost_usd[name],
            "cost_usd_per_hour": 3600 * new_usd / self._window_s,
            "fixed_cost_usd": endpoints.fixed_cost_usd.get(name, 0.0),
            "fixed_cost_usd_per_hour": sum(endpoints.prices[it.name].hourly for it in statuses),
            "endpoints": [self._endpoint(status) for status in statuses],
        }

    def _cache_hits(self, name: str) -> Json | None:
        """The share of the window's prompt tokens that were cached, and who counted them."""
        now, start = self._now, self._start
        if queries := now.cache_queries[name] - start.cache_queries[name]:
            hits = now.cache_hits[name] - start.cache_hits[name]
            return {"share": hits / queries, "source": "engine"}
        # A backend that has never reported a cached token may just not report them.
        if now.cached_tokens[name] and (read := now.input_tokens[name] - start.input_tokens[name]):
            cached = now.cached_tokens[name] - start.cached_tokens[name]
            return {"share": cached / read, "source": "usage"}
        return None

    def _endpoint(self, status: EndpointStatus) -> Json:
        quota = self._endpoints.quota(status.name)
        return {
            "name": status.name,
            "upstream_model": status.upstream_model,
            "price": status.price and asdict(status.price),
            "state": status.state,
            "why": status.why,
            "healthy": status.healthy,
            "checked_s_ago": status.checked_s_ago,
            "slowdown": status.slowdown and asdict(status.slowdown),
            "in_flight": status.in_flight,
            "load": status.load and asdict(status.load),
            "quota": {resource: asdict(bucket) for resource, bucket in quota.items()},
        }

    def _history(self) -> Json:
        steps = list(pairwise(self._telemetry.history.samples))
        return {
            "age_s": [round(self._now.at - new.at, 2) for _, new in steps],
            "missed": [new.missed - old.missed for old, new in steps],
            "output_tokens_per_s": {
                name: [
                    round((new.output_tokens[name] - old.output_tokens[name]) / (new.at - old.at))
                    for old, new in steps
                ]
                for name in self._endpoints.config.backends
            },
        }


def _percentiles(times_s: list[float]) -> Json | None:
    if not times_s:
        return None
    times_s.sort()
    return {f"p{rank}": ms(times_s[ceil(len(times_s) * rank / 100) - 1]) for rank in (50, 95)}
