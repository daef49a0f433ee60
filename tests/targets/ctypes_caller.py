"""Loads libraries, then evaluates each line of input with the first of them as `lib`."""

import ctypes
import json
import sys

libraries = [ctypes.CDLL(path) for path in sys.argv[1:]]
scope = vars(ctypes) | {"lib": libraries[0] if libraries else None, "zeros": ctypes.create_string_buffer(4096)}
print("ready", flush=True)
for line in sys.stdin:
    print("ok", json.dumps(eval(line, scope), default=str), flush=True)
