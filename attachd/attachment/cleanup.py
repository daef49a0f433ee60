"""Takes an attachment out of the job and out of every fork that inherited it."""

from contextlib import suppress

import trio

from attachd.attachment.blocking import read_job
from attachd.attachment.checks import attachments_in
from attachd.attachment.removal import Removal
from attachd.patching.journal import Journal
from attachd.process.family import forks_of, shares_memory_with_parent
from attachd.process.handle import Process
from attachd.process.maps import Maps
from attachd.protocol.errors import Error

_READS_OF_A_CHANGING_FORK = 5


class Cleanup:
    def __init__(self, job: Process | None, journal: Journal) -> None:
        self.job = Removal(job, journal) if job else None
        self._journal = journal
        self._unfinished: dict[tuple[int, int], Removal] = {}
        self._sweeps_due = 1
        self._swept = trio.Event()

    @property
    def unfinished(self) -> list[Removal]:
        return list(self._unfinished.values())

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            if self.job:
                self._start(nursery, self.job)
            await self._sweep(nursery)
        self._journal.discard()

    async def answered(self) -> None:
        """Returns when every process is clean, or has had its time."""
        while self._sweeps_due or not all(removal.answered.is_set() for removal in self.unfinished):
            if self._sweeps_due:
                await self._swept.wait()
            for removal in self.unfinished:
                await removal.answered.wait()

    def try_again(self) -> None:
        for removal in self.unfinished:
            removal.try_again()

    def _start(self, nursery: trio.Nursery, removal: Removal) -> None:
        self._unfinished[_key(removal.process)] = removal
        self._sweeps_due += 1
        nursery.start_soon(self._remove, nursery, removal)

    async def _remove(self, nursery: trio.Nursery, removal: Removal) -> None:
        """A process hands on what it holds until it is clean, so look for forks at each stage."""

        async def run_then_sweep() -> None:
            await removal.run()
            del self._unfinished[_key(removal.process)]
            if removal is not self.job:
                removal.process.close()
            if answered_early:
                self._sweeps_due += 1
                await self._sweep(nursery)

        answered_early = False
        nursery.start_soon(run_then_sweep)
        await removal.answered.wait()
        answered_early = _key(removal.process) in self._unfinished
        await self._sweep(nursery)

    async def _sweep(self, nursery: trio.Nursery) -> None:
        with suppress(Error):
            for fork in await read_job(self._heirs):
                if _key(fork) in self._unfinished:
                    fork.close()
                else:
                    self._start(nursery, Removal(fork, self._journal))
        self._sweeps_due -= 1
        self._swept.set()
        self._swept = trio.Event()

    def _heirs(self) -> list[Process]:
        heirs = []
        for fork in forks_of(self._journal.process.stack_start, self._journal.attached_ticks):
            if fork.pid != self._journal.process.pid and self._is_heir(fork):
                heirs.append(fork)
            else:
                fork.close()
        return heirs

    def _is_heir(self, fork: Process) -> bool:
        for _ in range(_READS_OF_A_CHANGING_FORK):
            with suppress(OSError):
                # A vfork child's memory is its parent's, and is cleaned with the parent stopped.
                return not shares_memory_with_parent(fork) and self._journal.id in attachments_in(Maps.of(fork))
        return False


def _key(process: Process) -> tuple[int, int]:
    return process.pid, process.start_ticks
