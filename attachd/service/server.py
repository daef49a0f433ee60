"""Serves Varlink on a Unix socket."""

import array
import logging
import math
import os
import socket
import stat
import struct
from contextlib import suppress
from pathlib import Path

import trio

from attachd.attachment.faults import as_error
from attachd.attachment.registry import Registry
from attachd.protocol import INTERFACE, framing
from attachd.protocol.errors import DaemonUnavailable, Error, InvalidRequest, PermissionDenied
from attachd.protocol.framing import Json
from attachd.service.methods import Session
from attachd.service.parameters import VarlinkError

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 1.0


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(0o755, parents=True, exist_ok=True)
        _remove_stale_socket(path)
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        listener.close()
        raise DaemonUnavailable(f"cannot listen on {path}: {error.strerror or error}; give another --socket") from None
    return listener


def _remove_stale_socket(path: Path) -> None:
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise OSError("it exists, and is not a socket")
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
        else:
            raise OSError("another daemon is listening there")


class Server:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._calls = trio.CapacityLimiter(math.inf)  # only counts them
        self.connections = 0
        self.last_used = trio.current_time()

    async def serve(self, listener: socket.socket, handlers: trio.Nursery) -> None:
        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
        await trio.serve_listeners(self._handle, listeners, handler_nursery=handlers)

    async def finish_calls(self) -> None:
        """Gives calls that are under way a moment to send their replies."""
        with trio.move_on_after(_FAREWELL_SECONDS):
            while self._calls.borrowed_tokens:
                await trio.sleep(0.005)

    async def _handle(self, stream: trio.SocketStream) -> None:
        _, uid, _ = struct.unpack("3I", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        session = Session(self._registry, uid)
        self.connections += 1
        try:
            with suppress(trio.BrokenResourceError, OSError):
                try:
                    await _check_caller(stream, uid)
                    await _converse(stream, session, self._calls)
                except (PermissionDenied, InvalidRequest) as refusal:
                    with trio.move_on_after(_FAREWELL_SECONDS):
                        await _send(stream, _error_reply(refusal))
        finally:
            session.close()
            self.connections -= 1
            self.last_used = trio.current_time()


async def _check_caller(stream: trio.SocketStream, uid: int) -> None:
    if uid not in (0, os.geteuid()):
        log.info("uid %d: connection refused", uid)
        with trio.move_on_after(_FAREWELL_SECONDS):
            await stream.receive_some()  # so that the refusal arrives as the answer to a call
        raise PermissionDenied(f"this daemon serves only root and uid {os.geteuid()}; run as one of them")


async def _converse(stream: trio.SocketStream, session: Session, calls: trio.CapacityLimiter) -> None:
    decoder = framing.Decoder(framing.MAX_REQUEST_BYTES)
    async for data in stream:
        decoder.feed(data)
        while (message := decoder.next_message()) is not None:
            async with calls:
                reply, descriptor = await _answer(session, message)
                try:
                    if not message.get("oneway"):
                        await _send(stream, reply, descriptor)
                finally:
                    if descriptor is not None:
                        os.close(descriptor)


async def _answer(session: Session, message: Json) -> tuple[Json, int | None]:
    try:
        parameters, descriptor = await session.call(message)
        return {"parameters": parameters}, descriptor
    except VarlinkError as error:
        return error.reply, None
    except Exception as error:
        return _error_reply(as_error(error)), None


def _error_reply(error: Error) -> Json:
    return {"error": f"{INTERFACE}.{error.name}", "parameters": {"message": error.message}}


async def _send(stream: trio.SocketStream, reply: Json, descriptor: int | None = None) -> None:
    data = framing.encode(reply)
    if descriptor is not None:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]).tobytes())
        data = data[await stream.socket.sendmsg([data], [rights]) :]
    await stream.send_all(data)
