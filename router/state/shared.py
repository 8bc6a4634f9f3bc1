"""Syncing one replica's accounts with the shared store.

One task makes every round trip, so updates stay in order and concurrent reservations are batched.
An update carries the replica's usage and reservations as totals, not as deltas. A lost reply or a
cancelled caller therefore needs no rollback: the next update corrects the store.

When the store has lost data, a replica recovers in four steps, so that the replicas' steps overlap:

1. It pauses. Replicas of the first release resend now, and add to spend whatever is already there.
2. It raises each cap's spend to the last known value. That includes replicas that have exited.
3. It resends its rows. What the store had never confirmed is added on top of that spend.
4. It waits `RECOVERY_S` for the others, as after any outage, and then trusts the store again.
"""

import asyncio
from contextlib import suppress
from time import monotonic

from backends.tasks import keep_running
from router.config.state import StateConfig
from router.policy.policy import Policy
from router.state import refusals
from router.state.calendar import Today
from router.state.connection import StoreError
from router.state.delivery import HELD_BACK, Delivery, UsageBatch
from router.state.gossip import Gossip
from router.state.limits import Account, Cap, ExceededLimit, LimitReservation, LocalAccounts, Rate
from router.state.status import StoreStatus
from router.state.stopping import stop
from router.state.store import (
    Balance,
    ReserveRequest,
    ReserveResult,
    ServerSettings,
    Store,
    Update,
)
from router.state.store_rows import pack_rows
from router.state.usage import Caller, Row, UsageRows

_INTERVAL_S = 0.25
_REFRESH_S = 1.0
# A replica that is silent for this much longer than `timeout_s` loses its reservations.
LEASE_S = 4.0
# After an outage, the store's balances are ignored for this long while the replicas resend usage.
RECOVERY_S = 2.0

# Whether the store answered, and the limit that was exceeded if it refused.
ReserveReply = tuple[bool, ExceededLimit | None]
_UNANSWERED: ReserveReply = (False, None)
_Waiter = tuple[LimitReservation, asyncio.Future[ReserveReply]]


class SharedAccounts:
    def __init__(self, config: StateConfig, local: LocalAccounts, policy: Policy) -> None:
        self.store = Store(config)
        self.status = StoreStatus(
            f"The shared store {self.store.address}",
            "Routing goes on from what this replica knows, caps follow state.when_down, "
            "and usage is delivered when it is back.",
        )
        self.replicas = 1
        self.gossip = Gossip(self.store, local.counters.replica_id, policy, config.load_interval_s)
        self._config, self._local = config, local
        # A caller may wait for the round trip in progress, and then for its own.
        self._wait_s = 2 * config.timeout_s
        self._delivery = Delivery(local.counters)
        self._waiting: list[_Waiter] = []
        self._corrections: dict[Rate, int] = {}
        self._number = self._confirmed = 0
        self._confirmed_day = ""
        self._refresh_at = 0.0
        self._back_since: float | None = None
        # After data loss, when steps 2 and 3 begin.
        self._raise_spend_at = self._resend_at = 0.0
        self._closing = False
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def start(self, inherited: list[Row]) -> None:
        self._delivery.inherit(inherited)
        await self._sync()
        while self._delivery.has_backlog and not self.status.problem:
            # Reading every cap is slow, so only the last batch forces it.
            if self._delivery.is_at_last_batch:
                self._refresh_at = 0.0
            await self._sync()
        self._task = keep_running("syncs with the shared store", self._run)
        self.gossip.start()

    async def close(self) -> None:
        self._closing = True
        self._wake.set()
        await self.gossip.close()
        if self._task:
            await stop([self._task], self._wait_s + self._config.timeout_s)
        await self.store.close()

    async def probe(self) -> ServerSettings | str:
        """Test the store, in place of `start` and `close`. Returns its settings, or the error."""
        try:
            await self.store.sync(self._update(HELD_BACK, [], self._local.today(), leaving=True))
            await self.store.publish(b"")
            return await self.store.settings()
        except StoreError as error:
            return f"{self.store.address} fails: {error}"
        finally:
            await self.store.close()

    async def reserve(self, reservation: LimitReservation) -> ReserveReply:
        """What the store grants is recorded locally too, even if this call is cancelled."""
        if self.status.problem or self._closing:
            return _UNANSWERED
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[ReserveReply] = loop.create_future()
        self._waiting.append((reservation, reply))
        self._wake.set()
        timer = loop.call_later(self._wait_s, self._give_up, reply)
        try:
            return await reply
        finally:
            timer.cancel()

    def correct(self, rate: Rate, amount: int) -> None:
        """Charge a rate more tokens, or refund some, with the next update."""
        self._corrections[rate] = self._corrections.get(rate, 0) + amount

    def sync_soon(self) -> None:
        if not self.status.problem:
            self._wake.set()

    async def refresh(self) -> None:
        """Deliver this replica's usage and read every cap now, if the store is up."""
        self._refresh_at = 0.0
        await self.reserve(LimitReservation())

    async def usage(self, first_day: str, last_day: str, caller: Caller | None) -> UsageRows:
        await self.refresh()
        try:
            if self.status.problem:
                raise StoreError(self.status.problem)
            return await self.store.usage(first_day, last_day, caller)
        except StoreError as error:
            problem = f"Usage is in the shared store, which fails: {error}"
            raise refusals.usage_unavailable(problem) from None

    async def _run(self) -> None:
        while not self._closing:
            hurry = self._delivery.has_backlog and self._is_up
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if hurry else _INTERVAL_S):
                    await self._wake.wait()
            self._wake.clear()
            if not self._closing:
                await self._sync()
        # One try can find a demoted primary, and the next a new one that lacks data.
        failures = 0
        while failures < 3:
            failures = 0 if await self._sync(leaving=True) else failures + 1
            if not (failures or self._delivery.has_unsent):
                break

    @property
    def _is_up(self) -> bool:
        return not self.status.problem or self._back_since is not None

    async def _sync(self, leaving: bool = False) -> bool:
        """One round trip. However it ends, no usage is dropped and no caller is left waiting."""
        trusted = not self.status.problem or self._has_recovered()
        waiting, self._waiting = [w for w in self._waiting if not w[1].done()], []
        if leaving:
            self._raise_spend_at = self._resend_at = 0.0
        batch = HELD_BACK if monotonic() < self._resend_at else self._delivery.take(trusted)
        # Stays the problem unless the round trip ends in a way that is expected.
        problem: str | None = "an update was interrupted"
        try:
            await self._exchange(batch, waiting, trusted, leaving)
            problem = None
        except StoreError as error:
            problem = str(error)
        finally:
            if problem is not None:
                self._delivery.put_back(batch)
                self._fail(problem, [reply for _, reply in waiting])
        return problem is None

    async def _exchange(
        self, batch: UsageBatch, waiting: list[_Waiter], trusted: bool, leaving: bool
    ) -> None:
        """The store's balances are used only if `trusted`: it is not recovering from an outage."""
        local, now, today = self._local, monotonic(), self._local.today()
        # Keep each list of caps: the store answers by index, and a reload can change the list.
        asked = [(reservation, reservation.caps, reply) for reservation, reply in waiting]
        is_new_day = today.day != self._confirmed_day
        if is_new_day:
            self._delivery.forget_old(today)
        refreshes = now >= self._refresh_at or is_new_day
        # In a recovery, restore every cap's spend with a backlog's first batch only. Doing so with
        # each batch would hog the store.
        if self.status.problem and (self._back_since is None or not batch.is_backlog):
            refreshes = True
        watched = self._watched(batch, waiting, refreshes) if now >= self._raise_spend_at else set()
        own_usd = {account: account.own_usd for account in watched}
        update = self._update(batch, [reservation for reservation, _ in waiting], today, leaving)
        update.watched = [
            (it.id, it.day.synced_spent_usd, it.month.synced_spent_usd) for it in own_usd
        ]
        if refreshes:
            self._refresh_at = now + _REFRESH_S
            update.is_new_day, update.recent_days = is_new_day, today.recent_days
            update.receipts = self._delivery.receipts

        if (answer := await self.store.sync(update)) is None:
            self._confirmed = 0
            self._raise_spend_at = monotonic() + RECOVERY_S / 3
            self._resend_at = self._raise_spend_at + RECOVERY_S / 3
            self._delivery.resend_all()
            raise StoreError("it has lost data, which the replicas are sending again")

        self._confirmed, self._confirmed_day = update.number, today.day
        self._delivery.confirm(batch, update.number)
        if today is local.today():
            for (account, sent_usd), balance in zip(own_usd.items(), answer.balances, strict=True):
                account.day.synced_spent_usd = balance.day_usd
                account.month.synced_spent_usd = balance.month_usd
                # Until the store has all of the ledger's rows, its spend may be too low.
                if trusted and not self._delivery.has_unsent_inherited:
                    _apply_balance(account, balance, account.own_usd - sent_usd)
        if not trusted:
            if batch is not HELD_BACK and (batch.is_backlog or self._back_since is None):
                self._back_since = now
            return
        self.status.worked()
        self.replicas, self._back_since = answer.replicas, None
        for (reservation, caps, reply), result in zip(asked, answer.results, strict=True):
            if not reply.done():
                reply.set_result((True, self._apply(reservation, caps, result)))

    def _watched(self, batch: UsageBatch, waiting: list[_Waiter], all_capped: bool) -> set[Account]:
        """The accounts whose balances to ask for."""
        watched = {account for reservation, _ in waiting for account in reservation.accounts}
        if all_capped:
            watched.update(self._local.capped)
        # If the store has lost spend, it must be raised before these rows add to it.
        for _, labels, _ in batch.own:
            for account in self._local.charged_for(labels):
                if account.caps:
                    watched.add(account)
        return watched

    def _update(
        self, batch: UsageBatch, reservations: list[LimitReservation], today: Today, leaving: bool
    ) -> Update:
        self._number += 1
        corrections, self._corrections = self._corrections, {}
        days = {today.day, *(row.labels.day for row in batch.own + batch.inherited)}
        receipts = self._delivery.receipts
        return Update(
            replica=self._local.counters.replica_id,
            number=self._number,
            confirmed=self._confirmed,
            lease_s=LEASE_S + self._config.timeout_s,
            is_leaving=leaving,
            day=today.day,
            month=today.month,
            is_new_day=False,
            recent_days=[],
            receipts={day: receipts[day] for day in days if day in receipts},
            rows=pack_rows(self._delivery.with_earlier_totals(batch)),
            reserved={account.id: account.own_reserved_usd for account in self._local.reserving},
            corrections=[(rate.id, rate.per_minute, more) for rate, more in corrections.items()],
            reserve_requests=[_reserve_request(reservation) for reservation in reservations],
            watched=[],
        )

    def _apply(
        self, reservation: LimitReservation, caps: list[Cap], result: ReserveResult
    ) -> ExceededLimit | None:
        if result.limit == "cap":
            return caps[result.index]
        if result.limit == "rate":
            return reservation.rates[result.index], result.wait_s
        self._local.grant(reservation, "store")
        return None

    def _has_recovered(self) -> bool:
        return self._back_since is not None and monotonic() - self._back_since >= RECOVERY_S

    def _give_up(self, reply: asyncio.Future[ReserveReply]) -> None:
        if not reply.done():
            self._fail(f"no answer within {self._wait_s:g} s", [reply])

    def _fail(self, problem: str, replies: list[asyncio.Future[ReserveReply]]) -> None:
        """Count the store as down, and answer these callers and those of the next update."""
        self.status.failed(problem)
        self._back_since = None
        for reply in replies + [reply for _, reply in self._waiting]:
            if not reply.done():
                reply.set_result(_UNANSWERED)


def _reserve_request(reservation: LimitReservation) -> ReserveRequest:
    return ReserveRequest(
        reservation.usd,
        [account.id for account in reservation.accounts],
        [(cap.account.id, cap.period, cap.limit_usd) for cap in reservation.caps],
        [(rate.id, rate.per_minute, amount) for rate, amount in reservation.amounts.items()],
    )


def _apply_balance(account: Account, balance: Balance, unsent_usd: float) -> None:
    account.others_reserved_usd = balance.others_reserved_usd
    for cap, spent_usd in ((account.day, balance.day_usd), (account.month, balance.month_usd)):
        cap.spent_usd = spent_usd + unsent_usd
        cap.synced_usd = spent_usd + balance.reserved_usd
