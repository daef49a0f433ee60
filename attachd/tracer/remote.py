"""Borrows one thread of a paused job to make system calls, or to run a function of ours."""

import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from attachd.process import procfs
from attachd.process.threads import read_thread
from attachd.protocol.errors import NotAttachable, OperationTimedOut
from attachd.tracer import ptrace
from attachd.tracer.pause import NotNow, Pause, idle_for
from attachd.tracer.seccomp import Call
from attachd.tracer.slack import Slack
from attachd.tracer.x86_64 import SYSCALL_NUMBERS, Registers, Stub

CALL_SECONDS = 0.5
_ALL_SIGNALS = (1 << 64) - 1
_SIG_SETMASK = 2


class CallFailed(Exception):
    """A system call in the job returned an error."""

    def __init__(self, call: Call, code: int) -> None:
        super().__init__(f"{call.name}() in the job failed: {os.strerror(code)}")
        self.errno = code


class BorrowedThread:
    def __init__(self, pause: Pause, slack: Slack, token: bytes, tid: int | None) -> None:
        self.tid = tid or _choose_thread(pause)
        self.stub = Stub(slack.address)
        self._pause, self._slack, self._token = pause, slack, token
        self._policy = pause.policy(read_thread(pause.process, self.tid))
        self._saved = _outside_rseq_section(pause, self.tid)
        self._signal_mask = ptrace.get_signal_mask(self.tid)
        self._at_trap = True
        self._is_on_its_own = False
        self.require(Call("rt_sigprocmask", (_SIG_SETMASK, self.stub.mask, 0, 8)))

    def require(self, call: Call) -> None:
        self._policy.require(call, self.stub.way_home)

    def call(self, call: Call) -> int:
        self.require(call)
        number = SYSCALL_NUMBERS[call.name]
        ptrace.set_registers(self.tid, self._saved.diverted(self.stub.call, number, call.arguments))
        self._at_trap = False
        for _ in ("entry", "exit"):
            self._run(ptrace.resume_until_syscall, until=lambda stop: stop.at_syscall)
        result = ptrace.get_registers(self.tid).result
        if -4096 < result < 0:
            raise CallFailed(call, -result)
        return result

    def run_function(self, address: int, argument: int, unblocked_signal: int) -> None:
        """Lets the other threads go first, since it may need a lock that one holds.

        The function must save what the stub does not, and end by jumping to the stub, which is its second argument.
        If it takes too long, the thread is left to finish alone.
        """
        ptrace.set_signal_mask(self.tid, _ALL_SIGNALS & ~(1 << unblocked_signal - 1))
        self._at_trap, self._is_on_its_own = False, True
        ptrace.set_registers(self.tid, self._saved.diverted(address, 0, (argument, self.stub.call)))
        self._pause.release_all_but(self.tid)
        with suppress(OperationTimedOut):
            for _ in ("entry", "exit"):
                self._run(ptrace.resume_until_syscall, until=self._is_at_the_stubs_call)
            self._is_on_its_own = False

    def _is_at_the_stubs_call(self, stop: ptrace.Stop) -> bool:
        self._pause.seizure.check_wanted()
        return stop.at_syscall and ptrace.get_registers(self.tid).pc == self.stub.way_home

    def take(self) -> None:
        self._pause.memory.write(self.stub.address, self.stub.assemble(self._token, self._saved, self._signal_mask))
        # From this write on, the stub restores the thread if we die. That includes the signal mask,
        # so we may now block signals, and no handler ever sees the borrowed registers.
        ptrace.set_registers(self.tid, self._saved.diverted(self.stub.way_home))
        ptrace.set_signal_mask(self.tid, _ALL_SIGNALS)

    def give_back(self) -> None:
        if self._is_on_its_own:
            return
        # Only at a trap does the kernel go on to deliver signals and restart the interrupted call.
        if not self._at_trap:
            self._return_to_trap()
        ptrace.set_signal_mask(self.tid, self._signal_mask)
        ptrace.set_registers(self.tid, self._saved)
        self._pause.memory.write(self.stub.address, self._slack.original)

    def _return_to_trap(self) -> None:
        def resume_into_trap(tid: int, signal: int) -> None:
            ptrace.interrupt(tid)
            ptrace.resume(tid, signal)

        if ptrace.poll(self.tid) is None:  # a call has timed out
            ptrace.interrupt(self.tid)
            if self._wait().at_trap:
                return
        self._run(resume_into_trap, until=lambda stop: stop.at_trap)

    def _run(self, resume: Callable[[int, int], None], until: Callable[[ptrace.Stop], bool]) -> None:
        stop = ptrace.poll(self.tid)
        while True:
            resume(self.tid, stop.signal if stop else 0)  # only SIGSTOP gets past the mask
            if until(stop := self._wait()):
                return

    def _wait(self) -> ptrace.Stop:
        began = time.monotonic()
        while (stop := ptrace.poll(self.tid)) is None:
            waited = time.monotonic() - began
            if waited > 0.002 and not self._pause.process.is_running_thread(self.tid):
                raise ProcessLookupError(f"thread {self.tid} has been killed")
            if waited > CALL_SECONDS:
                raise OperationTimedOut(f"thread {self.tid} does not run; thaw the job if it is frozen")
            idle_for(waited)
        return stop


@contextmanager
def borrowed(
    pause: Pause, slack: Slack, token: bytes, planned: list[Call], tid: int | None = None
) -> Iterator[BorrowedThread]:
    """Refuses before touching anything if seccomp would forbid one of the planned calls."""
    if not slack.is_usable(pause.memory, token):
        raise NotNow("its libraries are changing")
    thread = BorrowedThread(pause, slack, token, tid)
    for call in planned:
        thread.require(call)
    thread.take()
    try:
        yield thread
    finally:
        thread.give_back()


def _choose_thread(pause: Pause) -> int:
    main = pause.threads.get(pause.process.pid)
    if main and main.syscall >= 0 and can_be_borrowed(pause, pause.process.pid):
        return pause.process.pid
    usable = [tid for tid, registers in pause.threads.items() if registers.can_run_stub]
    # A thread in a system call is in no rseq critical section, which kernels before 5.13 do not show.
    usable.sort(key=lambda tid: (pause.threads[tid].syscall < 0, tid != pause.process.pid))
    for tid in usable:
        if can_be_borrowed(pause, tid):
            return tid
    if not all(map(ptrace.dispatches_syscalls, usable)):
        raise NotNow("its threads are waiting with a signal held back, which borrowing one would let in")
    raise NotAttachable("none of its threads can make a 64-bit system call for us; emulators are not supported")


def can_be_borrowed(pause: Pause, tid: int) -> bool:
    usable = pause.threads[tid].can_run_stub
    return usable and not ptrace.dispatches_syscalls(tid) and not _holds_back_a_signal(pause, tid)


def _holds_back_a_signal(pause: Pause, tid: int) -> bool:
    """ppoll() and its kin wait under a temporary mask, which a borrowed thread loses."""
    status = procfs.read_status(pause.process.thread_dir(tid))
    own, shared, blocked_now = (int(status[key], 16) for key in ("SigPnd", "ShdPnd", "SigBlk"))
    return bool((own | shared) & blocked_now & ~ptrace.get_signal_mask(tid))


def _outside_rseq_section(pause: Pause, tid: int) -> Registers:
    """Aborts a restartable sequence, as the kernel would have done had the thread gone straight back."""
    registers = pause.threads[tid]
    area = ptrace.rseq_area(tid)
    if area and (descriptor := pause.memory.word(area + 8)):
        start, length, abort = struct.unpack("<8x3Q", pause.memory.read(descriptor, 32))
        if start <= registers.pc < start + length:
            pause.move(tid, abort)
    return registers
