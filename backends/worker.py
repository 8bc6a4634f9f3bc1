"""One thread for the work on huge requests, which would hold up the event loop for seconds.

It shares the GIL with the loop. So the loop still waits out each single call into C, and the work
must be done in steps. One thread keeps the loop's share of the GIL at a half, however many wait.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

_THREAD_NAME = "huge-requests"
_thread = ThreadPoolExecutor(1, _THREAD_NAME)
# A call into C over this many bytes takes milliseconds.
_LONG_CALL_BYTES = 2**20
_LOOP_TURN_S = 0.002


def yield_to_loop(read: Sized) -> None:
    """Call it after a pass over these bytes that could not be done in steps.

    It sleeps so that the event loop can run. The loop releases the GIL at each system call, and
    would otherwise wait for another long pass each time.
    """
    if len(read) > _LONG_CALL_BYTES and threading.current_thread().name.startswith(_THREAD_NAME):
        time.sleep(_LOOP_TURN_S)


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
