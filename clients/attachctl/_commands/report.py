"""Sum up recordings. Needs no daemon."""

import argparse

from attachctl._commands import Outcome
from attachctl._report import report
from attachctl._report_text import report_lines


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")


def run(arguments: argparse.Namespace) -> Outcome:
    result = report(arguments.files)
    return Outcome(result, lambda: report_lines(result))
