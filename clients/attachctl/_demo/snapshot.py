"""What an attach might leave changed in a process, read from /proc alone."""

import hashlib
import os
from pathlib import Path

_SIGNAL_STATE = ("SigBlk", "SigIgn", "SigCgt", "SigPnd", "ShdPnd", "TracerPid")


def snapshot(pid: int) -> dict[str, object]:
    proc = Path(f"/proc/{pid}")
    maps = (proc / "maps").read_bytes().splitlines()
    threads = sorted(map(int, os.listdir(proc / "task")))
    return {
        "mappings": maps,
        "code bytes": _code_digests(proc, maps),
        "descriptors": {link.name: os.readlink(link) for link in (proc / "fd").iterdir()},
        "threads": threads,
        "signal state": {tid: _signal_state(proc / "task" / str(tid)) for tid in threads},
    }


def _code_digests(proc: Path, maps: list[bytes]) -> dict[bytes, str]:
    digests = {}
    with (proc / "mem").open("rb", buffering=0) as memory:
        for line in maps:
            span, permissions = line.split()[:2]
            if permissions.startswith(b"r") and b"x" in permissions and not line.endswith(b"[vsyscall]"):
                start, end = (int(edge, 16) for edge in span.split(b"-"))
                digests[line] = hashlib.sha256(os.pread(memory.fileno(), end - start, start)).hexdigest()
    return digests


def _signal_state(thread: Path) -> list[str]:
    lines = (thread / "status").read_text(errors="replace").split("\n")
    return [line for line in lines if line.startswith(_SIGNAL_STATE)]
