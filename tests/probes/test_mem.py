import errno
import mmap


def test_a_mapping_is_recorded_with_its_arguments(daemon, start):
    job = start("obedient")
    daemon.attach(job.pid, probes=["mem"])
    job.ask("map 12288")
    detached = daemon.detach(job.pid)
    (mapped,), (unmapped,) = daemon.events(detached, "mmap"), daemon.events(detached, "munmap")
    assert (mapped["size"], mapped["prot"]) == (12288, mmap.PROT_READ | mmap.PROT_WRITE)
    assert (unmapped["address"], unmapped["size"], unmapped["result"]) == (mapped["result"], 12288, 0)


def test_a_failure_keeps_its_errno_and_moves_no_bytes(daemon, start):
    job = start("obedient")
    daemon.attach(job.pid, probes=["mem"])
    assert int(job.ask("badmap")) in (errno.EBADF, errno.EINVAL)
    call = daemon.calls(daemon.detach(job.pid))["mmap"]
    assert (call["count"], call["errors"], call["bytes"]) == (1, 1, 0)


def test_the_calls_that_malloc_makes_are_seen(daemon, start):
    job = start("obedient")
    daemon.attach(job.pid, probes=["mem"])
    job.ask(f"malloc {64 << 20}")
    calls = daemon.calls(daemon.detach(job.pid))
    assert calls["mmap"]["bytes"] == calls["munmap"]["bytes"] == (64 << 20) + 4096
