"""Keeping the usage ledger's file up to date. Only threads touch it, so no request waits for it."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from backends.tasks import keep_running
from router.config.errors import ConfigError
from router.state import ledger_file, refusals
from router.state.ledger_file import FAILURES
from router.state.status import StoreStatus
from router.state.stopping import stop
from router.state.usage import Caller, Row, UsageCounters

_INTERVAL_S = 0.25
# Start-up reads the whole file, to verify it.
_LOAD_WAIT_S = 120.0
# A write that takes longer counts as failing. Shutdown waits as long for the last one.
_WRITE_WAIT_S = 10.0


class Ledger:
    def __init__(self, path: Path, counters: UsageCounters) -> None:
        self.path = path
        self.status = StoreStatus(
            f"The usage ledger {path}",
            "Serving and caps go on, and usage is kept in memory until it can be written.",
        )
        self._counters = counters
        self._changed = counters.track_changes()
        # Dedicated threads, because the loop's default pool can be stuck in DNS look-ups, and a
        # disk that hangs must not fill that pool.
        self._writer = ThreadPoolExecutor(1, "ledger-writer")
        self._reader = ThreadPoolExecutor(1, "ledger-reader")
        self._writing: Future[bool] | None = None
        self._closing = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def open(self, month: str) -> list[Row]:
        """Start writing, and return the rows of that month and of the latest days with usage."""
        loading = self._reader.submit(ledger_file.load, self.path, month)
        try:
            async with asyncio.timeout(_LOAD_WAIT_S):
                rows = await asyncio.wrap_future(loading)
        except TimeoutError:
            raise ConfigError(
                f"Cannot read the usage ledger {self.path} within {_LOAD_WAIT_S:g} s."
            ) from None
        except FAILURES as error:
            # Starting without the ledger would reset the spend caps.
            raise ConfigError(
                f"Cannot read the usage ledger {self.path}: {_describe(error)}. Repair it, or "
                "move it away to start a new one, in which spend caps start from zero."
            ) from None
        await self._flush()
        self._task = keep_running("writes the usage ledger", self._run)
        return rows

    async def close(self) -> None:
        self._closing.set()
        if self._task:
            await stop([self._task], _WRITE_WAIT_S)
        for thread in (self._writer, self._reader):
            thread.shutdown(wait=False, cancel_futures=True)

    async def read(self, first_day: str, last_day: str, caller: Caller | None) -> list[Row]:
        """Raises `ApiError` if the file cannot be read."""
        reading = self._reader.submit(ledger_file.read, self.path, first_day, last_day, caller)
        try:
            return await asyncio.wrap_future(reading)
        except FAILURES as error:
            problem = f"The usage ledger cannot be read: {_describe(error)}."
            raise refusals.usage_unavailable(problem) from None

    async def _run(self) -> None:
        last = False
        while not last:
            with suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL_S):
                    await self._closing.wait()
            last = self._closing.is_set()
            if self._changed or self.status.problem:
                await self._flush()

    async def _flush(self) -> None:
        if self._writing and not self._writing.done():
            # The disk hangs. More writes would only pile up behind this one.
            return
        rows = self._counters.rows(self._changed)
        self._changed.clear()
        # Stays the problem unless the write ends in a way that is expected.
        problem = "a write was interrupted"
        try:
            self._writing = self._writer.submit(ledger_file.write, self.path, rows)
            async with asyncio.timeout(_WRITE_WAIT_S):
                created = await asyncio.wrap_future(self._writing)
            problem = ""
        except TimeoutError:
            problem = f"a write took more than {_WRITE_WAIT_S:g} s"
        except (*FAILURES, OverflowError) as error:
            problem = _describe(error)
        finally:
            if problem:
                self._changed.update(row.labels for row in rows)
                self.status.failed(problem)
        if not problem:
            self.status.worked()
            if created:
                # The file was removed while serving, and earlier rows with it.
                self._changed.update(self._counters.labels())


def _describe(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
