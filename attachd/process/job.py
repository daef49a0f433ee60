"""What part a process plays in a parallel job, from the environment that its launcher gave it."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from attachd.process import procfs
from attachd.protocol.framing import Json
from attachd.protocol.text import from_job

_MAX_BYTES = 1 << 21
_MAX_JOB_CHARACTERS = 200
_MAX_ANCESTORS = 256

_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "deepspeed.launcher.launch"),
    *("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "hydra_pmi_proxy", "horovodrun"),
    *("accelerate", "srun", "slurmstepd"),
}
# These start the real program and wait for it.
_WRAPPERS = {
    *("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "time", "timeout", "sudo", "unshare", "tini"),
    *("uv", "conda", "micromamba", "pixi", "nsys", "apptainer", "singularity", "starter", "starter-suid"),
}


class _Variables(NamedTuple):
    launcher: str
    rank: str
    local_rank: str
    world_size: str
    job: tuple[str, ...]


# Innermost first: Slurm may start mpirun, and either may start torchrun. Slurm gives a batch script a rank too, but
# only a step has a size of its own. MASTER_ADDR is no part of a job's name, since each host may spell it its own way.
_CONVENTIONS = (
    _Variables("torch", "RANK", "LOCAL_RANK", "WORLD_SIZE", ("TORCHELASTIC_RUN_ID", "MASTER_PORT")),
    _Variables(
        "mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)
    ),
    _Variables("mpi", "PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    _Variables("slurm", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)


class Place(NamedTuple):
    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    job: str | None = None


def membership(pid: int) -> Json:
    """A launcher has no rank. A wrapper, which starts a rank, and a worker, which a rank started, have that rank's."""
    program = program_of(command_of(pid))
    if program in _LAUNCHERS:
        return {"role": "launcher", **Place()._asdict()}
    place = place_in(environment_of(pid))
    role = None
    if place.rank is not None:
        role = "worker" if _descends_from_a_rank(pid, place) else "wrapper" if program in _WRAPPERS else "rank"
    return {"role": role, **place._asdict()}


def place_in(environment: dict[str, str]) -> Place:
    for names in _CONVENTIONS:
        rank, local_rank, size = (_number(environment.get(name, "")) for name in names[1:4])
        if rank is not None and size is not None and rank < size:
            parts = [environment[name] for name in names.job if environment.get(name) not in (None, "", "none")]
            return Place(rank, local_rank, size, f"{names.launcher} {'.'.join(parts)}".strip()[:_MAX_JOB_CHARACTERS])
    return Place()


def program_of(command: list[str]) -> str:
    """For Python, its script or module. `mpirun.openmpi` is mpirun, and `slurmstepd: [7.0]` is slurmstepd."""
    program = os.path.basename(command[0].partition(": ")[0]) if command else ""
    if not re.fullmatch(r"python[0-9.]*t?", program):
        return program.partition(".")[0]
    words = iter(command[1:])
    for word in words:
        if word == "-c":
            break
        if word in ("-W", "-X"):
            next(words, None)
        elif not word.startswith("-"):
            return os.path.basename(word)
    return program


def command_of(pid: int) -> list[str]:
    return _strings(f"/proc/{pid}/cmdline")


def environment_of(pid: int) -> dict[str, str]:
    """As it was at the exec. Empty if the process has gone or is somebody else's."""
    pairs = (entry.partition("=") for entry in reversed(_strings(f"/proc/{pid}/environ")))
    return {name: value for name, _, value in pairs}


def ancestors_of(pid: int) -> Iterator[int]:
    for _ in range(_MAX_ANCESTORS):
        try:
            pid = procfs.read_stat(f"/proc/{pid}").parent
        except OSError:
            return
        if not pid:
            return
        yield pid


def _descends_from_a_rank(pid: int, place: Place) -> bool:
    for ancestor in ancestors_of(pid):
        program = program_of(command_of(ancestor))
        if program in _LAUNCHERS or place_in(environment_of(ancestor)) != place:
            return False
        if program not in _WRAPPERS:
            return True
    return False


def _strings(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            return [from_job(each) for each in file.read(_MAX_BYTES).split(b"\0") if each]
    except OSError:
        return []


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None
