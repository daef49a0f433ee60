"""Start recording, and leave the daemon to carry on."""

import argparse

from attachctl._client import Client
from attachctl._commands import Outcome
from attachctl._targets import add_targets
from attachctl._what import add_what, attach_as_asked


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    add_what(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    with Client(arguments.socket) as client:
        return Outcome.of_targets(attach_as_asked(client, arguments.pids, arguments, until_closed=False))
