"""An OpenTelemetry span for each request, with a child for each attempt. Needs the `otel` extra."""

import asyncio
import threading
from collections.abc import Mapping
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.config.schema import BackendConfig, Config
from router.record import AttemptRecord, RequestRecord
from router.telemetry.metrics import VERSION
from router.telemetry.traces import trace_headers
from router.telemetry.views import describe_request, ms

_FLUSH_S = 2.0
# The fields of a request's log line that its span has too, under `router.`.
_REQUEST_FIELDS = (
    *("request_id", "key", "team", "backend", "reason", "result"),
    *("cost_usd", "owned_usd", "held_ms"),
)

_propagator = TraceContextTextMapPropagator()


class Spans:
    def __init__(self) -> None:
        resource = Resource.create({"service.name": "latency-router", "service.version": VERSION})
        self._provider = TracerProvider(
            resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("latency-router", VERSION)
        # Keyed by the `id()` of each span's record.
        self._open: dict[int, Span] = {}

    async def close(self) -> None:
        """Flush the remaining spans, with a timeout in case the collector is down."""
        flusher = threading.Thread(target=self._provider.shutdown, daemon=True)
        flusher.start()
        await asyncio.to_thread(flusher.join, _FLUSH_S)

    def request_started(self, record: RequestRecord) -> None:
        span = self._open[id(record)] = self._tracer.start_span(
            f"route {record.model}",
            _propagator.extract(trace_headers(record), Context()),
            SpanKind.SERVER,
            start_time=int(record.arrived_unix_s * 1e9),
        )
        # Gives the log line a trace id even when the caller sent none.
        record.traceparent = _headers(span).get("traceparent")

    def attempt_started(
        self, record: RequestRecord, attempt: AttemptRecord, config: Config
    ) -> Mapping[str, str]:
        # OpenTelemetry's conventions have a name of their own for this one.
        operation = "text_completion" if record.operation == "completions" else record.operation
        span = self._open[id(attempt)] = self._tracer.start_span(
            f"{operation} {attempt.upstream_model}".rstrip(),
            set_span_in_context(self._open[id(record)]),
            SpanKind.CLIENT,
        )
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _provider_name(config.backends.get(attempt.backend)),
            "gen_ai.request.model": attempt.upstream_model,
            "gen_ai.request.max_tokens": record.max_tokens,
            "gen_ai.request.stream": record.streamed,
            "router.backend": attempt.backend,
            "router.endpoint": attempt.endpoint,
            "router.role": attempt.role,
            "router.reason": attempt.reason,
            "router.predicted_ttft_ms": ms(attempt.chosen.ttft_s),
            "router.predicted_latency_ms": ms(attempt.chosen.latency_s),
        }
        _set_known(span, attributes)
        return _headers(span)

    def attempt_ended(self, attempt: AttemptRecord) -> None:
        span, first_s = self._open.pop(id(attempt)), attempt.first_token_s
        attributes = {
            "gen_ai.usage.input_tokens": attempt.input_tokens,
            "gen_ai.usage.cache_read.input_tokens": attempt.cached_tokens,
            "gen_ai.usage.output_tokens": attempt.output_tokens,
            "gen_ai.response.time_to_first_chunk": first_s and first_s - attempt.sent_s,
            "router.status": attempt.status,
            "router.cost_usd": attempt.cost_usd,
            "error.type": attempt.error_code,
        }
        _set_known(span, attributes)
        if attempt.status == "failed":
            span.set_status(StatusCode.ERROR)
        span.end()

    def request_ended(self, record: RequestRecord) -> None:
        span = self._open.pop(id(record))
        if span.is_recording():
            fields = describe_request(record)
            attributes = {
                "gen_ai.request.model": record.model,
                "http.response.status_code": fields["status"],
                "error.type": record.error_code,
                **{f"router.{name}": fields[name] for name in _REQUEST_FIELDS},
                **{f"router.budget.{name}": value for name, value in fields["budget"].items()},
            }
            _set_known(span, attributes)
            # A client error does not mark a server span as failed.
            if record.error_code and not 400 <= record.status < 500:
                span.set_status(StatusCode.ERROR)
        span.end()


def _set_known(span: Span, attributes: Mapping[str, Any]) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})


def _headers(span: Span) -> dict[str, str]:
    headers: dict[str, str] = {}
    _propagator.inject(headers, set_span_in_context(span))
    return headers


def _provider_name(backend: BackendConfig | None) -> str | None:
    """None where a reload has just removed the backend."""
    if backend is None:
        return None
    if backend.auth == "google":
        return "gcp.vertex_ai"
    return "vllm" if backend.kind == "tpu" else backend.kind
