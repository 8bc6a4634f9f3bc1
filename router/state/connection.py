"""One connection to the shared store, with a time limit on every call.

A primary that has been demoted keeps its connections open, and answers READONLY, MASTERDOWN or
LOADING, in words that vary with the server and inside scripts. So errors are not told apart: after
any of them, the next call connects again, which resolves the name again.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from router.config.errors import ConfigError


class StoreError(Exception):
    """The store did not answer, or answered with an error. The text holds no password."""


class StoreConnection:
    """For one task at a time, so that reconnecting interrupts no other."""

    def __init__(self, url: str, timeout_s: float) -> None:
        # Whether the next call must connect again.
        self.stale = False
        self._timeout_s = timeout_s
        try:
            # No retries, because the next update resends whatever this one lost. No socket
            # timeout, because on Python 3.11 it can swallow a cancellation.
            self.redis = Redis.from_url(
                url,
                decode_responses=True,
                protocol=2,
                retry=Retry(NoBackoff(), 0),
                socket_timeout=None,
            )
            self.redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
        except (RedisError, TypeError, ValueError) as error:
            raise ConfigError(f"state.url: the Redis client cannot use it: {error}") from None

    @asynccontextmanager
    async def call(self, due_s: float = 0) -> AsyncIterator[Redis]:
        """Raises `StoreError`. `due_s` is how long the answer is expected to take."""
        try:
            async with asyncio.timeout(due_s + self._timeout_s):
                if self.stale:
                    self.stale = False
                    await self.redis.connection_pool.disconnect()
                yield self.redis
        except TimeoutError:
            self.stale = True
            raise StoreError(f"no answer within {due_s + self._timeout_s:g} s") from None
        except (RedisError, OSError, ValueError, msgspec.MsgspecError) as error:
            self.stale = True
            # An unknown command is quoted with its arguments, which can be the password.
            raise StoreError(str(error).partition(", with args")[0][:300]) from None

    async def close(self) -> None:
        with suppress(StoreError):
            async with self.call() as redis:
                await redis.connection_pool.disconnect()
