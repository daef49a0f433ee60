"""Threads, subprocesses, compression and large buffers, each checked."""

import os
import random
import subprocess
import sys
import threading
import zlib

rounds = threading.Semaphore(0)


def work(seed):
    generator = random.Random(seed)
    while True:
        data = generator.randbytes(1000) * generator.randrange(1, 600)
        assert zlib.decompress(zlib.compress(data, 1)) == data
        assert subprocess.check_output(["echo", str(len(data))]) == b"%d\n" % len(data)
        rounds.release()


threading.excepthook = lambda failure: (print("FAILED", failure.exc_value, flush=True), os._exit(1))
for seed in range(2):
    threading.Thread(target=work, args=(seed,), daemon=True).start()
print("ready", flush=True)
for _ in sys.stdin:
    while rounds.acquire(blocking=False):
        pass
    rounds.acquire()
    print("ok", flush=True)
