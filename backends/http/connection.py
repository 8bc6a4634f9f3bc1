"""One direct connection: opening it, writing a request, and parsing the response."""

import asyncio
import socket
import ssl
import sys
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

import httptools
from aiohappyeyeballs import start_connection

from backends.errors import Broken
from backends.http.failures import (
    CUT_SHORT,
    NOT_HTTP,
    ClosedEarly,
    client_certificate_fault,
    connect_fault,
    connect_timed_out,
    unreachable,
)
from backends.http.response import Response
from backends.urls import is_address

_MAX_HEADER_BYTES = 256 * 1024
# How long one address has before the next is tried beside it. RFC 8305 advises this value.
_NEXT_ADDRESS_S = 0.25


class Connection(asyncio.Protocol):
    """The `on_` methods are httptools' callbacks."""

    transport: asyncio.Transport

    def __init__(
        self, common_headers: Mapping[str, str], on_idle: Callable[["Connection"], None]
    ) -> None:
        self.opened_at = monotonic()
        # The server's, as `ssl` decodes it.
        self.certificate: dict[str, Any] | None = None
        self._common_fields = "".join([f"{k}: {v}\r\n" for k, v in common_headers.items()])
        self._on_idle = on_idle
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._header_bytes = 0
        self._undelivered = False

    async def open(
        self, host: str, port: int, context: ssl.SSLContext | None, name: str, connect_s: float
    ) -> None:
        """`name` is what the server's certificate must be for."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(connect_s):
                peer: dict[str, Any] = {"host": host, "port": port}
                if not is_address(host):
                    addresses = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
                    delay_s = min(_NEXT_ADDRESS_S, connect_s / len(addresses))
                    peer = {"sock": await start_connection(addresses, happy_eyeballs_delay=delay_s)}
                await loop.create_connection(
                    lambda: self, ssl=context, server_hostname=name if context else None, **peer
                )
        except TimeoutError:
            raise connect_timed_out(connect_s) from None
        except OSError as error:
            raise unreachable(connect_fault(error, tls=bool(context))) from None
        except UnicodeError:
            raise unreachable("its host name is not valid") from None

    async def exchange(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes
    ) -> Response:
        """Send a request and wait for the response's headers."""
        if self.transport.is_closing():
            raise ClosedEarly(undelivered=True)
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        if body:
            fields += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        head = f"{method} {path} HTTP/1.1\r\n{self._common_fields}{fields}\r\n".encode()
        response = self._response = Response(self.transport)
        self._header_bytes = 0
        try:
            self.transport.writelines((head, body))
            await response.wait_for_headers()
        except BaseException:
            response.close()
            raise
        return response

    def is_closing(self) -> bool:
        return self.transport.is_closing()

    def abort(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        self.certificate = transport.get_extra_info("peercert")

    def data_received(self, data: bytes) -> None:
        response = self._response
        if response is None or self._parser is None:
            self.transport.abort()
            return
        if not response.status:
            self._header_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.abort()
            if not response.complete:
                response.fail(Broken(NOT_HTTP))
        if not response.status and self._header_bytes > _MAX_HEADER_BYTES:
            response.fail(Broken("sent headers that do not end"))
        response.wake()

    def eof_received(self) -> None:
        # The packet that closes a connection acknowledges all that its sender has received. So if
        # part of the request is unacknowledged now, the server closed before it had the request.
        # A reset proves nothing: it acknowledges nothing, even if the server read everything.
        if self._response and not self._header_bytes:
            self._undelivered = _has_unacknowledged_bytes(self.transport)

    def connection_lost(self, exc: Exception | None) -> None:
        response, self._response, self._parser = self._response, None, None
        if response is None:
            return
        framed = b"content-length" in response.headers or b"transfer-encoding" in response.headers
        if response.status and not framed and exc is None:
            response.finish()
            response.wake()
        elif self._header_bytes:
            response.fail(Broken(CUT_SHORT))
        elif fault := client_certificate_fault(exc):
            response.fail(unreachable(fault))
        else:
            # A broken pipe means that the server closed while the request was still being written.
            undelivered = self._undelivered or isinstance(exc, BrokenPipeError)
            response.fail(ClosedEarly(undelivered=undelivered))

    def on_message_begin(self) -> None:
        if self._response is None:
            # A second response to one request must never be taken for the next caller's.
            raise Broken("sent a response that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._response
        self._response.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._response and self._parser
        if (status := self._parser.get_status_code()) < 200:
            self._response.headers.clear()
        else:
            self._response.begin(status)

    def on_body(self, body: bytes) -> None:
        assert self._response
        self._response.feed(body)

    def on_message_complete(self) -> None:
        response = self._response
        assert response and self._parser
        if not response.status:
            return
        self._response = None
        response.finish()
        # If part of the request is still unsent, the server answered early: do not reuse this.
        if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()
            self._on_idle(self)
        else:
            self.transport.abort()


def _has_unacknowledged_bytes(transport: asyncio.Transport) -> bool:
    """Whether the peer's TCP has yet to confirm some of what was written. Only Linux tells."""
    if sys.platform != "linux":
        return False
    import fcntl
    import termios

    try:
        descriptor = transport.get_extra_info("socket").fileno()
        return any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
    except (AttributeError, OSError, ValueError):
        # The socket is already gone.
        return False
