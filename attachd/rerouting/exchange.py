"""Writes a plan into the rerouter's channel, and reads back what became of it. The job can write anything there."""

import ctypes
import mmap
from typing import NamedTuple

import numpy as np

from attachd.protocol.framing import Json
from attachd.protocol.text import from_job
from attachd.ptx.plan import Plan, Variant
from attachd.rerouting.layout import CHANNEL_VERSION, MAX_COPIES, CopyState, Header, Outcome, Report

_MAX_VALUE_BYTES = 32 << 20
_HEADER_BYTES = ctypes.sizeof(Header)


class Copy(NamedTuple):
    """A rewritten kernel in one context."""

    kernel: str
    variant: Variant
    state: CopyState
    report: Report
    values: bytes | None

    def counters(self) -> dict[str, list[int]]:
        """Each without its trailing zeros."""
        counters, start = {}, 0
        for counter in self.variant.counters if self.values is not None else ():
            words = np.frombuffer(self.values or b"", f"<u{counter.word_bytes}", counter.length, start)
            counters[counter.name] = words[: np.flatnonzero(words).max(initial=-1) + 1].tolist()
            start += counter.size
        return counters

    def describe(self) -> Json:
        return {
            "kernel": self.kernel,
            "device": self.report.device,
            "architecture": self.variant.architecture,
            "state": self.state.name.lower(),
            "error": self.report.error,
            "log": from_job(self.report.log),
            "launches": self.report.launches,
            "settled": bool(self.report.settled),
            "counters": self.counters(),
        }


class Exchange:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._variants = [(kernel.name, variant) for kernel in plan.accepted for variant in kernel.variants]
        header, texts = Header(), bytearray()

        def stored(text: str) -> int:
            offset = _HEADER_BYTES + len(texts)
            texts.extend(text.encode() + b"\0")
            return offset

        for index, kernel in enumerate(plan.accepted):
            entry = header.kernels[index]
            entry.name, entry.modules = stored(kernel.name), kernel.modules
            entry.module_sizes = sum({1 << size % 64 for size in kernel.module_sizes})
            for variant in kernel.variants:
                slot = header.variants[header.variant_count]
                header.variant_count += 1
                slot.kernel, slot.architecture, slot.ptx = index, variant.architecture, stored(variant.ptx)
                slot.counter_count = len(variant.counters)
                for place, counter in zip(slot.counters, variant.counters, strict=False):
                    place.name, place.bytes = stored(counter.name), counter.size
        self._values = _whole_pages(_HEADER_BYTES + len(texts))
        largest = max(variant.counter_bytes for _, variant in self._variants)
        self.size = self._values + _whole_pages(min(MAX_COPIES * largest, _MAX_VALUE_BYTES))
        header.version, header.kernel_count = CHANNEL_VERSION, len(plan.accepted)
        header.size, header.values = self.size, self._values
        self.content = bytes(header) + texts

    def request_stop(self, memory: mmap.mmap) -> None:
        memory[Header.stop.offset] = 1

    def header(self, memory: mmap.mmap) -> Header:
        """A private copy."""
        return Header.from_buffer_copy(memory[:_HEADER_BYTES])

    def launches(self, header: Header) -> dict[str, dict[Outcome, int]]:
        return {
            kernel.name: {outcome: count for outcome, count in zip(Outcome, entry.launches, strict=True) if count}
            for kernel, entry in zip(self.plan.accepted, header.kernels, strict=False)
        }

    def copy(self, memory: mmap.mmap, header: Header, index: int) -> Copy | None:
        """None if it is being written, or makes no sense."""
        report = header.reports[index]
        if not report.sequence or report.sequence % 2 or report.variant >= len(self._variants):
            return None
        kernel, variant = self._variants[report.variant]
        end = report.values + variant.counter_bytes
        values = memory[report.values : end] if self._values <= report.values <= end <= self.size else None
        place = Header.reports.offset + index * ctypes.sizeof(Report)
        if memory[place : place + ctypes.sizeof(Report)] != bytes(report) or report.state >= len(CopyState):
            return None
        return Copy(kernel, variant, CopyState(report.state), report, values)


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
