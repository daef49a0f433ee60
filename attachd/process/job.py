"""The part that a process plays in a distributed job, from its environment and its parent's."""

from contextlib import suppress

from attachd.process import procfs
from attachd.protocol.framing import Json
from attachd.protocol.text import from_job

# The innermost launcher first: torchrun under srun leaves Slurm's variables in its ranks too.
_LAUNCHERS = (
    (b"RANK", b"LOCAL_RANK", b"WORLD_SIZE"),
    (b"OMPI_COMM_WORLD_RANK", b"OMPI_COMM_WORLD_LOCAL_RANK", b"OMPI_COMM_WORLD_SIZE"),
    (b"PMI_RANK", b"MPI_LOCALRANKID", b"PMI_SIZE"),
    (b"SLURM_PROCID", b"SLURM_LOCALID", b"SLURM_NTASKS"),
)
_JOB_NAMES = (b"SLURM_JOB_ID", b"TORCHELASTIC_RUN_ID", b"PMIX_NAMESPACE")


def membership(pid: int) -> Json:
    """Reads the process's memory, and so may block. What is not known is None."""
    environment, parents = _environment(pid), {}
    with suppress(OSError):
        parents = _environment(procfs.read_stat(f"/proc/{pid}").parent)
    found: Json = dict.fromkeys(("role", "rank", "local_rank", "world_size", "job"))
    found["job"] = next((from_job(environment[name][:100]) for name in _JOB_NAMES if name in environment), None)
    for names in _LAUNCHERS:
        rank, local_rank, world_size = (_number(environment.get(name, b"")) for name in names)
        if rank is not None:
            role = "worker" if parents.get(names[0]) == environment[names[0]] else "rank"
            return found | {"role": role, "rank": rank, "local_rank": local_rank, "world_size": world_size}
    return found


def _environment(pid: int) -> dict[bytes, bytes]:
    with suppress(OSError):
        return procfs.read_environment(f"/proc/{pid}")
    return {}


def _number(text: bytes) -> int | None:
    return int(text) if text.isdigit() and len(text) < 10 else None
