"""An event as it is stored, and the description of a hook that gives its bytes a meaning."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from attachd.protocol.framing import Json

ARGUMENT_BYTES = 36

EVENT = np.dtype(
    [
        ("start", "<u8"),
        ("duration", "<u8"),
        ("result", "<i8"),
        ("site", "<u8"),
        ("thread", "<u4"),
        ("hook", "<u2"),
        ("flags", "<u2"),
        ("arguments", "u1", (ARGUMENT_BYTES,)),
        ("reserved", "<u4"),
    ]
)
Events = NDArray[np.void]

IN_FLIGHT = 1  # had not returned when the recording ended
ABANDONED = 2  # was left by an exception, a longjmp or the thread's end
UNTIMED = 4  # was counted and let through, because it was nested too deep to be given a frame

Role = Literal["value", "address", "bytes", "kernel"]
Failure = Literal["nonzero", "minus_one", "never"]


@dataclass(frozen=True)
class Field:
    name: str
    role: Role
    offset: int
    size: int

    def __post_init__(self) -> None:
        if self.size not in (1, 2, 4, 8) or self.offset not in range(ARGUMENT_BYTES - self.size + 1):
            raise ValueError(f"field {self.name!r} does not fit in an event")

    def values(self, events: Events) -> NDArray[np.uint64]:
        raw = np.ascontiguousarray(events["arguments"][:, self.offset : self.offset + self.size])
        return raw.view(f"<u{self.size}")[:, 0].astype(np.uint64)


@dataclass(frozen=True)
class HookDescription:
    id: int
    probe: str
    name: str
    library: str
    failure: Failure
    fields: tuple[Field, ...]

    @classmethod
    def from_json(cls, hook: Json) -> "HookDescription":
        fields = (Field(str(f["name"]), f["role"], int(f["offset"]), int(f["size"])) for f in hook["fields"])
        probe, name, library = (str(hook[key]) for key in ("probe", "name", "library"))
        return cls(int(hook["id"]), probe, name, library, hook["failure"], tuple(fields))

    def failed(self, events: Events) -> NDArray[np.bool_]:
        """Marks the calls that returned an error."""
        failed = np.zeros(len(events), bool)
        if self.failure == "nonzero":
            failed = events["result"] != 0
        elif self.failure == "minus_one":
            failed = events["result"] == -1
        return failed & returned(events)


def returned(events: Events) -> NDArray[np.bool_]:
    mask: NDArray[np.bool_] = events["flags"] & (IN_FLIGHT | ABANDONED | UNTIMED) == 0
    return mask
