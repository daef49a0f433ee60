"""Attach, wait (or Ctrl-C), detach, and print the report."""

import argparse
import sys
import time
from contextlib import nullcontext

from attachctl._arguments import add_output
from attachctl._client import Client
from attachctl._commands import Outcome, recordings_of
from attachctl._display import target_lines
from attachctl._output import Output
from attachctl._progress import Interrupts, Progress
from attachctl._report import report_on
from attachctl._report_text import report_lines
from attachctl._targets import add_targets
from attachctl._types import Target
from attachctl._what import add_what, attach_as_asked
from attachd.protocol.errors import Error
from attachd.protocol.text import printable

_REFRESH_SECONDS = 0.2


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    add_what(parser)
    add_output(parser, "also copy the recording here")


def run(arguments: argparse.Namespace) -> Outcome:
    with (
        nullcontext() if arguments.output is None else Output(arguments.output) as output,
        Client(arguments.socket) as client,
    ):
        with Interrupts() as interrupts:
            targets = attach_as_asked(client, arguments.pids, arguments, until_closed=True)
            recordings = recordings_of(targets)
            if not recordings:
                return Outcome.of_targets(targets)
            for line in target_lines(targets):
                print(printable(line), file=sys.stderr, flush=True)
            ours = _wait(client, recordings, arguments.seconds, interrupts)
            ended = {target["pid"]: target for target in (client.detach(ours) if ours else [])}
        targets = [ended.get(target["pid"]) or _detached_by_another(target) for target in targets]
        report = report_on(client._open(recordings))
        outcome = Outcome.of_targets(targets)._replace(
            result={**report, "targets": targets}, lines=lambda: [*target_lines(targets), "", *report_lines(report)]
        )
        try:
            if output:
                output.write(client._open(recordings))
        except Error as error:
            return outcome.also_failing(error)
        return outcome


def _wait(client: Client, recordings: list[str], seconds: float | None, interrupts: Interrupts) -> list[int]:
    """Returns the PIDs whose attachment is still ours to detach."""
    began = time.monotonic()
    with Progress(seconds) as progress:
        while True:
            ours = [target for target in client.list()["targets"] if target["recording"] in recordings]
            elapsed = time.monotonic() - began
            left = _REFRESH_SECONDS if seconds is None else seconds - elapsed
            if left <= 0 or interrupts.received or all(target["state"] != "attached" for target in ours):
                return [target["pid"] for target in ours]
            progress.show(elapsed, ours)
            interrupts.wait(min(left, _REFRESH_SECONDS))


def _detached_by_another(target: Target) -> Target:
    if target["error"]:
        return target
    return {**target, "state": "detached", "reason": "by another client", "probes": {}, "pause_ms": None}
