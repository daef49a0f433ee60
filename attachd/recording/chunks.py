"""The container: a header, then checksummed chunks. Standard library only."""

import json
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from attachd.protocol.errors import BadRecording
from attachd.protocol.framing import Json

MAGIC = b"\x89ATTACHD\r\n\x1a\n"
VERSION = 1
FILE_HEADER = MAGIC + struct.pack("<I", VERSION)
MAX_PAYLOAD = 64 * 1024 * 1024

NOTE = b"NOTE"
EVENTS = b"EVNT"

_FIELDS = struct.Struct("<4sIQI")  # kind, payload length, stream, reserved
_CHECKSUM = struct.Struct("<I")
_HEADER_SIZE = _FIELDS.size + _CHECKSUM.size


class Chunk(NamedTuple):
    kind: bytes
    stream: int
    payload: bytes | memoryview

    @classmethod
    def note(cls, stream: int, note: Json) -> "Chunk":
        return cls(NOTE, stream, json.dumps(note, separators=(",", ":")).encode())

    def header(self) -> bytes:
        fields = _FIELDS.pack(self.kind, len(self.payload), self.stream, 0)
        return fields + _CHECKSUM.pack(zlib.crc32(self.payload, zlib.crc32(fields)))


class ChunkReader:
    """Yields a file's chunks up to the last whole one."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        header = file.read(len(FILE_HEADER))
        if len(header) < len(FILE_HEADER) or not header.startswith(MAGIC):
            raise BadRecording(f"{name} is not an attachd recording; make one with `attachctl record -o FILE`")
        if header != FILE_HEADER:
            version = int.from_bytes(header[len(MAGIC) :], "little")
            raise BadRecording(f"{name} has format version {version}, and this is {VERSION}; upgrade attachd")
        self._file = file
        self.whole_bytes = len(header)
        self.damage: str | None = None

    def __iter__(self) -> Iterator[Chunk]:
        while header := self._file.read(_HEADER_SIZE):
            chunk = self._read_chunk(header)
            if isinstance(chunk, str):
                self.damage = f"the file is {chunk} after byte {self.whole_bytes}"
                return
            self.whole_bytes += _HEADER_SIZE + len(chunk.payload)
            yield chunk

    def _read_chunk(self, header: bytes) -> Chunk | str:
        if len(header) < _HEADER_SIZE:
            return "cut short"
        kind, length, stream, _ = _FIELDS.unpack_from(header)
        if length > MAX_PAYLOAD:
            return "damaged"
        payload = self._file.read(length)
        if len(payload) < length:
            return "cut short"
        (checksum,) = _CHECKSUM.unpack_from(header, _FIELDS.size)
        if zlib.crc32(payload, zlib.crc32(header[: _FIELDS.size])) != checksum:
            return "damaged"
        return Chunk(kind, stream, payload)
