"""Spend caps and rate limits, and this process's view of their balances. No I/O."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from backends.token_bucket import TokenBucket
from router.config.schema import Config
from router.config.state import Rates, SpendCaps
from router.state.calendar import Period, Today
from router.state.usage import KEPT_DAYS, Row, UsageCounters, UsageLabels

log = logging.getLogger(__name__)

Scope = Literal["key", "team", "backend"]
Unit = Literal["requests", "tokens"]

# Sums of floats are not exact, and a cap that is met exactly has not been passed.
_ROUNDING_USD = 1e-12


class _SavedSpend(NamedTuple):
    """A `Cap`'s figures for a period that is not the present one."""

    spent_usd: float = 0.0
    synced_usd: float | None = None
    synced_spent_usd: float = 0.0


@dataclass(slots=True, eq=False)
class Cap:
    """An account's spend in one period. Counted even with no limit, as a reload can add one."""

    account: "Account"
    period: Period
    limit_usd: float = float("inf")
    spent_usd: float = 0.0
    # Spent plus reserved by all replicas at the last sync. `None` before the first sync.
    synced_usd: float | None = None
    # The most that the store has ever reported as spent. If it loses data, it is told this.
    synced_spent_usd: float = 0.0
    # By day or month. A clock that was wrong can return to any of them.
    _saved: dict[str, _SavedSpend] = field(default_factory=dict)

    def restore(self, period: str, present: str, usd: float) -> None:
        """Add spend from the ledger's file."""
        if period == present:
            self.spent_usd += usd
        else:
            self._saved[period] = _SavedSpend(
                self._saved.get(period, _SavedSpend()).spent_usd + usd
            )

    def change_period(self, old: str, new: str) -> None:
        if self.spent_usd:
            self._saved[old] = _SavedSpend(self.spent_usd, self.synced_usd, self.synced_spent_usd)
        unspent = _SavedSpend(synced_usd=None if self.synced_usd is None else 0.0)
        self.spent_usd, self.synced_usd, self.synced_spent_usd = self._saved.pop(new, unspent)
        while len(self._saved) > KEPT_DAYS:
            del self._saved[next(iter(self._saved))]

    def is_spent(self, usd: float) -> bool:
        """Whether `usd` would exceed the cap even if every reservation were released."""
        return self.spent_usd + usd > self.limit_usd + _ROUNDING_USD

    def has_room(self, usd: float, replicas: int = 1) -> bool:
        """Each replica may use an equal share of what was left at the last sync."""
        synced_usd = self.synced_usd or 0.0
        limit_usd = synced_usd + (self.limit_usd - synced_usd) / replicas
        return self.spent_usd + self.account.reserved_usd + usd <= limit_usd + _ROUNDING_USD


@dataclass(slots=True, eq=False)
class Rate:
    """A limit on requests or tokens a minute."""

    account: "Account"
    unit: Unit
    per_minute: int
    _bucket: TokenBucket = field(default_factory=lambda: TokenBucket(0, 0))

    @property
    def id(self) -> str:
        return f"{self.account.id}:{self.unit}"

    def bucket(self, now: float, replicas: int = 1) -> TokenBucket:
        """This replica's share of the limit, for use when there is no shared store to ask."""
        bucket, capacity = self._bucket, self.per_minute / replicas
        # The limit or the number of replicas may have changed. What has been used still counts.
        bucket.refill_per_s = capacity / 60
        bucket.set_level(capacity - (bucket.capacity - bucket.level(now)), now)
        bucket.capacity = capacity
        return bucket


class Account:
    """A key, a team or a backend."""

    def __init__(self, scope: Scope, name: str) -> None:
        self.scope, self.name, self.id = scope, name, f"{scope}:{name}"
        self.day, self.month = Cap(self, "day"), Cap(self, "month")
        # The caps that have a limit. The month is first, so a refusal names the later reset.
        self.caps: list[Cap] = []
        self.rates: list[Rate] = []
        # This process's spend since it started.
        self.own_usd = 0.0
        self.own_reserved_usd = self.others_reserved_usd = 0.0
        self.reservations = 0
        self._limits: tuple[float | None, ...] = (None,) * 4

    @property
    def reserved_usd(self) -> float:
        return self.own_reserved_usd + self.others_reserved_usd

    def limit(self, caps: SpendCaps, rates: Rates) -> None:
        # A reload calls this for thousands of accounts, of which few have changed.
        given = caps.day, caps.month, rates.requests_per_minute, rates.tokens_per_minute
        if given == self._limits:
            return
        self._limits, self.caps = given, []
        for cap, limit_usd in ((self.month, caps.month), (self.day, caps.day)):
            if limit_usd is None:
                cap.synced_usd = None
            else:
                cap.limit_usd = limit_usd
                self.caps.append(cap)
        known, self.rates = {rate.unit: rate for rate in self.rates}, []
        limits: dict[Unit, int | None] = {
            "requests": rates.requests_per_minute,
            "tokens": rates.tokens_per_minute,
        }
        for unit, per_minute in limits.items():
            if per_minute:
                rate = known.get(unit) or Rate(self, unit, per_minute)
                rate.per_minute = per_minute
                self.rates.append(rate)

    def spend(self, usd: float) -> None:
        self.own_usd += usd
        self.day.spent_usd += usd
        self.month.spent_usd += usd


@dataclass(slots=True, eq=False)
class LimitReservation:
    """Dollars reserved under spend caps and tokens under rate limits, granted all or nothing."""

    accounts: Sequence[Account] = ()
    usd: float = 0.0
    rates: Sequence[Rate] = ()
    tokens: int = 0
    # Whose token buckets were charged, and so must be corrected at the end.
    granted_by: Literal["process", "store"] | None = None
    # What it takes from each rate.
    amounts: dict[Rate, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Reserve at most a full bucket. If this replica died, a larger estimate would never be
        # refunded, and would leave the bucket in debt.
        for rate in self.rates:
            self.amounts[rate] = min(self.tokens, rate.per_minute) if rate.unit == "tokens" else 1

    @property
    def caps(self) -> list[Cap]:
        return [cap for account in self.accounts for cap in account.caps]


# Why a reservation was refused: a cap, or a rate with the seconds until it has room.
ExceededLimit = Cap | tuple[Rate, float]


class _AccountsByName(dict[str, Account]):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __missing__(self, name: str) -> Account:
        return self.setdefault(name, Account(self._scope, name))


class LocalAccounts:
    """This process's copy of every account, and its own usage counters."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.counters = UsageCounters()
        self.keys = _AccountsByName("key")
        self.teams = _AccountsByName("team")
        self.backends = _AccountsByName("backend")
        self.capped: list[Account] = []
        self.reserving: set[Account] = set()
        self._configured: list[Account] = []
        self._today = Today(clock())

    def today(self) -> Today:
        """Call before using an account, because this moves the caps to the clock's day."""
        unix_s, old = self.clock(), self._today
        if not old.starts_unix_s <= unix_s < old.ends_unix_s:
            new = self._today = Today(unix_s)
            if new.day < old.day:
                log.warning("The clock went back from %s to %s. Caps follow it.", old.day, new.day)
            for account in self._accounts():
                account.day.change_period(old.day, new.day)
                if new.month != old.month:
                    account.month.change_period(old.month, new.month)
        return self._today

    def caps(self) -> list[Cap]:
        self.today()
        return [cap for account in self.capped for cap in account.caps]

    def charged_for(self, labels: UsageLabels) -> tuple[Account, ...]:
        """The accounts whose caps a row's cost counts against."""
        return self.keys[labels.key], self.teams[labels.team], self.backends[labels.backend]

    def configure(self, config: Config) -> None:
        configured = []
        for accounts, entries in (
            (self.keys, config.keys),
            (self.teams, config.teams),
            (self.backends, config.backends),
        ):
            for name, entry in entries.items():
                accounts[name].limit(entry.spend_usd, entry.rate)
                configured.append(accounts[name])
        for removed in set(self._configured).difference(configured):
            removed.limit(SpendCaps(), Rates())
        self._configured = configured
        self.capped = [account for account in configured if account.caps]

    def restore(self, rows: Iterable[Row]) -> None:
        today = self.today()
        for _, labels, totals in rows:
            for account in self.charged_for(labels):
                account.day.restore(labels.day, today.day, totals.cost_usd)
                account.month.restore(labels.day[:7], today.month, totals.cost_usd)

    def grant(self, reservation: LimitReservation, by: Literal["process", "store"]) -> None:
        reservation.granted_by = by
        for account in reservation.accounts:
            account.reservations += 1
            account.own_reserved_usd += reservation.usd
            self.reserving.add(account)

    def release(self, reservation: LimitReservation) -> None:
        for account in reservation.accounts:
            account.reservations -= 1
            account.own_reserved_usd -= reservation.usd
            if not account.reservations:
                account.own_reserved_usd = 0.0
                self.reserving.discard(account)

    def _accounts(self) -> list[Account]:
        return [*self.keys.values(), *self.teams.values(), *self.backends.values()]
