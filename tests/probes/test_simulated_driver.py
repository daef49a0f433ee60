"""Calls that must succeed, on the simulated driver."""

import json

from attachctl._demo.job import SIMULATED_DRIVER


def test_allocations_and_copies_have_their_addresses_and_sizes(daemon, start):
    job = start("ctypes_caller.py", SIMULATED_DRIVER)
    daemon.attach(job.pid, probes=["cuda", "gpu_mem"])
    address = json.loads(job.ask("(p := c_void_p(), lib.cuMemAlloc_v2(byref(p), c_size_t(3000)), p.value)[2]"))
    job.ask("lib.cuMemcpyHtoD_v2(p, zeros, c_size_t(1000)), lib.cuMemcpyDtoH_v2(zeros, p, c_size_t(2000))")
    job.ask("lib.cuMemFree_v2(p), lib.cuMemAlloc_v2(byref(p), c_size_t(1 << 62))")
    detached = daemon.detach(job.pid)

    allocated, refused = daemon.events(detached, "cuMemAlloc_v2")
    assert (allocated["address"], allocated["size"], allocated["result"]) == (address, 3000, 0)
    assert (refused["address"], refused["size"], refused["result"]) == (0, 1 << 62, 2)
    assert daemon.events(detached, "cuMemFree_v2")[0]["address"] == address
    assert daemon.events(detached, "cuMemcpyHtoD_v2")[0]["destination"] == address
    # Both copies go through cuMemcpy inside the driver, one by a call and one by a jump.
    moved = {name: call["bytes"] for name, call in daemon.calls(detached).items()}
    assert moved == {"cuMemAlloc_v2": 3000, "cuMemcpyHtoD_v2": 1000, "cuMemcpyDtoH_v2": 2000, "cuMemFree_v2": 0}
