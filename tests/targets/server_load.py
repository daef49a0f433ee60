"""Runs Redis or nginx, keeps it busy, and checks every reply. Greets with the PID to attach to."""

import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

program, folder = sys.argv[1], Path(sys.argv[2])
address = folder / "socket"
BODY = bytes(range(256)) * 100
NGINX = f"""daemon off; pid {folder}/pid; error_log stderr; events {{}}
{"user root;" if os.geteuid() == 0 else ""}
http {{ access_log /dev/null; keepalive_requests 1000000000;
  {" ".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))}
  server {{ listen unix:{address}; root {folder}; }} }}"""


def redis_round(stream, number):
    stream.write(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$%d\r\n%s\r\nGET k\r\nINCR n\r\n" % (len(BODY), BODY))
    stream.flush()
    expected = b"+OK\r\n$%d\r\n%s\r\n:%d\r\n" % (len(BODY), BODY, number)
    assert stream.read(len(expected)) == expected


def nginx_round(stream, _):
    stream.write(b"GET /body HTTP/1.1\r\nHost: test\r\n\r\n")
    stream.flush()
    assert next(iter(list(iter(stream.readline, b"\r\n")))).startswith(b"HTTP/1.1 200")
    assert stream.read(len(BODY)) == BODY


if "redis" in program:
    command, one_round = ["--port", "0", "--unixsocket", address, "--save", "", "--dir", folder], redis_round
else:
    (folder / "body").write_bytes(BODY)
    (folder / "nginx.conf").write_text(NGINX)
    command, one_round = ["-e", "stderr", "-c", folder / "nginx.conf"], nginx_round
server = psutil.Process(subprocess.Popen([program, *command], stdout=subprocess.DEVNULL).pid)
connection = socket.socket(socket.AF_UNIX)
while connection.connect_ex(str(address)):
    time.sleep(0.01)
done = threading.Event()


def load():
    stream = connection.makefile("rwb")
    for number in itertools.count(1):
        one_round(stream, number)
        done.set()


threading.excepthook = lambda failure: (print("FAILED", repr(failure.exc_value), flush=True), os._exit(1))
threading.Thread(target=load, daemon=True).start()
done.wait()
print("ready", (server.children() or [server])[0].pid, flush=True)
for _ in sys.stdin:
    for _ in range(2):
        done.clear()
        done.wait()
    print("ok", flush=True)
