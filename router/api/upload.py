"""Reading a request's body, within the limits on its time, its size and the size of all bodies."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from backends.payload import Payload
from backends.worker import run_in_worker_if
from router.api.asgi import RequestHeaders
from router.api.chat_request import Fields
from router.api.json_limits import check_shape
from router.api.uvicorn_internals import Wire
from router.errors import ApiError
from router.gateway import Gateway

T = TypeVar("T")

_NO_TIMEOUT = nullcontext()
_SMALL_BODY_BYTES = 64 * 1024
# About what an object, a list or a string takes once it is decoded, however short its JSON.
_ALLOCATION_BYTES = 100
# A shorter body has too few of them to be worth the count.
_COUNTED_FROM_BYTES = 4096
# A body that is over one of these is worked on off the event loop.
_HUGE_BYTES, _HUGE_ALLOCATIONS, _HUGE_COMMAS = 2 * 2**20, 20_000, 100_000
_NOT_COMMAS_OR_BRACKETS = bytes(set(range(256)) - set(b",[{"))


class Upload:
    """One body. It counts towards `limits.total_body_bytes` until `release`.

    Only bytes that have arrived count, so that a caller cannot take room by declaring a length.
    """

    __slots__ = ("_gateway", "_is_huge", "_receive", "_size_bytes", "_wire")

    def __init__(self, gateway: Gateway, receive: Receive, wire: Wire) -> None:
        self._gateway = gateway
        self._receive = receive
        self._wire = wire
        self._size_bytes = 0
        self._is_huge = False

    async def read(self, headers: RequestHeaders) -> bytes:
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise ApiError(415, "unsupported_encoding", "Send the request body uncompressed.")
        declared_bytes = int(headers.get(b"content-length", 0))
        self._check_size(declared_bytes)
        self._require_room(declared_bytes)
        upload_s = self._gateway.config.limits.upload_s
        try:
            async with asyncio.timeout(upload_s) if self._wire.uploading else _NO_TIMEOUT:
                body = await self._read_to_end()
        except TimeoutError:
            message = f"The request body did not arrive within {upload_s:g} s (limits.upload_s)."
            raise ApiError(408, "upload_timeout", message) from None
        max_depth = self._gateway.config.limits.json_depth
        if len(body) >= _COUNTED_FROM_BYTES:
            await self._weigh(body, max_depth)
        elif body.count(b"{") + body.count(b"[") > max_depth:
            check_shape(body, max_depth)
        return body

    async def parse(self, parser: Callable[[], tuple[Fields, Payload]]) -> tuple[Fields, Payload]:
        fields, payload = await self._in_worker(parser) if self._is_huge else parser()
        payload.is_huge = self._is_huge
        return fields, payload

    def release(self) -> None:
        self._gateway.held_body_bytes -= self._size_bytes
        self._size_bytes = 0

    async def _weigh(self, body: bytes, max_depth: int) -> None:
        is_huge = is_slow_to_check = len(body) > _HUGE_BYTES
        if not is_huge:
            commas, brackets = _count_commas_and_brackets(body)
            # Numbers are not among the allocations, but a comma follows each.
            is_huge = commas > _HUGE_COMMAS
            is_slow_to_check = is_huge or brackets > _HUGE_ALLOCATIONS
        check = partial(check_shape, body, max_depth)
        allocations = await self._in_worker(check) if is_slow_to_check else check()
        self._hold(_ALLOCATION_BYTES * allocations)
        self._is_huge = is_huge or allocations > _HUGE_ALLOCATIONS

    async def _in_worker(self, job: Callable[[], T]) -> T:
        """If its caller leaves, a job that has not begun gives up its turn."""
        try:
            async with asyncio.timeout(None) as wait:
                self._wire.watch(partial(wait.reschedule, 0))
                return await run_in_worker_if(True, job)
        except TimeoutError:
            raise _hung_up() from None
        finally:
            self._wire.unwatch()

    async def _read_to_end(self) -> bytes:
        pieces = []
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise _hung_up()
            piece = message["body"]
            self._check_size(self._size_bytes + len(piece))
            self._hold(len(piece))
            pieces.append(piece)
            if not message["more_body"]:
                return b"".join(pieces)

    def _hold(self, more_bytes: int) -> None:
        self._require_room(self._size_bytes + more_bytes)
        self._size_bytes += more_bytes
        self._gateway.held_body_bytes += more_bytes

    def _check_size(self, size_bytes: int) -> None:
        limits = self._gateway.config.limits
        if size_bytes > limits.body_bytes:
            message = f"The request body is over {limits.body_bytes} bytes (limits.body_bytes)."
            raise ApiError(413, "request_too_large", message)

    def _require_room(self, size_bytes: int) -> None:
        limits = self._gateway.config.limits
        # A body that is alone always fits, or its caller would be told to retry for ever.
        others_bytes = self._gateway.held_body_bytes - self._size_bytes
        if others_bytes and others_bytes + size_bytes > limits.total_body_bytes:
            message = (
                f"With this one, the bodies of open requests would be over "
                f"{limits.total_body_bytes} bytes (limits.total_body_bytes). Try again later."
            )
            raise ApiError(503, "overloaded", message, retry_after_s=1)


def _count_commas_and_brackets(body: bytes) -> tuple[int, int]:
    """Those inside strings too, which makes it quick. Only opening brackets count."""
    both = body.translate(None, _NOT_COMMAS_OR_BRACKETS)
    commas = both.count(b",")
    return commas, len(both) - commas


def _hung_up() -> ApiError:
    return ApiError(499, "cancelled", "The caller hung up before its request was read.")


def small_body(receive: Receive) -> Receive:
    """For FastAPI's routes, which take no prompt, and would read a body of any size."""
    size_bytes = 0

    async def limited() -> Message:
        nonlocal size_bytes
        message = await receive()
        size_bytes += len(message.get("body", b""))
        if size_bytes > _SMALL_BODY_BYTES:
            # FastAPI lets no other exception through from here.
            raise HTTPException(413, f"This route takes at most {_SMALL_BODY_BYTES} bytes.")
        return message

    return limited
