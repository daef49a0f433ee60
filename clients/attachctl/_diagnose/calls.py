"""Reduces a process's recorded calls to waits, progress and memory, a batch at a time and in constant memory."""

from collections import Counter

import numpy as np

from attachctl._diagnose.process import PARTS, Observed, demangled_site, floors
from attachctl._memory import MemoryAccounts
from attachd.recording.events import IN_FLIGHT, Events, HookDescription, returned
from attachd.recording.reader import Stream

# Waits overlap and nest, in any number of threads. So time in a wait is counted at evenly spaced instants.
_INSTANTS = PARTS * 4096
_MEMORY_POINTS = PARTS * 20
_COMMUNICATION = ("mpi", "gloo", "nccl")
_NO_EXCHANGE = ("MPI_Type_free", "ncclGroupStart", "ncclGroupEnd")
_IN_A_COLLECTIVE = ("gloo::send", "gloo::recv", "gloo::waitSend", "gloo::waitRecv", "MPI_Wait")


def _waits_for_gpu(hook: HookDescription) -> bool:
    return hook.probe == "cuda" and ("Synchronize" in hook.name or hook.labels.get("direction") == "DtoH")


class _Waits:
    def __init__(self, process: Observed) -> None:
        self._process = process
        self._changes = np.zeros(_INSTANTS + 1, np.int64)
        self.in_flight: tuple[str, int] | None = None

    def add(self, hook: HookDescription, calls: Events) -> None:
        for times, sign in ((calls["start"], 1), (calls["start"] + calls["duration"], -1)):
            instants = np.ceil((times.astype(float) - self._process.from_ns) * _INSTANTS / self._process.span_ns)
            np.add.at(self._changes, instants.clip(0, _INSTANTS).astype(int), sign)
        longest = int(calls["duration"][calls["flags"] & IN_FLIGHT != 0].max(initial=0))
        if longest > (self.in_flight[1] if self.in_flight else 0):
            self.in_flight = hook.name, longest

    def include(self, other: "_Waits") -> None:
        self._changes += other._changes
        self.in_flight = self.in_flight or other.in_flight

    def conclude(self) -> None:
        self._process.waits = (self._changes.cumsum()[:-1] > 0).reshape(PARTS, -1).mean(axis=1)
        self._process.in_flight = self.in_flight


class Calls:
    def __init__(self, process: Observed, stream: Stream) -> None:
        self._process, self._stream = process, stream
        self._for_peers, self._for_gpu = _Waits(process), _Waits(process)
        self._active = np.zeros(PARTS, bool)
        self._sites: Counter[int] = Counter()
        self._memory = MemoryAccounts()
        self._levels: list[dict[str, int]] = []

    def add(self, events: Events) -> None:
        process = self._process
        events = events[(events["start"] + events["duration"] >= process.from_ns) & (events["start"] <= process.to_ns)]
        process.events += len(events)
        if len(events):
            self._note_memory_until(int(events["start"].min()))
        for number in np.unique(events["hook"]).tolist():
            if hook := self._stream.hooks.get(number):
                calls = events[events["hook"] == number]
                self._memory.add(hook, calls)
                if hook.probe in (*_COMMUNICATION, "cuda") and hook.name not in _NO_EXCHANGE:
                    self._add_work(hook, calls)

    def conclude(self) -> None:
        process = self._process
        if process.uses_nccl:  # whose calls only enqueue: the wait for peers shows as one for the GPU
            self._for_peers.include(self._for_gpu)
        self._for_peers.conclude()
        process.active_parts = int(self._active.sum())
        process.wait_sites = Counter({demangled_site(self._stream.site_name(a)): n for a, n in self._sites.items()})
        self._note_memory_until(process.to_ns)
        times = process.from_ns + np.arange(len(self._levels)) * process.span_ns / _MEMORY_POINTS
        for account in self._memory.describe(self._stream):
            kind = account["kind"]
            lowest = floors(times, np.array([level.get(kind, 0) for level in self._levels], float), process)
            if lowest is not None and account["sites"]:
                process.memory_floors[kind], process.memory_sites[kind] = lowest, account["sites"][0]["site"]

    def _add_work(self, hook: HookDescription, calls: Events) -> None:
        process = self._process
        if hook.probe in ("mpi", "gloo"):
            self._for_peers.add(hook, calls)
        elif _waits_for_gpu(hook):
            self._for_gpu.add(hook, calls)
        process.uses_nccl |= hook.probe == "nccl"
        calls = calls[returned(calls)]
        if not len(calls):
            return
        ends = calls["start"] + calls["duration"]
        process.last_progress_ns = max(process.last_progress_ns, int(ends.max()))
        if hook.probe in _COMMUNICATION:
            process.last_collective_ns = max(process.last_collective_ns, int(ends.max()))
            process.collectives += 0 if hook.name.startswith(_IN_A_COLLECTIVE) else len(calls)
            parts = (ends.astype(float) - process.from_ns) * PARTS / process.span_ns
            self._active[parts.clip(0, PARTS - 1).astype(int)] = True
        if hook.probe == "mpi":
            sites, which = np.unique(calls["site"], return_inverse=True)
            totals = np.bincount(which, calls["duration"].astype(float))
            self._sites.update(dict(zip(sites.tolist(), map(int, totals.tolist()), strict=True)))

    def _note_memory_until(self, now_ns: int) -> None:
        due = min((now_ns - self._process.from_ns) * _MEMORY_POINTS // self._process.span_ns + 1, _MEMORY_POINTS)
        if due > len(self._levels):
            level = {account["kind"]: account["net_bytes"] for account in self._memory.describe(self._stream)}
            self._levels += [level] * (due - len(self._levels))
