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
            case "dropped":
                self.dropped = int(note["total"])
            case "end":
                self.ended_ns = int(note["monotonic_ns"])
                self.complete = note["complete"] is True
                self.reason = str(note["reason"])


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
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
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
