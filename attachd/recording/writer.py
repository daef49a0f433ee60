"""Appends one process's stream to a recording."""

import os
import threading
from pathlib import Path

from attachd.protocol.framing import Json
from attachd.recording.chunks import EVENTS, FILE_HEADER, Chunk
from attachd.recording.events import Events


class Writer:
    """A failed write raises OSError and leaves the file ending in a whole chunk."""

    def __init__(self, path: Path, stream: int, *, resume_at: int | None = None) -> None:
        self._stream = stream
        self._lock = threading.Lock()  # notes and events come from different threads
        create = os.O_CREAT | os.O_EXCL if resume_at is None else 0
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | create, 0o600)
        self.size = resume_at or 0
        try:
            if resume_at is None:
                self._append(FILE_HEADER)
            else:
                os.ftruncate(self._fd, resume_at)
        except OSError:
            self.close()
            raise

    def note(self, kind: str, content: Json) -> None:
        chunk = Chunk.note(self._stream, {"kind": kind, **content})
        self._append(chunk.header(), chunk.payload)

    def events(self, events: Events) -> None:
        chunk = Chunk(EVENTS, self._stream, events.view("u1").data)
        self._append(chunk.header(), chunk.payload)

    def disk(self) -> os.statvfs_result:
        return os.fstatvfs(self._fd)

    def close(self) -> None:
        os.close(self._fd)

    def _append(self, *parts: bytes | memoryview) -> None:
        with self._lock:
            try:
                for part in parts:
                    rest = memoryview(part)
                    while rest:
                        rest = rest[os.write(self._fd, rest) :]
            except OSError:
                os.ftruncate(self._fd, self.size)
                raise
            self.size += sum(map(len, parts))
