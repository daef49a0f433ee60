"""Reports on recordings. Needs no daemon."""

import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from attachctl._report_types import Report
from attachd.protocol.errors import BadRecording


def report(paths: Iterable[str | os.PathLike[str]]) -> Report:
    """Sums up the calls in some recordings. A damaged file is read up to the damage."""
    return report_on(_open(paths))


def report_on(recordings: Iterable[tuple[str, BinaryIO]]) -> Report:
    from attachctl._summary import Summary  # numpy takes longer to import than an attach takes

    summary = Summary()
    for name, file in recordings:
        with file:
            try:
                summary.read(file, name)
            except OSError as error:
                raise _unreadable(name, error) from None
    return summary.as_report()


def _open(paths: Iterable[str | os.PathLike[str]]) -> Iterator[tuple[str, BinaryIO]]:
    for path in dict.fromkeys(os.fspath(path) for path in paths):
        try:
            file = open(path, "rb")  # noqa: SIM115
        except OSError as error:
            raise _unreadable(path, error) from None
        yield path, file


def _unreadable(name: str, error: OSError) -> BadRecording:
    return BadRecording(f"cannot read {name}: {error.strerror}; give a file that `attachctl record -o` wrote")
