"""Spend caps, rate limits and the usage ledger: the interface that the request path uses."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from random import Random
from time import monotonic
from typing import TYPE_CHECKING

from backends.types import BYTES_PER_TOKEN, DEFAULT_OUTPUT_TOKENS
from router.config.errors import ConfigError, needs_extra
from router.config.schema import Config
from router.errors import ApiError
from router.policy.filter import worst_cost_usd
from router.policy.policy import Policy
from router.policy.types import EndpointSpec, Flight, Request
from router.record import AttemptRecord, RequestRecord
from router.state import refusals
from router.state.hourly_bill import HourlyBill, Prices
from router.state.ledger import Ledger
from router.state.limits import Account, Cap, ExceededLimit, LimitReservation, LocalAccounts
from router.state.status import StoreStatus
from router.state.usage import Caller, Row, UsageLabels, UsageRows

if TYPE_CHECKING:
    from router.state.shared import SharedAccounts
    from router.state.store import ServerSettings

# Usage reports are read one at a time. These limit how many may wait, and for how long.
_MAX_REPORTS = 64
_MAX_REPORTS_PER_TEAM = 8
_REPORT_WAIT_S = 60.0


@dataclass(slots=True, eq=False)
class Reservation:
    """What one attempt has reserved. `_limits` is `None` if no cap or rate applies to it."""

    _accounts: "Accounts"
    _request: Request
    _limits: LimitReservation | None

    def settle(self, attempt: AttemptRecord) -> None:
        """Replace what was reserved with what the attempt used. Called exactly once."""
        if attempt.cost_usd or attempt.owned_usd:
            self._accounts._spend(self._request, attempt)
        if self._limits:
            self._accounts._release(self._limits, attempt.input_tokens + attempt.output_tokens)


class Accounts:
    def __init__(
        self,
        config: Config,
        directory: Path | None,
        policy: Policy,
        clock: Callable[[], float] = time.time,
        prices: Prices = dict,
    ) -> None:
        """With no directory, nothing is stored on this machine."""
        self.local = LocalAccounts(clock)
        self._shared = _shared_accounts(config, self.local, policy) if config.state.url else None
        # One file for each store, so that no store is ever sent usage that belongs to another.
        name = f"usage-{self._shared.store.id}" if self._shared else "usage"
        self._ledger = directory and Ledger(directory / f"{name}.sqlite3", self.local.counters)
        self._admitted: dict[Request, LimitReservation] = {}
        self._prices = prices
        self._bill = HourlyBill(self.local, prices, lambda: self.replicas)
        # The usage reports that are waiting, by team. An admin's are under `None`.
        self._reports: Counter[str | None] = Counter()
        self.configure(config)

    @property
    def replicas(self) -> int:
        """The number of live replicas at the last sync with the store, this one included."""
        return self._shared.replicas if self._shared else 1

    @property
    def store_statuses(self) -> dict[str, StoreStatus]:
        stores = {"ledger": self._ledger, "shared": self._shared}
        return {name: store.status for name, store in stores.items() if store}

    def configure(self, config: Config) -> None:
        """Apply a reloaded config."""
        self._when_down = config.state.when_down
        self.local.configure(config)

    async def start(self) -> None:
        rows = await self._ledger.open(self.local.today().month) if self._ledger else []
        self.local.restore(rows)
        if self._shared:
            await self._shared.start(rows)
        self._bill.start()

    async def close(self) -> None:
        self._bill.close()
        await asyncio.gather(*(store.close() for store in (self._ledger, self._shared) if store))

    async def admit(self, request: Request) -> None:
        """Raises `ApiError` if the request's key or team is over a rate."""
        if rates := self.local.keys[request.key].rates + self.local.teams[request.team].rates:
            tokens = request.prompt_bytes // BYTES_PER_TOKEN + _output_tokens(request)
            reservation = LimitReservation(rates=rates, tokens=tokens)
            await self._acquire(reservation)
            self._admitted[request] = reservation

    async def reserve(self, flight: Flight) -> Reservation:
        """Raises `ApiError` if the flight's worst case could pass a cap. May be cancelled."""
        if self._shared:
            self._shared.gossip.attempt_sent()
        request, usd = flight.request, flight.worst_cost_usd
        backend = self.local.backends[flight.endpoint.backend]
        capped = self._capped(request, backend.name) if usd else []
        if not (backend.rates or capped):
            return Reservation(self, request, None)
        tokens = flight.input_tokens + _output_tokens(request)
        reservation = LimitReservation(capped, usd, backend.rates, tokens)
        await self._acquire(reservation)
        return Reservation(self, request, reservation)

    def refusal(self, request: Request, spec: EndpointSpec) -> ApiError | None:
        """The error that `reserve` is sure to raise because a cap is spent. Does no I/O."""
        if not (self.local.capped and spec.price.metered):
            return None
        caps = [cap for account in self._capped(request, spec.backend) for cap in account.caps]
        return self._spent(caps, worst_cost_usd(request, spec))

    def close_request(self, request: Request, record: RequestRecord) -> None:
        """Called once for each request, admitted or not, after its reservations are settled."""
        if self._admitted and (reservation := self._admitted.pop(request, None)):
            self._release(reservation, record.input_tokens + record.output_tokens)
        delivered = record.first_delivered
        if not delivered and record.result not in ("met", "missed"):
            return
        # If its fallbacks failed too, the record names the model that was asked for.
        totals = self.local.counters.edit(self._labels(request, record.model, record.backend))
        totals.met += record.result == "met"
        totals.missed += record.result == "missed"
        if delivered:
            totals.requests += 1
            totals.input_tokens += record.input_tokens
            totals.cached_tokens += record.cached_tokens
            totals.output_tokens += record.output_tokens
            totals.fastest_cost_usd += record.fastest_cost_usd(delivered, self._prices())

    async def usage(
        self, first_day: str, last_day: str, caller: Caller | None = None, of: Caller | None = None
    ) -> UsageRows:
        """Of all replicas. A `caller` gets only its own usage, and an admin can ask `of` one."""
        team = caller.team if caller else None
        if caller and self._reports[team] >= _MAX_REPORTS_PER_TEAM:
            problem = f"{_MAX_REPORTS_PER_TEAM} usage reports of this team are already waiting."
            raise refusals.usage_unavailable(problem)
        if self._reports.total() >= _MAX_REPORTS:
            raise refusals.usage_unavailable(f"{_MAX_REPORTS} usage reports are already waiting.")
        if not caller:
            self._bill.book()
        self._reports[team] += 1
        try:
            async with asyncio.timeout(_REPORT_WAIT_S):
                read = self._shared.usage if self._shared else self._local_usage
                return await read(first_day, last_day, caller or of)
        except TimeoutError:
            problem = f"Usage was not read within {_REPORT_WAIT_S:g} s. Ask for fewer days."
            raise refusals.usage_unavailable(problem) from None
        except ApiError as error:
            if caller:
                # The cause can name the store's address.
                error.message = "Usage cannot be read now. An admin key's /admin/usage says why."
            raise
        finally:
            self._reports -= Counter([team])

    async def refresh(self) -> None:
        """Sync with the shared store now, if there is one and it is up."""
        if self._shared:
            await self._shared.refresh()

    async def _local_usage(self, first_day: str, last_day: str, caller: Caller | None) -> UsageRows:
        stored = await self._ledger.read(first_day, last_day, caller) if self._ledger else []
        own = self.local.counters.scan(first_day, last_day, caller)
        return await asyncio.to_thread(_latest, chain(stored, own))

    async def _acquire(self, reservation: LimitReservation) -> None:
        if error := self._spent(reservation.caps, reservation.usd):
            raise error
        try:
            answered, exceeded = (
                await self._shared.reserve(reservation) if self._shared else (False, None)
            )
        except asyncio.CancelledError:
            if reservation.granted_by:
                self._release(reservation, 0)
            raise
        if not answered:
            exceeded = self._reserve_locally(reservation)
        if isinstance(exceeded, Cap):
            raise self._spent(reservation.caps, reservation.usd) or (
                refusals.cap_unknown(exceeded)
                if self._shared and not answered
                else refusals.cap_reserved(exceeded, reservation.usd, self.local.today())
            )
        if exceeded:
            raise refusals.rate_reached(*exceeded)

    def _spent(self, caps: list[Cap], usd: float) -> ApiError | None:
        today = self.local.today()
        spent = [cap for cap in caps if cap.is_spent(usd)]
        if not spent:
            return None
        last_to_reset = max(spent, key=lambda cap: today.resets[cap.period])
        return refusals.cap_spent(last_to_reset, usd, today, self.local.clock())

    def _reserve_locally(self, reservation: LimitReservation) -> ExceededLimit | None:
        """Grant a reservation without the shared store, or return the limit that it exceeds."""
        now, replicas = monotonic(), self.replicas
        rule = self._when_down if self._shared else "allow"
        for cap in reservation.caps:
            if rule == "refuse" or (rule == "share" and cap.synced_usd is None):
                return cap
            if not cap.has_room(reservation.usd, replicas if rule == "share" else 1):
                return cap
        for rate in reservation.rates:
            if wait_s := rate.bucket(now, replicas).wait_s(reservation.amounts[rate], now):
                return rate, wait_s
        for rate, amount in reservation.amounts.items():
            rate.bucket(now, replicas).take(amount, now)
        self.local.grant(reservation, "process")
        return None

    def _release(self, reservation: LimitReservation, used_tokens: int) -> None:
        self.local.release(reservation)
        for rate, amount in reservation.amounts.items():
            if rate.unit == "tokens" and self._shared and reservation.granted_by == "store":
                self._shared.correct(rate, used_tokens - amount)
            elif rate.unit == "tokens":
                now = monotonic()
                rate.bucket(now, self.replicas).take(used_tokens - amount, now)
        if self._shared and reservation.accounts:
            self._shared.sync_soon()

    def _spend(self, request: Request, attempt: AttemptRecord) -> None:
        labels = self._labels(request, request.model, attempt.backend)
        totals, usd = self.local.counters.edit(labels), attempt.cost_usd
        totals.owned_usd += attempt.owned_usd
        if not usd:
            return
        totals.cost_usd += usd
        if attempt.role == "hedge":
            totals.hedged_usd += usd
        if attempt.estimated:
            totals.estimated_usd += usd
        for account in self.local.charged_for(labels):
            account.spend(usd)

    def _capped(self, request: Request, backend: str) -> list[Account]:
        local = self.local
        accounts = local.keys[request.key], local.teams[request.team], local.backends[backend]
        return [account for account in accounts if account.caps]

    def _labels(self, request: Request, model: str, backend: str) -> UsageLabels:
        day, class_name = self.local.today().day, request.budget.class_name
        return UsageLabels(day, request.key, model, backend, request.team, class_name)


def _latest(rows: Iterable[Row]) -> UsageRows:
    """Of the rows that one writer has under the same labels, the last."""
    latest = {(writer, labels): totals for writer, labels, totals in rows}
    return [(labels, totals) for (_, labels), totals in latest.items()]


async def probe_store(config: Config) -> "ServerSettings | str":
    """Join the store as a replica and leave again. Returns its settings, or the error."""
    policy = Policy(config.routing.settings(), Random())
    return await _shared_accounts(config, LocalAccounts(time.time), policy).probe()


def _output_tokens(request: Request) -> int:
    return (request.max_tokens or DEFAULT_OUTPUT_TOKENS) * request.choices


def _shared_accounts(config: Config, local: LocalAccounts, policy: Policy) -> "SharedAccounts":
    try:
        from router.state.shared import SharedAccounts
    except ModuleNotFoundError:
        raise ConfigError(f"state.url {needs_extra('redis')}") from None
    return SharedAccounts(config.state, local, policy)
