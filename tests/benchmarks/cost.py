"""`make bench`: what a hook and a pause cost. Prints the table of docs/performance.md."""

import statistics
import subprocess
import sys
import time

from tests.rigs.fetch import DRIVERS
from tests.support import rigs
from tests.support.build import build, simulated_driver
from tests.support.daemons import Daemon
from tests.support.jobs import Job, wait_until

RUNS = 15
BURST = 100_000


def burst_ns(job, command, daemon=None):
    """The median time of one call, over bursts that fit the rings."""
    samples = []
    for _ in range(RUNS):
        recorded = daemon and daemon.target(job.pid)["events"]
        samples.append(int(job.ask(f"{command} {BURST}")) / BURST)
        if daemon:
            wait_until(lambda recorded=recorded: daemon.target(job.pid)["events"] >= recorded + BURST)
    return statistics.median(samples)


def hook_costs(daemon):
    with Job(build("timed_calls", "-ldl"), simulated_driver()) as job:
        cases = {
            "One `--func` call": ("func", {"funcs": ["empty"]}),
            "One launch, with its arguments and name": ("launch", {}),
        }
        for label, (command, what) in cases.items():
            bare = burst_ns(job, command)
            daemon.attach(job.pid, **what)
            added = burst_ns(job, command, daemon) - bare
            assert daemon.detach(job.pid)["dropped"] == 0
            yield f"{label}: time added", f"{added:.0f} ns"


def pauses(daemon):
    for threads in (8, 256, 2560):
        with Job(build("obedient"), env={"LD_PRELOAD": str(rigs.real_driver(DRIVERS[-1]))}) as job:
            job.ask(f"idlers {threads - 1}")
            cycles = [(daemon.attach(job.pid)["pause_ms"], daemon.detach(job.pid)["pause_ms"]) for _ in range(RUNS)]
        attach, detach = map(statistics.median, zip(*cycles, strict=True))
        yield f"Pause at attach / detach, {threads:,} threads", f"{attach:.1f} / {detach:.1f} ms"


def command_time(daemon):
    def seconds(*command):
        began = time.perf_counter()
        subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    with Job.python("ctypes_caller.py") as job:
        job.ask("__import__('torch').__name__")
        samples = []
        for _ in range(RUNS):
            samples.append(seconds("-m", "attachctl", "--socket", daemon.socket, "attach", job.pid, "--trust-seccomp"))
            daemon.detach(job.pid)
    bare = statistics.median(seconds("-c", "pass") for _ in range(RUNS))
    yield (
        "`attachctl attach` on a job with PyTorch loaded / `python -c pass`",
        f"{statistics.median(samples) * 1e3:.0f} / {bare * 1e3:.0f} ms",
    )


if __name__ == "__main__":
    print("| What | Median |\n|---|---|")
    with Daemon() as daemon:
        for benchmark in (hook_costs, pauses, command_time):
            for label, figure in benchmark(daemon):
                print(f"| {label} | {figure} |", flush=True)
