"""One process, pinned by a pidfd so that a reused PID is never mistaken for it."""

import copy
import os
import select
from typing import Self

import trio

from attachd.process import procfs
from attachd.protocol.errors import NoSuchProcess, NotAttachable, PermissionDenied
from attachd.protocol.text import from_job


def has_exited(pidfd: int) -> bool:
    poll = select.poll()
    poll.register(pidfd, select.POLLIN)
    return bool(poll.poll(0))


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        try:
            group = int(procfs.read_status(f"/proc/{pid}")["Tgid"])
            if group != pid:
                raise NotAttachable(f"it is a thread of process {group}; give that PID instead")
            # A file object, so that a read abandoned in another thread can never hit a reused number.
            self.pidfd = open(os.pidfd_open(pid), "rb", buffering=0)  # noqa: SIM115
            try:
                stat = procfs.read_stat(f"/proc/{pid}")
            except OSError:
                self.close()
                raise
        except procfs.GONE:
            raise NoSuchProcess("there is no such process; check the PID with `ps`") from None
        except PermissionError:
            raise PermissionDenied("/proc hides it from the daemon's user; run as root") from None
        self.name = from_job(stat.name)
        self.start_ticks = stat.start_ticks

    def __str__(self) -> str:
        return f"{self.pid} ({self.name})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def copy(self) -> Self:
        """With a pidfd of its own, for an owner that outlives this one."""
        twin = copy.copy(self)
        twin.pidfd = open(os.dup(self.pidfd.fileno()), "rb", buffering=0)  # noqa: SIM115
        return twin

    def close(self) -> None:
        self.pidfd.close()

    def has_exited(self) -> bool:
        return has_exited(self.pidfd.fileno())

    async def wait_for_exit(self) -> None:
        # On a copy, because trio lets only one task wait on a descriptor.
        with self.copy() as twin:
            await trio.lowlevel.wait_readable(twin.pidfd)

    def thread_ids(self) -> list[int]:
        return [int(name) for name in os.listdir(f"/proc/{self.pid}/task")]

    def thread_count(self) -> int:
        """One atomic reading, whereas a listing can skip threads while others exit."""
        return os.stat(f"/proc/{self.pid}/task").st_nlink - 2

    def thread_dir(self, tid: int) -> str:
        return f"/proc/{self.pid}/task/{tid}"

    def is_running_thread(self, tid: int) -> bool:
        try:
            return not procfs.read_stat(self.thread_dir(tid)).exiting
        except procfs.GONE:
            return False

    def live_thread(self) -> int:
        """A thread through which /proc shows the process: an exited main thread shows nothing."""
        if self.is_running_thread(self.pid):
            return self.pid
        for tid in self.thread_ids():
            if self.is_running_thread(tid):
                return tid
        raise ProcessLookupError(f"{self} has no running thread")

    def live_dir(self) -> str:
        return self.thread_dir(self.live_thread())
