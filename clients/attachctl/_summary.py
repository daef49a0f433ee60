"""Adds up events, a batch at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from attachctl._memory import MemoryAccounts
from attachctl._names import demangled, error_name
from attachctl._report_types import Call, Communicator, Gap, Kernel, RecordedProcess, Report
from attachctl._types import CallInFlight
from attachd.protocol.framing import Json
from attachd.recording.events import (
    ABANDONED,
    IN_FLIGHT,
    NCCL_IN_PROGRESS,
    UNTIMED,
    Events,
    HookDescription,
    describe_in_flight,
    returned,
)
from attachd.recording.reader import Reader, Stream

_SIDES = {1: "H", 2: "D", 3: "D"}  # CUmemorytype: host, device, array
_MAX_IN_FLIGHT = 10_000


@dataclass
class _Totals:
    hook: HookDescription
    count: int = 0
    errors: int = 0
    unfinished: int = 0
    untimed: int = 0
    total_ns: int = 0
    bytes: int = 0
    results: Counter[int] = field(default_factory=Counter)

    def add(self, hook: HookDescription, events: Events) -> None:
        finished, failed = returned(events), hook.failed(events)
        self.count += len(events)
        self.errors += int(failed.sum())
        self.unfinished += int(np.count_nonzero(events["flags"] & (IN_FLIGHT | ABANDONED)))
        self.untimed += int(np.count_nonzero(events["flags"] & UNTIMED))
        self.total_ns += int(events["duration"].sum())
        self.bytes += int(hook.sizes(events)[finished & ~failed].sum())
        if hook.failure in ("nonzero", "nccl"):
            self.results.update(_counted(events["result"][finished]))


@dataclass
class _Process:
    stream: Stream
    communicators: dict[tuple[str, int], Communicator] = field(default_factory=dict)
    in_flight: list[Json] = field(default_factory=list)
    memory: MemoryAccounts = field(default_factory=MemoryAccounts)
    calls: dict[tuple[str, str, str | None], _Totals] = field(default_factory=dict)
    kernels: Counter[int] = field(default_factory=Counter)
    unreadable: int = 0
    last_ns: int = 0

    def add(self, events: Events) -> None:
        for number in np.flatnonzero(np.bincount(events["hook"])).tolist():
            calls = events[events["hook"] == number]
            if (hook := self.stream.hooks.get(number)) is None:
                self.unreadable += len(calls)
                continue
            for direction, alike in _by_direction(hook, calls):
                self.calls.setdefault((hook.probe, hook.name, direction), _Totals(hook)).add(hook, alike)
            self._add_to_communicators(hook, calls)
            self.memory.add(hook, calls)
            self.last_ns = max(self.last_ns, int(calls["start"].max()))
            for each in hook.fields:
                if each.role == "kernel":
                    self.kernels.update(_counted(each.values(calls)[hook.succeeded(calls)]))
        self.in_flight += describe_in_flight(events, self.stream.hooks)[: _MAX_IN_FLIGHT - len(self.in_flight)]
        self.memory.settle(self.last_ns)

    def _add_to_communicators(self, hook: HookDescription, calls: Events) -> None:
        if not any(each.name == "communicator" for each in hook.fields):
            return
        columns, sizes = hook.columns(calls), hook.sizes(calls) * hook.succeeded(calls)
        for handle, count in _counted(columns["communicator"]).items():
            fresh = Communicator(
                pid=self.stream.pid, probe=hook.probe, communicator=handle, count=0, bytes=0, last_sequence=0
            )
            totals, its = self.communicators.setdefault((hook.probe, handle), fresh), columns["communicator"] == handle
            totals["count"] += count
            totals["bytes"] += int(sizes[its].sum())
            if "sequence" in columns:
                totals["last_sequence"] = max(totals["last_sequence"], int(columns["sequence"][its].max()))

    def describe(self) -> RecordedProcess:
        stream = self.stream
        return RecordedProcess(
            pid=stream.pid,
            name=stream.name,
            host=stream.host,
            duration_ns=max((stream.ended_ns or self.last_ns) - stream.started_ns, 0),
            dropped=stream.dropped + self.unreadable,
            complete=stream.complete and not self.unreadable,
            reason=stream.reason or "the recording has no end: it was still running, or was cut short",
        )


class Summary:
    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}
        self._damage: list[str] = []

    def read(self, file: BinaryIO, name: str) -> None:
        reader = Reader(file, name)
        found: dict[int, _Process] = {}
        for stream, events in reader.batches():
            found.setdefault(id(stream), _Process(stream)).add(events)
        for key, stream in reader.streams.items():
            # Two files may be copies of one recording, taken at different times.
            known = self._processes.get(key)
            if known is None or (stream.events, stream.complete) > (known.stream.events, known.stream.complete):
                self._processes[key] = found.get(id(stream), _Process(stream))
        if reader.damage or not reader.streams:
            self._damage.append(f"{name}: {reader.damage or 'the file holds no process'}")

    def as_report(self) -> Report:
        processes = sorted(self._processes.values(), key=lambda process: process.stream.pid)
        described = [process.describe() for process in processes]
        return Report(
            calls=[call for process in processes for call in _calls(process)],
            kernels=[kernel for process in processes for kernel in _kernels(process)],
            communicators=[each for process in processes for each in process.communicators.values()],
            memory=[row for process in processes for row in process.memory.describe(process.stream)],
            in_flight=[cast(CallInFlight, {"pid": p.stream.pid, **call}) for p in processes for call in p.in_flight],
            gaps=[
                Gap(pid=process.stream.pid, probe=probe, library=library, duration_ns=duration)
                for process in processes
                for probe, library, duration in process.stream.gaps
            ],
            processes=described,
            dropped=sum(process["dropped"] for process in described),
            complete=not self._damage and all(process["complete"] for process in described),
            damage=self._damage,
        )


def _counted(values: NDArray[np.integer]) -> dict[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def _by_direction(hook: HookDescription, calls: Events) -> Iterator[tuple[str | None, Events]]:
    """A 2D or 3D copy says in its descriptor on which side each end lies."""
    if not {"source_type", "destination_type"} <= {each.name for each in hook.fields}:
        yield hook.labels.get("direction"), calls
        return
    pairs = hook.field("source_type").values(calls) * 256 + hook.field("destination_type").values(calls)
    for pair in _counted(pairs):
        source, destination = (_SIDES.get(memory_type) for memory_type in divmod(pair, 256))
        yield f"{source}to{destination}" if source and destination else "unified", calls[pairs == pair]


def _calls(process: _Process) -> list[Call]:
    return [
        Call(
            pid=process.stream.pid,
            probe=probe,
            name=name,
            count=totals.count,
            errors=totals.errors,
            unfinished=totals.unfinished,
            untimed=totals.untimed,
            total_ns=totals.total_ns,
            bytes=totals.bytes,
            results={str(code): count for code, count in sorted(totals.results.items())},
            error_names={
                error_name(probe, code): count
                for code, count in totals.results.items()
                if totals.errors and code and (probe, code) != ("nccl", NCCL_IN_PROGRESS)
            },
            direction=direction,
            note=totals.hook.labels.get("note") or None,
        )
        for (probe, name, direction), totals in sorted(process.calls.items(), key=lambda item: -item[1].total_ns)
    ]


def _kernels(process: _Process) -> list[Kernel]:
    by_name: Counter[str] = Counter()
    for handle, count in process.kernels.items():
        by_name[demangled(process.stream.names.get(handle) or hex(handle % 2**48))] += count
    return [Kernel(pid=process.stream.pid, name=name, count=count) for name, count in by_name.most_common()]
