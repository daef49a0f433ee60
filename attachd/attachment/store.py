"""The daemon's state folder: a journal for each live attachment, and the recordings."""

import fcntl
import json
import os
import re
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from attachd.protocol.errors import BadRecording, DaemonUnavailable, NoSuchRecording
from attachd.protocol.framing import Json
from attachd.recording.chunks import ChunkReader

_ID = re.compile("[0-9a-f]{12}")


class Store:
    def __init__(self, root: Path) -> None:
        self._journals, self._recordings = root / "journal", root / "recordings"
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            for folder in (self._journals, self._recordings):
                folder.mkdir(0o700, exist_ok=True)
                _check_private(folder)
            self._lock = os.open(root / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DaemonUnavailable(f"another daemon is using {root}; stop it, or give another --state-dir") from None
        except OSError as error:
            raise DaemonUnavailable(f"cannot use {root}: {error.strerror}; give another --state-dir") from None

    @staticmethod
    def new_id() -> str:
        return secrets.token_hex(6)

    def journal_path(self, attachment: str) -> Path:
        return self._journals / f"{attachment}.json"

    def journal_paths(self) -> list[Path]:
        for partial in self._journals.glob("*.partial"):
            partial.unlink()
        return sorted(self._journals.glob("*.json"))

    def recording_path(self, recording: str) -> Path:
        return self._recordings / f"{recording}.attachd"

    def open_recording(self, recording: str) -> int:
        if _ID.fullmatch(recording):
            with suppress(FileNotFoundError):
                return os.open(self.recording_path(recording), os.O_RDONLY)
        raise NoSuchRecording(f"there is no recording {recording[:40]!r}; `attachctl list` shows those there are")

    def recordings(self) -> list[Json]:
        """Oldest first."""
        found = []
        for path in self._recordings.glob("*.attachd"):
            with suppress(OSError, BadRecording, StopIteration, ValueError, KeyError):
                found.append(_describe(path))
        return [description for _, description in sorted(found, key=lambda entry: entry[0])]


def _check_private(folder: Path) -> None:
    """Whoever can write a journal can have the daemon write into any process."""
    found = folder.stat()
    if found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise DaemonUnavailable(f"{folder} can be changed by other users; remove it, or give another --state-dir")


def _describe(path: Path) -> tuple[int, Json]:
    with path.open("rb") as file:
        start = json.loads(bytes(next(iter(ChunkReader(file, str(path)))).payload))
        size = os.fstat(file.fileno()).st_size
    started_ns = start["clock"]["realtime_ns"]
    return started_ns, {
        "id": path.stem,
        "pid": start["process"]["pid"],
        "name": start["process"]["name"],
        "started": datetime.fromtimestamp(started_ns / 1e9, UTC).isoformat(timespec="seconds"),
        "bytes": size,
    }
