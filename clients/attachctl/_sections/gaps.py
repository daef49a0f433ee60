"""How long libraries that were loaded after the attach may have run unhooked."""

from attachctl._display import time_span
from attachctl._report_types import Gap
from attachctl._sections.section import Scope, Section, Table


class Gaps(Section):
    key = "gaps"

    def rows(self, scope: Scope) -> list[Gap]:
        return [
            Gap(**scope.who, probe=probe, library=library, duration_ns=duration)
            for probe, library, duration in scope.stream.gaps
            if scope.selection.has_probe(probe)
        ]

    @staticmethod
    def tables(rows: list[Gap]) -> list[Table]:
        cells = [(gap, (gap["probe"], time_span(gap["duration_ns"]), gap["library"])) for gap in rows]
        return [Table("Libraries that were loaded later", ("PROBE", ">MISSED UP TO", "LOADED LATER"), cells)]
