"""One job, from attach to detach."""

import logging
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio

from attachd.attachment import recovery
from attachd.attachment.blocking import backoff, in_thread, read_job
from attachd.attachment.checks import check_kind, viewing
from attachd.attachment.cleanup import Cleanup
from attachd.attachment.faults import as_error
from attachd.attachment.follower import Follower, name_sites
from attachd.attachment.in_flight import as_events, read_arguments, read_in_flight
from attachd.attachment.install import PlanOutdated, install
from attachd.attachment.leftovers import is_in_place
from attachd.attachment.pausing import CHANGED, Pauser
from attachd.attachment.plan import Plan, Request, describe_modules, plan_attach
from attachd.attachment.recorder import Recorder, RecordingFailed, describe_start, describe_threads
from attachd.attachment.removal import UNPATCH_SECONDS
from attachd.attachment.store import Store
from attachd.interposer.clock import Clock
from attachd.interposer.rings import Rings
from attachd.patching.journal import Journal
from attachd.process.access import Caller
from attachd.process.devices import devices_of
from attachd.process.handle import Process
from attachd.process.maps import Maps
from attachd.process.threads import read_threads
from attachd.protocol.errors import (
    CannotWrite,
    Error,
    NoSafeMoment,
    NoSuchProcess,
    OperationInProgress,
    OperationTimedOut,
)
from attachd.protocol.framing import Json
from attachd.protocol.text import printable
from attachd.recording.events import describe_in_flight
from attachd.tracer.pause import NotNow

log = logging.getLogger(__name__)

ATTACH_SECONDS = 3.0
DRAIN_INTERVAL = 0.02
_EXEC_CHECK_INTERVAL = 0.5


class Ending(NamedTuple):
    reason: str
    complete: bool


JOB_EXITED = Ending("the job exited", complete=False)


class Attachment:
    def __init__(
        self, store: Store, attachment_id: str, pid: int, name: str, process: Process | None, owner: Caller
    ) -> None:
        self.owner = owner
        self.id, self.pid, self.name = attachment_id, pid, name
        self.process = process
        self.journal: Journal | None = None
        self.error: Error | None = None  # why the attach failed
        self.ready = trio.Event()  # recording, or refused
        self.ended = trio.Event()  # the recording is whole
        self._finished = trio.Event()
        self._store = store
        self._recorder: Recorder | None = None
        self._cleanup: Cleanup | None = None
        self._ending: Ending | None = None
        self._must_end = trio.Event()
        self._attach_pause_ms: float | None = None

    async def run(self, request: Request) -> None:
        try:
            maps = await self._attach(request)
        except Exception as error:
            self.error = as_error(error)
        else:
            await self._record(maps)
        await self._clean_up()

    async def adopt(self, journal: Journal) -> None:
        """Carries on where an earlier daemon was cut off."""
        self.journal = journal
        self._recorder = await in_thread(recovery.resume_recording, self._store.recording_path(self.id))
        rings = self.process and await recovery.reopen_rings(self.process, journal)
        if self._recorder and rings:
            self._recorder.connect(rings)
        if self._recorder and self.process:
            with suppress(Error, OSError):
                self._recorder.learn_segments(await read_job(self.pid, Maps.of, self.process))
        if self.process is None:
            self.end(JOB_EXITED)
        elif not (self._recorder and rings and rings.recording):
            self.end(Ending("the daemon died, and the next could not carry on with the recording", complete=False))
        elif journal.ends_with_client:
            self.end(Ending("the daemon died, and its client with it", complete=False))
        await self._record(None)
        await self._clean_up()

    def end(self, ending: Ending) -> None:
        if not self._ending:
            log.info("%s: attachment to %d (%s) ends: %s", self.owner, self.pid, printable(self.name), ending.reason)
        self._ending = self._ending or ending
        self._must_end.set()

    async def detach(self, reason: str) -> None:
        """Returns once the recording is whole, and the job is clean or `draining`."""
        if not self.ready.is_set():
            raise OperationInProgress("an attach to it is still under way; try again when that has answered")
        if self.ended.is_set() and self._cleanup:
            self._cleanup.try_again()
            await self._cleanup.answered()
            if self._cleanup.done:
                await self._finished.wait()
        self.end(Ending(reason, complete=True))
        await self.ended.wait()

    async def _attach(self, request: Request) -> Maps:
        assert self.process
        pauser = Pauser(self.process, request.trust_seccomp)
        began: float | None = None
        plan: Plan | None = None
        while True:
            try:
                plan = plan or await self._prepare(self.process, request)
                rings = await pauser.run(lambda pause, plan=plan: install(pause, plan))  # type: ignore[misc]
                break
            except (NotNow, PlanOutdated, *CHANGED) as obstacle:
                began = began or trio.current_time()
                elapsed = trio.current_time() - began
                if self.process.has_exited():
                    raise NoSuchProcess("it exited during the attach") from None
                if elapsed > ATTACH_SECONDS:
                    raise NoSafeMoment(f"for {ATTACH_SECONDS:g} s, {obstacle}; try again later") from None
                if isinstance(obstacle, PlanOutdated):
                    await self._undo_failed_try(self.process)
                    plan = None
                await trio.sleep(backoff(elapsed))
            finally:
                self._attach_pause_ms = pauser.longest_pause_ms
        await self._start_recording(plan, rings)
        return plan.maps

    async def _prepare(self, process: Process, request: Request) -> Plan:
        ring_bytes, journal_path = self._store.quotas.ring_bytes, self._store.journal_path(self.id)
        plan = await read_job(process.pid, plan_attach, process, request, ring_bytes, journal_path)
        if self._recorder is None:
            start = await read_job(process.pid, describe_start, process, self.id, self.owner.uid)
            self._recorder = await in_thread(Recorder.create, self._store.recording_path(self.id), start)
            if plan.uses_cuda and "gpu_mem" in plan.journal.probes and (devices := await devices_of(process.pid)):
                with suppress(RecordingFailed):
                    await in_thread(self._recorder.note, "devices", {"devices": devices})
        await in_thread(plan.journal.save)
        self.journal = plan.journal
        return plan

    async def _undo_failed_try(self, process: Process) -> None:
        assert self.journal
        with trio.move_on_after(UNPATCH_SECONDS):
            await Cleanup(process, self.journal).run()
            return
        raise NoSafeMoment("it changed during the attach, and then could not be paused; try again later")

    async def _start_recording(self, plan: Plan, rings: Rings | None) -> None:
        assert self._recorder and rings
        self._recorder.connect(rings)
        self._recorder.learn_segments(plan.maps)
        try:
            await in_thread(self._recorder.add_hooks, plan.descriptions)
            await in_thread(self._recorder.note, "modules", plan.modules)
            await in_thread(self._recorder.note, "threads", describe_threads(plan.threads))
        except RecordingFailed as failure:
            raise CannotWrite(f"{failure}; make room for it") from None
        rings.start()

    async def _record(self, planned_for: Maps | None) -> None:
        self.ready.set()
        if self.process and self.journal and self._recorder and not self._ending:
            async with trio.open_nursery() as nursery:
                shortage = partial(self._store.shortage_for, self.id, self.owner)
                follower = Follower(self.process, self.journal, self._recorder, planned_for, self._replace_journal)
                nursery.start_soon(self._end_on_failure, partial(_drain, self._recorder, shortage))
                nursery.start_soon(self._end_on_failure, follower.run)
                nursery.start_soon(self._end_at_exit, self.process)
                nursery.start_soon(self._end_at_exec, self.process, self.journal)
                nursery.start_soon(self._end_in_time, self.journal)
                await self._must_end.wait()
                self._recorder.stop()
                nursery.cancel_scope.cancel()
            await self._end_on_failure(follower.close)

    def _replace_journal(self, journal: Journal) -> None:
        self.journal = journal

    async def _end_on_failure(self, task: Callable[[], Awaitable[None]]) -> None:
        try:
            await task()
        except RecordingFailed as failure:
            self.end(Ending(str(failure), complete=False))
        except Exception as error:
            self.end(Ending(as_error(error).message, complete=False))

    async def _end_at_exit(self, process: Process) -> None:
        await process.wait_for_exit()
        self.end(JOB_EXITED)

    async def _end_at_exec(self, process: Process, journal: Journal) -> None:
        while not self._ending:
            await trio.sleep(_EXEC_CHECK_INTERVAL)
            await self._notice_exec(process, journal)
            with suppress(OperationTimedOut, OSError):
                if not self.owner.is_admin and not await read_job(self.pid, self.owner.has_access, process):
                    self.end(Ending("the job's credentials changed", complete=False))

    async def _notice_exec(self, process: Process, journal: Journal) -> None:
        with suppress(Error, OSError):
            if not await read_job(process.pid, is_in_place, process, journal):
                ending = Ending("the job replaced itself with another program (exec)", complete=False)
                self.end(ending)
                self._ending = ending  # also if a detach came first

    async def _end_in_time(self, journal: Journal) -> None:
        limit = self._store.quotas.recording_seconds
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - journal.attached_ticks / os.sysconf("SC_CLK_TCK")
        left, ending = limit - age, Ending(f"it reached the limit of {limit} s (recording_seconds)", complete=False)
        if journal.ends_at is not None and (asked := journal.ends_at - time.monotonic()) < left + 1:
            left, ending = asked, Ending("its time was up", complete=True)
        await trio.sleep(max(left, 0))
        self.end(ending)

    async def _clean_up(self) -> None:
        if self._recorder:
            self._recorder.stop()
        async with trio.open_nursery() as nursery:
            if self.journal:
                if self.process and not self.error:
                    await self._notice_exec(self.process, self.journal)
                self._cleanup = Cleanup(self.process, self.journal)
                nursery.start_soon(self._cleanup.run)
                await self._cleanup.answered()
            await self._finish_recording()
            if self._cleanup and not self._cleanup.done:
                self.ready.set()
                self.ended.set()
        if self.journal:
            self.journal.discard()

    @property
    def finished(self) -> bool:
        """Nothing of ours is left anywhere."""
        return self._finished.is_set()

    @property
    def totals(self) -> dict[tuple[str, str], tuple[int, int]]:
        return self._recorder.totals if self._recorder else {}

    @property
    def is_ending(self) -> bool:
        return self._ending is not None

    def finish(self) -> None:
        if self.process:
            self.process.close()
        for event in (self.ready, self.ended, self._finished):
            event.set()

    async def _finish_recording(self) -> None:
        job = self._cleanup and self._cleanup.job
        if self._recorder and self.error:
            await in_thread(self._recorder.discard)
        elif self._recorder and self._ending:
            if job and job.state == "exited" and self._ending.complete:
                self._ending = JOB_EXITED
            unreturned, arguments = job.unreturned if job else {}, {}
            with suppress(Error, OSError):
                if job and self.journal and unreturned:
                    arguments = await read_job(self.pid, read_arguments, job.process, self.journal, list(unreturned))
            try:
                await in_thread(self._recorder.flush, as_events(unreturned, arguments))
            except RecordingFailed as failure:
                self._ending = Ending(str(failure), complete=False)
            with suppress(Error, OSError, RecordingFailed):
                if job:
                    await _add_closing_notes(job.process, self.owner, self._recorder)
            await in_thread(self._recorder.finish, *self._ending)
            await in_thread(self._store.account_for, self.id)

    async def in_flight(self) -> list[Json]:
        """Longest first."""
        if not (self.process and self.journal and self._recorder):
            return []
        with suppress(Error, OSError):
            events = await read_job(self.pid, read_in_flight, self.process, self.journal)
            await in_thread(Clock().convert, events)
            return describe_in_flight(events, self._recorder.hooks)
        return []

    def describe(self) -> Json:
        """As a Target of the Varlink interface."""
        recorder, journal = self._recorder, self.journal
        target: Json = blank_target(self.pid, self.name) | {"pause_ms": self._attach_pause_ms}
        if self.error and (self.finished or not self._cleanup or not self._cleanup.unfinished):
            return target | {"state": "refused", "error": self.error.as_json()}
        target |= {"state": "attached", "probes": journal.probes if journal else {}}
        if recorder and not self.error:
            target |= {"recording": self.id, "events": recorder.events, "dropped": recorder.dropped}
        if self._ending or self.error:
            reason = self._ending.reason if self._ending else "the attach failed"
            target["probes"] = {name: p | {"active": False, "reason": reason} for name, p in target["probes"].items()}
            target |= {"state": "draining", "reason": reason} | self._describe_cleanup()
        return target

    def _describe_cleanup(self) -> Json:
        if not self._cleanup:
            return {}
        job = self._cleanup.job
        described: Json = {"state": job.state if job else "exited", "pause_ms": job and job.pauser.longest_pause_ms}
        if described["state"] == "detached" and not self.finished:
            described |= {"state": "draining", "reason": "its forks are being looked for"}
        for removal in [each for each in self._cleanup.unfinished if each.state in ("draining", "resident")][:1]:
            if removal is job or described["state"] != "exited":
                described["state"] = removal.state
            prefix = "" if removal is job else f"in its fork {removal.process}, "
            described["reason"] = removal.reason and prefix + removal.reason
            if error := self.error or removal.error:
                described["error"] = error.as_json()
        return described


def blank_target(pid: int, name: str | None = None) -> Json:
    unknown = dict.fromkeys(("reason", "pause_ms", "error", "recording", "events", "dropped"))
    return {"pid": pid, "name": name, "state": "detached", "probes": {}, **unknown}


async def _drain(recorder: Recorder, shortage: Callable[[], str | None]) -> None:
    while True:
        next_drain = trio.current_time() + DRAIN_INTERVAL
        await in_thread(recorder.drain, shortage)
        await trio.sleep_until(next_drain)


async def _add_closing_notes(process: Process, owner: Caller, recorder: Recorder) -> None:
    for kind, content in (await read_job(process.pid, _closing_notes, process, owner)).items():
        await in_thread(recorder.note, kind, content)
    await name_sites(process, owner, recorder)


def _closing_notes(process: Process, owner: Caller) -> dict[str, Json]:
    """Threads and libraries that came after the attach."""
    check_kind(process)
    with viewing(process, owner) as view:
        return {"threads": describe_threads(list(read_threads(process).values())), "modules": describe_modules(view)}
