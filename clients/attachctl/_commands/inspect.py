"""Say whether a process can be attached, and what it holds. Only reads."""

import argparse

from attachctl._arguments import pid
from attachctl._client import Client
from attachctl._commands import Outcome
from attachctl._display import probe_lines, table, target_line
from attachctl._types import Target


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", type=pid, metavar="PID")


def run(arguments: argparse.Namespace) -> Outcome:
    with Client(arguments.socket) as client:
        target = client.inspect(arguments.pid)
    if target["state"] == "refused":
        return Outcome.of_targets([target])
    return Outcome({"targets": [target]}, lambda: _lines(target))


def _lines(target: Target) -> list[str]:
    lines = [target_line(target)]
    if target["state"] == "detached":
        answer = {True: "yes", False: "no", None: "unknown"}[target.get("attachable")]
        lines.append(f"can be attached: {answer}" + (f": {target['error']['message']}" if target["error"] else ""))
    if threads := target.get("threads"):
        lines.append(f"threads: {threads:,}")
    if target["probes"]:
        lines += ["probes:", *probe_lines(target)]
    if libraries := target.get("libraries"):
        rows = table(("name", "path"), ((library["name"], library["path"]) for library in libraries))
        lines += ["libraries:", *(f"  {row}" for row in rows[1:])]
    return lines
