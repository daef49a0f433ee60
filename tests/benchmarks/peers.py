"""frida and bpftrace, recording a job's calls."""

import subprocess
import sys

from tests.support import rigs
from tests.support.jobs import Job

# The floor's work, as a C module.
_FRIDA_SCRIPT = """
const module = new CModule(`
#include <gum/guminterceptor.h>
extern struct { guint64 start, end, argument, result; } records[1024];
static guint64 ticks(void) { guint32 low, high; asm volatile("rdtsc" : "=a"(low), "=d"(high)); return (guint64)high << 32 | low; }
void onEnter(GumInvocationContext *call) {
    guint64 *kept = gum_invocation_context_get_listener_invocation_data(call, 16);
    kept[1] = (guint64)gum_invocation_context_get_nth_argument(call, 0);
    kept[0] = ticks();
}
void onLeave(GumInvocationContext *call) {
    guint64 end = ticks(), *kept = gum_invocation_context_get_listener_invocation_data(call, 16), index = kept[1] % 1024;
    records[index].start = kept[0], records[index].end = end, records[index].argument = kept[1];
    records[index].result = (guint64)gum_invocation_context_get_return_value(call);
}`, {records: globalThis.records = Memory.alloc(32 * 1024)});
Interceptor.attach(Process.getModuleByName("libempty.so").getExportByName("empty"), module);
Interceptor.flush();
send("hooked");
"""
_FRIDA = """
import sys, frida
script = frida.attach(int(sys.argv[1])).create_script(sys.argv[2])
script.on("message", lambda message, _: print(message.get("payload", message), flush=True))
script.load()
sys.stdin.read()
"""


def frida(job):
    rigs.module("frida")
    return Job(sys.executable, "-c", _FRIDA, job.pid, _FRIDA_SCRIPT, ready="hooked")


def bpftrace(script, **options):
    """With a tracefs in a mount namespace of its own. It says "tick" ten times a second."""
    mount = 'mount -t tracefs tracefs /sys/kernel/tracing; mount -t debugfs debugfs /sys/kernel/debug; exec "$@"'
    tracer = (rigs.program("bpftrace"), "-q", "-B", "line", "-e", script + ' interval:ms:100 { printf("tick\\n"); }')
    return Job(
        "unshare", "--mount", "sh", "-c", mount, "sh", *tracer, ready="tick", stderr=subprocess.DEVNULL, **options
    )
