"""One job, from attach to detach."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio

from attachd.attachment import endings, recovery
from attachd.attachment.blocking import in_thread, read_job
from attachd.attachment.cleanup import Cleanup
from attachd.attachment.closing import close_recording
from attachd.attachment.endings import Ending
from attachd.attachment.entering import enter
from attachd.attachment.faults import as_error
from attachd.attachment.follower import Follower
from attachd.attachment.hosting import Hosting, resume_hosting
from attachd.attachment.in_flight import read_in_flight
from attachd.attachment.pausing import Pauser
from attachd.attachment.plan import Plan, plan_attach
from attachd.attachment.recorder import Recorder, RecordingFailed, describe_start, describe_threads
from attachd.attachment.request import Request
from attachd.attachment.status import blank_target, describe_cleanup
from attachd.attachment.store import Store
from attachd.interposer.clock import Clock
from attachd.patching.journal import Journal
from attachd.process.access import Caller
from attachd.process.devices import devices_of
from attachd.process.handle import Process
from attachd.process.job import membership
from attachd.process.maps import Maps
from attachd.protocol.errors import CannotWrite, Error, OperationInProgress
from attachd.protocol.framing import Json
from attachd.protocol.text import printable
from attachd.recording.events import describe_in_flight

log = logging.getLogger(__name__)

DRAIN_INTERVAL = 0.02


class Attachment:
    def __init__(
        self, store: Store, attachment_id: str, pid: int, name: str, process: Process | None, owner: Caller
    ) -> None:
        self.owner = owner
        self.id, self.pid, self.name = attachment_id, pid, name
        self.process = process
        self.root: int | None = None
        self.journal: Journal | None = None
        self.error: Error | None = None  # why the attach failed
        self.ending: Ending | None = None
        self.ready = trio.Event()  # recording, or refused
        self.ended = trio.Event()  # the recording is whole
        self._finished = trio.Event()
        self._store = store
        self._recorder: Recorder | None = None
        self._cleanup: Cleanup | None = None
        self._must_end = trio.Event()
        self._pauser: Pauser | None = None
        self._hosting: Hosting | None = None
        self._membership: Json | None = None

    async def run(self, request: Request) -> None:
        self.root = request.root
        try:
            maps = await self._attach(request)
        except RecordingFailed as failure:
            self.error = CannotWrite(f"{failure}; make room for it")
        except Exception as error:
            self.error = as_error(error)
        else:
            await self._record(maps)
        await self._clean_up()

    async def adopt(self, journal: Journal) -> None:
        """Carries on where an earlier daemon was cut off."""
        self.journal, self.root = journal, journal.root
        self._recorder = await in_thread(recovery.resume_recording, self._store.recording_path(self.id))
        rings = self.process and await recovery.reopen_rings(self.process, journal)
        if self._recorder and rings:
            self._recorder.connect(rings)
        if self._recorder and self.process:
            self._hosting = await resume_hosting(self.process, journal, self._recorder)
            with suppress(Error, OSError):
                self._recorder.learn_segments(await read_job(self.pid, Maps.of, self.process))
                self._membership = await read_job(self.pid, membership, self.pid)
        if self.process is None:
            self.end(endings.JOB_EXITED)
        elif not (self._recorder and self._hosting and rings and rings.recording):
            self.end(Ending("the daemon died, and the next could not carry on with the recording", complete=False))
        elif journal.ends_with_client:
            self.end(Ending("the daemon died, and its client with it", complete=False))
        await self._record(None)
        await self._clean_up()

    def end(self, ending: Ending) -> None:
        if not self.ending:
            log.info("%s: attachment to %d (%s) ends: %s", self.owner, self.pid, printable(self.name), ending.reason)
        self.ending = self.ending or ending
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
        self._pauser = Pauser(self.process, request.trust_seccomp)
        plan, rings = await enter(self.process, self._pauser, partial(self._prepare, self.process, request))
        assert self._recorder
        self._recorder.connect(rings)
        self._recorder.learn_segments(plan.maps)
        await in_thread(self._recorder.add_hooks, plan.descriptions)
        if plan.guests:
            self._hosting = Hosting(self.process, plan.journal, self._replace_journal)
            plan = await self._hosting.bring_in(plan, self._pauser, self._recorder)
        await in_thread(self._recorder.note, "modules", plan.modules)
        await in_thread(self._recorder.note, "threads", describe_threads(plan.threads))
        rings.start()
        return plan.maps

    async def _prepare(self, process: Process, request: Request) -> Plan:
        ring_bytes, journal_path = self._store.quotas.ring_bytes, self._store.journal_path(self.id)
        plan = await read_job(process.pid, plan_attach, process, request, ring_bytes, journal_path)
        if self._recorder is None:
            start = await read_job(process.pid, describe_start, process, self.id, self.owner.uid)
            self._membership = start["process"]["membership"]
            self._recorder = await in_thread(Recorder.create, self._store.recording_path(self.id), start)
            if plan.uses_cuda and "gpu_mem" in plan.journal.probes and (devices := await devices_of(process.pid)):
                await in_thread(self._recorder.note, "devices", {"devices": devices})
        await in_thread(plan.journal.save)
        self.journal = plan.journal
        return plan

    async def _record(self, planned_for: Maps | None) -> None:
        self.ready.set()
        process, journal, recorder = self.process, self.journal, self._recorder
        if not (process and journal and recorder) or self.ending:
            return
        follower = Follower(process, journal, recorder, planned_for, self._replace_journal)
        async with trio.open_nursery() as nursery:
            for task in (
                partial(self._drain, recorder),
                follower.run,
                partial(endings.exit_of, process),
                partial(endings.exec_or_new_credentials, process, journal),
                partial(endings.time_limit, journal, self._store.quotas.recording_seconds),
            ):
                nursery.start_soon(self._end_after, task)
            await self._must_end.wait()
            recorder.stop()
            nursery.cancel_scope.cancel()
        await self._end_after(follower.close)

    async def _drain(self, recorder: Recorder) -> None:
        shortage = partial(self._store.shortage_for, self.id, self.owner)
        while True:
            next_drain = trio.current_time() + DRAIN_INTERVAL
            await in_thread(recorder.drain, shortage)
            await trio.sleep_until(next_drain)

    def _replace_journal(self, journal: Journal) -> None:
        self.journal = journal

    async def _end_after(self, task: Callable[[], Awaitable[Ending | None]]) -> None:
        try:
            ending = await task()
        except RecordingFailed as failure:
            ending = Ending(str(failure), complete=False)
        except Exception as error:
            ending = Ending(as_error(error).message, complete=False)
        if ending:
            self.end(ending)

    async def _clean_up(self) -> None:
        if self._recorder:
            self._recorder.stop()
        async with trio.open_nursery() as nursery:
            if self.journal:
                if self.process and not self.error and await endings.was_replaced(self.process, self.journal):
                    self.ending = endings.JOB_REPLACED  # also if a detach came first
                if self._hosting:
                    await self._hosting.wind_down(wait=not self.error and self.ending != endings.JOB_REPLACED)
                self._cleanup = Cleanup(self.process, self.journal)
                nursery.start_soon(self._cleanup.run)
                await self._cleanup.answered()
            await self._finish_recording()
            if self._cleanup and not self._cleanup.done:
                self.ready.set()
                self.ended.set()
        if self.journal:
            self.journal.discard()

    async def _finish_recording(self) -> None:
        if self._recorder and self.error:
            await in_thread(self._recorder.discard)
        elif self._recorder and self.journal and self.ending:
            removal = self._cleanup.job if self._cleanup else None
            self.ending = await close_recording(self._recorder, self.journal, self.process, removal, self.ending)
            await in_thread(self._store.refresh, self.id)

    @property
    def finished(self) -> bool:
        """Nothing is left for the daemon to do."""
        return self._finished.is_set()

    @property
    def totals(self) -> dict[tuple[str, str], tuple[int, int]]:
        return self._recorder.totals if self._recorder else {}

    def finish(self) -> None:
        if self.process:
            self.process.close()
        for event in (self.ready, self.ended, self._finished):
            event.set()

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
        recorder, cleanup = self._recorder, self._cleanup
        target: Json = blank_target(self.pid, self.name) | {"root": self.root, "membership": self._membership}
        target["pause_ms"] = self._pauser and self._pauser.longest_pause_ms
        if self.error and (self.finished or not cleanup or not cleanup.unfinished):
            stays = cleanup and cleanup.stays
            return target | {
                "state": "resident" if stays else "refused",
                "reason": stays or None,
                "error": self.error.as_json(),
            }
        probes = (self.journal.probes if self.journal else {}) | (self._hosting.describe() if self._hosting else {})
        target |= {"state": "attached", "probes": probes}
        if recorder and not self.error:
            target |= {"recording": self.id, "events": recorder.events, "dropped": recorder.dropped}
        if self.ending or self.error:
            reason = self.ending.reason if self.ending else "the attach failed"
            target["probes"] = {name: p | {"active": False, "reason": reason} for name, p in target["probes"].items()}
            target |= {"state": "draining", "reason": reason}
            if cleanup:
                target |= describe_cleanup(cleanup, finished=self.finished, failure=self.error)
        return target
