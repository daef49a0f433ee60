"""`--tree`: a process, the descendants that it has, and those born later."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

import trio

from attachd.attachment.attachment import Attachment
from attachd.attachment.blocking import read_job
from attachd.attachment.checks import open_for
from attachd.attachment.endings import JOB_REPLACED, Ending
from attachd.attachment.request import Request
from attachd.patching.journal import Journal
from attachd.process.access import Caller
from attachd.process.family import Family
from attachd.protocol import MAX_TARGETS
from attachd.protocol.errors import Error, LimitReached
from attachd.protocol.framing import Json

_INTERVAL = 0.1
_ATTACHES_AT_ONCE = 4
_MAX_ENDED_TREES = 16
# Of a job that starts processes all the time, the daemon forgets the oldest that have ended. Their recordings stay.
MAX_MEMBERS = 4 * MAX_TARGETS


class Tree:
    def __init__(self, root: int, request: Request, family: Family) -> None:
        self.root = root
        self.request = replace(request, root=root, tree_ends_at=request.ends_at())
        self.family = family
        self.members: list[Attachment] = []
        self.refusals: dict[int, Json] = {}  # of those born later
        self.is_following = True
        self._following = trio.CancelScope()
        self._ending: Ending | None = None

    def add(self, attachment: Attachment) -> None:
        self.members = [each for each in self.members if not (each.error and each.finished)] + [attachment]
        if len(self.members) > MAX_MEMBERS and (oldest := next((m for m in self.members if m.finished), None)):
            self.members.remove(oldest)
        if self._ending:
            attachment.end(self._ending)

    def end(self, ending: Ending) -> None:
        self.stop_following()
        self._ending = ending
        for member in self.members:
            if not member.finished:
                member.end(ending)

    def stop_following(self) -> None:
        self.is_following = False
        self._following.cancel()

    async def follow(self, attach: Callable[[int], Awaitable[Json]]) -> None:
        """A newcomer waits one round, since most children of a job exec or exit at once."""
        turns = trio.CapacityLimiter(_ATTACHES_AT_ONCE)
        waiting: list[int] = []
        renewed: set[str] = set()

        async def admit(pid: int) -> None:
            async with turns:
                if self.is_following and pid in self.family:
                    self._note(await attach(pid))

        async with trio.open_nursery() as nursery:
            with self._following:
                while self.family and (self.request.tree_ends_at or float("inf")) > time.monotonic():
                    await trio.sleep(_INTERVAL)
                    replaced = [m for m in self.members if m.ending is JOB_REPLACED and m.finished]
                    for pid in waiting + [member.pid for member in replaced if member.id not in renewed]:
                        nursery.start_soon(admit, pid)
                    waiting, renewed = [], {member.id for member in replaced}
                    with suppress(Error, OSError):
                        waiting = await read_job(self.root, self.family.newcomers)
            self.is_following = False

    def _note(self, target: Json) -> None:
        if target["error"] and target["error"]["name"] not in ("NoSuchProcess", "AlreadyAttached"):
            self.refusals[target["pid"]] = target
            if len(self.refusals) > MAX_TARGETS:
                del self.refusals[next(iter(self.refusals))]


class Trees:
    """All of a daemon's trees."""

    def __init__(self, nursery: trio.Nursery, attach: Callable[[int, Request, Tree], Awaitable[Json]]) -> None:
        self.all: list[Tree] = []
        self._nursery, self._attach = nursery, attach

    def of(self, caller: Caller) -> list[Tree]:
        return [tree for tree in self.all if caller.owns(tree.request.owner.uid)]

    async def plant(self, root: int, request: Request) -> tuple[Tree, list[int]]:
        """Returns the PIDs that it has now too. The caller attaches those, and then calls `follow`."""
        family, pids = await read_job(root, family_of, request.owner, root)
        if len(pids) > MAX_TARGETS:
            raise LimitReached(f"it has {len(pids) - 1} descendants, and the limit is {MAX_TARGETS}; name fewer")
        return Tree(root, request, family), pids

    def follow(self, tree: Tree) -> None:
        for old in [each for each in self.all if not each.is_following][:-_MAX_ENDED_TREES]:
            self.remove(old)
        self.all.append(tree)
        self._nursery.start_soon(tree.follow, lambda pid: self._attach(pid, tree.request, tree))

    def remove(self, tree: Tree) -> None:
        if tree in self.all:
            self.all.remove(tree)

    def stop_following(self) -> None:
        for tree in self.all:
            tree.stop_following()

    def adopt(self, attachments: list[Attachment]) -> None:
        groups: dict[tuple[int, Caller], list[tuple[Attachment, Journal]]] = {}
        for each in attachments:
            if each.journal and each.journal.root and not each.ending:
                groups.setdefault((each.journal.root, each.owner), []).append((each, each.journal))
        for (root, _), members in groups.items():
            family = Family({member.pid: journal.process.start_ticks for member, journal in members})
            tree = Tree(root, Request.from_journal(members[0][1]), family)
            tree.members = [member for member, _ in members]
            self.follow(tree)


def family_of(caller: Caller, root: int) -> tuple[Family, list[int]]:
    with open_for(caller, root) as process:
        family = Family({root: process.start_ticks})
        return family, [root, *family.newcomers()]
