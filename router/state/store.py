"""The client of the shared store, Redis or Valkey. It runs the Lua scripts beside it there."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qs, urlsplit

import msgspec
from msgspec import Struct
from redis.exceptions import ResponseError

from router.config.state import StateConfig
from router.state.connection import StoreConnection, StoreError
from router.state.store_rows import PackedRow, label_patterns, unpack_day
from router.state.usage import Caller, UsageRows

# Part of every key. What an earlier release would misread goes in a new format: see store_rows.py.
_FORMATS = ("v1", "v2")
# A member of `days`, which a set that was lost and then added to lacks. It sorts before every day.
_INTACT = "!intact"


class ServerSettings(NamedTuple):
    # Empty if the server does not tell.
    eviction_policy: str
    is_replica: bool


class ReserveRequest(Struct):
    usd: float
    accounts: list[str]
    # Account, period, limit.
    caps: list[tuple[str, str, float]]
    # Rate id, limit a minute, amount to take.
    rates: list[tuple[str, int, int]]


class Update(Struct):
    """All that a replica tells and asks the store in one round trip. `sync.lua` reads it."""

    replica: str
    # Updates are numbered. `confirmed` is the last one that the store acknowledged.
    number: int
    confirmed: int
    lease_s: float
    is_leaving: bool
    day: str
    month: str
    is_new_day: bool
    # The days to check for lost usage, the oldest first. Never empty on a new day.
    recent_days: list[str]
    # By day, the last confirmed update that delivered rows of that day.
    receipts: dict[str, int]
    rows: list[PackedRow]
    reserved: dict[str, float]
    corrections: list[tuple[str, int, int]]
    reserve_requests: list[ReserveRequest]
    # Accounts whose balances are wanted, with the least that the day's and month's spend can be.
    watched: list[tuple[str, float, float]]


class ReserveResult(Struct, array_like=True):
    # The kind of limit that was exceeded. `index` is its place in the request's caps or rates.
    limit: Literal["none", "cap", "rate"]
    index: int = 0
    wait_s: float = 0.0


class Balance(Struct, array_like=True):
    day_usd: float
    month_usd: float
    reserved_usd: float
    others_reserved_usd: float


class SyncResult(Struct, array_like=True):
    replicas: int
    results: list[ReserveResult]
    balances: list[Balance]


class Store:
    def __init__(self, config: StateConfig) -> None:
        assert config.url
        url = config.url.get_secret_value()
        parts = urlsplit(url)
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        place = f"{self.address} {parse_qs(parts.query).get('db')} {config.prefix}"
        self.id = hashlib.sha256(place.encode()).hexdigest()[:12]
        self._prefixes = [f"{config.prefix}:{name}:" for name in _FORMATS]
        # All but usage is in the first format only.
        self._prefix = self._prefixes[0]
        self._connections = [StoreConnection(url, config.timeout_s) for _ in range(4)]
        self._syncer, self._publisher, self._subscriber, self._reader = self._connections
        self._reading = asyncio.Lock()
        self._sync = self._syncer.redis.register_script(_script("sync.lua"))
        self._read_usage = self._reader.redis.register_script(_script("read_usage.lua"))
        # Pub/sub channels are shared by all databases, so the name includes the database.
        database = self._syncer.redis.connection_pool.connection_kwargs.get("db", 0)
        self._channel = f"{self._prefix}load:{database}"

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections))

    async def sync(self, update: Update) -> SyncResult | None:
        """`None` if the store has lost data that it had confirmed. Then nothing was done."""
        reconnects = self._syncer.stale
        async with self._syncer.call():
            reply = await self._sync(args=[*self._prefixes, msgspec.json.encode(update)])
            result = msgspec.json.decode(reply, type=SyncResult, strict=False) if reply else None
        if reconnects:
            # A demoted primary still relays messages, so these two would never leave it.
            self._publisher.stale = self._subscriber.stale = True
        return result

    async def publish(self, message: bytes) -> None:
        async with self._publisher.call() as redis:
            await redis.publish(self._channel, message)

    @asynccontextmanager
    async def subscription(self) -> AsyncIterator[Callable[[float], Awaitable[str]]]:
        """Yields a function that waits up to a given number of seconds for the next message."""

        async def receive(due_s: float) -> str:
            # The client subscribes again by itself when it reconnects.
            async with self._subscriber.call(due_s):
                while not (message := await channel.get_message(True, None)):
                    pass
            return str(message["data"])

        async with self._subscriber.redis.pubsub() as channel:
            async with self._subscriber.call():
                await channel.subscribe(self._channel)
            yield receive

    async def usage(self, first_day: str, last_day: str, caller: Caller | None) -> UsageRows:
        found, patterns = [], label_patterns(caller)
        async with self._reading:
            # A demoted primary still answers reads, with old data.
            self._reader.stale = True
            for day in (day for day in await self._days() if first_day <= day <= last_day):
                keys = [f"{prefix}usage:{day}" for prefix in self._prefixes]
                async with self._reader.call():
                    reply = await self._read_usage(keys, patterns)
                try:
                    found += await asyncio.to_thread(unpack_day, day, reply, caller)
                except msgspec.MsgspecError as error:
                    raise StoreError(f"the usage of {day} is malformed: {error}") from None
        return found

    async def settings(self) -> ServerSettings:
        """Managed services forbid CONFIG, and an ACL can forbid INFO, so both are tried."""
        told: dict[Any, Any] = {}
        with suppress(StoreError):
            async with self._reader.call() as redis:
                told |= await redis.info()
        with suppress(StoreError):
            async with self._reader.call() as redis:
                told |= await redis.config_get("maxmemory-policy")
        policy = told.get("maxmemory_policy") or told.get("maxmemory-policy") or ""
        return ServerSettings(str(policy), told.get("role") in ("slave", "replica"))

    async def _days(self) -> set[str]:
        """The days that may have usage. If their set was lost, it is rebuilt from the keys."""
        days_key = f"{self._prefix}days"
        async with self._reader.call() as redis:
            days = {str(day) for day in await redis.smembers(days_key)}
        if _INTACT not in days:
            pattern = f"{self._prefix.removesuffix('v1:')}v?:usage:????-??-??"
            cursor = None
            # An ACL may forbid SCAN, and a full store the write. Then use what is known.
            while cursor != 0:
                async with self._reader.call() as redis:
                    try:
                        cursor, keys = await redis.scan(cursor or 0, pattern, count=10_000)
                        days.update(str(key).rpartition(":")[2] for key in keys)
                        if cursor == 0:
                            await redis.sadd(days_key, _INTACT, *days)
                    except ResponseError:
                        break
        return days - {_INTACT}


def _script(name: str) -> str:
    return (files(__package__) / name).read_text()
