"""A cuda-python job whose threads launch on request. The first argument is the driver to load."""

import ctypes
import json
import queue
import sys
import threading
from collections import Counter

THREADS = 4

ctypes.CDLL(sys.argv[1])
from cuda.bindings import driver  # noqa: E402

driver.cuInit(0)
orders, results = [queue.SimpleQueue() for _ in range(THREADS)], queue.SimpleQueue()


def serve(order):
    while True:
        codes = Counter()
        for _ in range(order.get()):
            codes[int(driver.cuLaunchKernel(driver.CUfunction(0), 7, 2, 1, 32, 4, 1, 512, 0, 0, 0)[0])] += 1
        results.put(codes)


def launch(count):
    for order in orders:
        order.put(count // THREADS)
    return sum((results.get() for _ in orders), Counter())


threads = [threading.Thread(target=serve, args=(order,), daemon=True) for order in orders]
for thread in threads:
    thread.start()
launch(10_000)  # caches the function pointers, and lets the heap settle
print("ready", json.dumps([thread.native_id for thread in threads]), flush=True)
for line in sys.stdin:
    print("ok", json.dumps(launch(int(line))), flush=True)
