"""Start recording, and leave the daemon to carry on."""

import argparse

from attachctl._arguments import add_targets, add_what
from attachctl._client import Client
from attachctl._commands import Outcome, attach_as_asked


def configure(parser: argparse.ArgumentParser) -> None:
    add_targets(parser)
    add_what(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    with Client(arguments.socket) as client:
        return Outcome.of_targets(attach_as_asked(client, arguments, until_closed=False))
