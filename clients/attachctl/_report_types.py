"""A report, which has the same keys in Python as under `--json`."""

from typing import TypedDict

from attachctl._types import CallInFlight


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
    error_names: dict[str, int]
    direction: str | None
    note: str | None


class Kernel(TypedDict):
    pid: int
    name: str
    count: int


class Communicator(TypedDict):
    pid: int
    probe: str
    communicator: int
    count: int
    bytes: int
    last_sequence: int


class Growth(TypedDict):
    site: str
    net_bytes: int


class Memory(TypedDict):
    pid: int
    probe: str
    kind: str
    net_bytes: int
    peak_bytes: int
    baseline_bytes: int | None
    failures: int
    unknown_frees: int
    sites: list[Growth]


class Gap(TypedDict):
    pid: int
    probe: str
    library: str
    duration_ns: int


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
    communicators: list[Communicator]
    memory: list[Memory]
    in_flight: list[CallInFlight]
    gaps: list[Gap]
    processes: list[RecordedProcess]
    dropped: int
    complete: bool
    damage: list[str]
