"""Finds the recordings that a user named: files, and the `*.attachd` files of folders."""

import os
from collections.abc import Iterable

from attachd.protocol.errors import BadRecording

SUFFIX = ".attachd"

AnyPath = str | os.PathLike[str]


def expand(paths: AnyPath | Iterable[AnyPath]) -> list[str]:
    """In the order given, a folder's files by name, and each file once however it was reached."""
    files: dict[tuple[int, int], str] = {}
    for path in [os.fspath(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]:
        for file in _recordings_in(path) if os.path.isdir(path) else [path]:
            try:
                facts = os.stat(file)
            except OSError as error:
                raise unreadable(file, error) from None
            files.setdefault((facts.st_dev, facts.st_ino), file)
    return list(files.values())


def unreadable(name: str, error: OSError) -> BadRecording:
    return BadRecording(f"cannot read {name}: {error.strerror}; give a file that `attachctl record -o` wrote")


def _recordings_in(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            found = sorted(entry.path for entry in entries if entry.name.endswith(SUFFIX) and not entry.is_dir())
    except OSError as error:
        raise unreadable(folder, error) from None
    if not found:
        raise BadRecording(f"the folder {folder} holds no *{SUFFIX} file; name the recordings themselves")
    return found
