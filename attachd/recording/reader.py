"""Reads a recording as a stream of event arrays, in constant memory."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from attachd.protocol.framing import Json
from attachd.recording.chunks import EVENTS, NOTE, Chunk, ChunkReader
from attachd.recording.events import EVENT, Events, HookDescription


@dataclass
class Stream:
    """What the file has said so far about one process."""

    pid: int
    name: str
    host: str
    started_ns: int
    ended_ns: int | None = None
    complete: bool = False
    reason: str | None = None
    events: int = 0
    dropped: int = 0
    hooks: dict[int, HookDescription] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    name_pieces: int = 0
    sites: dict[int, str] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)
    modules: dict[range, str] = field(default_factory=dict)
    gaps: list[tuple[str, str, int]] = field(default_factory=list)  # probe, library, nanoseconds
    device_baseline: int | None = None

    @classmethod
    def from_note(cls, note: Json) -> "Stream":
        process, host, clock = note["process"], note["host"], note["clock"]
        return cls(int(process["pid"]), str(process["name"]), str(host["name"]), int(clock["monotonic_ns"]))

    def apply(self, note: Json) -> None:
        match note["kind"]:
            case "hooks":
                self.hooks |= {hook.id: hook for hook in map(HookDescription.from_json, note["hooks"])}
            case "names":
                self.names |= {int(entry["handle"]): str(entry["name"]) for entry in note["names"]}
                self.name_pieces += int(note.get("pieces", 0))
            case "sites":
                self.sites |= {int(entry["address"]): str(entry["name"]) for entry in note["sites"]}
            case "files":
                self.files |= {int(entry["file"]): str(entry["name"]) for entry in note["files"]}
            case "modules":
                self.modules |= {range(int(m["start"]), int(m["end"])): str(m["name"]) for m in note["modules"]}
            case "gap":
                self.gaps.append((str(note["probe"]), str(note["library"]), int(note["to_ns"]) - int(note["from_ns"])))
            case "devices":
                used = [device["used_bytes"] for device in note["devices"]]
                self.device_baseline = None if None in used else sum(map(int, used))
            case "dropped":
                self.dropped = int(note["total"])
            case "end":
                self.ended_ns = int(note["monotonic_ns"])
                self.complete = note["complete"] is True
                self.reason = str(note["reason"])

    def site_name(self, address: int) -> str:
        in_module = (f"{name}+{address - span.start:#x}" for span, name in self.modules.items() if address in span)
        return self.sites.get(address) or next(in_module, hex(address))


class Reader:
    """`streams` fills as `batches` is consumed. Reading stops at the first damage, and says so."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._chunks = ChunkReader(file, name)
        self.streams: dict[int, Stream] = {}
        self.whole_bytes = self._chunks.whole_bytes
        self.damage: str | None = None

    def batches(self) -> Iterator[tuple[Stream, Events]]:
        for chunk in self._chunks:
            try:
                events = self._take(chunk)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                self.damage = f"the chunk at byte {self.whole_bytes} is malformed"
                return
            self.whole_bytes = self._chunks.whole_bytes
            if events is not None:
                yield self.streams[chunk.stream], events
        self.damage = self._chunks.damage

    def _take(self, chunk: Chunk) -> Events | None:
        if chunk.kind == EVENTS:
            events = np.frombuffer(chunk.payload, EVENT)
            self.streams[chunk.stream].events += len(events)
            return events
        if chunk.kind == NOTE:
            note = json.loads(bytes(chunk.payload))
            if note["kind"] == "start":
                self.streams[chunk.stream] = Stream.from_note(note)
            else:
                self.streams[chunk.stream].apply(note)
        return None
