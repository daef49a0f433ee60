"""Keeps up with an attached job: hooks the libraries that it loads, and names the call sites that it uses."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import trio

from attachd.attachment.blocking import backoff, in_thread, read_job
from attachd.attachment.checks import viewing
from attachd.attachment.install import PlanOutdated, install
from attachd.attachment.pausing import Pauser
from attachd.attachment.plan import Plan, plan_catch_up
from attachd.attachment.recorder import Recorder
from attachd.patching.journal import Journal
from attachd.process import procfs
from attachd.process.handle import Process
from attachd.process.maps import Maps
from attachd.process.memory import Memory
from attachd.protocol.errors import Error
from attachd.protocol.framing import Json
from attachd.tracer.pause import NotNow

INTERVAL = 0.2
# Each catch-up costs the job a pause, and a few pages until the detach.
MAX_CATCH_UPS = 64


class Follower:
    def __init__(self, process: Process, journal: Journal, recorder: Recorder, replaced: Callable[[Journal], None]):
        self._process, self._journal, self._recorder, self._replaced = process, journal, recorder, replaced
        self._pauser = Pauser(process, journal.trust_seccomp)
        self._catch_ups = 0
        self._gaps: dict[str, float] = {}
        self._code_size: object = None
        self._libraries: object = None
        self._known: object = None
        self._modules: Json | None = None
        self._complete_until_ns = time.monotonic_ns()
        self._failing_since: float | None = None

    async def run(self) -> None:
        looks_due = 0
        while True:
            waited = trio.current_time() - (self._failing_since or trio.current_time())
            await trio.sleep(max(INTERVAL, backoff(waited)))
            with suppress(Error, OSError):
                now = time.monotonic_ns()
                if (seen := await read_job(self._process.pid, self._look)) != self._known:
                    self._known, looks_due = seen, 2  # twice: the first may find a library half-way through loading
                if looks_due and await self._catch_up():
                    looks_due -= 1
                if not looks_due:
                    self._complete_until_ns = now
                await name_sites(self._process, self._recorder)

    def _look(self) -> object:
        """Something that changes when a library comes or goes, and that is cheap to get."""
        directory = self._process.live_dir()
        status = procfs.read_status(directory)
        if (code_size := (status.get("VmLib"), status.get("VmExe"))) != self._code_size:
            # A JIT changes the size too, but maps no file.
            code = (m for m in Maps.of(self._process) if m.private_code and m.inode and b"attachd-" not in m.path)
            self._code_size, self._libraries = code_size, [(mapping.start, mapping.inode) for mapping in code]
        with Memory(directory) as memory:
            astray = [
                p.address for p in self._journal.patches if not p.retired and not memory.holds(p.address, p.replacement)
            ]
        return self._libraries, astray

    async def _catch_up(self) -> bool:
        plan = await read_job(self._process.pid, plan_catch_up, self._process, self._journal)
        if plan.modules != self._modules:
            self._modules = plan.modules
            await in_thread(self._recorder.note, "modules", plan.modules)
        if plan.patches and self._catch_ups >= MAX_CATCH_UPS:
            self._show(plan, f"the job has loaded libraries {MAX_CATCH_UPS} times; attach again to follow more")
            return True
        if not plan.patches:
            self._adopt(plan.journal)
        elif not await self._install(plan):
            self._failing_since = self._failing_since or trio.current_time()
            return False
        self._failing_since = None
        self._show(plan, None)
        return not plan.selection.unsettled

    async def _install(self, plan: Plan) -> bool:
        before = self._journal
        try:
            await in_thread(self._recorder.add_hooks, plan.descriptions)
            await in_thread(plan.journal.save)
            self._adopt(plan.journal)
            await self._pauser.run(lambda pause: install(pause, plan))
        except NotNow as obstacle:  # nothing was touched
            self._adopt(before)
            self._show(plan, str(obstacle))
            return False
        except (PlanOutdated, Error) as obstacle:  # whatever went in is in the journal, and comes out at the detach
            self._catch_ups += 1
            self._show(plan, str(obstacle))
            return False
        self._catch_ups += 1
        await self._note_gaps(plan)
        return True

    async def _note_gaps(self, plan: Plan) -> None:
        """The library was loaded at some time in the gap, and its calls until now were not seen."""
        gap = {"from_ns": self._complete_until_ns, "to_ns": time.monotonic_ns()}
        for probe, library in dict.fromkeys((each.probe, each.library) for each in plan.descriptions):
            self._gaps[probe] = round((gap["to_ns"] - gap["from_ns"]) / 1e6, 1)
            await in_thread(self._recorder.note, "gap", {"probe": probe, "library": library, **gap})

    def _show(self, plan: Plan, obstacle: str | None) -> None:
        probes = {name: p | {"gap_ms": self._gaps.get(name)} for name, p in plan.selection.describe(obstacle).items()}
        self._adopt(replace(self._journal, probes=probes))

    def _adopt(self, journal: Journal) -> None:
        self._journal = journal
        self._replaced(journal)


async def name_sites(process: Process, recorder: Recorder) -> None:
    """Done here, because whoever reads the recording may not have the job's files."""
    if sites := recorder.unnamed_sites():
        await in_thread(recorder.name_sites, await read_job(process.pid, _look_up, process, sites))


def _look_up(process: Process, sites: list[int]) -> dict[int, str]:
    with viewing(process) as view:
        return {site: module.name_of(site) if (module := view.module_at(site)) else hex(site) for site in sites}
