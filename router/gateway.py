"""The gateway's parts put together, and their life: start, reload, drain, close."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from time import monotonic

from backends.tasks import keep_running, trace
from router.config.schema import Config
from router.dispatch.exchange import Exchange
from router.dispatch.scheduler import Scheduler
from router.dispatch.services import Services
from router.errors import shutting_down
from router.fleet.fleet import Fleet
from router.policy.safe import SafePolicy
from router.state import learned
from router.state.accounts import Accounts
from router.telemetry import Telemetry

log = logging.getLogger(__name__)

# A backend that is slower than this to answer at start-up joins later.
_DISCOVERY_WAIT_S = 3.0
_SAVE_INTERVAL_S = 30.0
# A bug in the policy can recur for every token. All are counted, and logged this far apart.
_POLICY_LOG_INTERVAL_S = 10.0


class Gateway:
    def __init__(self, config: Config, state_directory: Path | None = None) -> None:
        """With no directory, nothing is stored."""
        self.policy = SafePolicy(config.policy_settings(), Random(), self._report_policy_error)
        self.policy.scale(config.scales())
        self.fleet = Fleet(config, self.policy)
        self.accounts = Accounts(
            config, state_directory, self.policy, prices=lambda: self.telemetry.endpoints.prices
        )
        self.telemetry = Telemetry(
            config, self.fleet.statuses, self.fleet.models, self.accounts, self.policy
        )
        scheduler = Scheduler(self.policy)
        self.services = Services(config, scheduler, self.fleet, self.accounts, self.telemetry)
        # Requests that have been let in, from their first byte.
        self.in_flight = 0
        # The same requests by their key's name, which a reload or a rotation keeps.
        self.in_flight_by_key: Counter[str] = Counter()
        # The size of those requests' bodies, as far as they have arrived.
        self.held_body_bytes = 0
        # The requests that have been parsed, so that a shutdown can interrupt them.
        self.exchanges: set[Exchange] = set()
        self.draining = False
        self._directory = state_directory
        self._policy_log_at = 0.0
        self._saver: asyncio.Task[None] | None = None

    @property
    def config(self) -> Config:
        return self.services.config

    async def start(self) -> None:
        await self.accounts.start()
        await self.telemetry.start()
        if self._directory:
            learned.restore(self.policy, self._directory)
            self._saver = keep_running(
                "saves what is learned", partial(self._save_regularly, self._directory)
            )
        self.fleet.configure(self.config)
        with suppress(TimeoutError):
            await asyncio.wait_for(
                self.fleet.wait_for_discovery(self.config.backends), _DISCOVERY_WAIT_S
            )
        # So that the ledger has the prices of its first second.
        self.telemetry.endpoints.refresh()

    def reload(self, config: Config) -> None:
        """Requests in flight finish on the backends that they have."""
        self.services.config = config
        self.policy.settings = config.policy_settings()
        self.policy.scale(config.scales())
        self.fleet.configure(config)
        self.accounts.configure(config)
        self.telemetry.configure(config)

    async def drain(self) -> None:
        """Admit no more requests, and give those in flight a while to finish."""
        self.draining = True
        # A request can be held for longer than the drain lasts.
        self.policy.settings = replace(self.policy.settings, hold=False)
        with suppress(TimeoutError):
            async with asyncio.timeout(self.config.server.drain_s):
                while self.in_flight:
                    await asyncio.sleep(0.02)

    def cut_off(self) -> None:
        """End each request in flight with an error."""
        self.draining = True
        for exchange in self.exchanges:
            exchange.interrupt(shutting_down())

    async def close(self) -> None:
        if self._saver and self._directory:
            self._saver.cancel()
            await self._save(self._directory)
        await self.accounts.close()
        await self.telemetry.close()
        await self.fleet.close()

    def _report_policy_error(self, error: Exception) -> None:
        self.telemetry.policy_failed()
        if monotonic() >= self._policy_log_at:
            self._policy_log_at = monotonic() + _POLICY_LOG_INTERVAL_S
            log.error("The routing policy met a bug, and requests go on: %s", trace(error))

    async def _save_regularly(self, directory: Path) -> None:
        while True:
            await asyncio.sleep(_SAVE_INTERVAL_S)
            await self._save(directory)

    async def _save(self, directory: Path) -> None:
        try:
            await asyncio.to_thread(learned.save, self.policy.snapshot(), directory)
        except Exception as error:
            self._report_policy_error(error)
