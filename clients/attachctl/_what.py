"""WHAT: the probes, functions and libraries that a command attaches."""

import argparse

from attachctl._arguments import Gather, duration, words
from attachctl._client import Client
from attachctl._types import Target
from attachd.protocol import FUNC_STACK_BYTES


def add_what(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--probe",
        dest="probes",
        type=words,
        action=Gather,
        metavar="NAMES",
        help="any of cuda, gpu_mem, nccl, mpi, gloo, mem (default: each that applies, or none with --func)",
    )
    parser.add_argument(
        "--func",
        dest="funcs",
        type=words,
        action=Gather,
        metavar="[LIB:]SYMBOL",
        help=f"record this function too; may be repeated. A hook forwards {FUNC_STACK_BYTES} bytes of stack "
        "arguments: never hook a function that is passed more",
    )
    parser.add_argument("--for", dest="seconds", type=duration, metavar="TIME", help="detach after 10s, 1m30s, ...")
    parser.add_argument(
        "--trust-seccomp",
        action="store_true",
        help="attach although the daemon cannot read the job's seccomp filter; a strict one would kill the job",
    )


def attach_as_asked(
    client: Client, pids: list[int], arguments: argparse.Namespace, *, until_closed: bool, tree: bool = False
) -> list[Target]:
    return client.attach(
        pids,
        probes=arguments.probes,
        funcs=arguments.funcs or (),
        seconds=arguments.seconds,
        trust_seccomp=arguments.trust_seccomp,
        until_closed=until_closed,
        tree=tree,
    )
