"""Results, which have the same keys in Python as under `--json`."""

from typing import Literal, NotRequired, TypedDict


class Failure(TypedDict):
    name: str
    message: str


class Probe(TypedDict):
    active: bool
    reason: str | None
    functions: list[str]


class Library(TypedDict):
    name: str
    path: str
    start: int
    end: int


class Target(TypedDict):
    pid: int
    name: str | None
    state: Literal["attached", "draining", "resident", "detached", "exited", "refused"]
    reason: str | None
    pause_ms: float | None
    probes: dict[str, Probe]
    error: Failure | None
    recording: str | None
    events: int | None
    dropped: int | None
    attachable: NotRequired[bool | None]
    threads: NotRequired[int | None]
    libraries: NotRequired[list[Library]]


class Recording(TypedDict):
    id: str
    pid: int
    name: str
    started: str
    bytes: int
    ended: bool


class Listing(TypedDict):
    targets: list[Target]
    recordings: list[Recording]


class Call(TypedDict):
    pid: int
    probe: str
    name: str
    count: int
    errors: int
    unfinished: int
    untimed: int
    total_ns: int
    bytes: int
    results: dict[str, int]


class Kernel(TypedDict):
    pid: int
    name: str
    count: int


class RecordedProcess(TypedDict):
    pid: int
    name: str
    host: str
    duration_ns: int
    dropped: int
    complete: bool
    reason: str


class Report(TypedDict):
    calls: list[Call]
    kernels: list[Kernel]
    processes: list[RecordedProcess]
    dropped: int
    complete: bool
    damage: list[str]
