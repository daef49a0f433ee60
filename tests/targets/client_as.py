"""A client that becomes another user. Arguments: uid, gid and groups, the socket. Evaluates each line of input."""

import array
import ctypes
import json
import os
import socket
import sys

import attachctl
import attachctl._output  # now: the other user may be unable to read the interpreter's files

uid, *groups = map(int, sys.argv[1].split(","))
os.setgroups(groups)
os.setresgid(*[groups[0]] * 3)
os.setresuid(*[uid] * 3)
path = sys.argv[2]


def call(method, *arguments, **options):
    with attachctl.Client(path) as client:
        return getattr(client, method)(*arguments, **options)


scope = {
    "call": call,
    "path": path,
    "attachctl": attachctl,
    "socket": socket,
    "array": array,
    "libc": ctypes.CDLL(None),
}
print("ready", flush=True)
for line in sys.stdin:
    try:
        result = eval(line, scope)
    except attachctl.Error as error:
        result = {"raised": error.name, "message": error.message}
    print("ok", json.dumps(result, default=str), flush=True)
