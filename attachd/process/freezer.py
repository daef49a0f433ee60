"""Whether a cgroup freezer holds a process, as `docker pause` and `scontrol suspend` may."""

from contextlib import suppress

from attachd.process import procfs
from attachd.process.handle import Process


def is_frozen(process: Process) -> bool:
    for line in procfs.read(f"{process.live_dir()}/cgroup").decode(errors="surrogateescape").split("\n")[:-1]:
        _, controllers, path = line.split(":", 2)
        if "freezer" in controllers.split(",") and _says(f"freezer{path}/freezer.state", b"FR"):
            return True  # FREEZING or FROZEN
        if not controllers and any(_says(f"{top}{path}/cgroup.events", b"frozen 1") for top in (".", "unified")):
            return True
    return False


def _says(path: str, text: bytes) -> bool:
    with suppress(OSError):
        return text in procfs.read(f"/sys/fs/cgroup/{path}")
    return False
