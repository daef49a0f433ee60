"""Adds up events, a batch at a time."""

from collections import Counter
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from attachctl._types import Call, Kernel, RecordedProcess, Report
from attachd.recording.events import ABANDONED, IN_FLIGHT, UNTIMED, Events, HookDescription, returned
from attachd.recording.reader import Reader, Stream


@dataclass
class _Totals:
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
        if sizes := [each.values(events) for each in hook.fields if each.role == "bytes"]:
            self.bytes += int(np.prod(sizes, axis=0)[finished & ~failed].sum())
        if hook.failure == "nonzero":
            self.results.update(_counted(events["result"][finished]))


@dataclass
class _Process:
    stream: Stream
    calls: dict[tuple[str, str], _Totals] = field(default_factory=dict)
    kernels: Counter[int] = field(default_factory=Counter)
    unreadable: int = 0
    last_ns: int = 0

    def add(self, events: Events) -> None:
        for number in np.flatnonzero(np.bincount(events["hook"])).tolist():
            calls = events[events["hook"] == number]
            if (hook := self.stream.hooks.get(number)) is None:
                self.unreadable += len(calls)
                continue
            self.calls.setdefault((hook.probe, hook.name), _Totals()).add(hook, calls)
            self.last_ns = max(self.last_ns, int(calls["start"].max()))
            for each in hook.fields:
                if each.role == "kernel":
                    self.kernels.update(_counted(each.values(calls)[returned(calls)]))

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
            processes=described,
            dropped=sum(process["dropped"] for process in described),
            complete=not self._damage and all(process["complete"] for process in described),
            damage=self._damage,
        )


def _counted(values: NDArray[np.integer]) -> dict[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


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
        )
        for (probe, name), totals in sorted(process.calls.items(), key=lambda item: -item[1].total_ns)
    ]


def _kernels(process: _Process) -> list[Kernel]:
    by_name: Counter[str] = Counter()
    for handle, count in process.kernels.items():
        by_name[process.stream.names.get(handle, hex(handle))] += count
    return [Kernel(pid=process.stream.pid, name=name, count=count) for name, count in by_name.most_common()]
