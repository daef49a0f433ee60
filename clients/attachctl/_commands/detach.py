"""End the recording, and leave the job as it was."""

import argparse
from contextlib import nullcontext

from attachctl._arguments import add_output
from attachctl._client import Client
from attachctl._commands import Outcome, UsageError, recordings_of
from attachctl._output import Output
from attachctl._targets import add_targets
from attachd.protocol.errors import Error, NoSuchRecording


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser, required=False)
    parser.add_argument("--all", action="store_true", help="every job that the daemon is attached to")
    add_output(parser, "copy the recording here")


def run(arguments: argparse.Namespace) -> Outcome:
    if bool(arguments.pids) == arguments.all:
        raise UsageError("give either PIDs or --all")
    with (
        nullcontext() if arguments.output is None else Output(arguments.output) as output,
        Client(arguments.socket) as client,
    ):
        targets = client.detach_all() if arguments.all else client.detach(arguments.pids)
        outcome = Outcome.of_targets(targets)
        try:
            if output and (recordings := recordings_of(targets)):
                output.write(client._open(recordings))
            elif output and not targets:
                raise NoSuchRecording(f"nothing was attached, so {output.path} was not written; see `attachctl list`")
        except Error as error:
            return outcome.also_failing(error)
        return outcome if targets else outcome._replace(lines=lambda: ["Nothing is attached."])
