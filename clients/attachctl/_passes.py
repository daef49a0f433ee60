"""The client's half of `--pass P --kernel REGEX`: all the work on PTX, with the user's rights."""

import argparse
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING

from attachctl._arguments import duration
from attachctl._names import demangled
from attachd.protocol.errors import Error, InvalidRequest
from attachd.ptx.errors import CannotReroute, PassFailed, UnknownKernel
from attachd.ptx.passes import BUILT_IN

if TYPE_CHECKING:
    from attachd.ptx.pipeline import Pass
    from attachd.ptx.planning import Planner

_REFUSALS_SHOWN = 3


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


def load_passes(passes: Iterable[str | os.PathLike[str]], seconds: float | None) -> list["Pass"]:
    from attachd.ptx.pipeline import Pass
    from attachd.ptx.plan import MAX_PASSES
    from attachd.ptx.runner import DEFAULT_SECONDS

    paths = [os.fspath(each) for each in passes]
    names = [name for given in paths for name in ([given] if os.path.isfile(given) else given.split(","))]
    if len(names) > MAX_PASSES:
        raise InvalidRequest(f"that is {len(names)} passes; give {MAX_PASSES} at most")
    return [Pass(name, seconds or DEFAULT_SECONDS) for name in names]


def plans_for(
    pids: Iterable[int], passes: Iterable[str | os.PathLike[str]], kernel: str, seconds: float | None = None
) -> dict[int, bytes | Error]:
    """For each process what to hand to the daemon, or why not. Only reads; a pass that fails raises."""
    from attachd.ptx.planning import Planner

    try:
        matches = matcher(kernel_pattern(kernel))
    except argparse.ArgumentTypeError as error:
        raise InvalidRequest(f"--kernel: {error}") from None
    planner = Planner(load_passes(passes, seconds), matches)
    plans: dict[int, bytes | Error] = {}
    for pid in pids:
        try:
            plans[pid] = _plan_for(pid, planner, kernel)
        except PassFailed:
            raise
        except Error as error:
            plans[pid] = Error(f"cannot attach to {pid}: {error.message}", error.name)
    return plans


def _plan_for(pid: int, planner: "Planner", pattern: str) -> bytes:
    from attachd.ptx.plan import Plan
    from attachd.ptx.sources import in_job

    unread: list[str] = []
    plan = planner.plan(in_job(pid, unread.append))
    if not plan.kernels:
        remedy = unread[0] if unread else f"`attachctl ptx list {pid}` shows them"
        raise UnknownKernel(f"no kernel in its program or libraries matches {pattern!r}; {remedy}")
    if not plan.accepted:
        reasons = [f"{demangled(each.name)} cannot be rerouted, as {each.refusal}" for each in plan.kernels]
        more = ["nor can any other that matches"] * (len(reasons) > _REFUSALS_SHOWN)
        raise CannotReroute("; ".join([*reasons[:_REFUSALS_SHOWN], *more, "choose another kernel"]))
    encoded = plan.encode()
    Plan.decode(encoded)  # the daemon's limits, before any process is touched
    return encoded
