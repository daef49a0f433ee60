"""TARGETS: which processes a command is about."""

import argparse

from attachctl._arguments import Gather, pids


def add_targets(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    nargs = "+" if required else "*"
    parser.add_argument("pids", nargs=nargs, type=pids, action=Gather, metavar="PID", help="as 12,13 or 12 13")
