"""Results, which have the same keys in Python as under `--json`."""

from typing import Literal, NotRequired, TypedDict


class Failure(TypedDict):
    name: str
    message: str


class Hook(TypedDict):
    name: str
    library: str
    patcher: Literal["inline", "got"] | None
    reason: str | None


class CallInFlight(TypedDict):
    pid: NotRequired[int]  # in a report
    thread: int
    probe: str
    name: str
    elapsed_ns: int
    arguments: dict[str, int]


class Device(TypedDict):
    index: int
    name: str
    uuid: str
    used_bytes: int | None


class Probe(TypedDict):
    active: bool
    reason: str | None
    hooks: list[Hook]
    gap_ms: float | None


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
    in_flight: NotRequired[list[CallInFlight]]
    devices: NotRequired[list[Device] | None]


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
