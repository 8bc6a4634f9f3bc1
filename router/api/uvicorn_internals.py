"""All that depends on uvicorn's internals. Because of it, `pyproject.toml` caps uvicorn's version.

- `Wire` saves CPU. Under plain ASGI a token can be sent only from a task, and noticing a hang-up
  takes a second task for each request.
- `_LimitedProtocol` limits the size of headers and the duration of an upload. The app cannot, as it
  sees neither unfinished headers nor the rest of a body that it has refused. The protocol also
  gives errors in the API's shape, ignores upgrade offers, and drops callers that delay a shutdown.
- `EmbeddedServer` leaves signals to the command, which drains before it stops the server.
"""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from time import monotonic
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from backends.replies import encode
from router.api.anthropic_errors import MESSAGES_PATH, anthropic_error
from router.errors import ApiError, invalid, shutting_down
from router.gateway import Gateway

# How long a caller has to read its shutdown error before its connection is dropped.
SHUTDOWN_ERROR_S = 1.0
_MAX_HEAD_BYTES = 64 * 1024
# Requests that wait on one connection behind the one that is being answered.
_MAX_PIPELINED = 256
# Added to `limits.upload_s` here, so that the app times out first and answers a slow body itself.
_GRACE_S = 0.25


class EmbeddedServer(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()


class Wire:
    """A caller's connection, for what ASGI cannot do with it."""

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport = transport
        self._flow = flow
        # True until the current request has arrived in full.
        self.uploading = True
        # When a chunk of a streamed body was last sent.
        self.pushed_at = 0.0
        self._on_hang_up: Callable[[], None] | None = None

    def push(self, body: bytes) -> bool:
        """Send one chunk of a streamed body. Returns False if the caller has fallen behind."""
        if body and not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(body), body))
            self.pushed_at = monotonic()
        return not self._flow.write_paused

    @property
    def is_behind(self) -> bool:
        return self._flow.write_paused

    async def drain(self) -> None:
        """Wait for the caller to catch up, or to hang up."""
        if self._flow.write_paused:
            await self._flow.drain()

    def watch(self, on_hang_up: Callable[[], None]) -> None:
        self._on_hang_up = on_hang_up
        if self._transport.is_closing():
            asyncio.get_running_loop().call_soon(self.hung_up)
        else:
            # uvicorn pauses reading after a large body, and a paused socket reports no hang-up.
            self._flow.resume_reading()

    def unwatch(self) -> None:
        self._on_hang_up = None

    def hung_up(self) -> None:
        if on_hang_up := self._on_hang_up:
            self.unwatch()
            on_hang_up()


def _headers_too_large() -> ApiError:
    message = f"The request's headers are over {_MAX_HEAD_BYTES} bytes."
    return ApiError(431, "headers_too_large", message)


def protocol_for(gateway: Gateway) -> type[asyncio.Protocol]:
    return type("Protocol", (_LimitedProtocol,), {"_gateway": gateway})


class _LimitedProtocol(HttpToolsProtocol):
    _gateway: Gateway
    # uvicorn sets this once a request has begun.
    url = b""
    # Bytes of the request line and headers so far, or `None` once they are complete.
    _head_bytes: int | None = None
    # The request that is being answered. `cycle` is the latest to arrive, which may be waiting.
    _answering: RequestResponseCycle | None = None
    _upload_timer: asyncio.TimerHandle | None = None
    _shutdown_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wire = Wire(transport, self.flow)
        self.app_state = {"wire": self._wire}
        self._time_upload()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timing()
        if self._shutdown_timer:
            self._shutdown_timer.cancel()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)
        if self._answering and not self._answering.response_complete:
            self._answering.disconnected = True
        self._wire.hung_up()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            # The parser wraps what its callbacks raise.
            cause = error.__context__
            not_http = invalid("The request is not valid HTTP/1.1.", code="invalid_http")
            self._refuse(cause if isinstance(cause, ApiError) else not_http)
            return
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        if self._wire.uploading:
            if (self._head_bytes or 0) > _MAX_HEAD_BYTES:
                self._refuse(_headers_too_large())
            elif self._upload_timer is None:
                self._time_upload()

    def shutdown(self) -> None:
        # A dropped caller's request ends as a hang-up, so it still reaches the ledger.
        self._shutdown_timer = self.loop.call_later(SHUTDOWN_ERROR_S, self.transport.abort)
        # A request that is still being uploaded or parsed has no exchange to give it its error.
        if self.cycle and not self.cycle.response_started:
            self._refuse(shutting_down())
        else:
            super().shutdown()

    def on_message_begin(self) -> None:
        self._wire.uploading, self._head_bytes = True, 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if len(self.url) + sum(map(len, chain.from_iterable(self.headers))) > _MAX_HEAD_BYTES:
            raise _headers_too_large()
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise ApiError(503, "overloaded", "Too many requests wait on this connection.")
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            if not self.pipeline:
                self._answering = self.cycle

    def on_response_complete(self) -> None:
        if self.pipeline:
            self._answering, _ = self.pipeline[-1]
        super().on_response_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._wire.uploading = False
            self._stop_timing()
            super().on_message_complete()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again without `upgrade`, a header that makes httptools skip the body.

        Java's client offers an upgrade to HTTP/2 with every POST.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse(ApiError(405, "method_not_allowed", "The gateway is not a proxy."))
            return
        fields = [b"%b: %b\r\n" % field for field in self.headers if field[0] != b"upgrade"]
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self.url, b"".join(fields))
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _time_upload(self) -> None:
        limit_s = self._gateway.config.limits.upload_s
        self._upload_timer = self.loop.call_later(limit_s + _GRACE_S, self._upload_is_late, limit_s)

    def _stop_timing(self) -> None:
        if self._upload_timer:
            self._upload_timer.cancel()
            self._upload_timer = None

    def _upload_is_late(self, limit_s: float) -> None:
        if self.cycle and not self.cycle.response_complete:
            self._time_upload()
        elif self._head_bytes is None:
            self.transport.close()
        else:
            message = (
                f"The request's headers did not arrive within {limit_s:g} s (limits.upload_s)."
            )
            self._refuse(ApiError(408, "upload_timeout", message))

    def _refuse(self, error: ApiError) -> None:
        # If a reply is under way, only close: the caller would read the error as part of it.
        cycle = self.cycle
        if not (
            self.pipeline or (cycle and cycle.response_started and not cycle.response_complete)
        ):
            is_anthropic = MESSAGES_PATH.encode() in self.url.partition(b"?")[0]
            body = encode(anthropic_error(error, None) if is_anthropic else error.body())
            headers = dict(error.headers()) | {
                b"content-type": b"application/json",
                b"content-length": b"%d" % len(body),
                b"connection": b"close",
            }
            fields = b"".join(b"%b: %b\r\n" % field for field in headers.items())
            self.transport.write(STATUS_LINE[error.status] + fields + b"\r\n" + body)
        self.transport.close()
