"""Calls and bytes, by communicator."""

from collections.abc import Iterator

import numpy as np

from attachctl._display import size
from attachctl._reading.grouping import numbered, summed
from attachctl._report_types import Communicator
from attachctl._sections.section import Scope, Section, Table
from attachd.recording.events import Events, HookDescription


class Communicators(Section):
    key = "communicators"

    def __init__(self, since_ns: int) -> None:
        self._totals: dict[tuple[str, int], tuple[int, int, int]] = {}  # calls, bytes and the last sequence number

    def add(self, hook: HookDescription, events: Events) -> None:
        if not hook.has("communicator"):
            return
        handles, positions = numbered(hook.field("communicator").values(events))
        sizes = summed(positions, hook.sizes(events) * hook.succeeded(events), len(handles))
        sequences = np.zeros(len(handles), np.uint64)
        if hook.has("sequence"):
            np.maximum.at(sequences, positions, hook.field("sequence").values(events))
        columns = (column.tolist() for column in (handles, np.bincount(positions), sizes, sequences))
        for handle, count, moved, sequence in zip(*columns, strict=True):
            before = self._totals.get((hook.probe, handle), (0, 0, 0))
            self._totals[hook.probe, handle] = before[0] + count, before[1] + moved, max(before[2], sequence)

    def rows(self, scope: Scope) -> Iterator[Communicator]:
        for (probe, handle), (count, moved, last) in sorted(self._totals.items()):
            yield Communicator(
                **scope.who, probe=probe, communicator=handle, count=count, bytes=moved, last_sequence=last
            )

    @staticmethod
    def tables(rows: list[Communicator]) -> list[Table]:
        cells = [
            (
                row,
                (row["probe"], hex(row["communicator"]), f"{row['count']:,}", size(row["bytes"]), row["last_sequence"]),
            )
            for row in rows
        ]
        return [Table("Communicators", ("PROBE", "COMMUNICATOR", ">CALLS", ">BYTES", ">SEQUENCE"), cells)]
