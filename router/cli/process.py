"""The gateway as a process: its signals, its limits, and how it stops."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from fastapi import APIRouter

from backends.tasks import keep_running
from router.api.server import serving
from router.cli.reload import Reloader
from router.gateway import Gateway
from router.telemetry.logs import set_up_logging

log = logging.getLogger(__name__)

Background = Callable[[str], Coroutine[Any, Any, None]]


@asynccontextmanager
async def running(
    gateway: Gateway,
    reloader: Reloader | None = None,
    extra_admin_routes: Sequence[APIRouter] = (),
    background: Background | None = None,
) -> AsyncIterator[str]:
    """Yields the URL, then serves until a signal, and drains. A second signal cuts that short.

    `background` is given the URL too, and runs until the first signal.
    """
    set_up_logging(gateway.config.telemetry)
    stop, force_stop, hang_up = asyncio.Event(), asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        _on_signal(number, lambda: (force_stop if stop.is_set() else stop).set())
    if sys.platform != "win32":
        _on_signal(signal.SIGHUP, hang_up.set)
        _raise_file_limit()

    async with serving(gateway, extra_admin_routes) as url, asyncio.TaskGroup() as group:
        yield url
        # Objects made at start-up live until exit, so the garbage collector can skip them.
        gc.freeze()
        # Open streams hold many objects and leave no cycles, so the default of 700 is wasteful.
        # A pass over the middle generation stalls the loop, so that one is kept small.
        gc.set_threshold(10_000, 0, 60)
        gc.enable()
        # The loop gives up the GIL for each read and write. While a thread works on a huge body, a
        # reload or a report, it would by default wait 5 ms to get it back.
        sys.setswitchinterval(0.0001)
        tasks = [keep_running("runs the demo", partial(background, url))] if background else []
        if reloader:
            tasks.append(reloader.follow(gateway, hang_up))
        await stop.wait()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

        if gateway.in_flight:
            log.info("Draining %d requests. Signal again to stop now.", gateway.in_flight)
        endings = [group.create_task(gateway.drain()), group.create_task(force_stop.wait())]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        for ending in endings:
            ending.cancel()


def _on_signal(number: int, callback: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    try:
        loop.add_signal_handler(number, callback)
    except NotImplementedError:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))


def _raise_file_limit() -> None:
    """Each stream holds two sockets, and the usual soft limit is 1,024."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
