import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.gateway import eventually, gateway_for
from tests.support.scripted import MODEL, Scripted
from tests.telemetry.teams import KEYS, bearer

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CONTEXT = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "vendor=1"}


@pytest.fixture(autouse=True)
def no_collector(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def exported(monkeypatch):
    """What an OTLP collector on loopback has been sent. A gateway flushes when it closes."""
    batches = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            batches.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield batches
        server.shutdown()


def spans_of(batches):
    return [span for batch in batches for scope in batch.scope_spans for span in scope.spans]


def attributes(holder):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in holder.attributes}


def context_of(call):
    return {name: value for name, value in call.headers.items() if name in CONTEXT}


@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        (CONTEXT, CONTEXT),
        ({}, {}),
        (CONTEXT | {"traceparent": "nonsense"}, {}),
        (CONTEXT | {"traceparent": f"00-{'0' * 32}-{PARENT_ID}-01"}, {}),
        (CONTEXT | {"tracestate": b"a=\xff"}, {"traceparent": CONTEXT["traceparent"]}),
    ],
)
async def test_with_no_collector_a_sound_context_is_passed_on(sent, passed):
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        assert (await served.chat(sent)).status_code == 200

    assert context_of(up.calls[0]) == passed


async def test_a_failover_is_one_span_with_two_children(exported):
    async with (
        Scripted(lambda call: call.reply({"error": "no"}, 500)) as gpu,
        Scripted() as groq,
        gateway_for({"gpu": gpu.config(), "groq": groq.config("groq")}, keys=KEYS) as served,
    ):
        await served.chat(CONTEXT | bearer("web"), stream=True, provider={"order": ["gpu", "groq"]})
    failed, answered, request = spans_of(await eventually(lambda: exported))

    assert attributes(exported[0].resource)["service.name"] == "latency-router"
    assert (request.name, request.kind) == ("route chat", Span.SPAN_KIND_SERVER)
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert attributes(request)["router.reason"] == "failover"
    assert attributes(request)["router.team"] == "search"
    assert request.status.code == Status.STATUS_CODE_UNSET
    assert failed.status.code == Status.STATUS_CODE_ERROR
    for span, upstream in ((failed, gpu), (answered, groq)):
        assert (span.name, span.parent_span_id) == (f"chat {MODEL}", request.span_id)
        parent = f"00-{TRACE_ID}-{span.span_id.hex()}-01"
        assert context_of(upstream.calls[0]) == CONTEXT | {"traceparent": parent}
    assert attributes(answered).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "groq"),
        ("gen_ai.usage.input_tokens", 10),
        ("gen_ai.usage.output_tokens", 3),
    }
    assert "Hello" not in str(exported)
    assert "gsk_test" not in str(exported)


@pytest.mark.parametrize(
    ("path", "text", "operation"),
    [("/v1/embeddings", "input", "embeddings"), ("/v1/completions", "prompt", "text_completion")],
)
async def test_an_attempt_is_named_for_its_operation(exported, path, text, operation):
    async with (
        Scripted(lambda call: call.reply({"error": "no"}, 400)) as up,
        gateway_for({"gpu": up.config()}) as served,
    ):
        await served.http.post(path, json={"model": "chat", text: "Hello"})
    attempt, _ = spans_of(await eventually(lambda: exported))

    assert attempt.name == f"{operation} {MODEL}"
    assert attributes(attempt)["gen_ai.operation.name"] == operation


async def test_the_gateway_begins_a_trace_unless_the_caller_declines(exported, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        await served.chat({"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-00"})
        await served.chat({"x-request-id": "mine"})
        decision = (await served.http.get("/admin/decisions/mine")).json()

    await eventually(lambda: exported)
    assert [span.trace_id.hex() for span in spans_of(exported)] == [decision["trace_id"]] * 2
    assert attributes(exported[0].resource)["service.name"] == "edge"
    assert TRACE_ID in up.calls[0].headers["traceparent"]


async def test_without_the_extra_it_says_so_and_serves(exported, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "router.telemetry.spans", None)
    async with Scripted() as up, gateway_for({"gpu": up.config()}) as served:
        assert (await served.chat()).status_code == 200

    assert (
        "uv tool install '.[otel]' or pipx install --force '.[otel]', naming every" in caplog.text
    )
    assert not exported
