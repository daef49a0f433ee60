"""The `attachd` command."""

import argparse
import logging
import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

import trio

from attachd import __version__
from attachd.attachment.registry import Registry
from attachd.attachment.store import Store
from attachd.interposer.image import load_image
from attachd.protocol import SYSTEM_SOCKET
from attachd.protocol.errors import Error
from attachd.service.server import Server, listen

log = logging.getLogger(__name__)

SYSTEM_STATE = "/var/lib/attachd"


def main() -> int:
    parser = argparse.ArgumentParser(prog="attachd", description="The daemon behind attachctl.")
    parser.add_argument("--version", action="version", version=f"attachd {__version__}")
    parser.add_argument("--socket", type=Path, default=SYSTEM_SOCKET, metavar="PATH", help="default: %(default)s")
    parser.add_argument(
        "--state-dir",
        type=Path,
        default=SYSTEM_STATE,
        metavar="DIR",
        help="journals and recordings; default: %(default)s",
    )
    parser.add_argument(
        "--exit-when-idle", type=float, metavar="SECONDS", help="exit after this long with no client and no attachment"
    )
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s attachd: %(message)s")
    logging.raiseExceptions = False  # a full disk must not turn each line into a traceback
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))  # several for each job and fork
    try:
        load_image()
        trio.run(_serve, arguments.socket.absolute(), Store(arguments.state_dir.absolute()), arguments.exit_when_idle)
    except Error as error:
        print(f"attachd: {error.message}", file=sys.stderr)
        return 1
    return 0


async def _serve(path: Path, store: Store, idle_seconds: float | None) -> None:
    # Signals stay caught to the very end: a second Ctrl-C must not cut the detaching short.
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals, listen(path) as listener:
        async with trio.open_nursery() as tasks:
            registry = Registry(store, tasks)
            server = Server(registry)
            await registry.adopt_all()
            _announce(path)
            async with trio.open_nursery() as serving:
                serving.start_soon(server.serve, listener, tasks)
                if idle_seconds is not None:
                    serving.start_soon(_cancel_when_idle, server, registry, idle_seconds, serving.cancel_scope)
                log.info("%s: detaching from everything", signal.Signals(await anext(signals)).name)
                serving.cancel_scope.cancel()
            with suppress(OSError):
                os.unlink(path)
            await registry.shut_down()
            await server.finish_calls()
            tasks.cancel_scope.cancel()


def _announce(path: Path) -> None:
    """Whoever started the daemon can wait for this line."""
    with suppress(OSError):
        os.write(1, b"attachd: listening on %s\n" % os.fsencode(path))


async def _cancel_when_idle(server: Server, registry: Registry, seconds: float, scope: trio.CancelScope) -> None:
    while True:
        await trio.sleep(seconds / 4)
        if server.connections or not registry.is_idle:
            server.last_used = trio.current_time()
        elif trio.current_time() - server.last_used >= seconds:
            scope.cancel()
