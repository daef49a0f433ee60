"""Sum up recordings. Needs no daemon."""

import argparse

from attachctl._commands import Outcome
from attachctl._display import report_lines
from attachctl._report import report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")


def run(arguments: argparse.Namespace) -> Outcome:
    result = report(arguments.files)
    return Outcome(result, lambda: report_lines(result))
