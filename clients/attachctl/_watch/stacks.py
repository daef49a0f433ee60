"""Python stacks, from py-spy. With --nonblocking it only reads the job's memory, and makes no ptrace call."""

import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import takewhile

from attachd.process import procfs
from attachd.protocol.framing import Json

_SPAWN = "/torch/multiprocessing/spawn.py"
_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 5
_DUMP_ATTEMPTS = 5
_MAX_STACKS = 2000
_MAX_DEPTH = 128
_MAX_CHARACTERS = 1024
_libc = ctypes.CDLL(None)


def runs_python(pid: int) -> bool:
    with suppress(OSError):
        program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        return program.startswith("python") or b"/libpython" in procfs.read(f"/proc/{pid}/maps")
    return False


class StackSampler:
    """One run of py-spy on one process."""

    def __init__(self, pid: int, rate: int) -> None:
        self.began_ns = time.monotonic_ns()
        self._ended_ns = 0
        self._pid = pid
        self._spy: subprocess.Popen[bytes] | None = None
        self._failure = "py-spy is missing; run `pip install py-spy`"
        if not (program := _py_spy()):
            return
        try:
            self._profile, self._said = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
            command = [program, "record", "--nonblocking", "--idle", "--full-filenames", "--format", "speedscope"]
            self._spy = subprocess.Popen(
                [*command, "--pid", str(pid), "--rate", str(rate), "--output", f"/dev/fd/{self._profile.fileno()}"],
                stdin=subprocess.DEVNULL,
                stdout=self._said,
                stderr=self._said,
                pass_fds=[self._profile.fileno()],
                process_group=0,  # out of Ctrl-C's reach
                preexec_fn=_end_with_parent,
            )
        except OSError as error:
            self._failure = f"py-spy did not start: {error.strerror}"

    def is_starting(self) -> bool:
        """py-spy first reads the interpreter's symbols, and then says that it has begun."""
        return self._spy is not None and self._spy.poll() is None and not os.fstat(self._said.fileno()).st_size

    def stop(self) -> None:
        if not self._ended_ns:
            self._ended_ns = time.monotonic_ns()
            if self._spy:
                self._spy.send_signal(signal.SIGINT)

    def note(self) -> Json:
        self.stop()
        note = {"kind": "stacks", "from_ns": self.began_ns, "to_ns": self._ended_ns}
        if not self._spy:
            return note | {"error": self._failure}
        with suppress(subprocess.TimeoutExpired):
            self._spy.wait(_STOP_SECONDS)
        self._spy.kill()
        self._spy.wait()
        with self._profile, self._said:
            try:
                return note | _main_thread(json.load(self._profile), self._pid)
            except (ValueError, LookupError, TypeError):
                self._said.seek(0)
                said = re.search("^Error: (.*)", self._said.read(_MAX_CHARACTERS).decode(errors="replace"), re.M)
                cause = said[1] if said else "it took no sample"
                remedy = "; try as root" if os.geteuid() else ""
                return note | {"error": f"py-spy: {cause}{remedy}"}


def is_spawned_rank(note: Json) -> bool:
    functions = {function for _, _, function in note.get("frames", ())}
    return "_wrap" in functions and "_worker_loop" not in functions


def spawn_index(pid: int) -> int | None:
    """The number that torch.multiprocessing.spawn gave a child. It is an argument, and in no environment."""
    command = [_py_spy() or "", "dump", "--nonblocking", "--json", "--locals", "--full-filenames", "--pid", str(pid)]
    for _ in range(_DUMP_ATTEMPTS):  # a stack that changes while it is read makes one fail
        with suppress(OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
            threads = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_STOP_SECONDS))
            for frame in (frame for thread in threads for frame in thread["frames"]):
                if frame["filename"].endswith(_SPAWN) and frame["name"] == "_wrap":
                    return int({each["name"]: each["repr"] for each in frame["locals"]}["i"])
    return None


def _py_spy() -> str | None:
    """Ours first: under sudo, the folder that pip put it in is seldom on the path."""
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def _end_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _main_thread(speedscope: Json, pid: int) -> Json:
    """Counts the stacks of the thread that runs the training loop. Frames go from the outermost in."""
    threads = speedscope["profiles"]
    main = [each for each in threads if each["name"].startswith(f"Thread {pid} ") or '"MainThread"' in each["name"]]
    samples = [tuple(stack[-_MAX_DEPTH:]) for stack in (main or threads)[0]["samples"] if stack]
    counts = Counter(samples)
    kept = list(dict.fromkeys([samples[-1], *(stack for stack, _ in counts.most_common(_MAX_STACKS))]))
    numbers = {frame: number for number, frame in enumerate({frame for stack in kept for frame in stack})}
    frames = [speedscope["shared"]["frames"][frame] for frame in numbers]
    return {
        "frames": [[f["file"][-_MAX_CHARACTERS:], f["line"], f["name"][:_MAX_CHARACTERS]] for f in frames],
        "stacks": [{"frames": [numbers[frame] for frame in stack], "samples": counts[stack]} for stack in kept],
        "samples": len(samples),
        "unmoved": sum(1 for _ in takewhile(samples[-1].__eq__, reversed(samples))),
    }
