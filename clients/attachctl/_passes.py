"""The client's half of `--pass P --kernel REGEX`: all the work on PTX, with the user's rights."""

import argparse
import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from attachctl._arguments import duration
from attachctl._names import demangled
from attachd.ptx.passes import BUILT_IN

if TYPE_CHECKING:
    from attachd.ptx.pipeline import Pass


def add_pass_options(parser: argparse.ArgumentParser, *, required: bool = False, about: str = "") -> None:
    parser.add_argument(
        "--pass",
        dest="passes",
        action="append",
        required=required,
        metavar="PASS",
        help=f"{about}{', '.join(BUILT_IN)}, or a .so or .py file; may be repeated",
    )
    parser.add_argument("--pass-timeout", type=duration, metavar="TIME", help="for each call of a pass (default: 30s)")


def kernel_pattern(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty; give part of a kernel's name, or . for all")
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        if not re.fullmatch(r"[\w:<>,*& ]+\(.*\)", text):  # a signature, pasted from a report
            raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None
        return re.escape(text)
    return text


def matcher(pattern: str) -> Callable[[str], bool]:
    """Searches the symbol and the name that reports show. That name itself matches too, whatever its punctuation."""
    compiled = re.compile(pattern)

    @cache
    def matches(symbol: str) -> bool:
        return any(name == pattern or compiled.search(name) for name in (symbol, demangled(symbol)))

    return matches


def load_passes(arguments: argparse.Namespace) -> list["Pass"]:
    from attachd.ptx.pipeline import Pass
    from attachd.ptx.runner import DEFAULT_SECONDS

    return [Pass(given, arguments.pass_timeout or DEFAULT_SECONDS) for given in arguments.passes]
