"""Replays allocations and releases in order of time, to find what is live and who asked for it."""

import heapq
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from attachctl._names import demangled
from attachctl._report_types import Growth, Memory
from attachd.recording.events import Events, HookDescription
from attachd.recording.reader import Stream

_PAGE = 4096
_MREMAP_DONTUNMAP = 4
# Events of different threads reach the file out of order, by far less than this.
_REORDER_NS = 2_000_000_000
# What takes memory does so by its end; what gives it back may do so from its start.
_GIVING_BACK = ("free", "release", "unmap", "munmap", "shmdt", "leave")


class _Change(NamedTuple):
    effect: str
    kind: str
    site: int
    size: int
    result: int
    given: dict[str, int]


@dataclass
class _Account:
    net: int = 0
    peak: int = 0
    failures: int = 0
    unknown_frees: int = 0
    by_site: Counter[int] = field(default_factory=Counter)

    def book(self, site: int, amount: int) -> None:
        self.net += amount
        self.peak = max(self.peak, self.net)
        self.by_site[site] += amount


@dataclass
class _Block:
    account: _Account
    site: int
    size: int
    references: int = 1

    def drop(self) -> None:
        self.references -= 1
        if not self.references:
            self.account.book(self.site, -self.size)


class _DeviceBlocks:
    """Memory from cuMemCreate lives on until its handle is released and its last mapping has gone."""

    def __init__(self) -> None:
        self._by_address: dict[int, _Block] = {}
        self._by_handle: dict[int, _Block] = {}
        self._mapped: dict[int, tuple[int, _Block | None]] = {}

    def apply(self, change: _Change, account: _Account) -> None:
        address, handle = change.given.get("address", 0), change.given.get("handle", 0)
        block = self._by_handle.get(handle)
        match change.effect:
            case "allocate" | "create":
                blocks, key = (self._by_handle, handle) if change.effect == "create" else (self._by_address, address)
                if change.effect == "allocate" and key in blocks:  # it went with its context
                    blocks[key].drop()
                account.book(change.site, change.size)
                blocks[key] = _Block(account, change.site, change.size)
            case "free" | "release":
                if block := self._by_address.pop(address, None) or block:
                    block.drop()
                account.unknown_frees += not block and bool(address or handle)
                if block and not block.references:
                    self._by_handle.pop(handle, None)
            case "retain" | "map":
                if block:
                    block.references += 1
                if change.effect == "map":
                    self._mapped[address] = (change.given.get("length", 0), block)
            case "unmap":
                end = address + change.given.get("length", 0)
                for start in [start for start in self._mapped if address <= start < end]:
                    if block := self._mapped.pop(start)[1]:
                        block.drop()


class _HostRanges:
    """Memory that was mapped before the attach counts, when it goes, against the site that released it."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int, int]] = []  # start, end, site; sorted

    def apply(self, change: _Change, account: _Account) -> None:
        address, site, size = change.given.get("address", 0), change.site, _whole_pages(change.size)
        match change.effect:
            case "mmap" | "shmat" | "mremap":
                self._add(change.result, size, site, account)
            case "munmap" | "shmdt":
                self._remove(address, size, site, account)
            case "leave" if not change.given.get("flags", 0) & _MREMAP_DONTUNMAP:
                self._remove(address, _whole_pages(change.given.get("old_size", 0)), site, account)
            case "brk" if address and (old := change.given.get("old_address", 0)):
                if address > old:
                    self._add(old, address - old, site, account)
                else:
                    self._remove(address, old - address, site, account)

    def _add(self, start: int, size: int, site: int, account: _Account) -> None:
        self._cut(start, start + size, account)
        self._ranges.insert(bisect_left(self._ranges, (start,)), (start, start + size, site))
        account.book(site, size)

    def _remove(self, start: int, size: int, site: int, account: _Account) -> None:
        account.book(site, self._cut(start, start + size, account) - size)

    def _cut(self, start: int, end: int, account: _Account) -> int:
        """Returns how many of the bytes we had seen mapped."""
        first, last = max(bisect_left(self._ranges, (start,)) - 1, 0), bisect_left(self._ranges, (end,))
        known, rest = 0, []
        for low, high, site in self._ranges[first:last]:
            overlap = max(min(high, end) - max(low, start), 0)
            account.book(site, -overlap)
            known += overlap
            rest += [part for part in ((low, min(high, start), site), (max(low, end), high, site)) if part[0] < part[1]]
        self._ranges[first:last] = rest
        return known


class MemoryAccounts:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._device, self._host = _DeviceBlocks(), _HostRanges()
        self._pending: list[tuple[int, int, _Change]] = []
        self._order = count()

    def add(self, hook: HookDescription, calls: Events) -> None:
        if not (effect := hook.labels.get("effect")):
            return
        kind = hook.labels.get("kind", "host")
        self._accounts.setdefault(kind, _Account()).failures += int(hook.failed(calls).sum())
        # mremap gives up its old range, which another thread may take at once, before it has the new one.
        for step in ("leave", effect) if effect == "mremap" else (effect,):
            self._queue(step, kind, hook, calls[hook.succeeded(calls)])

    def _queue(self, effect: str, kind: str, hook: HookDescription, calls: Events) -> None:
        times = calls["start"] if effect in _GIVING_BACK else calls["start"] + calls["duration"]
        columns = {name: values.tolist() for name, values in hook.columns(calls).items()}
        facts = (times, calls["site"], hook.sizes(calls), calls["result"])
        for time, site, size, result, *given in zip(*(fact.tolist() for fact in facts), *columns.values(), strict=True):
            change = _Change(effect, kind, site, size, result, dict(zip(columns, given, strict=True)))
            heapq.heappush(self._pending, (time, next(self._order), change))

    def settle(self, now_ns: float) -> None:
        while self._pending and self._pending[0][0] < now_ns - _REORDER_NS:
            change = heapq.heappop(self._pending)[2]
            (self._host if change.kind == "host" else self._device).apply(change, self._accounts[change.kind])

    def describe(self, stream: Stream) -> list[Memory]:
        self.settle(float("inf"))
        if stream.device_baseline is not None:
            self._accounts.setdefault("device", _Account())
        return [
            Memory(
                pid=stream.pid,
                probe="mem" if kind == "host" else "gpu_mem",
                kind=kind,
                net_bytes=account.net,
                peak_bytes=account.peak,
                baseline_bytes=stream.device_baseline if kind == "device" else None,
                failures=account.failures,
                unknown_frees=account.unknown_frees,
                sites=[
                    Growth(site=_readable(stream.site_name(site)), net_bytes=net)
                    for site, net in account.by_site.most_common()
                    if net
                ],
            )
            for kind, account in sorted(self._accounts.items())
        ]


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _readable(site: str) -> str:
    symbol, plus, rest = site.partition("+0x")
    return demangled(symbol) + plus + rest
