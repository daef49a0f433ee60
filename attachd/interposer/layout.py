"""layout.h, for the daemon. The comments are there."""

import struct
from enum import IntEnum, IntFlag
from typing import NamedTuple

import numpy as np

from attachd.recording.events import EVENT

LAYOUT_VERSION = 1

CONFIG_OFFSET = 0x8000
HOOKS_OFFSET = 0x8100
PRIVATE_OFFSET = 0x30000
ALIVE_OFFSET = 0x100000
SHARED_OFFSET = 0x101000
EVENTS_OFFSET = 0x102000
REGION_SIZE = 0x1502000

MAX_HOOKS = 1024
MAX_CAPTURES = 12
OPEN_CALLS = 8192
RING_COUNT = 16
RING_EVENTS = 16384
FRAME_SIZE = 112

TOKEN_BYTES = 32


class HookKind(IntEnum):
    RECORD = 0
    FIND_OBJECT = 1
    ITERATE_PHDR = 2
    MARK_VFORK = 3


class HookFlag(IntFlag):
    RESULT_IS_INT = 1
    PROBE_STACK = 2
    CHECK_PID = 4


class CaptureOp(IntEnum):
    VALUE = 0
    READ = 1
    SUM = 2


class Capture(NamedTuple):
    op: CaptureOp
    source: int
    source_size: int
    length_source: int
    offset: int
    size: int
    member: int


class HookConfig(NamedTuple):
    kind: HookKind
    flags: HookFlag = HookFlag(0)
    stack_bytes: int = 0
    library: range = range(0)
    captures: tuple[Capture, ...] = ()

    def pack(self, trampoline: int) -> bytes:
        library, captures = self.library, b"".join(CAPTURE.pack(*capture) for capture in self.captures)
        fields = (self.stack_bytes, self.kind, self.flags, len(self.captures), captures)
        return HOOK.pack(trampoline, library.start, library.stop, *fields)


CAPTURE = struct.Struct("<6BH")
HOOK = struct.Struct(f"<3QH3B3x{MAX_CAPTURES * CAPTURE.size}s")
CONFIG = struct.Struct("<32sII2Q5Q")
# The end of struct frame: start, hook, the caller's rbp, the return address.
FRAME_TAIL = struct.Struct("<4Q")
FRAME_TAIL_OFFSET = FRAME_SIZE - 16

OPEN_CALL = np.dtype(
    [
        *((name, "<u8") for name in ("frame", "start", "return_address", "thread_pointer", "site")),
        ("thread", "<u4"),
        ("hook", "<u4"),
        ("outer", "V16"),
    ]
)
RING = np.dtype({"names": ["head", "dropped", "tail"], "formats": ["<u8"] * 3, "offsets": [0, 8, 64], "itemsize": 128})
SHARED = np.dtype([("token", "S32"), ("recording", "<u8"), ("unused", "<u8", (11,)), ("rings", RING, (RING_COUNT,))])

# A ring holds events in their stored form, with the sequence number in the reserved field.
RING_EVENT = EVENT
SEQUENCE = "reserved"
