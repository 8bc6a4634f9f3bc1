"""Booking the hourly prices of endpoints, busy or idle, into the ledger as time passes."""

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic

from backends.tasks import keep_running
from backends.types import Price
from router.record import backend_of
from router.state.limits import LocalAccounts
from router.state.usage import UsageLabels

# Returns the price of every endpoint in the fleet, whatever its state, by its name.
Prices = Callable[[], Mapping[str, Price]]

_INTERVAL_S = 1.0


class HourlyBill:
    def __init__(self, local: LocalAccounts, prices: Prices, replicas: Callable[[], int]) -> None:
        self._local, self._prices, self._replicas = local, prices, replicas
        self._booked_at, self._booked_day = monotonic(), local.today().day
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        # Reading the ledger's file can take long, and other replicas book that time in full.
        self._booked_at = monotonic()
        self._task = keep_running("books hourly prices", self._run)

    def close(self) -> None:
        if self._task:
            self._task.cancel()
            self.book()

    def book(self) -> None:
        """Book the time since the last call. The wall clock only says which day it belongs to."""
        now, today = monotonic(), self._local.today()
        passed_s = now - self._booked_at
        if today.day != self._booked_day:
            today_s = min(self._local.clock() - today.starts_unix_s, passed_s)
            self._add(self._booked_day, passed_s - today_s)
            passed_s = today_s
        self._add(today.day, passed_s)
        self._booked_at, self._booked_day = now, today.day

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            self.book()

    def _add(self, day: str, passed_s: float) -> None:
        # Every replica sees the same endpoints, so each books an equal share.
        hours = passed_s / 3600 / self._replicas()
        for endpoint, price in self._prices().items():
            if (usd := price.hourly * hours) > 0:
                labels = UsageLabels(day, "", "", backend_of(endpoint))
                self._local.counters.edit(labels).hourly_usd += usd
