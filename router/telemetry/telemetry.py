"""The events that the gateway reports, each passed to the counters, the log and the traces."""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING

from prometheus_client import (
    CollectorRegistry,
    GCCollector,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from backends.tasks import keep_running
from router.config.errors import needs_extra
from router.config.schema import Config, ModelConfig
from router.errors import ApiError
from router.policy.policy import Policy
from router.record import AttemptRecord, EndpointStatus, RequestRecord
from router.state.accounts import Accounts
from router.telemetry import logs
from router.telemetry.counters import Counters, count_code
from router.telemetry.endpoints import Endpoints
from router.telemetry.history import History
from router.telemetry.metrics import GatewayCollector
from router.telemetry.recent import RecentRequests
from router.telemetry.traces import check_context, trace_headers
from router.telemetry.views import describe_request

if TYPE_CHECKING:
    from router.telemetry.spans import Spans

log = logging.getLogger(__name__)

_LAG_INTERVAL_S = 0.1
_REFRESH_S = 1.0
# Ended requests are counted and logged in batches of up to this many, flushed at each tick or read.
# One at a time costs 50% more, because the code has left the CPU's cache by the next request.
_BATCH_SIZE = 32


@dataclass
class _FamilyCollector(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def _names_a_caller(labels: Mapping[str, str]) -> bool:
    """Teams count too, since a key with no team is a team of the same name."""
    return "team" in labels or labels.get("scope") in ("key", "team")


class Telemetry:
    def __init__(
        self,
        config: Config,
        statuses: Callable[[], list[EndpointStatus]],
        models: Callable[[], Mapping[str, ModelConfig]],
        accounts: Accounts,
        policy: Policy,
    ) -> None:
        self.counters = Counters()
        self.endpoints = Endpoints(config, statuses, models)
        self.recent = RecentRequests(config.telemetry.recent_requests)
        self.history = History(self.counters)
        self._spans: Spans | None = None
        self._batch: list[RequestRecord] = []
        self._ticker: asyncio.Task[None] | None = None
        self._registry = CollectorRegistry()
        self._registry.register(
            GatewayCollector(self.counters, self.endpoints, self.recent, accounts, policy)
        )
        ProcessCollector(registry=self._registry)
        GCCollector(registry=self._registry)

    def configure(self, config: Config) -> None:
        """Apply a reloaded config. Call it after the fleet is reconfigured."""
        self.endpoints.config = config
        self._count_batch()
        self.counters.callers.forget_removed(config)
        self.recent.resize(config.telemetry.recent_requests)
        logs.configure(config.telemetry)

    async def start(self) -> None:
        self._spans = _spans_from_environment()
        self._ticker = keep_running("counts and logs requests", self._tick)

    async def close(self) -> None:
        if self._ticker:
            self._ticker.cancel()
        self._count_batch()
        if self._spans:
            await self._spans.close()

    def refresh(self) -> None:
        """Read the endpoints, and give every known route and class its series."""
        self._count_batch()
        self.endpoints.refresh()
        self.counters.engine_caches.observe(self.endpoints.statuses)
        self.counters.expect(self.endpoints.routes(), self.endpoints.budgets())
        for name, model in self.endpoints.config.models.items():
            for fallback in model.fallbacks:
                self.counters.fallbacks[name, fallback] += 0

    async def scrape(self) -> bytes:
        """The text of /metrics. It takes milliseconds, so it yields to streams as it goes."""
        self.refresh()
        parts, last_name = [], ""
        for family in self._registry.collect():
            if not self.endpoints.config.telemetry.key_metrics:
                family.samples = [it for it in family.samples if not _names_a_caller(it.labels)]
            text = generate_latest(_FamilyCollector(family))
            # Only a family's first piece keeps the HELP and TYPE lines.
            parts.append(text.split(b"\n", 2)[2] if family.name == last_name else text)
            last_name = family.name
            await asyncio.sleep(0)
        return b"".join(parts)

    def config_reloaded(self, ok: bool) -> None:
        """Count a reload. `ok` is false if the file was rejected."""
        self.counters.reloads["ok" if ok else "failed"] += 1
        self.counters.last_reload_ok = ok

    def policy_failed(self) -> None:
        """The routing policy raised an exception."""
        self.counters.policy_errors += 1

    def request_refused(
        self, request_id: str, error: ApiError, key: str = "", model: str = ""
    ) -> None:
        """A request was refused before it had a model and a budget, so it has no record."""
        count_code(self.counters.refused, error.code)
        at_limit = error.status in (429, 503)
        self.counters.refused_at_limit += at_limit
        config = self.endpoints.config
        team = config.team_of(key)
        # A request with a bad key is no team's.
        if key or not config.keys:
            self.counters.callers.request_refused(team, key, at_limit)
        if config.telemetry.log_requests:
            self._count_batch()
            fields = {"request_id": request_id, "status": error.status, "error_code": error.code}
            names = {"key": key or None, "team": team or None, "model": model or None}
            logs.log_events("refused", [fields | names])

    def request_started(self, record: RequestRecord) -> None:
        self.recent.start(record)
        if record.traceparent or record.tracestate:
            check_context(record)
        if self._spans:
            self._spans.request_started(record)

    def attempt_started(self, record: RequestRecord, attempt: AttemptRecord) -> Mapping[str, str]:
        """Returns the trace headers to send upstream, checked to be safe as header values."""
        route = self.counters.routes[record.model, attempt.backend]
        route.in_flight += 1
        route.decisions[attempt.reason] += 1
        if attempt.endpoint not in self.endpoints.prices:
            self.endpoints.refresh()
        if self._spans:
            return self._spans.attempt_started(record, attempt, self.endpoints.config)
        return trace_headers(record) if record.traceparent else {}

    def output_counter(self, model: str, backend: str) -> Callable[[int], None]:
        """Counts a stream's tokens as they pass. Their sum so far is `AttemptRecord.deltas`."""
        return self.counters.routes[model, backend].count_output

    def attempt_ended(self, record: RequestRecord, attempt: AttemptRecord) -> None:
        self.counters.routes[record.model, attempt.backend].attempt_ended(attempt)
        if self._spans:
            self._spans.attempt_ended(attempt)

    def request_ended(self, record: RequestRecord) -> None:
        self.recent.end(record)
        if self._spans:
            self._spans.request_ended(record)
        self._batch.append(record)
        if len(self._batch) >= _BATCH_SIZE:
            self._count_batch()

    def _count_batch(self) -> None:
        records, self._batch = self._batch, []
        for record in records:
            self.counters.request_ended(record, self.endpoints.prices)
        if records and self.endpoints.config.telemetry.log_requests:
            logs.log_events("request", map(describe_request, records))

    async def _tick(self) -> None:
        refreshed_at = monotonic()
        while True:
            due_at = monotonic() + _LAG_INTERVAL_S
            await asyncio.sleep(_LAG_INTERVAL_S)
            now = monotonic()
            self.counters.loop_lag.observe(max(now - due_at, 0.0))
            self._count_batch()
            if now - refreshed_at >= _REFRESH_S:
                refreshed_at = now
                self.refresh()
                self.history.add_sample()


def _spans_from_environment() -> "Spans | None":
    """Spans are exported where OpenTelemetry's own variables name a collector."""
    if (
        not _otlp_setting("ENDPOINT")
        or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
        or os.environ.get("OTEL_TRACES_EXPORTER", "").lower() == "none"
    ):
        return None
    # A platform may set these for every process, so a fault in them must not stop the gateway.
    if _otlp_setting("PROTOCOL") not in (None, "http/protobuf"):
        log.warning("No spans are exported: set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf.")
        return None
    try:
        from router.telemetry.spans import Spans

        return Spans()
    except ImportError:
        log.warning("No spans are exported: tracing %s.", needs_extra("otel"))
    except ValueError:
        log.warning("No spans are exported: one of the OTEL_ variables has a bad value.")
    return None


def _otlp_setting(name: str) -> str | None:
    variables = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, variables)), None)
