"""Writing a reply in plain ASGI, which the busy routes use for speed."""

import asyncio
import math
import re
from collections.abc import Mapping
from random import getrandbits

from starlette.types import Scope, Send

from backends.replies import Json, encode
from router.api import keepalive
from router.api.uvicorn_internals import Wire
from router.dispatch.reply import Headers
from router.errors import ApiError

RequestHeaders = dict[bytes, bytes]

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_COMMENT = b": keepalive\n\n"
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Stops nginx from buffering the stream.
    (b"x-accel-buffering", b"no"),
)


def request_id(headers: RequestHeaders) -> str:
    """The caller's own id if it is safe to log, or else a new one."""
    given = headers.get(b"x-request-id")
    if given and _REQUEST_ID.fullmatch(given):
        return given.decode()
    return f"req_{getrandbits(96):024x}"


class Responder:
    """Writes one HTTP response: a JSON value, or a stream of events.

    Each client API has a subclass. It parses the body into a `Payload`, and is the `Reply` that
    answers in the same API.

    A stream's head is sent with its first token or, after `keepalive_s`, ahead of it. From then
    on the status is 200, an error is an event, and any long silence is broken.
    """

    def __init__(self, scope: Scope, send: Send, request_id: str) -> None:
        self.wire: Wire = scope["state"]["wire"]
        self.request_id = request_id
        self.wants_stream = False
        # A stream's head has been sent.
        self.streaming = False
        # Sent with any reply, an error too.
        self.headers: list[tuple[bytes, bytes]] = []
        # The type of each hosted tool that parsing left out, by the field that offered it.
        self.hosted_tools: Mapping[str, str] = {}
        self._send = send
        self._keepalive_s = math.inf
        # What waits to break the silence: a timer or, for a moment, the task that sends the head.
        self._keepalive: keepalive.SilenceTimer | asyncio.Task[None] | None = None

    def keep_alive(self, keepalive_s: float) -> None:
        """Start the stream after this long, even if it has no token yet."""
        self._keepalive_s = keepalive_s
        self._keepalive = keepalive.SilenceTimer(self.wire, keepalive_s, self._start_early)

    def stop_keepalive(self) -> None:
        if self._keepalive:
            self._keepalive.cancel()
            self._keepalive = None

    async def json(self, value: Json, headers: Headers = (), status: int = 200) -> None:
        self.stop_keepalive()
        body = encode(value)
        content = (b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))
        await self._send_head(status, [*content, *headers])
        await self._send_last(body)

    async def refuse(self, error: ApiError, headers: Headers = ()) -> None:
        await self.json(self._error_body(error), [*headers, *error.headers()], error.status)

    async def start(self, headers: Headers, model: str) -> None:
        if not self.streaming:
            self.stop_keepalive()
            await self._open_stream(headers)

    async def drain(self) -> None:
        await self.wire.drain()

    def _error_body(self, error: ApiError) -> Json:
        return error.body()

    def _heartbeat(self) -> bytes:
        """What breaks a silence, and adds nothing to the answer."""
        return _COMMENT

    def _break_silence(self) -> None:
        self.wire.push(self._heartbeat())

    def _start_early(self) -> None:
        async def start() -> None:
            # Once the wire has drained the head is sent without a pause, so no token can pass it.
            await self.wire.drain()
            await self._open_stream(())
            self._break_silence()

        self.stop_keepalive()
        self._keepalive = asyncio.create_task(start())

    async def _open_stream(self, headers: Headers) -> None:
        self.streaming = True
        await self._send_head(200, [*_STREAM_HEADERS, *headers])
        silence_s = min(self._keepalive_s, keepalive.MAX_SILENCE_S)
        self._keepalive = keepalive.SilenceTimer(self.wire, silence_s, self._break_silence)

    async def _send_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        headers += (b"x-request-id", self.request_id.encode()), *self.headers
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _send_last(self, body: bytes) -> None:
        self.stop_keepalive()
        await self._send({"type": "http.response.body", "body": body})
