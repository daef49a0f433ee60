"""A report as tables."""

from collections.abc import Sequence

from attachctl._display import in_flight_lines, size, table, time_span
from attachctl._report_types import Call, Memory, Report

_TOP = 20


def report_lines(report: Report) -> list[str]:
    calls = (">PID", "PROBE", "CALL", ">COUNT", ">ERRORS", ">TOTAL", ">MEAN", ">BYTES", "NOTE")
    kernels = [(k["pid"], f"{k['count']:,}", k["name"]) for k in sorted(report["kernels"], key=lambda k: -k["count"])]
    communicators = [
        (
            each["pid"],
            each["probe"],
            hex(each["communicator"]),
            f"{each['count']:,}",
            size(each["bytes"]),
            each["last_sequence"],
        )
        for each in report["communicators"]
    ]
    growth = [
        (row["pid"], row["kind"], site["net_bytes"], site["site"]) for row in report["memory"] for site in row["sites"]
    ]
    growth.sort(key=lambda row: -abs(row[2]))
    sections = [
        _summary_lines(report),
        table(calls, map(_call_row, report["calls"])) if report["calls"] else ["No calls were recorded."],
        _top((">PID", ">LAUNCHES", "KERNEL"), kernels),
        _top((">PID", "PROBE", "COMMUNICATOR", ">CALLS", ">BYTES", ">SEQUENCE"), communicators),
        _top(
            (">PID", "MEMORY", ">BEFORE", ">NET", ">PEAK", ">FAILURES", "NOTE"),
            list(map(_memory_row, report["memory"])),
        ),
        _top(
            (">PID", "MEMORY", ">NET", "CALL SITE"), [(pid, kind, size(net), site) for pid, kind, net, site in growth]
        ),
        in_flight_lines(report["in_flight"][:_TOP]) if report["in_flight"] else [],
    ]
    return [line for section in sections if section for line in ("", *section)][1:]


def _summary_lines(report: Report) -> list[str]:
    lines = []
    for process in report["processes"]:
        state = "complete" if process["complete"] else f"INCOMPLETE ({process['reason']})"
        span, dropped = time_span(process["duration_ns"]), process["dropped"]
        lines.append(f"{process['pid']} ({process['name']}) on {process['host']}: {span}, {state}, {dropped:,} dropped")
    for gap in report["gaps"][:_TOP]:
        span = time_span(gap["duration_ns"])
        lines.append(f"{gap['pid']}: {gap['probe']} missed up to {span} of {gap['library']}, which was loaded later")
    return lines + [f"damaged: {damage}" for damage in report["damage"]]


def _top(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    more = [f"and {len(rows) - _TOP} more; --json has them all"] if len(rows) > _TOP else []
    return table(headings, rows[:_TOP]) + more if rows else []


def _call_row(call: Call) -> tuple[object, ...]:
    notes = [
        call["direction"],
        call["note"],
        *[f"{count:,} x {name}" for name, count in call["error_names"].items()][:3],
    ]
    if call["unfinished"]:
        notes.append(f"{call['unfinished']:,} did not return")
    if call["untimed"]:
        notes.append(f"{call['untimed']:,} nested too deep to time")
    return (
        call["pid"],
        call["probe"],
        call["name"],
        f"{call['count']:,}",
        f"{call['errors']:,}",
        time_span(call["total_ns"]),
        time_span(call["total_ns"] / max(call["count"] - call["untimed"], 1)),
        size(call["bytes"]) if call["bytes"] else "-",
        ", ".join(filter(None, notes)),
    )


def _memory_row(row: Memory) -> tuple[object, ...]:
    before = "-" if row["baseline_bytes"] is None else size(row["baseline_bytes"])
    note = f"{row['unknown_frees']:,} older blocks of unknown size were freed" if row["unknown_frees"] else ""
    return (
        row["pid"],
        row["kind"],
        before,
        size(row["net_bytes"]),
        size(row["peak_bytes"]),
        f"{row['failures']:,}",
        note,
    )
