"""Launches through cuda-python about 100,000 times a second, on the driver that the argument names.

Answers "period" with the nanoseconds of a launch and the work around it. Answers "relative" with that time over the
time of the work alone, in stretches that alternate faster than the machine's speed drifts.
"""

import ctypes
import statistics
import sys
import time

ctypes.CDLL(sys.argv[1])
from cuda.bindings import driver  # noqa: E402

PERIOD_NS, LAUNCHES, STRETCHES = 10_000, 200, 60
handle = ctypes.create_string_buffer(b"Fkernel")
kernel = driver.CUfunction(ctypes.addressof(handle))


def stretch(work):
    began = time.perf_counter_ns()
    for _ in range(LAUNCHES):
        (result,) = driver.cuLaunchKernel(kernel, 8, 1, 1, 256, 1, 1, 0, 0, 0, 0)
        sum(work)
    assert result == 0, result
    return (time.perf_counter_ns() - began) / LAUNCHES


def stretch_without_launches(work):
    began = time.perf_counter_ns()
    for _ in range(LAUNCHES):
        sum(work)
    return (time.perf_counter_ns() - began) / LAUNCHES


def period(work):
    return statistics.median(stretch(work) for _ in range(STRETCHES))


def relative(work):
    return statistics.median(stretch(work) / stretch_without_launches(work) for _ in range(STRETCHES))


samples = [(period(range(0)), period(range(500))) for _ in range(25)]
bare, loaded = map(statistics.median, zip(*samples, strict=True))
work = range(max(round(500 * (PERIOD_NS - bare) / (loaded - bare)), 0))
print("ready", flush=True)
for line in sys.stdin:
    print("ok", (period if line.startswith("period") else relative)(work), flush=True)
