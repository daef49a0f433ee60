"""Launches through cuda-python about 100,000 times a second, on the driver that the argument names.

Answers each line with the nanoseconds that a launch and the work around it took, as the median of some stretches.
"""

import ctypes
import statistics
import sys
import time

ctypes.CDLL(sys.argv[1])
from cuda.bindings import driver  # noqa: E402

PERIOD_NS, LAUNCHES, STRETCHES = 10_000, 2500, 9
handle = ctypes.create_string_buffer(b"Fkernel")
kernel = driver.CUfunction(ctypes.addressof(handle))


def stretch(work):
    began = time.perf_counter_ns()
    for _ in range(LAUNCHES):
        (result,) = driver.cuLaunchKernel(kernel, 8, 1, 1, 256, 1, 1, 0, 0, 0, 0)
        sum(work)
    assert result == 0, result
    return (time.perf_counter_ns() - began) / LAUNCHES


def period(work):
    return statistics.median(stretch(work) for _ in range(STRETCHES))


bare, loaded = period(range(0)), period(range(1000))
work = range(max(round(1000 * (PERIOD_NS - bare) / (loaded - bare)), 0))
print("ready", flush=True)
for _ in sys.stdin:
    print("ok", period(work), flush=True)
