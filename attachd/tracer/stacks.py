"""Where the threads of a paused job will go on: now, and when their signal handlers return."""

from collections.abc import Iterator

from attachd.process.maps import Maps
from attachd.tracer.pause import Pause
from attachd.tracer.x86_64 import Interrupted, signal_frames

MAX_SCAN_BYTES = 1024 * 1024
_MAX_STACKS = 4


class Stacks:
    def __init__(self, pause: Pause, maps: Maps) -> None:
        """`maps` is from before the pause, and is read again only if it lacks a stack."""
        self._pause = pause
        self._maps = maps
        self._maps_are_fresh = False

    def fresh_maps(self) -> Maps:
        if not self._maps_are_fresh:
            self._maps, self._maps_are_fresh = Maps.of(self._pause.process), True
        return self._maps

    def in_use(self, tid: int, sp: int) -> bytes:
        """The stack from `sp` up."""
        mapping = self._maps.at(sp)
        if not mapping or "w" not in mapping.permissions:
            mapping = self.fresh_maps().at(sp)
        if not mapping:
            return b""
        thread_block = self._pause.threads[tid].thread_pointer  # lies at the top of a pthread's stack
        end = min(mapping.end, sp + MAX_SCAN_BYTES, thread_block if thread_block > sp else mapping.end)
        return self._pause.memory.peek(sp, end - sp)

    def interrupted(self, tid: int) -> list[Interrupted]:
        """The places at which a thread was interrupted by handlers that may still be running."""
        found: list[Interrupted] = []
        scanned: list[range] = []
        starts = [self._pause.threads[tid].sp]
        while starts and len(scanned) < _MAX_STACKS:
            sp = starts.pop()
            if not any(sp in span for span in scanned):
                stack = self.in_use(tid, sp)
                scanned.append(range(sp, sp + len(stack)))
                frames = list(signal_frames(stack, sp))
                found += frames
                starts += [frame.sp for frame in frames]  # from an alternate stack, back to the ordinary one
        return found

    def return_points(self) -> Iterator[tuple[int, int]]:
        """Each thread id with each address to which a signal handler of that thread will return."""
        for tid, registers in self._pause.threads.items():
            if registers.is_user_thread:
                for frame in self.interrupted(tid):
                    yield tid, frame.pc
