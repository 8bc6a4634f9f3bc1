"""One thread for the work on huge requests, which would hold up the event loop for seconds.

It shares the GIL with the loop. So the loop still waits out each single call into C, and the work
must be done in steps. One thread keeps the loop's share of the GIL at a half, however many wait.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

_thread = ThreadPoolExecutor(1, "huge-requests")


async def run_in_worker_if(is_huge: bool, job: Callable[[*Args], T], *args: *Args) -> T:
    if not is_huge:
        return job(*args)

    # A cancelled job stays in the thread's queue until its turn, and must not keep its body alive.
    waiting = [(job, args)]

    def run() -> T:
        job, args = waiting.pop()
        return job(*args)

    try:
        return await asyncio.get_running_loop().run_in_executor(_thread, run)
    finally:
        waiting.clear()
