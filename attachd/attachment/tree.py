"""`--tree`: a process, the descendants that it has, and those born later."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import trio

from attachd.attachment.attachment import Attachment
from attachd.attachment.blocking import in_thread, read_job
from attachd.attachment.checks import open_for
from attachd.attachment.endings import JOB_REPLACED, Ending
from attachd.attachment.faults import as_error
from attachd.attachment.kernel_probes import Registration
from attachd.attachment.request import Request
from attachd.patching.journal import Journal
from attachd.process.access import Caller
from attachd.process.family import Family
from attachd.protocol import MAX_TARGETS
from attachd.protocol.errors import AlreadyAttached, Error, LimitReached
from attachd.protocol.framing import Json

_INTERVAL = 0.1
_ATTACHES_AT_ONCE = 4
_NEWBORNS_AT_ONCE = 16
_MAX_ENDED_TREES = 16
# Of a job that starts processes all the time, the daemon forgets the oldest that have ended. Their recordings stay.
MAX_MEMBERS = 4 * MAX_TARGETS


class Attacher(Protocol):
    async def attach(self, pid: int, request: Request, tree: "Tree") -> Json: ...

    async def attach_newborn(self, pid: int, name: str, birth: Registration, tree: "Tree") -> Json: ...


class Tree:
    """Children are found by looking; with kernel probes also by the kernel, which misses none, however brief."""

    def __init__(self, root: int, request: Request, family: Family) -> None:
        self.root = root
        self.request = replace(request, root=root, tree_ends_at=request.ends_at())
        self.family = family
        self.members: list[Attachment] = []
        self.refusals: dict[int, Json] = {}  # of those born later
        self.is_following = True
        self.settled = trio.Event()  # no member is to come
        self._births: list[tuple[int, str, Registration]] = []
        self._born: set[int] = set()  # those that the kernel has brought us, while they live
        self._following = trio.CancelScope()
        self._ending: Ending | None = None

    def add(self, attachment: Attachment) -> None:
        self.members = [each for each in self.members if not (each.error and each.finished)] + [attachment]
        if len(self.members) > MAX_MEMBERS and (oldest := next((m for m in self.members if m.finished), None)):
            self.members.remove(oldest)
        attachment.heirs = self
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

    async def inherit(self, attachment: Attachment, registration: Registration) -> bool:
        if self.settled.is_set():
            return False
        await self._collect_births([registration])
        if self.settled.is_set():  # meanwhile
            await self.settle()
            return False
        goes_on = self.is_following and attachment.ending is JOB_REPLACED
        self._births += [(attachment.pid, attachment.name, registration)] * goes_on
        return goes_on

    async def follow(self, attacher: Attacher) -> None:
        """One that is found by looking waits a round, since most children of a job exec or exit at once."""
        turns = trio.CapacityLimiter(_ATTACHES_AT_ONCE)
        waiting: list[int] = []
        renewed: set[str] = set()

        async def admit(pid: int) -> None:
            async with turns:
                if self.is_following and pid in self.family and pid not in self._born:
                    self._note(await attacher.attach(pid, self.request, self))

        async def welcome(pid: int, name: str, birth: Registration) -> None:
            for earlier in [member for member in self.members if member.pid == pid]:
                await earlier.ended.wait()
            async with newborns:
                self._note(await attacher.attach_newborn(pid, name, birth, self))

        def welcome_all() -> None:
            while self._births:
                nursery.start_soon(welcome, *self._births.pop(0))

        newborns = trio.CapacityLimiter(_NEWBORNS_AT_ONCE)
        async with trio.open_nursery() as nursery:
            with self._following:
                while self._has_life() and (self.request.tree_ends_at or float("inf")) > time.monotonic():
                    await trio.sleep(_INTERVAL)
                    await self._collect_births(self._registrations())
                    welcome_all()
                    replaced = [m for m in self.members if m.ending is JOB_REPLACED and m.finished and not m.kernel]
                    for pid in waiting + [member.pid for member in replaced if member.id not in renewed]:
                        nursery.start_soon(admit, pid)
                    waiting, renewed = [], {member.id for member in replaced}
                    with suppress(Error, OSError):
                        if self.family.may_have_changed():
                            waiting = await read_job(self.root, self.family.newcomers)
                    self._born &= {member.pid for member in self.members if not member.finished} | self.family.pids
            self.is_following = False
            while closing := [each for each in self.members if each.kernel and each.ending and not each.ended.is_set()]:
                await closing[0].ended.wait()  # each hands on its last children
            welcome_all()
        await self.settle()

    async def settle(self) -> None:
        """Lets go of the children that nobody will attach now, which would keep the programs loaded."""
        self.settled.set()
        while self._births:
            await in_thread(self._births.pop()[2].close)

    def _has_life(self) -> bool:
        return bool(self.family or self._births or self._registrations())

    def _registrations(self) -> list[Registration]:
        return [member.kernel.registration for member in self.members if member.kernel and not member.ended.is_set()]

    async def _collect_births(self, registrations: list[Registration]) -> None:
        if registrations:
            births = await in_thread(lambda: [birth for each in registrations for birth in each.births()])
            self._births += births
            self._born |= {pid for pid, _, _ in births}

    def _note(self, target: Json) -> None:
        if target["error"] and target["error"]["name"] not in ("NoSuchProcess", "AlreadyAttached"):
            self.refusals[target["pid"]] = target
            if len(self.refusals) > MAX_TARGETS:
                del self.refusals[next(iter(self.refusals))]


class Trees:
    """All of a daemon's trees."""

    def __init__(self, nursery: trio.Nursery, attacher: Attacher, most_for_a_user: int) -> None:
        self._most_for_a_user = most_for_a_user
        self.all: list[Tree] = []
        self._nursery, self._attacher = nursery, attacher

    def of(self, caller: Caller) -> list[Tree]:
        return [tree for tree in self.all if caller.owns(tree.request.owner.uid)]

    async def plant(self, root: int, request: Request) -> tuple[Tree, list[int]]:
        """Returns the PIDs that it has now too. The caller attaches those, and then calls `follow`."""
        following = [tree for tree in self.of(request.owner) if tree.is_following]
        if any(tree.root == root for tree in following):
            raise AlreadyAttached(f"its tree is followed already; run `attachctl detach {root}` first")
        if not request.owner.is_admin and len(following) >= self._most_for_a_user:
            raise LimitReached(f"you follow {len(following)} trees (attachments_per_user); detach from one")
        family, pids = await read_job(root, family_of, request.owner, root)
        if len(pids) > MAX_TARGETS:
            raise LimitReached(f"it has {len(pids) - 1} descendants, and the limit is {MAX_TARGETS}; name fewer")
        return Tree(root, request, family), pids

    def follow(self, tree: Tree) -> None:
        for old in [each for each in self.all if not each.is_following][:-_MAX_ENDED_TREES]:
            self.remove(old)
        self.all.append(tree)
        self._nursery.start_soon(self._follow, tree)

    async def _follow(self, tree: Tree) -> None:
        try:
            await tree.follow(self._attacher)
        except Exception as fault:  # of this tree alone; its members go on
            as_error(fault)
            tree.stop_following()
            await tree.settle()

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
            for member, _ in members:
                tree.add(member)
            self.follow(tree)


def family_of(caller: Caller, root: int) -> tuple[Family, list[int]]:
    with open_for(caller, root) as process:
        family = Family({root: process.start_ticks})
        return family, [root, *family.newcomers()]
