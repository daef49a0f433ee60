"""Plants each fault at several sizes, in each rank in turn, and counts the right verdicts. For `make verdicts`."""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.daemons import Daemon
from tests.support.jobs import wait_until
from tests.support.parallel_jobs import ParallelJob, planted_line, undisturbed_weights

KIB, MIB = 1 << 10, 1 << 20
# The fault, its verdict and its sizes: seconds or bytes in each step, which otherwise takes 30 ms.
FAULTS = {
    "ddp": [
        ("none", "healthy", [0]),
        ("straggler", "straggler", [0.015, 0.06, 0.3]),
        ("slow_data", "slow_data", [0.06, 0.12, 0.4]),
        ("leak", "leak", [64 * KIB, 512 * KIB, 4 * MIB]),
        ("hang", "hang", [1]),
        ("stuck_loader", "hang", [1]),
    ],
    "spawn": [("none", "healthy", [0]), ("straggler", "straggler", [0.06]), ("hang", "hang", [1])],
    "mpi": [
        ("none", "healthy", [0]),
        ("straggler", "straggler", [0.015, 0.06, 0.3]),
        ("leak", "leak", [64 * KIB, 512 * KIB, 4 * MIB]),
        ("hang", "hang", [1]),
        ("spin", "hang", [1]),
    ],
}


def repeat(daemon, job, kind, case, runs):
    fault, verdict, size = case
    tally = Counter()
    for run in range(runs):
        rank = run % job.count
        with job.fault(fault, rank, size):
            result = daemon.run("diagnose", job.pid, "--trust-seccomp", "--json")
        print(result.stderr, end="", file=sys.stderr)
        wait_until(lambda: not daemon.journals())
        found = json.loads(result.stdout)
        culprits = found["culprits"]
        right = (found["verdict"], [each["rank"] for each in culprits]) == (verdict, [rank] * (fault != "none"))
        right &= all(each["rank"] == rank for finding in found["also"] for each in finding["culprits"])
        tally["right"] += right
        if kind != "mpi" and right and culprits:
            tally["line"] += culprits[0]["where"] == planted_line(fault)
        if not right:
            print(f"wrong: {kind} {case} in rank {rank}:", json.dumps(found | {"targets": []}), file=sys.stderr)
    line = tally["line"] if kind != "mpi" and fault != "none" else "-"
    print(
        f"| {kind} | {fault} | {size} | {verdict} | {tally['right']}/{runs} | {line} | {os.getloadavg()[0]:.0f} |",
        flush=True,
    )
    return tally["right"] == runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--job", choices=FAULTS, action="append")
    parser.add_argument("--fault", action="append")
    arguments, results = parser.parse_args(), []
    print("| Job | Fault | Size | Verdict | Right, with the rank | Right line | Load |\n|---|---|---|---|---|---|---|")
    for kind in arguments.job or FAULTS:
        with tempfile.TemporaryDirectory() as folder, Daemon() as daemon:
            with ParallelJob(kind, Path(folder, "watched"), arguments.ranks) as job:
                job.advance(30)
                for fault, verdict, sizes in FAULTS[kind]:
                    for size in sizes if fault in (arguments.fault or [fault]) else ():
                        results.append(repeat(daemon, job, kind, (fault, verdict, size), arguments.runs))
                step, weights = job.finish()
            results.append(weights == undisturbed_weights(kind, Path(folder, "alone"), arguments.ranks, step))
            print(f"{kind}: the weights after {step} steps equal an undisturbed run's: {results[-1]}", flush=True)
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
