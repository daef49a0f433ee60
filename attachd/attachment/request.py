"""What a client asks to have attached."""

import time
from dataclasses import dataclass

from attachd.loading.guest import Guest
from attachd.loading.library import Library
from attachd.patching.journal import Journal
from attachd.process.access import Caller


@dataclass(frozen=True)
class Request:
    owner: Caller
    probes: list[str] | None
    funcs: list[str]
    seconds: float | None = None
    trust_seccomp: bool = False
    ends_with_client: bool = False
    guests: tuple[Guest, ...] = ()
    gpu_time: bool = False
    cupti: Library | None = None  # for a job that has none
    # In a tree: the PID that was asked for, and when all its members end, on CLOCK_MONOTONIC.
    root: int | None = None
    tree_ends_at: float | None = None

    @classmethod
    def from_journal(cls, journal: Journal) -> "Request":
        """For the children that an adopted tree has yet to get."""
        return cls(
            journal.owner,
            journal.probe_names,
            journal.funcs,
            trust_seccomp=journal.trust_seccomp,
            tree_ends_at=journal.ends_at,
        )

    def ends_at(self) -> float | None:
        """For an attachment that begins now."""
        return self.tree_ends_at or (None if self.seconds is None else time.monotonic() + self.seconds)
