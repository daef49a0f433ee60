"""Everything about an attach that can be worked out while the job runs on."""

import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from attachd.attachment.checks import check_enterable, check_kind, viewing
from attachd.attachment.selection import Selection, Site
from attachd.interposer import layout, limits, memfd
from attachd.interposer.image import load_image
from attachd.interposer.mapping import Region
from attachd.interposer.placement import ANYWHERE, Placer
from attachd.patching.inline import Island, Patch, Slot, reach_of
from attachd.patching.journal import Identity, Journal, token_for
from attachd.process import procfs
from attachd.process.handle import Process
from attachd.process.maps import Maps
from attachd.process.modules import ProcessView
from attachd.process.threads import ThreadFacts, read_threads
from attachd.protocol.errors import InvalidRequest
from attachd.protocol.framing import Json
from attachd.recording.events import HookDescription
from attachd.tracer.pause import NotNow
from attachd.tracer.slack import find_slack

# Functions share an island as long as that leaves this much room in which to place it.
_MIN_WINDOW = 3 << 30


@dataclass(frozen=True)
class Request:
    owner: int
    probes: list[str] | None
    funcs: list[str]
    seconds: float | None = None
    trust_seccomp: bool = False
    ends_with_client: bool = False


@dataclass(frozen=True)
class Plan:
    journal: Journal
    contents: dict[int, bytes]  # of the memfd, by offset
    expected: dict[int, bytes]  # what the job's memory must still hold when it is paused
    keep_descriptor_at: int | None
    maps: Maps
    threads: list[ThreadFacts]
    notes: dict[str, Json]  # for the recording


def plan_hooks(process: Process, request: Request, journal_path: Path) -> Plan:
    check_kind(process)
    with viewing(process) as view:
        threads = list(read_threads(process).values())
        check_enterable(view, threads, request.trust_seccomp)
        if view.is_starting:
            raise NotNow("it has not finished starting")
        selection = Selection(view, any(thread.shadow_stack for thread in threads))
        selection.add_requested(request.probes, request.funcs)
        selection.require_something()
        return _assemble(view, request, selection, threads, journal_path)


def _assemble(
    view: ProcessView, request: Request, selection: Selection, threads: list[ThreadFacts], journal_path: Path
) -> Plan:
    sites, process = selection.sites, view.process
    if len(sites) > layout.MAX_HOOKS:
        raise InvalidRequest(f"that is {len(sites)} functions, and the limit is {layout.MAX_HOOKS}; ask for fewer")
    regions, contents, slots = _lay_out(view, sites, token_for(journal_path.stem))
    address_loan = limits.plan_address_space(process.pid, view.directory, sum(region.size for region in regions))
    descriptor_loan, keep_at = limits.plan_descriptor(
        process.pid, view.directory, memfd.open_descriptors(view.directory)
    )
    stack_start = procfs.read_stat(view.directory).stack_start
    journal = Journal(
        path=journal_path,
        id=journal_path.stem,
        owner=request.owner,
        process=Identity(process.pid, process.name, process.start_ticks, procfs.boot_id(), stack_start),
        attached_ticks=int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")) - 1,
        layout_version=layout.LAYOUT_VERSION,
        trust_seccomp=request.trust_seccomp,
        ends_at=None if request.seconds is None else time.monotonic() + request.seconds,
        ends_with_client=request.ends_with_client,
        probes=selection.probes,
        slacks=(find_slack(view),),
        regions=regions,
        patches=tuple(_patch(view.maps, site, slot) for site, slot in zip(sites, slots, strict=True)),
        loans=tuple(loan for loan in (address_loan, descriptor_loan) if loan),
    )
    expected = {site.module.start: site.module.identity for site in sites}
    expected |= {site.prologue.address: site.prologue.code for site in sites}
    notes = {"hooks": {"hooks": _describe(sites)}, "modules": describe_modules(view)}
    return Plan(journal, contents, expected, keep_at, view.maps, threads, notes)


def _lay_out(
    view: ProcessView, sites: list[Site], token: bytes
) -> tuple[tuple[Region, ...], dict[int, bytes], list[Slot]]:
    image, placer = load_image(), Placer.around(view)
    regions = [Region(placer.place(layout.REGION_SIZE, ANYWHERE), layout.REGION_SIZE, 0)]
    contents = {0: image.code}
    slots: dict[int, Slot] = {}
    for window, hooks in _neighbours(sites):
        size, offset = Island.size_for(len(hooks)), regions[-1].offset + regions[-1].size
        island = Island(placer.place(size, window), token, regions[0].start + image.entry)
        slots |= {hook: island.add(hook, sites[hook].prologue) for hook in hooks}
        regions.append(Region(island.start, size, offset))
        contents[offset] = island.code
    in_order = [slots[hook] for hook in range(len(sites))]
    contents[layout.HOOKS_OFFSET] = b"".join(site.config.pack(slots[i].trampoline) for i, site in enumerate(sites))
    return tuple(regions), contents, in_order


def _neighbours(sites: list[Site]) -> list[tuple[range, list[int]]]:
    """Groups hooks, by number, each group with the addresses from which an island reaches them all."""
    groups: list[tuple[range, list[int]]] = []
    for hook in sorted(range(len(sites)), key=lambda hook: sites[hook].prologue.address):
        reach = reach_of(sites[hook].prologue)
        window, hooks = groups[-1] if groups else (range(0), [])
        shared = range(max(window.start, reach.start), min(window.stop, reach.stop))
        if len(shared) >= _MIN_WINDOW:
            groups[-1] = (shared, [*hooks, hook])
        else:
            groups.append((reach, [hook]))
    return groups


def _patch(maps: Maps, site: Site, slot: Slot) -> Patch:
    address = site.prologue.address
    (mapping,) = maps.overlapping(address, address + 1)
    file_offset = mapping.offset + address - mapping.start
    original = site.prologue.code[: len(slot.jump)]
    return Patch(site.name, address, original, slot.jump, mapping.inode, file_offset, site.for_unwinder, slot.moves)


def _describe(sites: list[Site]) -> list[Json]:
    return [
        asdict(HookDescription(hook, site.probe, site.name, site.module.name, site.failure, site.fields))
        for hook, site in enumerate(sites)
        if site.probe
    ]


def describe_modules(view: ProcessView) -> Json:
    return {"modules": [module.describe() | {"build_id": module.build_id} for module in view.modules]}
