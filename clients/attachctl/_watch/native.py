"""Where a busy thread runs, from the kernel's sampling timer. MPI and CUDA wait by spinning, so /proc cannot tell."""

import ctypes
import mmap
import os
import struct
from collections import Counter
from contextlib import suppress

from attachd.process.handle import Process
from attachd.process.modules import ProcessView
from attachd.protocol.errors import Error
from attachd.protocol.framing import Json

_SYS_PERF_EVENT_OPEN, _CLOSE_ON_EXEC = 298, 8
_SOFTWARE, _TASK_CLOCK, _SAMPLE_IP, _RECORD_SAMPLE = 1, 1, 1, 9
_USER_MODE_ONLY = 1 << 5 | 1 << 6
_PERIOD_NS = 1_000_000
_ATTRIBUTES = struct.Struct("<IIQQQQQ16x")  # the first version of perf_event_attr
_HEAD_AT = 1024
_RING_BYTES = 8 * mmap.PAGESIZE
_RECORD = struct.Struct("<IHHQ")  # type, misc, size, instruction pointer
_libc = ctypes.CDLL(None, use_errno=True)


class NativeSampler:
    """Samples a main thread a thousand times in each second that it runs, until the ring is full."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._ring: mmap.mmap | None = None
        self._failure = ""
        attributes = _ATTRIBUTES.pack(
            _SOFTWARE, _ATTRIBUTES.size, _TASK_CLOCK, _PERIOD_NS, _SAMPLE_IP, 0, _USER_MODE_ONLY
        )
        arguments = map(ctypes.c_long, (pid, -1, -1, _CLOSE_ON_EXEC))
        fd = _libc.syscall(ctypes.c_long(_SYS_PERF_EVENT_OPEN), ctypes.create_string_buffer(attributes), *arguments)
        if fd < 0:
            self._failure = os.strerror(ctypes.get_errno())
            return
        try:
            self._ring = mmap.mmap(fd, mmap.PAGESIZE + _RING_BYTES)
        except OSError as error:
            self._failure = str(error.strerror)
        finally:
            os.close(fd)

    def note(self) -> Json:
        if self._ring is None:
            return {"kind": "native", "error": f"perf_event_open: {self._failure}; run as root"}
        with self._ring as ring:
            (head,) = struct.unpack_from("<Q", ring, _HEAD_AT)
            records = ring[mmap.PAGESIZE : mmap.PAGESIZE + min(head, _RING_BYTES)]
        addresses: Counter[int] = Counter()
        position = 0
        while position + _RECORD.size <= len(records):
            kind, _, size, address = _RECORD.unpack_from(records, position)
            addresses[address] += kind == _RECORD_SAMPLE
            position += max(size, _RECORD.size)
        with suppress(OSError, Error), Process(self._pid) as process, ProcessView(process) as view:
            return {"kind": "native", **_by_library(view, +addresses)}
        return {"kind": "native", "error": "the process's libraries could not be read"}


def _by_library(view: ProcessView, addresses: Counter[int]) -> Json:
    libraries: Counter[str] = Counter()
    hottest = None
    for address, count in addresses.most_common():
        module = view.module_at(address)
        libraries[module.name if module else ""] += count
        if module and not hottest and not module.is_libc:
            hottest = module.name_of(address)
    return {"libraries": dict(libraries), "hottest": hottest}
