"""The requests that are open now, and the last few that have ended."""

from collections import deque
from collections.abc import Iterator
from heapq import merge
from itertools import count
from operator import attrgetter

from router.record import RequestRecord


class RecentRequests:
    def __init__(self, size: int) -> None:
        # Keyed by `id()`, because callers choose request ids, and may use one twice.
        self.open: dict[int, RequestRecord] = {}
        self.ended: deque[RequestRecord] = deque(maxlen=size)
        self._positions = count(1)

    def start(self, record: RequestRecord) -> None:
        record.position = next(self._positions)
        self.open[id(record)] = record

    def end(self, record: RequestRecord) -> None:
        del self.open[id(record)]
        record.position = next(self._positions)
        self.ended.append(record)

    def resize(self, size: int) -> None:
        self.ended = deque(self.ended, maxlen=size)

    def is_open(self, record: RequestRecord) -> bool:
        return id(record) in self.open

    def held(self) -> int:
        return sum(not record.attempts for record in self.open.values())

    def find(
        self, result: str | None = None, backend: str | None = None, request_id: str | None = None
    ) -> Iterator[RequestRecord]:
        """Latest first. Open requests are found by their id, or by the result `open`."""
        with_open = result == "open" or (request_id and not result)
        running = (
            record
            for record in (reversed(self.open.values()) if with_open else ())
            if backend in (None, record.attempts[-1].backend if record.attempts else None)
            and request_id in (None, record.request_id)
        )
        ended = (
            record
            for record in (() if result == "open" else reversed(self.ended))
            if result in (None, record.result)
            and backend in (None, record.backend)
            and request_id in (None, record.request_id)
        )
        return merge(running, ended, key=attrgetter("position"), reverse=True)
