"""Who may connect, how often, and how much at once; so that one user cannot starve another."""

import errno
import grp
import logging
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import trio

from attachd.attachment.blocking import read_job
from attachd.process import procfs
from attachd.process.access import Caller, identify, in_other_pid_namespace
from attachd.process.handle import has_exited
from attachd.protocol.errors import Error, LimitReached, PermissionDenied
from attachd.protocol.text import printable
from attachd.service.config import Config

log = logging.getLogger(__name__)

_SO_PEERGROUPS, _SO_PEERPIDFD = 59, 77
_MAX_GROUP_BYTES = 1024  # all that Python's getsockopt() takes
# More at once would only stretch each job's pause, as the workers take turns at the GIL.
_TARGETS_AT_ONCE = 8
_SECONDS_BETWEEN_LOGGED_REFUSALS = 1.0


@dataclass
class Share:
    """One user's use of the daemon."""

    uid: int
    rate: int | None  # None for the daemon's own user, and root
    tokens: float = 0
    refilled_at: float = -1e9
    connections: int = 0
    turns: trio.CapacityLimiter = field(default_factory=lambda: trio.CapacityLimiter(_TARGETS_AT_ONCE))
    next_target_at: float = 0
    logged_at: float = -1e9
    unlogged: int = 0

    def spend(self) -> None:
        """A second's worth may come in a burst."""
        if self.rate is not None:
            now = trio.current_time()
            self.tokens, self.refilled_at = min(self.tokens + (now - self.refilled_at) * self.rate, self.rate), now
            if self.tokens < 1:
                raise LimitReached(f"that is more than {self.rate} calls a second (calls_per_second); slow down")
            self.tokens -= 1

    async def pace(self) -> None:
        """The PIDs of a request wait their turn at the same rate, since each costs work and a line in the log."""
        if self.rate is not None:
            turn = max(self.next_target_at, trio.current_time())
            self.next_target_at = turn + 1 / self.rate
            await trio.sleep_until(turn)

    def log_refusal(self, what: str, error: Error) -> None:
        """A flood is counted, not logged line by line."""
        if self.tokens < 1 and self.rate and trio.current_time() - self.logged_at < _SECONDS_BETWEEN_LOGGED_REFUSALS:
            self.unlogged += 1
            return
        more = f" (and {self.unlogged} more refusals since the last line)" if self.unlogged else ""
        log.info("uid %d: refused %s: %s%s", self.uid, what, printable(error.message), more)
        self.logged_at, self.unlogged = trio.current_time(), 0


class Admission:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._shares: dict[int, Share] = {}

    @property
    def connections(self) -> int:
        return sum(share.connections for share in self._shares.values())

    def share_of(self, stream: trio.SocketStream) -> Share:
        uid = _credentials(stream)[1]
        rate = None if uid in (0, os.geteuid()) else self._config.connections.calls_per_second
        return self._shares.setdefault(uid, Share(uid, rate))

    @contextmanager
    def connected(self, share: Share) -> Iterator[None]:
        limits = self._config.connections
        share.spend()
        if share.rate and share.connections >= limits.connections_per_user:
            raise LimitReached(f"you have {share.connections} connections (connections_per_user); close one")
        if share.rate and self.connections >= limits.connections:
            raise LimitReached(f"the daemon has {limits.connections} connections (connections); try again later")
        share.connections += 1
        try:
            yield
        finally:
            share.connections -= 1

    async def identify(self, stream: trio.SocketStream) -> Caller:
        pid, uid, gid = _credentials(stream)
        if not pid:
            raise in_other_pid_namespace()
        try:
            return await read_job(pid, self._identify, stream, pid, uid, gid)
        except OSError:
            raise PermissionDenied("the process that connected has gone; connect again") from None

    def _identify(self, stream: trio.SocketStream, pid: int, uid: int, gid: int) -> Caller:
        if uid not in (0, os.geteuid()) and (os.geteuid() or not self._is_member(stream, gid)):
            whom = f"the group {self._config.group}; join it and log in again" if os.geteuid() == 0 else "its own user"
            raise PermissionDenied(f"this daemon serves only root and {whom}")
        caller = identify(pid, uid, gid)
        if _peer_has_exited(stream):  # so its PID may have been another's while we read
            raise ProcessLookupError
        return caller

    def _is_member(self, stream: trio.SocketStream, gid: int) -> bool:
        if (wanted := group_id(self._config.group)) is None:
            return False
        try:
            groups = list(
                memoryview(stream.socket.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MAX_GROUP_BYTES)).cast("I")
            )
        except OSError:  # more than 256 groups
            groups = list(map(int, procfs.read_status(f"/proc/{_credentials(stream)[0]}")["Groups"].split()))
        return wanted in (gid, *groups)


def group_id(name: str) -> int | None:
    with suppress(KeyError):
        return grp.getgrnam(name).gr_gid
    return None


def _credentials(stream: trio.SocketStream) -> tuple[int, ...]:
    return struct.unpack("3I", stream.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def _peer_has_exited(stream: trio.SocketStream) -> bool:
    try:
        pidfd = stream.socket.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    except OSError as error:
        return error.errno != errno.ENOPROTOOPT  # before Linux 6.5 there is no telling
    with open(pidfd, "rb", buffering=0):
        return has_exited(pidfd)
