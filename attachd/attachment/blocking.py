"""Keeps work that a job can block, such as any read of its memory, off trio's thread."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar, TypeVarTuple

import trio

from attachd.protocol.errors import OperationTimedOut

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

READ_SECONDS = 10.0


async def read_job(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Gives up at a deadline, and leaves the thread behind; so `function` must change nothing."""
    with trio.move_on_after(READ_SECONDS):
        # A limiter of its own, so that threads stuck on one job never keep another waiting.
        limiter = trio.CapacityLimiter(1)
        return await trio.to_thread.run_sync(partial(function, *arguments), abandon_on_cancel=True, limiter=limiter)
    raise OperationTimedOut(f"reading it took more than {READ_SECONDS:g} s; look for a hung file system")


async def in_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For our own files. Runs to its end."""
    return await trio.to_thread.run_sync(partial(function, *arguments), limiter=trio.CapacityLimiter(1))


def backoff(elapsed: float) -> float:
    """How long to wait before the next try: soon at first, and ever more rarely."""
    return min(max(elapsed / 4, 0.001), 60.0)
