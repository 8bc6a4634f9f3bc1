"""A response as its reader sees it, whichever kind of connection it arrives on."""

import asyncio
import zlib
from collections.abc import Callable
from typing import Protocol

from backends.errors import Broken, UpstreamError

# Beyond this much unread body the socket is paused, so that a slow reader slows the server.
_HIGH_WATER_BYTES = 64 * 1024
# After a stream's last event, how long to wait for the HTTP message to end before closing.
_LINGER_S = 1.0


class BodySource(Protocol):
    """The part of an asyncio transport that a response needs."""

    def pause_reading(self) -> None: ...
    def resume_reading(self) -> None: ...
    def abort(self) -> None: ...


class Response:
    """Header names are in lower case. Whoever holds a response must close it."""

    def __init__(self, source: BodySource) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.complete = False
        self._source: BodySource | None = source
        self._unread = b""
        self._error: UpstreamError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._consume: Callable[[bytes], bool] | None = None
        self._inflater: zlib._Decompress | None = None

    async def read(self) -> bytes:
        """The body's next bytes, as soon as there are any. Empty at its end."""
        while (data := self._take()) is None:
            await self._changed()
        return data

    async def pump(self, consume: Callable[[bytes], bool]) -> None:
        """Pass each piece of the body to `consume`, until it returns false or the body ends.

        The end is passed as empty bytes. `consume` runs in the socket's callback, which saves
        waking a task for each token.
        """
        self._consume, stopped = consume, self._changed()
        try:
            self.wake()
            await stopped
        finally:
            self._consume = None

    async def read_all(self, max_bytes: int, setting: str = "") -> bytes:
        """`setting` is the config key that would raise the limit, if there is one."""
        body = bytearray()
        while data := await self.read():
            body += data
            if len(body) > max_bytes:
                limit = f"{max_bytes} bytes ({setting})" if setting else f"{max_bytes} bytes"
                raise Broken(f"sent a reply of over {limit}", code="reply_too_large")
        return bytes(body)

    def fail(self, error: UpstreamError) -> None:
        """Close the connection. `read` raises this after the bytes that have already arrived."""
        self._error = self._error or error
        self.close()
        self.wake()

    def close(self) -> None:
        """Drop the connection if the body is unfinished, which stops the server's work."""
        if self._source:
            self._source.abort()
            self._source = None

    def release(self) -> None:
        """Like `close`, but give the body a moment to end, so the connection can be reused."""
        if self._source:
            asyncio.get_running_loop().call_later(_LINGER_S, self.close)

    # From here on, the methods are for the connection that receives the response.

    async def wait_for_headers(self) -> None:
        while not self.status:
            if self._error:
                raise self._error
            await self._changed()

    def begin(self, status: int) -> None:
        """All of `headers` is in."""
        self.status = status
        if self.headers.get(b"content-encoding", b"").lower() in (b"gzip", b"deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def feed(self, body: bytes) -> None:
        self._unread += body
        if len(self._unread) > _HIGH_WATER_BYTES and self._source:
            self._source.pause_reading()

    def finish(self) -> None:
        """The body is whole, so closing the response no longer drops the connection."""
        self.complete, self._source = True, None

    def wake(self) -> None:
        """Tell the reader of what `begin`, `feed` and `finish` have brought."""
        waiter, consume = self._waiter, self._consume
        if waiter is None or waiter.done():
            return
        try:
            while consume:
                if (data := self._take()) is None:
                    return
                if not (consume(data) and data):
                    break
        except Exception as error:
            waiter.set_exception(error)
        else:
            waiter.set_result(None)

    def _take(self) -> bytes | None:
        while self._unread:
            data, self._unread = self._unread, b""
            if len(data) > _HIGH_WATER_BYTES and self._source:
                self._source.resume_reading()
            if self._inflater is None or (data := self._inflate(self._inflater, data)):
                return data
        if self._error:
            raise self._error
        return b"" if self.complete else None

    def _inflate(self, inflater: "zlib._Decompress", data: bytes) -> bytes:
        try:
            plain = inflater.decompress(data, _HIGH_WATER_BYTES)
        except zlib.error:
            raise Broken("sent a damaged compressed body") from None
        self._unread = inflater.unconsumed_tail
        return plain

    def _changed(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter
