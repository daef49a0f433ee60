"""Sorts processes into jobs, and finds in each the ones that do the work."""

from collections.abc import Iterator
from dataclasses import dataclass

from attachctl._diagnose.process import Observed
from attachctl._diagnose.stacks import is_loader_worker, is_supervisor

_WORKING_PROBES = {"mpi", "gloo", "nccl", "cuda"}


@dataclass
class Job:
    ranks: list[Observed]
    processes: list[Observed]  # the ranks too

    @property
    def unseen(self) -> int:
        """How many of its ranks were not watched."""
        return max(max(rank.world_size or 0 for rank in self.ranks) - len(self.ranks), 0)

    def children_of(self, parent: Observed) -> list[Observed]:
        family = [parent]
        for member in family:
            family += [p for p in self.processes if (p.host, p.parent) == (member.host, member.pid) and p not in family]
        return family[1:]


def jobs_among(processes: list[Observed]) -> Iterator[Job]:
    """Processes that no launcher has named are one job, unless they only stand around a named one."""
    for name in dict.fromkeys(process.job for process in processes):
        members = [process for process in processes if process.job == name]
        ranks = _ranks(members)
        is_apart = name is not None or len(members) == len(processes) or any(rank.last_progress_ns for rank in ranks)
        if ranks and is_apart:
            yield Job(sorted(ranks, key=lambda rank: (rank.rank or 0, rank.host, rank.pid)), members)


def _ranks(members: list[Observed]) -> list[Observed]:
    """By what they do, before what the environment calls them: torch.multiprocessing names no rank there."""
    candidates = [
        process
        for process in members
        if process.last_collective_ns
        or not (
            process.role in ("launcher", "wrapper")
            or any(map(is_loader_worker, process.profile.counts))
            or process.profile.share(is_supervisor) > 0.9
        )
    ]
    longest = max((process.span_ns for process in candidates), default=0)
    lasting = [process for process in candidates if process.span_ns > longest / 2]
    named = [process for process in lasting if process.role == "rank" or process.last_collective_ns]
    if any(process.role == "rank" for process in named):
        return named
    able = [p for p in lasting if p in named or (p.probes & _WORKING_PROBES and not _has_parent_in(named, p))]
    plain = able or [process for process in lasting if process.profile.counts] or lasting
    return [process for process in plain if process in named or not _has_parent_in(plain, process)]


def _has_parent_in(processes: list[Observed], child: Observed) -> bool:
    return any((process.host, process.pid) == (child.host, child.parent) for process in processes)
